"""Quantiles of an observation: of its likelihood's mixture over the uncertain functions."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from gpflow.likelihoods import Likelihood
from scipy import special

from .. import policy
from ..aliases import Array
from ..blueprints.build import quadrature
from ..data.targets import Support

Cdf: TypeAlias = Callable[[Array, Array, Array, Array], Array]


class Outcomes(NamedTuple):
    """A grid over the functions, and the mean and variance `[N, S]` of `y` at each of its nodes."""

    weights: Array
    # `[N, S, J]`.
    F: Array
    mean: Array
    variance: Array

    @classmethod
    def on_grid(cls, likelihood: Likelihood, X: Array, mean: Array, var: Array) -> "Outcomes":
        count = mean.shape[1]
        grid = quadrature(count, policy.INTERVAL_NODES[count > 1])
        nodes, weights = np.asarray(grid.Z), np.ravel(grid.dZ)
        kept = weights > 1e-6
        F = mean[:, None] + np.sqrt(var)[:, None] * nodes[kept]
        cells = np.repeat(X, kept.sum(), 0), F.reshape(-1, count)
        moments = likelihood.conditional_mean(*cells), likelihood.conditional_variance(*cells)
        shares = weights[kept] / weights[kept].sum()
        return cls(shares, F, *(np.reshape(moment, F.shape[:2]) for moment in moments))


def _on_line(score: Array, middle: Array, width: Array) -> Array:
    return middle + score * width


def on_positive(score: Array, middle: Array, width: Array) -> Array:
    return middle * np.exp(score * np.log1p(width / middle))


def _on_fractions(score: Array, middle: Array, width: Array) -> Array:
    return special.expit(special.logit(middle) + score * width / (middle * (1 - middle)))


# From a standard score, a middle and a width to a value within the support.
FROM_SCORE: dict[Support, Callable[[Array, Array, Array], Array]] = {
    "real": _on_line,
    "non-negative": on_positive,
    "positive": on_positive,
    "fractions": _on_fractions,
}


def normal_quantiles(mean: Array, var: Array, tails: Array) -> Array:
    return mean[:, None] + special.ndtri(tails) * np.sqrt(var)[:, None]


@np.errstate(all="ignore")
def by_cdf(cdf: Cdf, support: Support, X: Array, outcomes: Outcomes, tails: Array) -> Array:
    """`[N, tails]`, by finding where the mixture's own CDF crosses each."""
    from scipy.optimize.elementwise import bracket_root, find_root

    weights, _, mean, variance = outcomes
    middle, rows = mean @ weights, np.arange(len(X))

    def below(y: Array, row: Array) -> Array:
        return cdf(X[row], y[..., None], mean[row], variance[row]) @ weights

    if support == "counts":
        sd = np.sqrt((variance + (mean - middle[:, None]) ** 2) @ weights)
        return np.stack([_least_count(below, middle, sd, tail) for tail in tails], 1)
    width = np.sqrt(variance) @ weights + np.abs(mean - middle[:, None]) @ weights

    def excess(score: Array, row: Array, tail: float) -> Array:
        return below(FROM_SCORE[support](score, middle[row], width[row]), row) - tail

    quantiles = []
    for tail, guess in zip(tails, special.ndtri(tails)):
        bracket = bracket_root(excess, guess - 0.5, guess + 0.5, args=(rows, tail)).bracket
        score = find_root(excess, bracket, args=(rows, tail), tolerances={"xatol": 1e-5}).x
        quantiles.append(FROM_SCORE[support](score, middle, width))
    return np.stack(quantiles, 1)


def _least_count(
    below: Callable[[Array, Array], Array], mean: Array, sd: Array, tail: float
) -> Array:
    """The least count whose CDF reaches `tail`, by bisection between Cantelli's bounds."""
    odds = np.sqrt(tail / (1 - tail))
    low, high = np.maximum(np.floor(mean - sd / odds), 0) - 1, np.ceil(mean + sd * odds)
    while (rows := np.flatnonzero(high - low > 1 + 1e-9 * high)).size:
        middle = np.ceil(np.sqrt(low[rows] + 2) * np.sqrt(high[rows] + 2)) - 2
        middle = np.clip(middle, low[rows] + 1, high[rows] - 1)
        reached = below(middle, rows) >= tail
        high[rows[reached]], low[rows[~reached]] = middle[reached], middle[~reached]
    return high


def gamma_cdf(y: Array, mean: Array, variance: Array) -> Array:
    return special.gammainc(mean * mean / variance, y * mean / variance)


def beta_cdf(y: Array, mean: Array, variance: Array) -> Array:
    mean = np.clip(mean, 1e-12, 1 - 1e-12)
    precision = np.clip(mean * (1 - mean) / variance - 1, 1e-12, 1e12)
    return special.betainc(mean * precision, (1 - mean) * precision, y)
