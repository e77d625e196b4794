"""What evidence adds to the closed form of `q`."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ..aliases import Array
from ..numerics.linalg import T, inverse_root
from .posterior import Posterior
from .prior import Prior
from .traced import accumulate


@dataclass
class Statistics:
    """With `B = I + Σ A β Aᵀ` and `b = Σ A (t − β mean)`, the means of `q` are `B⁻¹ b`."""

    # The parts of `b` by latent, `[B, M]`, and those of `B − I` by pair of latents, `[B, M, M]`.
    shift: dict[int, Array] = field(default_factory=dict)
    precision: dict[tuple[int, int], Array] = field(default_factory=dict)

    @classmethod
    def total(cls, parts: Iterable["Statistics"]) -> "Statistics":
        total = cls()
        for part in parts:
            accumulate(total.shift, part.shift)
            accumulate(total.precision, part.precision)
        return total

    def closed_form(self, prior: Prior) -> tuple[Posterior, Array]:
        """The best `q`, and the diagonal blocks of `B`, whose inverses are its covariances."""
        latents, M, nothing = range(len(prior.Z)), prior.size, np.zeros((prior.count, prior.size))
        blocks = [self.precision.get((q, q), nothing[..., None]) + np.eye(M) for q in latents]
        precision = np.stack(blocks, 1)
        shift = np.stack([self.shift.get(q, nothing) for q in latents], 1)[..., None]
        root = inverse_root(precision.reshape(-1, M, M)).reshape(precision.shape)
        if any(q != p for q, p in self.precision):
            mean = np.linalg.solve(self._joint(prior), shift.reshape(prior.count, -1, 1))
        else:
            mean = root @ (T(root) @ shift)
        return Posterior(mean.reshape(shift.shape[:3]), root), precision

    def _joint(self, prior: Prior) -> Array:
        """All of `B`, `[B, Q M, Q M]`."""
        Q, M = len(prior.Z), prior.size
        joint = np.zeros((prior.count, Q, M, Q, M))
        for (q, p), block in self.precision.items():
            joint[:, q, :, p], joint[:, p, :, q] = block, T(block)
        return joint.reshape(-1, Q * M, Q * M) + np.eye(Q * M)
