"""A set of modules that may be merged: each counted once, and all of one mind on what `f` means."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ..data import DEFAULT_OUTPUT
from ..engine.blocks import Site, Sites, block_length
from ..engine.structure import Output, Structure
from ..errors import ArgumentError, DuplicateEvidenceError, IncompatibleModulesError, listing
from ..inputs import Array, Columns
from ..likelihoods.families import describe_meaning, meaning
from .frozen import FrozenModule
from .risks import Risk

# Where targets were all equal, noise is taken as at least this share of the other modules'.
_FLAT_NOISE_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Member:
    """One output of one module. `order` puts the module's columns in the meta-GP's order."""

    module: FrozenModule
    output: Output
    sites: tuple[Site, ...]
    rows: int
    flat: bool
    order: list[int] | None

    @property
    def values(self) -> Sequence[Array]:
        return self.module.source.gp.values

    def aligned(self, by_column: Array) -> Array:
        return by_column if self.order is None else by_column[..., self.order]

    def noise(self) -> Array:
        """The Gaussian noise variance at each inducing point."""
        Z, field = self.module.sites[self.output.functions.start].Z, self.output.noise
        assert field is not None
        if field.slot is not None and self.values[field.slot].size == 1:
            return np.full(len(Z), self.values[field.slot].item())
        return self.output.noise_at([value[None] for value in self.values], Z[None])[0][0, 0]


def as_modules(modules: Any) -> list[FrozenModule]:
    """From one module, a list, or a dict whose keys become the names."""
    if isinstance(modules, Mapping):
        found = dict(modules)
    elif isinstance(modules, Iterable) and not isinstance(modules, str):
        found = dict(enumerate(modules))
    else:
        found = {0: modules}
    for key, module in found.items():
        if not isinstance(module, FrozenModule):
            raise ArgumentError(
                f"modules[{key!r}] is a {type(module).__name__}, not a FrozenModule. Pass a model "
                "through freeze(model, data), and a file through load(path)."
            )
    named = isinstance(modules, Mapping)
    return [module.renamed(str(key)) if named else module for key, module in found.items()]


class Evidence:
    """Immutable. Being no `tf.Module`, it also keeps the modules out of TensorFlow's tracking."""

    def __init__(self, modules: Sequence[FrozenModule], columns: Columns | None = None) -> None:
        if not modules:
            raise ArgumentError("modules is empty: a meta-GP needs at least one.")
        self.modules: tuple[FrozenModule, ...] = ()
        self.columns = columns or modules[0].source.columns
        self.members: dict[str, list[Member]] = {}
        # By identity and by name: the module that holds it, and its name in there.
        self._identities: dict[str, tuple[str, str]] = {}
        self._names: dict[str, str] = {}
        self._packed: dict[Any, tuple[list[Sites], float]] = {}
        self._admit(modules)

    def __deepcopy__(self, memo: Any) -> "Evidence":
        return self

    def __reduce__(self) -> Any:
        return Evidence, (self.modules, self.columns)

    def plus(self, modules: Sequence[FrozenModule]) -> "Evidence":
        more = copy.copy(self)
        more.members = {output: list(members) for output, members in self.members.items()}
        more._identities, more._names = dict(self._identities), dict(self._names)
        more._admit(modules)
        return more

    def __copy__(self) -> "Evidence":
        twin = object.__new__(Evidence)
        vars(twin).update(vars(self))
        return twin

    def minus(self, name: str) -> "Evidence":
        if name not in self._names:
            raise ArgumentError(f"There is no module {name!r}; there are {listing(self._names)}.")
        if (holder := self._names[name]) != name:
            raise ArgumentError(
                f"Module {name!r} is sealed inside the frozen meta-GP {holder!r}, and cannot be "
                f"taken out of it. Remove {holder!r}, or merge again from the original modules."
            )
        return Evidence([module for module in self.modules if module.name != name], self.columns)

    def in_order_of(self, other: "Evidence") -> "Evidence":
        """The same, with its outputs in the order that `other` has them."""
        twin = copy.copy(self)
        twin.members = {output: self.members[output] for output in other.members}
        return twin

    def lineage(self) -> tuple[tuple[str, str], ...]:
        return tuple((identity, name) for identity, (_, name) in self._identities.items())

    def risks(self) -> list[Risk]:
        return [risk.within(f"module {m.name!r}") for m in self.modules for risk in m.risks]

    def sites(self, output: str) -> list[tuple[Site, ...]]:
        """Each member's sites. Those of constant targets are tempered, as they claim no noise."""
        members = self.members.get(output, [])
        flat = [member.flat for member in members]
        others = (
            [m.noise().mean() for m in members if m.output.noise and not m.flat]
            if any(flat)
            else []
        )
        if not others:
            return [member.sites for member in members]
        least = _FLAT_NOISE_SHARE * np.median(others)
        shares = [
            min(m.noise().mean() / least, 1) ** 0.5 if f else 1 for m, f in zip(members, flat)
        ]
        return [
            tuple(Site(s.Z, s.R * a, s.y * a) for s in m.sites) for m, a in zip(members, shares)
        ]

    def blocks(
        self, structure: Structure, outputs: Sequence[str], inducing: int
    ) -> tuple[list[Sites], float]:
        """The sites for a meta-GP with these outputs, and the sum of their `c`."""
        key = tuple(outputs), structure.functions, block_length(inducing)
        if key not in self._packed:
            self._packed = {key: self._pack(structure, outputs, inducing)}
        return self._packed[key]

    def _pack(
        self, structure: Structure, outputs: Sequence[str], inducing: int
    ) -> tuple[list[Sites], float]:
        blocks, constant = [], sum(module.constant for module in self.modules)
        for name, output in zip(outputs, structure.outputs):
            for function, sites in enumerate(zip(*self.sites(name)), output.functions.start):
                joined, residual = _join_alike(sites)
                blocks += Sites.pack(function, joined, block_length(inducing))
                constant -= 0.5 * residual
        return blocks, constant

    def check_likelihood(self, output: str, likelihood: Any, holder: str) -> None:
        for first in self.members.get(output, [])[:1]:
            if _meaning(first.output.likelihood) != _meaning(likelihood):
                raise IncompatibleModulesError(
                    f"Output {output!r} is {describe_meaning(first.output.likelihood)} in module "
                    f"{first.module.name!r}, but {describe_meaning(likelihood)} in {holder}. One "
                    "output needs one link and the same classes, in the same order."
                )

    def _admit(self, modules: Sequence[FrozenModule]) -> None:
        self._packed = {}
        for module in modules:
            self._claim(module)
            order = self._column_order(module)
            for name, output, rows, flat in zip(
                module.outputs, module.source.structure.outputs, module.rows, module.flat
            ):
                self.check_likelihood(name, output.likelihood, f"module {module.name!r}")
                sites = module.sites[output.functions]
                if order:
                    sites = tuple(Site(site.Z[:, order], site.R, site.y) for site in sites)
                if any(len(site.y) for site in sites):
                    # A module that does not know its rows is weighed as a typical one of its size.
                    member = Member(
                        module, output, sites, rows or 10 * len(sites[0].Z), flat, order
                    )
                    self.members.setdefault(name, []).append(member)
        self.modules += tuple(modules)
        unnamed = self.members.get(DEFAULT_OUTPUT)
        if unnamed and len(self.members) > 1 and not self._declares_default():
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

    def _column_order(self, module: FrozenModule) -> list[int] | None:
        own, ours = module.source.columns, self.columns
        if own == ours:
            return None
        if own.count == ours.count == 1 and not (own.names and ours.names):
            self.columns = ours if ours.names else own
            return None
        if own.names and ours.names and set(own.names) == set(ours.names):
            return [own.names.index(name) for name in ours.names]
        mine, theirs = (listing(c.names) if c.names else f"{c.count} unnamed" for c in (own, ours))
        raise IncompatibleModulesError(
            f"Module {module.name!r} has the columns {mine}, but the modules before it have "
            f"{theirs}. All need the same columns: named alike, or all unnamed and in one order."
        )


_meaning = lru_cache(maxsize=256)(meaning)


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
