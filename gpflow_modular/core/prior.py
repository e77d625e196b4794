"""A batch of GP priors, each factorised on its inducing points."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..aliases import Array
from ..numerics.linalg import cholesky, diagonal, invert_lower
from .covariance import INPUT
from .spec import Spec
from .structure import Structure
from .traced import Gradients, Values, accumulate

# A share of the kernel's variance, or the amounts `[Q, M]` that a stock model added.
Jitter = float | Array


class Prior:
    """Holds `L` with `L Lᵀ = K_ZZ + jitter` for each latent: `u = L v` and `v ~ N(0, I)`."""

    def __init__(
        self,
        structure: Structure,
        values: Values,
        jitter: Jitter,
        free_mixing: Array | bool = False,
    ) -> None:
        """:param free_mixing: which entries of `W` need a gradient, even while they are 0."""
        self.structure, self.values, self.jitter = structure, values, jitter
        self.free_mixing = free_mixing & bool(structure.learns_mixing)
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
    def of(cls, gp: Spec, jitter: Jitter) -> "Prior":
        return cls(gp.structure, gp.batched, jitter)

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
        reaches = self.W.any(0) | self.free_mixing
        return np.flatnonzero(reaches[list(functions)].any(0)).tolist() or range(len(self.Z))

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
