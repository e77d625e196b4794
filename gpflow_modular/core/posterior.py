"""A batch of Gaussians over whitened inducing values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..aliases import Array
from ..numerics.linalg import T, diagonal


@dataclass(frozen=True, eq=False)
class Posterior:
    """`q(v) = Π_q N(mean_q, root_q root_qᵀ)`, with shapes `[B, Q, M]` and `[B, Q, M, M]`."""

    mean: Array
    root: Array

    @cached_property
    def explained(self) -> Array:
        """`I − S`: the share of the prior's covariance that the evidence removes."""
        return np.eye(self.mean.shape[-1]) - self.root @ T(self.root)

    def kl(self) -> Array:
        squares = np.sum(self.root**2, (1, 2, 3)) + np.sum(self.mean**2 - 1, (1, 2))
        return 0.5 * squares - np.log(np.abs(diagonal(self.root))).sum((1, 2))

    def is_finite(self) -> Array:
        return np.isfinite(self.mean).all((1, 2)) & np.isfinite(self.root).all((1, 2, 3))

    def take(self, problem: int) -> "Posterior":
        return Posterior(self.mean[[problem]], self.root[[problem]])
