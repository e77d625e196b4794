"""How uncertain a likelihood's mean is, or its classes' probabilities."""

from collections.abc import Callable

import numpy as np
from gpflow.likelihoods import Likelihood
from numpy.typing import ArrayLike
from scipy import special
from scipy.stats import qmc

from .. import policy
from ..aliases import Array
from .quantiles import Outcomes
from .stock import family_of

_ROWS_AT_ONCE = 128


def spread_of_mean(
    likelihood: Likelihood, X: Array, mean: Array, var: Array, tails: Array
) -> tuple[Array, Array]:
    """The sd `[N]` and the quantiles `[N, tails]` of `E[y | f]`."""
    outcomes = Outcomes.on_grid(likelihood, X, mean, var)
    gaps = outcomes.mean - (outcomes.mean @ outcomes.weights)[:, None]
    ends = _quantiles(likelihood.conditional_mean, X, mean, var, tails)
    return np.sqrt(gaps**2 @ outcomes.weights), ends[:, 0]


def probability_quantiles(
    likelihood: Likelihood, X: Array, mean: Array, var: Array, tails: Array
) -> Array:
    """Those of each class's probability, `[N, classes, tails]`."""

    def probabilities(X: Array, F: Array) -> Array:
        codes = family_of(likelihood).codes.values()
        p = np.exp([likelihood.log_prob(X, F, np.full((len(X), 1), code)) for code in codes])
        return (p / p.sum(0)).T

    return _quantiles(probabilities, X, mean, var, tails)


def _quantiles(
    function: Callable[[Array, Array], ArrayLike], X: Array, mean: Array, var: Array, tails: Array
) -> Array:
    """`[N, columns, tails]` of a function of the rows and their functions.

    They are exact where a column only rises, or only falls, with the first function alone, and
    else come from evenly spread draws.
    """
    count = mean.shape[1]

    def at(scores: Array, rows: Array) -> Array:
        F = mean[rows, None] + np.sqrt(var[rows, None]) * scores
        values = function(np.repeat(X[rows], len(scores), 0), F.reshape(-1, count))
        return np.reshape(values, (*F.shape[:2], -1)).swapaxes(1, 2)

    first, others = np.eye(count)[:1], np.eye(count)[1:]
    line = np.concatenate([special.ndtri(tails), np.linspace(-4, 4, 9)])[:, None] * first
    probed = at(np.concatenate([line, others]), np.arange(len(X)))
    ends, along, across = np.split(probed, [len(tails), len(line)], 2)
    steps = np.diff(along)
    exact = ((steps >= 0).all(2) | (steps <= 0).all(2)) & np.isclose(
        across, along[..., 4:5], 1e-12, 0
    ).all(2)
    ends, rows = np.sort(ends), np.flatnonzero(~exact.all(1))
    for some in np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)) if len(rows) else ():
        draws = special.ndtri(qmc.Sobol(count, seed=0).random(policy.INTERVAL_DRAWS))
        drawn = np.moveaxis(np.quantile(at(draws, some), tails, 2), 0, 2)
        ends[some] = np.where(exact[some, :, None], ends[some], drawn)
    return ends
