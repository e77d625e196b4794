"""Contrasts of the mixed model, averaged over how far the sites may differ in them.

A few sites say little of the sd `τ` of their random effects, and an interval at its best value
alone is too narrow. So the posterior is found on a grid of `τ`, and mixed under a half-t prior.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from .. import policy
from ..aliases import Array
from ..core.conditional import Conditional, SharedFunction
from ..core.prior import Prior
from ..deviations.bound import panels_of
from ..deviations.formulas import Conditioned, condition
from ..fitting.meta.survey import row_variance
from ..numerics.linalg import T, cholesky, diagonal, inverse_root, invert_lower
from ..prediction.snapshot import Snapshot


class Target(NamedTuple):
    """A contrast `mean + features · v + loadings · b + N(0, variance)`.

    `v` are the whitened inducing values, and `b` the random effects of one `site`.
    """

    mean: float
    features: Array
    variance: float
    loadings: Array
    site: Conditioned


class _Effects(NamedTuple):
    """Sites' random effects `b [..., L]`, turned so that a site's evidence on them is independent.

    With `v = mean + root z`, that evidence is `exp((residual − slope · z) b − ½ precision b²)`.
    """

    precision: Array
    residual: Array
    slope: Array
    directions: Array


class RandomEffect:
    """One function's random slope along some inputs, or else its random intercept."""

    def __init__(self, snapshot: Snapshot, function: int, inputs: Sequence[int]) -> None:
        gp, self.function = snapshot.gp, function
        kernel, sites = gp.structure.deviations[function], snapshot.deviations[function].known
        self.kernel, self.values = kernel, gp.batched
        self.inputs = [i for i in inputs if gp.values[kernel.scaling][2, i] > 0]
        Z = np.concatenate([witness.site.Z for witness in sites])
        self.sd = np.sqrt(np.sum(Z[:, self.inputs].var(0)))
        scale = policy.SLOPE_SCALE if self.inputs else policy.INTERCEPT_SCALE
        self.scale = scale * row_variance(sites) ** 0.5

        # The model without this random effect.
        slopes = gp.values[kernel.slopes].copy()
        slopes[self.inputs] = 0
        without = {kernel.slopes: slopes} if self.inputs else {kernel.intercept: np.zeros(())}
        whole = Conditional.of(Prior.of(gp.with_values(without), snapshot.jitter))
        if whole.W is not None:  # all functions then speak of one `v`
            whole = replace(whole, latents_of=lambda _: range(len(whole.latents)))
        self.shared: SharedFunction = whole.function(function)
        size, own = len(self.shared.weights), []
        precision, shift = np.eye(size), np.zeros(size)
        for panel in panels_of(snapshot.deviations, size):
            if panel.function == function or whole.W is not None:
                site = condition(whole.function(panel.function), panel.stack)
                A = (site.stack.R @ site.features).reshape(-1, size)
                precision += A.T @ A
                shift += site.stack.y.ravel() @ A
                own += [self._evidence(site)] * (panel.function == function)
        self.root = inverse_root(precision[None])[0]
        self.mean = self.root @ (shift @ self.root)
        self.effects = self._effects(*map(np.concatenate, zip(*own)))

    def basis(self, X: Array) -> Array:
        """What each random effect is multiplied by at `X [..., n, D]`, `[..., n, L]`."""
        if not self.inputs:
            return np.ones_like(X[..., :1])
        return self.kernel.compressed(self.values, X[None])[0][..., self.inputs] / self.sd

    def posterior(self, targets: Sequence[Target]) -> tuple[Array, Array, Array]:
        """The weights `[G]` of a grid of `τ`, and each target's mean and variance `[G, T]`."""
        size = len(self.mean)
        precision, residual = self.effects.precision.ravel(), self.effects.residual.ravel()
        # `τ` changes the posterior of `z` only within the span of the slopes.
        span, slope = np.linalg.qr(self.effects.slope.reshape(-1, size).T)
        own = self._effects(*map(np.concatenate, zip(*(self._evidence(t.site) for t in targets))))
        loadings = (np.array([t.loadings for t in targets])[:, None] @ own.directions)[:, 0]
        features = np.array([target.features for target in targets])
        means = [target.mean for target in targets] + features @ self.mean
        features = features @ self.root
        within, own_slope = features @ span, own.slope @ span
        variances = [t.variance for t in targets] + np.sum((features - within @ span.T) ** 2, 1)

        def at(tau: float) -> Array:
            doubt, own_doubt = (1 / (tau**-2 + p) for p in (precision, own.precision))
            whitener = invert_lower(cholesky((np.eye(len(slope)) - slope * doubt @ slope.T)[None]))[
                0
            ]
            z = -whitener @ (slope @ (doubt * residual))
            evidence = doubt @ residual**2 + z @ z - np.log1p(tau**2 * precision).sum()
            evidence = evidence / 2 + np.log(diagonal(whitener)).sum()
            gain = loadings * own_doubt
            by_z = (within - np.einsum("tl,tlf->tf", gain, own_slope)) @ whitener.T
            mean = means + np.sum(gain * own.residual, 1) + by_z @ z
            variance = variances + np.sum(gain * loadings, 1) + np.sum(by_z**2, 1)
            return np.stack(np.broadcast_arrays(evidence, mean, variance))

        grid = policy.SD_GRID
        evidence, mean, variance = np.stack([at(self.scale * tau) for tau in grid], 1)
        log_weights = evidence[:, 0] + stats.t.logpdf(grid, policy.SD_FREEDOM) + np.log(grid)
        kept = np.isfinite(log_weights)  # rounding may break a matrix at an absurd `τ`
        weights = np.exp(log_weights[kept] - log_weights[kept].max())
        return weights / weights.sum(), mean[kept], variance[kept]

    def _evidence(self, site: Conditioned) -> tuple[Array, Array, Array]:
        """`DᵀD`, `Dᵀy` and `DᵀA` for a stack of sites `y = A v + D b + N(0, I)`."""
        D = site.stack.R @ self.basis(site.stack.Z)
        return T(D) @ D, T(D) @ site.stack.y[..., None], T(D) @ site.stack.R @ site.features

    def _effects(self, DD: Array, Dy: Array, DA: Array) -> _Effects:
        precision, directions = np.linalg.eigh(DD)
        DA = T(directions) @ DA
        residual = (T(directions) @ Dy)[..., 0] - DA @ self.mean
        return _Effects(np.maximum(precision, 0), residual, DA @ self.root, directions)
