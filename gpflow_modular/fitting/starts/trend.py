"""The cheap models that a fit must not lose to: a constant, and a linear one with shrunk slopes."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from ... import policy
from ...aliases import Array
from ...numerics.linalg import T, diagonal


@dataclass(frozen=True)
class Sums:
    """For each output, the `count [B, P]`, `mean` and `covariance` of its rows `[x | y]`."""

    count: Array
    mean: Array
    covariance: Array

    @classmethod
    def of(cls, X: Array, Y: Array) -> "Sums":
        inputs = np.broadcast_to(X[:, None], (len(X), Y.shape[2], *X.shape[1:]))
        return cls._weighted(~np.isnan(T(Y)), np.concatenate([inputs, T(Y)[..., None]], 3), 0)

    def pooled(self) -> "Sums":
        within = np.einsum("bp,bpij->pij", self.count, self.covariance)
        return self._weighted(self.count.T[None], self.mean.swapaxes(0, 1)[None], within)

    @classmethod
    def _weighted(cls, weights: Array, cells: Array, within: Array | int) -> "Sums":
        # Measured from one of the rows, so that a constant column has a variance of exactly 0.
        origin = np.nan_to_num(np.take_along_axis(cells, weights.argmax(2)[..., None, None], 2))
        count, weights = weights.sum(2), weights[..., None]
        cells = np.where(weights > 0, cells - origin, 0)
        total = np.maximum(count, 1)[..., None, None]
        mean = T(weights) @ cells / total
        cells -= mean
        return cls(count, (origin + mean)[:, :, 0], (T(cells * weights) @ cells + within) / total)


@dataclass(frozen=True)
class Trend:
    """For each output, a Bayesian linear model under whichever prior on slopes suits it best."""

    # The inputs' means, and the slopes on them, `[B, P, D]`.
    centre: Array
    slope: Array
    # The share of the variance that is left as noise, and the log marginal likelihood, `[B, P]`.
    left: Array
    evidence: Array
    # How many slopes it has in effect.
    freedom: Array

    @classmethod
    def of(cls, scatter: Sums) -> "Trend":
        sd, rows = np.sqrt(diagonal(scatter.covariance)), scatter.count[..., None]
        unit = np.where(sd > 0, sd, np.inf)
        correlation = np.nan_to_num(scatter.covariance / unit[..., None] / unit[..., None, :])
        strengths, directions = np.linalg.eigh(correlation[..., :-1, :-1])
        along = correlation[..., -1:, :-1] @ directions
        prior = (rows * policy.SLOPE_VARIANCES)[..., None]
        damping = 1 + prior * np.maximum(strengths, 0)[..., None, :]
        left = np.maximum(1 - np.sum(along**2 * prior / damping, 3), policy.NOISE_FLOOR)
        # The mean takes one degree of freedom, or a part with few rows would be fitted exactly.
        cost = (rows - 1) * np.log(left) + np.log(damping).sum(3)
        best = cost.argmin(2)[..., None]
        weights = np.take_along_axis(along * prior / damping, best[..., None], 2)
        slope = (weights @ T(directions))[:, :, 0] * sd[..., -1:] / unit[..., :-1]
        constant = scatter.count * np.log(2 * np.pi * np.e * np.where(sd > 0, sd, 1)[..., -1] ** 2)
        left = np.take_along_axis(left, best, 2)[..., 0]
        freedom = np.take_along_axis(np.sum(1 - 1 / damping, 3), best, 2)[..., 0]
        return cls(scatter.mean[..., :-1], slope, left, -0.5 * (constant + cost.min(2)), freedom)


def curved_inputs(X: Array, y: Array) -> Array:
    """Which columns of `X [B, n, D]` each tell something of `y [B, n]` alone, by a cubic.

    Inputs that only matter together show in the spread of `y`, so that is tried too.
    """
    seen = ~np.isnan(y)[..., None]
    rows = seen.sum(1, keepdims=True)

    def normalised(cells: Array) -> Array:
        cells = np.where(seen, cells - np.sum(cells, 1, keepdims=True, where=seen) / rows, 0)
        size = np.linalg.norm(cells, axis=1, keepdims=True)
        return cells / np.where(size > 0, size, np.inf)

    basis, target = [normalised(X - X[:, :1])], normalised(y[..., None])
    for _ in range(2):
        term = normalised(basis[-1] * basis[0])
        term -= sum(vector * np.sum(vector * term, 1, keepdims=True) for vector in basis)
        basis.append(normalised(term) * (np.linalg.norm(term, axis=1, keepdims=True) > 1e-6))
    targets = np.concatenate([target, normalised(np.abs(target))], 2)
    explained = sum((T(targets) @ vector) ** 2 for vector in basis)
    return (rows * explained).max(1) > chdtri(len(basis), policy.FALSE_FINDS / X.shape[2])
