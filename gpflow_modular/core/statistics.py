"""What evidence adds to the closed form of `q`."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ..aliases import Array
from ..numerics.linalg import T, diagonal, inverse_root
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
            mean = self._coupled(root, shift)
        else:
            mean = root @ (T(root) @ shift)
        return Posterior(mean.reshape(shift.shape[:3]), root), precision

    def gain(self, q: Posterior) -> Array:
        """What the best `q` adds to the bound of each problem."""
        fit = sum(np.sum(b * q.mean[:, i], 1) for i, b in self.shift.items())
        return 0.5 * fit + np.log(diagonal(q.root)).sum((1, 2))

    def _coupled(self, root: Array, shift: Array) -> Array:
        """`B⁻¹ b`. Latents that do not touch each other are eliminated first, block by block."""
        B, Q, M, _ = root.shape
        blocks = self.precision | {(p, q): T(block) for (q, p), block in self.precision.items()}
        touching = [[p for p in range(Q) if p != q and (q, p) in blocks] for q in range(Q)]
        apart: list[int] = []
        for q in sorted(range(Q), key=lambda q: len(touching[q])):
            apart += [q] * set(apart).isdisjoint(touching[q])
        place = {q: i for i, q in enumerate(q for q in range(Q) if q not in apart)}
        joint, rest = np.zeros((B, len(place), M, len(place), M)), shift[:, list(place)]
        for q, p in (pair for pair in blocks if set(pair) <= set(place)):
            joint[:, place[q], :, place[p]] = blocks[q, p]
        across = {(q, p): T(root[:, q]) @ blocks[q, p] for q in apart for p in touching[q]}
        whitened = T(root) @ shift
        for (q, p), left in across.items():
            rest[:, place[p]] -= T(left) @ whitened[:, q]
            for other in touching[q]:
                joint[:, place[p], :, place[other]] -= T(left) @ across[q, other]
        size, mean = len(place) * M, np.empty_like(shift)
        solved = np.linalg.solve(
            joint.reshape(B, size, size) + np.eye(size), rest.reshape(B, -1, 1)
        )
        mean[:, list(place)] = solved.reshape(rest.shape)
        for (q, p), left in across.items():
            whitened[:, q] -= left @ mean[:, p]
        mean[:, apart] = root[:, apart] @ whitened[:, apart]
        return mean
