"""A batch of GP priors, and Gaussians over their whitened inducing values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..blueprint import Blueprint
from ..inputs import Array
from .covariance import INPUT
from .linalg import T, cholesky, diagonal, invert_lower
from .structure import Structure, structure_of
from .traced import Gradients, Values, accumulate

# A share of the kernel's variance, or the amounts `[Q, M]` that a stock model added.
Jitter = float | Array


class Prior:
    """Holds `L` with `L Lᵀ = K_ZZ + jitter` for each latent: `u = L v` and `v ~ N(0, I)`."""

    def __init__(self, structure: Structure, values: Values, jitter: Jitter) -> None:
        self.structure, self.values, self.jitter = structure, values, jitter
        self.Z = [values[index] for index in structure.inducing]
        self.count, self.size, inputs = self.Z[0].shape
        self.roots, self.whiteners, self._pulls, variances = [], [], [], []
        for q, (covariance, Z) in enumerate(zip(structure.covariances, self.Z)):
            covariance.check(values, inputs)
            K, pull = covariance.between(values, Z, Z)
            K = K.copy()
            variances.append(diagonal(K).mean(1))
            diagonal(K)[:] += (
                jitter[q] if isinstance(jitter, np.ndarray) else jitter * variances[q][:, None]
            )
            self.roots.append(cholesky(K))
            self.whiteners.append(invert_lower(self.roots[q]))
            self._pulls.append(pull)
        self.latent_variances = np.stack(variances, 1)

    @classmethod
    def of(cls, gp: Blueprint, jitter: Jitter) -> "Prior":
        return cls(structure_of(gp), [value[None] for value in gp.values], jitter)

    def blueprint(self, problem: int = 0) -> Blueprint:
        return Blueprint(self.structure.tree, tuple(np.array(v[problem]) for v in self.values))

    @cached_property
    def W(self) -> Array:
        """`[B, J, Q]`."""
        if self.structure.mixing is not None:
            return self.values[self.structure.mixing]
        return np.broadcast_to(np.eye(len(self.Z)), (self.count, len(self.Z), len(self.Z)))

    @cached_property
    def variances(self) -> Array:
        """Each function's prior variance, `[B, J]`."""
        return np.einsum("bjq,bq->bj", self.W**2, self.latent_variances)

    def latents_of(self, functions: Sequence[int]) -> Sequence[int]:
        """The latents that reach these functions, or would if `W` moved."""
        if self.structure.mixing is None:
            return functions
        reaching = np.flatnonzero(self.W[:, list(functions)].any((0, 1))).tolist()
        return range(len(self.Z)) if self.structure.learns_mixing or not reaching else reaching

    def white(self) -> Array:
        """The variance `[B, Q]` of each latent's `White` terms."""
        if not self.structure.has_white:
            return np.zeros_like(self.latent_variances)
        pairs = zip(self.structure.covariances, self.Z)
        whole = np.stack([c.diagonal(self.values, Z)[0].mean(1) for c, Z in pairs], 1)
        return np.maximum(whole - self.latent_variances, 0)

    def pull(self, latent: int, by_covariance: Array) -> Gradients:
        """The gradient by slot, from a symmetric one by a latent's `K_ZZ + jitter`."""
        diagonal(by_covariance)[:] += self.jitter * diagonal(by_covariance).mean(1, keepdims=True)
        gradients = self._pulls[latent](by_covariance)
        accumulate(gradients, {self.structure.inducing[latent]: 2 * gradients.pop(INPUT)})
        return gradients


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
