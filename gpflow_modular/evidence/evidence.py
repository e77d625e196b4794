"""A set of modules that may be merged: each counted once, and all of one mind on what `f` means."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
from gpflow.likelihoods import Likelihood

from ..blueprints.describe import describe
from ..core.blocks import SiteBlock, block_length
from ..core.site import Site
from ..core.structure import Structure
from ..data.align import Alignment, Holder, joint_columns
from ..data.columns import ColumnKey, Columns
from ..data.dataset import DEFAULT_OUTPUT
from ..deviations.witness import Witness
from ..errors import ArgumentError, DuplicateEvidenceError, IncompatibleModulesError, listing
from ..likelihoods.stock import describe_meaning, family_of
from ..numerics.linalg import padded_size
from ..privacy.risks import Risk
from .member import Member
from .module import FrozenModule
from .private import pooled
from .restate import Scales, pooled_scales, restated, scale_of

Made = TypeVar("Made")
Modules: TypeAlias = FrozenModule | Iterable[FrozenModule] | Mapping[str, FrozenModule]


def as_modules(modules: Modules) -> list[FrozenModule]:
    """From one module, a list, or a dict whose keys become the names."""
    by_key: Mapping[str, FrozenModule] | Mapping[int, FrozenModule]
    if isinstance(modules, Mapping):
        by_key = dict(modules)
    elif isinstance(modules, Iterable) and not isinstance(modules, str):
        by_key = dict(enumerate(modules))
    else:
        by_key = {0: modules}
    for key, module in by_key.items():
        if not isinstance(module, FrozenModule):
            raise ArgumentError(
                f"modules[{key!r}] is a {type(module).__name__}, not a FrozenModule. Pass a model "
                "through freeze(model, data), and a file through load(path)."
            )
    named = isinstance(modules, Mapping)
    return [module.renamed(str(key)) if named else module for key, module in by_key.items()]


class Evidence:
    """Immutable. Being no `tf.Module`, it also keeps the modules out of TensorFlow's tracking."""

    def __init__(
        self,
        modules: Sequence[FrozenModule],
        columns: Columns | None = None,
        scales: Scales | None = None,
    ) -> None:
        self.modules: tuple[FrozenModule, ...] = ()
        self.columns = _columns_of(modules, columns)
        # The members are restated on these, and `modules` are as they were given.
        self.scales = scales or {}
        self.members: dict[str, list[Member]] = {}
        # By identity and by name: the module that holds it, and its name in there.
        self._identities: dict[str, tuple[str, str]] = {}
        self._names: dict[str, str] = {}
        self._admit(modules)

    def __deepcopy__(self, memo: dict[int, object]) -> "Evidence":
        return self

    def __reduce__(self) -> tuple[Callable[..., "Evidence"], tuple[object, ...]]:
        return Evidence, (self.modules, self.columns, self.scales)

    def plus(self, modules: Sequence[FrozenModule]) -> "Evidence":
        if _alignment(self.columns, columns := _columns_of(modules, self.columns)):
            return Evidence([*self.modules, *modules], self.columns, self.scales)
        more = copy.copy(self)
        more.columns = columns
        more.members = {output: list(members) for output, members in self.members.items()}
        more._identities, more._names = dict(self._identities), dict(self._names)
        more._admit(modules)
        return more

    def __copy__(self) -> "Evidence":
        twin = object.__new__(Evidence)
        vars(twin).update(vars(self))
        return twin

    def without(self, name: str) -> list[FrozenModule]:
        """Its other modules."""
        if (holder := self._holder(name)) != name:
            raise ArgumentError(
                f"Module {name!r} is sealed inside the frozen meta-GP {holder!r}, and cannot be "
                f"taken out of it. Remove {holder!r}, or merge again from the original modules."
            )
        return [module for module in self.modules if module.name != name]

    def replaced(
        self, modules: Sequence[FrozenModule], narrow: bool, keys: Sequence[ColumnKey]
    ) -> "Evidence":
        """That of these modules, with its columns and outputs in the order that they have here.

        :param narrow: whether the columns are to be those of the modules alone, or include these.
        :param keys: the columns that the meta-GP's likelihoods name.
        """
        columns = _columns_of(modules, None if narrow or not modules else self.columns)
        if narrow and self.columns.names and columns.names:
            columns = columns.beside(keys)
            order = dict.fromkeys([*self.columns.names, *columns.keys])
            columns = columns.only(tuple(str(key) for key in order if key in columns.keys))
        elif narrow:  # arrays keep their columns
            columns = _columns_of(modules, self.columns)
        count = len(self.modules)
        if columns == self.columns and tuple(modules[:count]) == self.modules:
            return self.plus(modules[count:])
        return Evidence(modules, columns, self.scales).in_order_of(self)

    def only(self, modules: Sequence[FrozenModule]) -> "Evidence":
        """Some of its modules, as they are read here."""
        fewer, names = Evidence(modules, self.columns, self.scales), {m.name for m in modules}
        fewer.members = {
            output: [member for member in self.members[output] if member.module.name in names]
            for output in fewer.members
        }
        return fewer

    def of_site(self, name: str) -> dict[str, Member]:
        """By output: the named module, or as much of it as the frozen meta-GP around it kept."""
        holder = self._holder(name)
        held = (
            (o, m) for o, group in self.members.items() for m in group if m.module.name == holder
        )
        members = dict(held)
        sealed = {output: member.named(name) for output, member in members.items()}
        return {output: member for output, member in sealed.items() if member.rows} or members

    def witnesses(self, output: str, offset: int = 0) -> list[Witness]:
        """Those of one of an output's functions."""
        return [
            witness
            for member in self.members.get(output, [])
            for witness in member.witnesses[offset]
        ]

    def on_scales_of(self, likelihoods: Mapping[str, Likelihood]) -> "Evidence":
        """The same, with functions that mean what they do to these likelihoods of the outputs."""
        described = {
            name: describe(likelihood)
            for name, likelihood in likelihoods.items()
            if name in self.scales
        }
        implied = {
            name: scale_of(blueprint.tree, blueprint.values)
            for name, blueprint in described.items()
        }
        new = {
            name: scale
            for name, scale in implied.items()
            if scale is not None and not np.array_equal(scale, self.scales[name])
        }
        if not new:
            return self
        scales = {**self.scales, **new}
        return Evidence(self.modules, self.columns, scales).in_order_of(self)

    def in_order_of(self, other: "Evidence") -> "Evidence":
        """The same, with its outputs in the order that `other` has them."""
        twin = copy.copy(self)
        order = [*other.members, *self.members]
        twin.members = {output: self.members[output] for output in order if output in self.members}
        return twin

    def rows(self) -> int:
        return sum(member.rows for members in self.members.values() for member in members)

    def lineage(self) -> tuple[tuple[str, str], ...]:
        return tuple((identity, name) for identity, (_, name) in self._identities.items())

    def risks(self) -> list[Risk]:
        return [risk.within(f"module {m.name!r}") for m in self.modules for risk in m.risks]

    def blocks(
        self, structure: Structure, outputs: Sequence[str], inducing: int
    ) -> tuple[list[SiteBlock], float]:
        """The sites for a meta-GP with these outputs, and the sum of their `c`."""
        key = tuple(outputs), structure.functions, block_length(padded_size(inducing))
        return self.derived(key, lambda: self._pack(structure, outputs, inducing))

    def derived(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """Something that follows from the modules, and so is worked out once."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def constant(self) -> float:
        """The sum of the sites' `c`."""
        return sum(module.constant for module in self.modules)

    def _pack(
        self, structure: Structure, outputs: Sequence[str], inducing: int
    ) -> tuple[list[SiteBlock], float]:
        blocks, constant = [], self.constant()
        for name, output in zip(outputs, structure.outputs):
            for offset, function in enumerate(range(structure.functions)[output.functions]):
                joined, residual = _join_alike(
                    [witness.site for witness in self.witnesses(name, offset)]
                )
                blocks += SiteBlock.pack(function, joined, block_length(padded_size(inducing)))
                constant -= 0.5 * residual
        return blocks, constant

    def check_likelihood(self, output: str, likelihood: Likelihood, holder: str) -> None:
        for first in self.members.get(output, [])[:1]:
            if _meaning(first.output.likelihood) != _meaning(likelihood):
                raise IncompatibleModulesError(
                    f"Output {output!r} is {describe_meaning(first.output.likelihood)} in module "
                    f"{first.module.name!r}, but {describe_meaning(likelihood)} in {holder}. One "
                    "output needs one link and the same classes, in the same order."
                )

    def has(self, name: str) -> bool:
        return name in self._names

    def _holder(self, name: str) -> str:
        if name not in self._names:
            raise ArgumentError(
                f"There is no site or module {name!r}; there are {listing(self._names)}."
            )
        return self._names[name]

    def _admit(self, modules: Sequence[FrozenModule]) -> None:
        self._derived: dict[Hashable, Any] = {}
        self.scales = {**pooled_scales(modules), **self.scales}
        for module in (restated(given, self.scales) for given in modules):
            self._claim(module)
            alignment = _alignment(module.source.columns, self.columns)
            for d, (name, output) in enumerate(
                zip(module.outputs, module.source.structure.outputs)
            ):
                self.check_likelihood(name, output.likelihood, f"module {module.name!r}")
                if any((member := Member.of(module, d, alignment)).witnesses):
                    self.members.setdefault(name, []).append(member)
        self.modules += tuple(modules)
        if any(module.release for module in modules):
            self._pool()

    def _pool(self) -> None:
        self.members = {name: pooled(group, self.columns) for name, group in self.members.items()}

    def check_names(self, declared: Collection[str]) -> None:
        """Refuse what looks like a forgotten output name, unless the rest are `declared`."""
        unnamed, named = self.members.get(DEFAULT_OUTPUT), set(self.members) - {DEFAULT_OUTPUT}
        if unnamed and not named <= set(declared) and not self._declares_default():
            raise IncompatibleModulesError(
                f"Module {unnamed[0].module.name!r} has the default output name "
                f"{DEFAULT_OUTPUT!r}, beside modules for "
                f"{listing(name for name in self.members if name != DEFAULT_OUTPUT)}. "
                "Name every module's output with output=..., alike where they measure one thing."
            )

    def _declares_default(self) -> bool:
        """Whether a module has the default output name among several, so that it is no slip."""
        return any(DEFAULT_OUTPUT in m.outputs and len(m.outputs) > 1 for m in self.modules)

    def _claim(self, module: FrozenModule) -> None:
        held = (module.identity, module.name), *module.lineage
        for identity, name in held:
            if identity in self._identities:
                holder, other = self._identities[identity]
                raise DuplicateEvidenceError(
                    f"Module {name!r} would count twice: {_as(other, holder)}, and "
                    f"{_as(name, module.name)}. Give it once."
                )
        for _, name in held:
            holder = self._names.get(name, "")
            if holder and name in (holder, module.name):
                raise DuplicateEvidenceError(
                    f"Two modules are named {name!r}: {_as(name, holder)}, and "
                    f"{_as(name, module.name)}. If they hold different rows, rename one; if one "
                    "replaces the other, remove the old one first."
                )
        for identity, name in held:
            self._identities[identity], self._names[name] = (module.name, name), module.name


_alignment = lru_cache(maxsize=256)(Alignment.between)


def _columns_of(modules: Sequence[FrozenModule], settled: Columns | None) -> Columns:
    if not (modules or settled):
        raise ArgumentError("modules is empty: a meta-GP needs at least one.")
    holders = [Holder(f"module {m.name!r}", m.source.columns, m.sites[0].Z) for m in modules]
    if settled is None:
        return joint_columns(holders)
    return joint_columns(
        [Holder("the meta-GP", settled, np.zeros((0, settled.width))), *holders], True
    )


@lru_cache(maxsize=256)
def _meaning(likelihood: Likelihood) -> tuple[Hashable, ...]:
    return family_of(likelihood).meaning()


def _as(name: str, holder: str) -> str:
    return f"once as {name!r}" if name == holder else f"once inside {holder!r}"


def _join_alike(sites: Sequence[Site]) -> tuple[list[Site], float]:
    """One site for all that share a `Z`, exactly, and the squared residual that this sheds."""
    alike = defaultdict(list)
    for site in sites:
        alike[site.Z.tobytes()].append(site)
    joined, residual = [], 0.0
    for group in alike.values():
        if len(group) == 1:
            joined.append(group[0])
            continue
        size = len(group[0].Z)
        stack = np.concatenate([s.R for s in group]), np.concatenate([s.y for s in group])
        factor = np.asarray(np.linalg.qr(np.column_stack(stack), mode="r"))
        joined.append(Site(group[0].Z, factor[:size, :-1], factor[:size, -1]))
        residual += np.sum(factor[size:] ** 2)
    return joined, residual
