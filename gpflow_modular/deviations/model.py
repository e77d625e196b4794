"""The sites of one function of a mixed model, and which of them a row comes from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import compress

import numpy as np

from ..aliases import Array
from ..core.neighbours import Neighbourhood
from ..core.site import Site, alike_in_size
from .stack import Stack
from .witness import Weighing, Witness, usual_kernel


@dataclass(frozen=True, eq=False)
class Deviations:
    # Weighed. The last is a new site, which has no evidence and is like the others on average.
    witnesses: tuple[Witness, ...]
    # The position of the site that rows come from, where their inputs point to no other.
    fallback: int = -1

    @classmethod
    def of(cls, witnesses: Sequence[Witness], inputs: int, fallback: int = -1) -> "Deviations":
        rows = np.array([witness.rows for witness in witnesses], float)
        weighings = np.reshape([witness.weighing for witness in witnesses], (-1, len(Weighing())))
        usual = Weighing(*rows @ weighings / max(rows.sum(), 1))
        Z = witnesses[0].site.Z[:1] if witnesses else np.zeros((1, inputs))
        nothing = Site(Z, np.zeros((1, 1)), np.zeros(1))
        new = Witness("", nothing, 0, usual_kernel(witnesses, inputs), weighing=usual)
        return cls((*witnesses, new), fallback)

    def __deepcopy__(self, memo: dict[int, object]) -> "Deviations":
        return self

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Deviations, tuple(getattr(self, field.name) for field in fields(self))  # no caches

    @property
    def known(self) -> tuple[Witness, ...]:
        """All but the new site."""
        return self.witnesses[:-1]

    @cached_property
    def noise(self) -> Array:
        """Each site's mean noise variance, where its targets are Gaussian."""
        return np.array([witness.weighing.noise for witness in self.witnesses])

    @property
    def gain_in_constant(self) -> float:
        """What their weights add to the sites' `c`."""
        return sum(witness.gain_in_constant for witness in self.known)

    def stacks(self, points: int, among: Sequence[int]) -> list[tuple[list[int], Stack]]:
        """Some of the sites, in stacks of about so many points, each with its sites' positions."""
        groups = alike_in_size([self.witnesses[k].site for k in among], points)
        positions = [[among[i] for i in group] for group in groups]
        return [(group, Stack.of([self.witnesses[k] for k in group])) for group in positions]

    def among(self, kept: Iterable[bool]) -> "Deviations":
        """For rows that come from some of the sites, or from a new one if none is kept."""
        known = tuple(compress(self.known, kept))
        return Deviations((*known, self.witnesses[-1]), 0 if len(known) < 2 else -1)

    @cached_property
    def near(self) -> Neighbourhood:
        witnesses = self.known or self.witnesses
        Z = [witness.site.Z for witness in witnesses]
        mass = np.concatenate([max(w.rows, 1) * w.site.shares for w in witnesses])
        noise = np.concatenate([witness.relative_noise for witness in witnesses])
        return Neighbourhood.of(Z, mass, noise, self.fallback % len(self.witnesses))
