"""The frozen module."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

import numpy as np
from gpflow.functions import MeanFunction
from gpflow.kernels import Kernel

from ..aliases import Array, PathLike
from ..core.condense import Scatter
from ..core.site import Site
from ..errors import ArgumentError
from ..files import schema
from ..files.container import write_file
from ..files.records import (
    copied,
    release_from,
    release_record,
    risk_records,
    risks_from,
    source_from,
    source_record,
)
from ..prediction.predictor import FixedPredictor
from ..prediction.snapshot import Snapshot
from ..privacy.differential.budget import Privacy
from ..privacy.differential.release import Release
from ..privacy.guard import guard
from ..privacy.risks import Risk

_Name = TypeVar("_Name", bound=str | None)


@dataclass(frozen=True, eq=False, repr=False)
class FrozenModule(FixedPredictor):
    """A trained GP without its data: evidence for a `MetaGP`, and a predictor in its own right.

    Make one with `fit_module` or `freeze`. It is immutable and picklable.
    """

    name: str
    identity: str
    source: Snapshot
    # One for each function, and the sum of their `c`. They are empty where `source` has
    # deviations, as those hold the sites of a frozen meta-GP one by one.
    sites: tuple[Site, ...]
    constant: float
    elbo: float
    # The rows behind it, if known, and the number for each output.
    num_data: int | None
    rows: tuple[int, ...]
    # Each function's level and variance over the module's region, `[J, 2]`.
    moments: Array
    # The fields of each function's `Scatter`, `[J, ·]`.
    scatter: Array
    # The outputs whose targets were all equal.
    flat: tuple[bool, ...]
    # The outputs whose Gaussian noise was learned from the module's own rows.
    learned_noise: tuple[bool, ...]
    # The identity and name of every module whose evidence this one holds.
    lineage: tuple[tuple[str, str], ...] = ()
    risks: tuple[Risk, ...] = ()
    withheld: int = 0
    # Whether `fit_module` learned its kernel from the rows.
    learned_kernel: bool = False
    # Each input's sd, if its points are too few to hold the slopes that its linear mean learned.
    input_sd: Array | None = None
    # After `refreeze`: the columns in the order of the first round.
    given_columns: tuple[str, ...] | None = None
    # For a private module: the noisy sums that all the rest is computed from.
    release: Release | None = None

    def __post_init__(self) -> None:
        site_arrays = [array for site in self.sites for array in site.arrays]
        for array in (
            *site_arrays,
            self.moments,
            self.scatter,
            *self.source.gp.values,
            self.source.q.mean,
            self.source.q.root,
        ):
            array.flags.writeable = False

    def __reduce__(self) -> tuple[type["FrozenModule"], tuple[object, ...]]:
        return FrozenModule, tuple(getattr(self, field.name) for field in fields(self))

    def __deepcopy__(self, memo: dict[int, object]) -> "FrozenModule":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FrozenModule) and (self.identity, self.name) == (
            other.identity,
            other.name,
        )

    def __hash__(self) -> int:
        return hash(self.identity)

    @property
    def Z(self) -> Array:
        """The inducing points `[M, inputs]`, in raw units, with a share for each level."""
        return all_inputs(self.sites)

    @property
    def privacy(self) -> Privacy | None:
        """The budget that its rows have paid for it, over all rounds, if it is private."""
        return self.release.privacy if self.release else None

    @property
    def kernel(self) -> Kernel:
        """A new copy of the source's kernel; likewise `mean_function` and `likelihood`."""
        return self.source.gp.build(self.source.structure.kernel)

    @property
    def mean_function(self) -> MeanFunction:
        return self.source.gp.build(self.source.structure.mean_node)

    def renamed(self, name: str) -> "FrozenModule":
        """The same evidence under another name."""
        return self if name == self.name else replace(self, name=checked_name(name))

    def save(self, path: PathLike, *, allow_disclosure: bool = False) -> None:
        """Write one `.gpm` file. Raises `DisclosureError` if it could give back rows."""
        guard(f"Module {self.name!r}", self.risks, allow_disclosure)
        write_file(path, self.record())

    def record(self) -> schema.ModuleRecord:
        sites, risks = tuple(site.arrays for site in self.sites), risk_records(self.risks)
        parts = {"source": source_record(self.source), "release": release_record(self.release)}
        return copied(schema.ModuleRecord, self, sites=sites, risks=risks, **parts)

    @classmethod
    def from_record(cls, record: schema.ModuleRecord) -> "FrozenModule":
        source, sites = source_from(record.source), tuple(Site(*arrays) for arrays in record.sites)
        risks, release = risks_from(record.risks), release_from(record.release)
        module = copied(cls, record, source=source, sites=sites, risks=risks, release=release)
        check_labels(source)
        structure, (_, Q, M), D = source.structure, source.q.mean.shape, source.columns.width
        sites += tuple(
            witness.site for function in source.deviations for witness in function.witnesses
        )
        if not (
            module.moments.shape == (len(module.sites), 2) == (structure.functions, 2)
            and module.scatter.shape == (structure.functions, len(Scatter._fields))
            and len(source.deviations) in (0, structure.functions)
            and len(module.outputs) == len(module.rows) == len(module.flat)
            and len(module.outputs) == len(module.learned_noise)
            and [source.gp.values[i].shape for i in structure.inducing] == [(M, D)] * Q
            and source.q.root.shape in ((1, Q, M, M), (1, Q, M, 0))
            and all((*s.R.shape, D) == (*s.y.shape, *s.Z.shape) for s in sites)
        ):
            raise ValueError("its parts do not fit together")
        return module

    def _facts(self) -> dict[str, object]:
        kinds = (type(likelihood).__name__ for likelihood in self.source.structure.likelihoods)
        facts: dict[str, object] = {
            "name": self.name,
            "outputs": dict(zip(self.outputs, kinds)),
            "inputs": self.columns or self.source.columns.count,
            "rows": self.num_data,
            "inducing": len(self.Z),
            "kernel": self.source.structure.kernel.cls.__name__,
        }
        if self.privacy:
            facts |= {"epsilon": self.privacy.epsilon, "delta": self.privacy.delta}
        return facts | ({"withheld": self.withheld} if self.withheld else {})


def check_labels(loaded: Snapshot) -> None:
    """Raise `ValueError` unless a loaded model's outputs, columns and classes are well named."""
    count, columns = loaded.columns.count, loaded.columns.names
    labelled = [(loaded.outputs, len(loaded.structure.outputs))]
    for names, size in labelled + ([] if columns is None else [(columns, count)]):
        if not len(set(names)) == len(names) == size:
            raise ValueError("its names do not fit its columns and outputs")
    for likelihood in loaded.structure.likelihoods:
        if not isinstance(getattr(likelihood, "classes", ()), tuple | list):
            raise ValueError("its classes are not a list")
    if loaded.gp.Z.shape[1] != loaded.columns.width:
        raise ValueError("its inducing points do not fit its columns")


def all_inputs(sites: Sequence[Site]) -> Array:
    if all(site.Z is sites[0].Z or np.array_equal(site.Z, sites[0].Z) for site in sites):
        return sites[0].Z
    return np.unique(np.concatenate([site.Z for site in sites]), axis=0)


def checked_name(name: _Name) -> _Name:
    if name is not None and not (isinstance(name, str) and name):
        raise ArgumentError(f"name must be a non-empty text, not {name!r}.")
    return name


def identify(sites: Sequence[Site], name: str | None) -> tuple[str, str]:
    """A module's name, and its identity: a hash of its sites and of the name it was given."""
    digest = hashlib.sha256((name or "").encode(errors="surrogatepass"))
    for site in sites:
        digest.update(site.Z.tobytes() + site.R.tobytes() + site.y.tobytes())
    identity = digest.hexdigest()[:32]
    return name or identity[:12], identity
