"""The weights that give a function from its inducing values, and evidence regressed on them."""

from collections.abc import Sequence

import numpy as np

from .. import policy
from ..aliases import Array
from ..numerics.linalg import T, cholesky, diagonal, invert_lower
from .blocks import Block, Factors, RowBlock
from .covariance import decayed, extended
from .prior import Prior
from .projection import Passes


class _Interpolator:
    """The weights `w = (K_ZZ + ε M_ZZ)⁻¹ (k + ε m)` that give a function's values from `u`.

    `M` is a rough kernel. Jitter in its place would erase all but a smooth module's few leading
    directions, and a rougher meta-GP would then forget the module's region.

    :param metric: that of the rows on whose inputs the weights are to reproduce linear functions.
    """

    def __init__(self, prior: Prior, function: int, metric: tuple[Array, Array] | None) -> None:
        self.prior, self.function, self.metric = prior, function, metric
        self.latents = prior.latents_of([function])
        self.Z = site_inputs(prior, function)
        extent = np.ptp(self.Z, axis=1)
        self.extent = np.where(extent > 0, extent, np.inf)
        self.variance = prior.variances[:, function, None]
        K = self.covariance(self.Z)
        root = np.full_like(K, np.nan)
        for jitter in 1e-12, 1e-9, 1e-6:  # more only where rounding has broken the matrix
            if (failed := np.isnan(root).any((1, 2))).any():
                trial = K[failed]
                diagonal(trial)[:] += jitter * self.variance[failed]
                root[failed] = cholesky(trial)
        self.whitener = invert_lower(root)

    def covariance(self, X: Array) -> Array:
        prior = self.prior
        log_variance = np.log(policy.ROUGHNESS * self.variance[..., None])
        K = decayed(*extended(self.Z, X, self.extent), log_variance, 1)[1]
        for q in self.latents:
            term = prior.structure.covariances[q].between(prior.values, self.Z, X)[0]
            if prior.structure.mixing is not None:
                term *= prior.W[:, self.function, q, None, None] ** 2
            K += term
        if self.metric is not None:
            centre, precision = self.metric
            products = 1 + (self.Z - centre) @ precision @ T(X - centre)
            K += policy.LINEAR_WEIGHT * self.variance[..., None] * products
        return K

    def missed(self, X: Array, A: Array) -> Array:
        """The variance `[B, n]` that the weights leave at `X`, from its whitened covariance."""
        share = 1.0
        if self.metric is not None:
            centre, precision = self.metric
            squares = np.einsum("bnd,bnd->bn", (X - centre) @ precision, X - centre)
            share += policy.LINEAR_WEIGHT * (1 + squares)
        return self.variance * share - np.einsum("bmn,bmn->bn", A, A)

    def mean(self, X: Array) -> Array:
        return self.prior.structure.mean(self.prior.values, X, [self.function])[0]


def _mahalanobis(rows: RowBlock, beta: Array) -> tuple[Array, Array]:
    """The inputs' mean and precision. In this metric, what too few points cannot hold of the inputs
    is uncorrelated with what they do hold, and so biases no slope.

    :param beta: each row's precision, which differs widely between counts.
    """
    weights = beta[..., None] / (beta.sum(1)[:, None, None] + np.finfo(float).tiny)
    moved = rows.points - rows.points[:, :1]
    shift = T(weights) @ moved
    covariance = T(weights * (moved - shift)) @ (moved - shift)
    sd = np.sqrt(diagonal(covariance))
    sd = np.where(sd > 1e-9 * np.abs(rows.points[:, 0]), sd, np.inf)
    sizes = sd[:, None] * sd[..., None]
    # A category's indicators sum to 1, so the ridge is needed.
    precision = np.linalg.inv(covariance / sizes + 0.01 * np.eye(sd.shape[1])) / sizes
    return rows.points[:, :1] + shift, precision


def site_inputs(prior: Prior, function: int) -> Array:
    """The union of the inducing points of a function's latents."""
    slots = {prior.structure.inducing[q]: prior.Z[q] for q in prior.latents_of([function])}
    if len(slots) == 1:
        return next(iter(slots.values()))
    return np.unique(np.concatenate(list(slots.values()), 1), axis=1)


class Regression:
    """One function's evidence, regressed on its interpolation weights.

    :param linear: whether those are to hold linear functions of the first block's rows exactly.
    """

    def __init__(
        self,
        prior: Prior,
        function: int,
        blocks: Sequence[Block],
        factors: Sequence[Factors],
        linear: bool,
    ) -> None:
        self.evidence = [
            (block, f[:, :, list(block.functions).index(function)])
            for block, f in zip(blocks, factors)
            if function in block.functions
        ]
        rows = blocks[0] if linear and isinstance(blocks[0], RowBlock) else None
        metric = _mahalanobis(rows, self.evidence[0][1][:, 0]) if rows else None
        self.weights = weights = _Interpolator(prior, function, metric)
        count, size, _ = weights.Z.shape

        def whitened(block: Block) -> Array:
            return weights.whitener @ block.observe(weights.covariance(block.points))

        self.passes = Passes(whitened, [block for block, _ in self.evidence], size)
        precision, self.shift = np.zeros((count, size, size)), np.zeros((count, size, 1))
        for block_precision, block_shift in self.passes.map(self._sums):
            precision += block_precision
            self.shift += block_shift
        broken = ~np.isfinite(precision).all((1, 2))
        precision[broken], self.shift[broken] = np.eye(size), np.nan
        self.strengths, self.directions = np.linalg.eigh(precision)
        kept = self.strengths > 1e-13 * self.strengths[:, -1:]
        self.root = np.sqrt(np.where(kept, self.strengths, 0))[..., None]
        self.inverse = np.where(kept[..., None], 1 / self.root, 0) * T(self.directions)

    def _sums(self, index: int, A: Array) -> tuple[Array, Array]:
        block, factors = self.evidence[index]
        beta, t = factors[:, :1], factors[:, 1:]
        scaled, mean = A * np.sqrt(beta), block.observe(self.weights.mean(block.points))
        return scaled @ T(scaled), A @ T(t - beta * mean)

    def leverage(self, index: int, A: Array) -> Array:
        scaled = self.inverse @ A
        return self.evidence[index][1][:, 0] * np.einsum("bmn,bmn->bn", scaled, scaled)


def leverages(
    prior: Prior, rows: Sequence[RowBlock], factors: Sequence[Factors], linear: bool
) -> Array:
    """Those of `condense`, for the guard's trials, which need no site."""
    functions = range(prior.structure.functions)
    fits = (Regression(prior, function, rows, factors, linear) for function in functions)
    return np.max([np.hstack(list(fit.passes.map(fit.leverage))) for fit in fits], 0)
