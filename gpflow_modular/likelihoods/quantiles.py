"""Quantiles of an observation: of its likelihood's mixture over the uncertain functions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from gpflow.likelihoods import Likelihood
from scipy import special

from .. import policy
from ..aliases import Array
from ..blueprints.build import quadrature
from ..data.targets import Support

Cdf: TypeAlias = Callable[[Array, Array, Array, Array], Array]


class Grid(NamedTuple):
    """Standard scores `[S, J]` and their weights `[S]`, or those of each row."""

    scores: Array
    weights: Array

    @classmethod
    def usual(cls, count: int) -> "Grid":
        grid = quadrature(count, policy.INTERVAL_NODES[count > 1])
        nodes, weights = np.asarray(grid.Z), np.ravel(grid.dZ)
        kept = weights > 1e-6
        return cls(nodes[kept], weights[kept] / weights[kept].sum())

    @classmethod
    def around(cls, centre: Array, width: Array) -> "Grid":
        """Cells of one function, finest at each row's centre. The outer two hold all the rest."""
        steps = np.linspace(-1, 1, 2 * policy.END_CELLS + 1) * np.arcsinh(policy.END_REACH)
        scores = centre[:, None] + width[:, None] * np.sinh(steps)
        weights = np.diff(special.ndtr(scores[:, 2:-1:2]), prepend=0, append=1)
        return cls(scores[:, 1::2, None], weights)


class Outcomes(NamedTuple):
    """A grid over the functions, and the mean and variance `[N, S]` of `y` at each of its nodes."""

    weights: Array
    # `[N, S, J]`.
    F: Array
    mean: Array
    variance: Array

    @classmethod
    def on_grid(
        cls, likelihood: Likelihood, X: Array, mean: Array, var: Array, grid: Grid | None = None
    ) -> "Outcomes":
        count = mean.shape[1]
        scores, weights = grid or Grid.usual(count)
        F = mean[:, None] + np.sqrt(var)[:, None] * scores
        cells = np.repeat(X, F.shape[1], 0), F.reshape(-1, count)
        moments = likelihood.conditional_mean(*cells), likelihood.conditional_variance(*cells)
        return cls(weights, F, *(np.reshape(moment, F.shape[:2]) for moment in moments))

    @property
    def row_weights(self) -> Array:
        return np.broadcast_to(self.weights, self.mean.shape)

    def only(self, rows: Array) -> "Outcomes":
        return Outcomes(self.row_weights[rows], self.F[rows], self.mean[rows], self.variance[rows])


@np.errstate(all="ignore")
def mixture_quantiles(
    solve: Callable[[Array, Outcomes, Array], Array],
    mixture: Callable[[Array, Array, Array, Grid | None], Outcomes],
    X: Array,
    f: Sequence[Array],
    tails: Array,
) -> Array:
    """`[N, tails]`, each solved on a grid that is fine enough for it.

    With little noise the usual grid makes a staircase of the CDF. But then a quantile of `y` is
    near the mean at that quantile of `f`, so a grid need only be fine there.
    """
    mean, var = f
    usual = mixture(X, mean, var, None)
    if mean.shape[1] > 1 or not len(X):
        return solve(X, usual, tails)
    scores = Grid.usual(1).scores[:, 0]
    slopes = np.diff(usual.mean) / np.diff(scores)
    rising, falling = (slopes >= 0).all(1), (slopes <= 0).all(1)
    noise = np.sqrt((usual.variance[:, 1:] + usual.variance[:, :-1]) / 2) / np.abs(slopes)
    centres = np.where(rising, 1, -1)[:, None] * special.ndtri(tails)
    widths = np.take_along_axis(noise, np.searchsorted(scores[1:-1], centres), 1)
    narrow = (rising | falling)[:, None] & (widths < policy.NARROW_NOISE)

    quantiles = np.empty(narrow.shape)
    if (rows := np.flatnonzero(~narrow.all(1))).size:
        quantiles[rows] = solve(X[rows], usual.only(rows), tails)
    for t in np.flatnonzero(narrow.any(0)):
        rows = np.flatnonzero(narrow[:, t])
        grid = Grid.around(centres[rows, t], widths[rows, t])
        fine = mixture(X[rows], mean[rows], var[rows], grid)
        quantiles[rows, t] = solve(X[rows], fine, tails[[t]])[:, 0]
    return quantiles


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

    weights, mean, variance = outcomes.row_weights, outcomes.mean, outcomes.variance
    middle, rows = (mean * weights).sum(1), np.arange(len(X))

    def below(y: Array, row: Array) -> Array:
        return (cdf(X[row], y[..., None], mean[row], variance[row]) * weights[row]).sum(-1)

    if support == "counts":
        sd = np.sqrt(((variance + (mean - middle[:, None]) ** 2) * weights).sum(1))
        return np.stack([_least_count(below, middle, sd, tail) for tail in tails], 1)
    width = ((np.sqrt(variance) + np.abs(mean - middle[:, None])) * weights).sum(1)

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
    """The least count whose CDF reaches `tail`, between Cantelli's bounds.

    The CDF's normal score is nearly linear in the log count, so secants find it in a few calls.
    """
    odds, score = np.sqrt(tail / (1 - tail)), special.ndtri(tail)
    low, high = np.maximum(np.floor(mean - sd / odds), 0) - 1, np.ceil(mean + sd * odds)
    slope = np.sqrt(np.log1p((sd / (mean + 1)) ** 2))
    guess = np.log1p(mean) + slope * (score - slope / 2)
    last_log, last_miss = np.full((2, len(mean)), np.nan)
    calls = 0
    while (rows := np.flatnonzero(high - low > 1 + 1e-9 * high)).size:
        halfway = np.sqrt(low[rows] + 2) * np.sqrt(high[rows] + 2) - 2
        guessing = np.isfinite(guess[rows]) & (calls < policy.COUNT_GUESSES)
        count = np.ceil(np.where(guessing, np.exp(guess[rows]) - 1.5, halfway))
        count = np.clip(count, low[rows] + 1, high[rows] - 1)
        share = below(count, rows)
        reached = share >= tail
        high[rows[reached]], low[rows[~reached]] = count[reached], count[~reached]

        log, miss = np.log(count + 1.5), special.ndtri(share) - score
        secant = (log - last_log[rows]) / (miss - last_miss[rows])
        guess[rows] = log - miss * np.where(secant > 0, secant, slope[rows])
        last_log[rows], last_miss[rows], calls = log, miss, calls + 1
    return high


def gamma_cdf(y: Array, mean: Array, variance: Array) -> Array:
    return special.gammainc(mean * mean / variance, y * mean / variance)


def beta_cdf(y: Array, mean: Array, variance: Array) -> Array:
    mean = np.clip(mean, 1e-12, 1 - 1e-12)
    precision = np.clip(mean * (1 - mean) / variance - 1, 1e-12, 1e12)
    return special.betainc(mean * precision, (1 - mean) * precision, y)
