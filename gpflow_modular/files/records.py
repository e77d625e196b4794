"""Between the parts of a module in memory and their records."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from ..core.condense import Scatter
from ..core.posterior import Posterior
from ..core.site import Site
from ..core.spec import Spec
from ..data.columns import Column, Columns
from ..deviations.model import Deviations
from ..deviations.witness import Level, OwnKernel, Witness
from ..prediction.snapshot import Snapshot
from ..privacy.differential.budget import Privacy
from ..privacy.differential.release import Release
from ..privacy.risks import Risk
from . import schema

Made = TypeVar("Made")


def copied(cls: type[Made], source: object, /, **changed: object) -> Made:
    """A record from an object, or an object from a record: the fields of one name are carried."""
    names = _fields(cls) & _fields(type(source)) - set(changed)
    return cls(**{name: getattr(source, name) for name in names}, **changed)


def _fields(cls: type) -> set[str]:
    """Those of a record, a dataclass or a named tuple."""
    return set(cls.__match_args__)  # type: ignore[attr-defined]


def risk_records(risks: Iterable[Risk]) -> tuple[schema.Disclosure, ...]:
    return tuple(schema.Disclosure(risk.kind, str(risk)) for risk in risks)


def risks_from(records: Iterable[schema.Disclosure]) -> tuple[Risk, ...]:
    return tuple(Risk(record.kind, record.text) for record in records)


def release_record(release: Release | None) -> schema.ReleaseRecord | None:
    if release is None:
        return None
    privacy = release.privacy
    bounds = tuple(
        schema.PublicBound(key, isinstance(bound, tuple), tuple(bound))
        for key, bound in privacy.bounds.items()
    )
    budget = {"epsilon": privacy.epsilon, "delta": privacy.delta, "bounds": bounds}
    return copied(schema.ReleaseRecord, release, **budget)


def release_from(record: schema.ReleaseRecord | None) -> Release | None:
    if record is None:
        return None
    bounds = {b.key: b.items if b.is_range else list(b.items) for b in record.bounds}
    release = copied(Release, record, privacy=Privacy(record.epsilon, record.delta, bounds))
    if release.sums.shape != (len(release.basis.sizes) + 1,) * 2:
        raise ValueError("its noisy sums do not fit its bounds")
    return release


def columns_record(columns: Columns) -> schema.InputColumns:
    return copied(
        schema.InputColumns,
        columns,
        each=tuple(copied(schema.InputColumn, column) for column in columns.each),
    )


def columns_from(record: schema.InputColumns) -> Columns:
    return copied(Columns, record, each=tuple(copied(Column, column) for column in record.each))


def source_record(source: Snapshot) -> schema.Source:
    added = source.jitter if isinstance(source.jitter, np.ndarray) else None
    return copied(
        schema.Source,
        source,
        jitter=source.jitter if added is None else 0.0,
        added_jitter=added,
        q=(source.q.mean, source.q.root),
        columns=columns_record(source.columns),
        deviations=tuple(map(_deviations_record, source.deviations)),
    )


def source_from(record: schema.Source) -> Snapshot:
    return Snapshot(
        Spec(record.gp.tree, record.gp.values),
        record.jitter if record.added_jitter is None else record.added_jitter,
        Posterior(*record.q),
        columns_from(record.columns),
        record.outputs,
        tuple(map(_deviations_from, record.deviations)),
    )


def _deviations_record(deviations: Deviations) -> schema.DeviationsRecord:
    sites = tuple(
        copied(schema.SiteRecord, w, site=w.site.arrays, kernel=schema.ModuleKernel(*w.kernel))
        for w in deviations.witnesses
    )
    usual = schema.ModuleKernel(*deviations.usual)
    return copied(schema.DeviationsRecord, deviations, witnesses=sites, usual=usual)


def _deviations_from(record: schema.DeviationsRecord) -> Deviations:
    witnesses = tuple(
        copied(
            Witness,
            one,
            site=Site(*one.site),
            kernel=copied(OwnKernel, one.kernel),
            scatter=Scatter(*one.scatter),
            level=one.level and Level(*one.level),
        )
        for one in record.witnesses
    )
    return copied(Deviations, record, witnesses=witnesses, usual=copied(OwnKernel, record.usual))
