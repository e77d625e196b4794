"""The deviations of a trained meta-GP: how large they are, and the sites that show them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..aliases import Array
from ..core.neighbours import Neighbourhood
from .witness import OwnKernel, Witness, neighbourhood, usual_kernel


class Spread(NamedTuple):
    """`h_k ~ GP(0, offset + smooth · k_k(x, x′) + rough · m_k(x / stretch, x′ / stretch))`.

    `k_k` is module `k`'s own kernel, and `m_k` a Matérn-½ look-alike of it.
    """

    offset: float
    smooth: float
    rough: float
    stretch: Array

    @classmethod
    def of(cls, vector: Array) -> "Spread":
        return cls(vector[0], vector[1], vector[2], vector[3:])


@dataclass(frozen=True, eq=False)
class Deviations:
    """Those of one function."""

    # The fields of `Spread`, end to end.
    vector: Array
    # The sites that a row may come from, and what holds for a new one.
    witnesses: tuple[Witness, ...]
    usual: OwnKernel
    blur: float

    @classmethod
    def of(cls, vector: Array, witnesses: Sequence[Witness]) -> "Deviations":
        if not witnesses:  # a function that nothing speaks of has no sites to differ
            return cls(0 * vector + 1e-300, (), OwnKernel(np.zeros(5), 0.0, 0 * vector[3:]), 0.0)
        rows = [witness.rows for witness in witnesses]
        blur = np.average([witness.blur for witness in witnesses], weights=rows)
        return cls(vector, tuple(witnesses), usual_kernel(witnesses), float(blur))

    def __deepcopy__(self, memo: dict[int, object]) -> "Deviations":
        return self

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Deviations, tuple(getattr(self, field.name) for field in fields(self))  # no caches

    @property
    def spread(self) -> Spread:
        return Spread.of(self.vector)

    @cached_property
    def near(self) -> Neighbourhood:
        noise = [
            None if witness.noise is None else witness.noise - witness.blur
            for witness in self.witnesses
        ]
        return neighbourhood(self.witnesses, noise)

    def among(self, kept: Iterable[bool]) -> "Deviations":
        """For rows that come from some of the sites, or from a new one if none is kept."""
        return replace(self, witnesses=tuple(compress(self.witnesses, kept)))
