"""A block of evidence as the whitened inducing values see it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from .. import policy
from ..aliases import Array
from ..numerics.linalg import T
from ..numerics.threads import each
from .blocks import Block, Factors
from .covariance import INPUT
from .posterior import Posterior
from .prior import Prior
from .statistics import Statistics
from .traced import Gradients, accumulate


class HasPoints(Protocol):
    @property
    def points(self) -> Array: ...


Projected = TypeVar("Projected", bound=HasPoints)
Made = TypeVar("Made")
Result = TypeVar("Result")
# What `marginals` keeps for `pull`: the latents' means, variances and `L⁻ᵀ (I − S) A`.
Kept = tuple[Array, Array, list[Array]]


class Passes(Generic[Made]):
    """Repeated passes over `make(block)`, keeping as many of them as the memory budget allows."""

    def __init__(
        self, make: Callable[[Projected], Made], blocks: Sequence[Projected], width: int
    ) -> None:
        self.make, self.blocks = make, blocks
        entries = np.cumsum([block.points[..., 0].size * width for block in blocks])
        self._room = max(int(np.searchsorted(entries, policy.KEPT_ENTRIES)), 1)
        self._kept: dict[int, Made] = {}

    def map(self, function: Callable[[int, Made], Result]) -> Iterator[Result]:
        def visit(index: int) -> Result:
            made = self._kept[index] if index in self._kept else self.make(self.blocks[index])
            if index < self._room:
                self._kept[index] = made
            return function(index, made)

        return each(visit, range(len(self.blocks)))


def project(prior: Prior, blocks: Sequence[Block]) -> "Passes[Projection]":
    return Passes(lambda block: Projection(prior, block), blocks, prior.size * len(prior.Z))


class Projection:
    """By latent: the covariance `C [B, M, n]` of `u` with the observations, and `A = L⁻¹ C`."""

    def __init__(self, prior: Prior, block: Block) -> None:
        self.prior, self.block = prior, block
        structure, values = prior.structure, prior.values
        self.latents = prior.latents_of(block.functions)
        self._cells = np.ix_(block.functions, self.latents)
        self.W = None if structure.mixing is None else prior.W[:, *self._cells]
        self.C, self.A, self.variances, self._pulls = [], [], [], []
        for q in self.latents:
            K, pull_covariance = structure.covariances[q].between(values, prior.Z[q], block.points)
            variance, pull_variance = block.prior_variance(structure.covariances[q], values)
            self.C.append(block.observe(K))
            self.A.append(prior.whiteners[q] @ self.C[-1])
            self.variances.append(variance)
            self._pulls.append((pull_covariance, pull_variance))
        mean, self._pull_mean = structure.mean(values, block.points, block.functions)
        self.mean = block.observe(mean)

    def statistics(self, factors: Factors) -> Statistics:
        beta, W = factors[:, 0], self.W
        shift = self._unmix(factors[:, 1] - beta * self.mean, 1)
        sums = Statistics()
        for i, (q, A) in enumerate(zip(self.latents, self.A)):
            sums.shift[q] = (A @ shift[:, i, :, None])[..., 0]
            if W is None:
                sums.precision[q, q] = _gram(A, beta[:, i], A)
                continue
            for k, p in enumerate(self.latents[: i + 1]):
                weights = W[..., i] * W[..., k]
                if p == q or weights.any():
                    sums.precision[q, p] = _gram(A, (weights[:, None] @ beta)[:, 0], self.A[k])
        return sums

    def marginals(self, q: Posterior, reducers: Sequence[Array]) -> tuple[Array, Array, Kept]:
        """Mean and variance `[B, J, n]` of the observed functionals, and what `pull` needs.

        `reducers` holds `L⁻ᵀ (I − S)` for each latent.
        """
        means = np.empty((len(self.mean), len(self.latents), self.mean.shape[2]))
        variances, reduced = np.empty_like(means), []
        for i, latent in enumerate(self.latents):
            reduced.append(reducers[latent] @ self.A[i])
            means[:, i] = (q.mean[:, latent, None] @ self.A[i])[:, 0]
            variances[:, i] = self.variances[i] - np.einsum("bmn,bmn->bn", reduced[i], self.C[i])
        mean, var = (
            (means, variances) if self.W is None else (self.W @ means, self.W**2 @ variances)
        )
        return mean + self.mean, var, (means, variances, reduced)

    def unexplained(self) -> Array:
        """The variance `[B, J, n]` that would remain if `u` were known."""
        by_latent = [v - np.einsum("bmn,bmn->bn", A, A) for v, A in zip(self.variances, self.A)]
        return np.stack(by_latent, 1) if self.W is None else self.W**2 @ np.stack(by_latent, 1)

    def pull(self, q: Posterior, alpha: Array, beta: Array, kept: Kept) -> Gradients:
        """The gradient by slot at fixed `q`, given `α` by the means and `−β/2` by the variances."""
        means, variances, reduced = kept
        structure = self.prior.structure
        gradients = self._pull_mean(self.block.unobserve(alpha))
        a, b = self._unmix(alpha, 1), self._unmix(beta, 2)
        for i, latent in enumerate(self.latents):
            by_C = reduced[i]
            by_C *= b[:, i, None]
            by_C += T(q.mean[:, latent, None] @ self.prior.whiteners[latent]) * a[:, i, None]
            pull_covariance, pull_variance = self._pulls[i]
            by_slot = pull_covariance(self.block.unobserve(by_C))
            by_slot[structure.inducing[latent]] = by_slot.pop(INPUT)
            accumulate(gradients, by_slot)
            accumulate(gradients, pull_variance(-0.5 * b[:, i]))
        if self.W is not None and structure.mixing is not None:
            by_W = np.zeros_like(self.prior.W)
            by_W[:, *self._cells] = alpha @ T(means) - self.W * (beta @ T(variances))
            gradients[structure.mixing] = by_W
        return gradients

    def _unmix(self, by_function: Array, power: int) -> Array:
        return by_function if self.W is None else T(self.W**power) @ by_function


def _gram(left: Array, weights: Array, right: Array) -> Array:
    if left is right and left.shape[1] > 16 and weights.min() >= 0:
        left = left * np.sqrt(weights)[:, None]
        return left @ T(left)  # BLAS computes only half of a symmetric product
    return (left * weights[:, None]) @ T(right)
