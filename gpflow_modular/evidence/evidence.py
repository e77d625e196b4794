"""A set of modules that may be merged: each counted once, and all of one mind on what `f` means."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from gpflow.likelihoods import Likelihood

from ..aliases import Array
from ..blueprints.describe import describe
from ..core.blocks import SiteBlock, block_length
from ..core.site import Site
from ..core.structure import Structure
from ..data.align import Alignment, Holder, joint_columns
from ..data.columns import Columns
from ..data.dataset import DEFAULT_OUTPUT
from ..deviations.witness import Level, Witness
from ..errors import ArgumentError, DuplicateEvidenceError, IncompatibleModulesError, listing
from ..likelihoods.stock import describe_meaning, family_of
from ..privacy.risks import Risk
from .member import Member
from .module import FrozenModule
from .private import pooled
from .restate import Scales, pooled_scales, restated, scale_of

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
        if not modules:
            raise ArgumentError("modules is empty: a meta-GP needs at least one.")
        self.modules: tuple[FrozenModule, ...] = ()
        self.columns = _columns_of(modules, columns)
        # The members are restated on these, and `modules` are as they were given.
        self.scales = scales or {}
        self.members: dict[str, list[Member]] = {}
        # By identity and by name: the module that holds it, and its name in there.
        self._identities: dict[str, tuple[str, str]] = {}
        self._names: dict[str, str] = {}
        self._packed: dict[Hashable, tuple[list[SiteBlock], float]] = {}
        self._admit(modules)

    def __deepcopy__(self, memo: dict[int, object]) -> "Evidence":
        return self

    def __reduce__(self) -> tuple[Callable[..., "Evidence"], tuple[object, ...]]:
        return Evidence.restored, (self.modules, self.columns, self.levels(), self.scales)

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

    def minus(self, name: str) -> "Evidence":
        if (holder := self._holder(name)) != name:
            raise ArgumentError(
                f"Module {name!r} is sealed inside the frozen meta-GP {holder!r}, and cannot be "
                f"taken out of it. Remove {holder!r}, or merge again from the original modules."
            )
        fewer = self.only([module for module in self.modules if module.name != name])
        fewer._pool()
        return fewer

    def only(self, modules: Sequence[FrozenModule]) -> "Evidence":
        """Some of its modules, weighed as they are here."""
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

    def weighed(self, levels: Mapping[str, Sequence[Level | None]]) -> "Evidence":
        """With these levels for the witnesses of these outputs."""
        twin = copy.copy(self)
        twin.members, twin._packed = dict(self.members), {}
        for output, of_output in levels.items():
            if len(of_output) != len(self.witnesses(output)):
                raise ValueError("its noise levels do not match its sites")
            remaining = iter(of_output)
            twin.members[output] = [member.weighed(remaining) for member in self.members[output]]
        return twin

    def is_weighed(self) -> bool:
        return any(witness.level for output in self.members for witness in self.witnesses(output))

    def levels(self) -> list[tuple[str, Array]]:
        """Each output's levels as an array, in which a weight of 0 stands for none."""
        none = (0.0,) * len(Level._fields)
        return [(o, np.array([w.level or none for w in self.witnesses(o)])) for o in self.members]

    @classmethod
    def restored(
        cls,
        modules: Sequence[FrozenModule],
        columns: Columns,
        levels: Iterable[tuple[str, Array]],
        scales: Scales | None = None,
    ) -> "Evidence":
        by_output = {
            o: [Level(*row) if row[0] else None for row in table.tolist()] for o, table in levels
        }
        return cls(modules, columns, scales).weighed(by_output)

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
        return self.restored(self.modules, self.columns, self.levels(), scales).in_order_of(self)

    def in_order_of(self, other: "Evidence") -> "Evidence":
        """The same, with its outputs in the order that `other` has them."""
        twin = copy.copy(self)
        twin.members = {
            output: self.members[output] for output in other.members if output in self.members
        }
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
        key = tuple(outputs), structure.functions, block_length(inducing)
        if key not in self._packed:
            self._packed = {key: self._pack(structure, outputs, inducing)}
        return self._packed[key]

    def constant(self) -> float:
        """The sum of the sites' `c`."""
        weighing = (
            witness.gain_in_constant
            for output in self.members
            for witness in self.witnesses(output)
        )
        return sum(module.constant for module in self.modules) + sum(weighing)

    def _pack(
        self, structure: Structure, outputs: Sequence[str], inducing: int
    ) -> tuple[list[SiteBlock], float]:
        blocks, constant = [], self.constant()
        for name, output in zip(outputs, structure.outputs):
            for offset, function in enumerate(range(structure.functions)[output.functions]):
                joined, residual = _join_alike(
                    [witness.weighed for witness in self.witnesses(name, offset)]
                )
                blocks += SiteBlock.pack(function, joined, block_length(inducing))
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

    def _holder(self, name: str) -> str:
        if name not in self._names:
            raise ArgumentError(f"There is no module {name!r}; there are {listing(self._names)}.")
        return self._names[name]

    def _admit(self, modules: Sequence[FrozenModule]) -> None:
        self._packed = {}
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
