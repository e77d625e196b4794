"""The pyramid: meta-GPs of frozen meta-GPs."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import gpflow
import numpy as np
from gpflow.functions import Function
from gpflow.kernels import Kernel

from .. import policy
from ..aliases import Array, Inducing, Likelihoods
from ..blueprints.blueprint import Blueprint
from ..blueprints.describe import describe
from ..core.seasonal import seasonal_form
from ..data.align import aligned
from ..data.columns import Columns
from ..data.partition import halved
from ..display import progress
from ..errors import check_count, check_options
from ..evidence.evidence import Evidence, Modules, as_modules
from ..evidence.module import FrozenModule
from ..fitting.meta.deviations import learn_deviations
from ..fitting.meta.plan import best_posterior, with_default_noise
from ..fitting.meta.priors import spread_prior
from ..fitting.meta.set_up import set_up
from ..fitting.options import check_parts, read_inducing
from ..fitting.trainer import Trainer
from ..fitting.workers import Workers
from ..freezing.freeze import freeze_evidence
from ..numerics.threads import computing
from ..prediction.snapshot import Snapshot
from .meta import MetaGP

if TYPE_CHECKING:
    from distributed import Client


class MetaOptions(TypedDict, total=False):
    """The keywords of `MetaGP`."""

    kernel: Kernel | None
    likelihood: Likelihoods | None
    mean_function: Function | None
    num_inducing: int | None
    inducing_variable: Inducing | None
    num_latent_gps: int | None
    num_data: int | None
    deviations: bool


def merge(
    modules: Modules,
    *,
    fan_in: int = 64,
    executor: "Executor | Client | None" = None,
    **meta_options: Unpack[MetaOptions],
) -> MetaGP:
    """Merge modules that are near each other, `fan_in` at a time, up to one fitted `MetaGP`.

    The top meta-GP holds frozen meta-GPs, so single modules can no longer be removed from it. If
    the modules need deviations, each frozen group keeps their sites apart.

    :param meta_options: as for `MetaGP`. A given kernel, mean and `Z*` start every level.
    """
    check_count("fan_in", "None" if fan_in is None else fan_in, 2)
    check_options("merge", meta_options, MetaGP)
    workers, evidence = Workers(executor), Evidence(as_modules(modules))
    columns, level = evidence.columns, list(evidence.modules)
    kernel, mean = meta_options.get("kernel"), meta_options.get("mean_function")
    check_parts(kernel, mean, meta_options.get("likelihood"))
    Z, _ = read_inducing(
        meta_options.get("inducing_variable"), meta_options.get("num_inducing"), columns, None
    )
    # A kernel for all outputs does not fit a group that holds only some.
    given = describe((kernel, mean) if len(evidence.members) == 1 else (None, None))
    if len(level) <= fan_in:
        return MetaGP(evidence, **meta_options).fit()
    apart, by_rows = _decide(evidence, meta_options)
    while len(level) > fan_in:
        groups = _neighbours(level, columns, fan_in)
        level = []
        with progress("Merging", " groups", len(groups)) as bar:
            for result in workers.map(
                _merge_group, groups, columns, given, Z, gpflow.default_jitter(), apart, by_rows
            ):
                if isinstance(result, Exception):
                    raise result
                level.append(result)
                bar.update()
    top = MetaGP(Evidence(level, columns).in_order_of(evidence), **meta_options)
    return top._fit(None, deviate=apart)


@computing()
def _decide(evidence: Evidence, options: Mapping[str, Any]) -> tuple[bool, tuple[str, ...] | None]:
    """Whether the flat merge keeps deviations, and the outputs whose sites it weighs by rows."""
    options = {name: value for name, value in options.items() if name != "num_data"}
    if options.get("deviations", True) is False:
        return False, None
    plan, gp, _ = set_up(evidence, gpflow.default_jitter(), **options)
    plan, _ = learn_deviations(plan, gp, plan.survey(gp), Trainer(policy.MODEL_STEPS))
    return plan.spreads is not None, plan.by_rows


@computing()
def _merge_group(
    modules: Sequence[FrozenModule],
    columns: Columns,
    given: Blueprint,
    Z: Array | None,
    jitter: float,
    apart: bool,
    by_rows: tuple[str, ...] | None,
) -> FrozenModule:
    evidence = Evidence(modules, columns)
    if len(modules) == 1 and modules[0].source.columns == columns:
        return modules[0]
    kernel, mean = given.constants(given.tree)
    kernel = seasonal_form(kernel) or kernel  # constants could not be sized for the group
    # A group's kernel only serves to interpolate its sites. It needs no fit, but ample points.
    options = {"kernel": kernel, "mean_function": mean, "inducing_variable": Z}
    few = policy.GROUP_INDUCING if apart and Z is None else None
    plan, gp, _ = set_up(
        evidence, jitter, headroom=policy.GROUP_HEADROOM, num_inducing=few, **options
    )
    plan = plan if by_rows is None else plan.weighed(by_rows)
    if apart:
        plan = replace(plan, spreads=spread_prior(plan, gp, plan.survey(gp))[0])
    gp = with_default_noise(plan, gp)
    q = best_posterior(plan, gp)
    group = Snapshot(gp, jitter, q, columns, plan.outputs, plan.deviations(gp))
    return freeze_evidence(group, plan.evidence)


def _neighbours(
    modules: Sequence[FrozenModule], columns: Columns, fan_in: int
) -> list[list[FrozenModule]]:
    """Groups of at most `fan_in`, by halving along the column where the modules differ most."""

    def place(module: FrozenModule) -> Array:
        Z = aligned(module.sites[0].Z, module.source.columns, columns)
        return np.stack([Z.min(0), Z.max(0)])

    low, high = np.stack([place(module) for module in modules], 1)
    extent = high.max(0) - low.min(0)
    centres = np.round((low + high - 2 * low.min(0)) / np.where(extent > 0, extent, 1), 9)

    return [[modules[k] for k in group] for group in halved(centres, -(-len(modules) // fan_in))]
