"""What some rows say of a function, without the rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .. import policy
from ..aliases import Array
from ..numerics.linalg import padded_size


@dataclass(frozen=True, eq=False)
class Site:
    """A likelihood approximation `log t(u) = c − ½‖y − R u‖²` on `u = f(Z)`, without its `c`.

    `Z [..., m, D]`, `R [..., r, m]` and `y [..., r]` may have leading axes, for many sites at once.
    """

    Z: Array
    R: Array
    y: Array

    @classmethod
    def stack(cls, sites: Sequence["Site"]) -> "Site":
        """Along a new first axis, padded with points and observations that say nothing."""
        rank, size = max(len(site.y) for site in sites), max(len(site.Z) for site in sites)
        Z = np.empty((len(sites), size, sites[0].Z.shape[1]))
        R, y = np.zeros((len(sites), rank, size)), np.zeros((len(sites), rank))
        for k, site in enumerate(sites):
            r, m = site.R.shape
            Z[k, :m], Z[k, m:], R[k, :r, :m], y[k, :r] = site.Z, site.Z[0], site.R, site.y
        return cls(Z, R, y)

    def __reduce__(self) -> tuple[type, tuple[Array, ...]]:
        return Site, self.arrays  # no caches

    def __getitem__(self, index: object) -> "Site":
        """Along the leading axes."""
        return Site(*(array[index] for array in self.arrays))  # type: ignore[index]

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.Z, self.R, self.y

    def moved(self, shift: float, gain: float = 1.0) -> "Site":
        """The site of `shift + gain · f`."""
        return Site(self.Z, self.R / gain, self.y + self.R.sum(-1) * shift / gain)

    def trimmed(self) -> "Site":
        """A copy of one site, without the observations that say nothing."""
        kept = self.R.any(1)
        return Site(self.Z.copy(), self.R[kept], self.y[kept])

    @cached_property
    def precision(self) -> Array:
        """How much evidence each point of one site stands for."""
        return self.R.sum(1) @ self.R

    @cached_property
    def shares(self) -> Array:
        """The share of the rows at each point: about even among those that the rows reach."""
        precision = np.abs(self.precision) + np.finfo(float).tiny
        reached = precision / (precision + policy.REACHED_SHARE * precision.mean())
        return reached / reached.sum()

    @cached_property
    def centre(self) -> Array:
        return self.Z[0] + self.shares @ (self.Z - self.Z[0])

    @cached_property
    def varies(self) -> Array:
        """For each column, whether the points differ in it."""
        return (self.Z[0] != self.Z).any(0)


def alike_in_size(sites: Sequence[Site], points: int) -> list[list[int]]:
    """The sites' positions, in groups that pad to one size and hold about so many points."""
    by_size = defaultdict(list)
    for k, site in enumerate(sites):
        by_size[padded_size(len(site.Z))].append(k)
    steps = ((group, max(points // size, 1)) for size, group in sorted(by_size.items()))
    return [group[i : i + step] for group, step in steps for i in range(0, len(group), step)]
