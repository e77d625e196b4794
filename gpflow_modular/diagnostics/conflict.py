"""Normal scores for how far each site is from what the others predict of it."""

from collections.abc import Callable

import numpy as np
from scipy import special

from .. import policy
from ..aliases import Array
from ..numerics.linalg import T, diagonal

# Scores are kept above the tail that a float can tell from 1.
_NEAR_ONE = 1 - 1e-15


def threshold(count: int) -> float:
    return -special.ndtri(policy.FALSE_ALARMS / count)


def blamed(conflict: Array, against: Callable[[Array], Array]) -> Array:
    """One bad site makes its honest neighbours look wrong, so the worst are set aside in turn.

    :param against: each site's conflict with those that a mask keeps.
    """
    kept, rivals = np.ones(len(conflict), bool), np.full(len(conflict), -np.inf)
    limit = threshold(len(conflict))
    for _ in range(min(policy.MOST_SET_ASIDE, (len(conflict) - 1) // 2)):
        before, worst = conflict, np.argmax(np.where(kept, conflict, -np.inf))
        kept[worst] = False
        if (conflict := against(kept))[worst] <= limit:
            return np.maximum(before, rivals)
        cleared = kept & (before > limit) & (conflict <= limit)
        if cleared.any():
            # If setting aside either of two sites clears the other, both stay under suspicion.
            rival, instead = np.argmax(np.where(cleared, before, -np.inf)), kept.copy()
            instead[[worst, rival]] = True, False
            if against(instead)[worst] <= limit:
                rivals[rival] = before[rival]
    return np.maximum(conflict, rivals)


def against_noise(surprise: Array, covariance: Array, signal: Array) -> Array:
    """For sites that should agree exactly: from residuals `[K, r, 1]` and their covariance."""
    # Directions in which noise outweighs any signal cannot tell, and would dilute those that can.
    strengths, directions = np.linalg.eigh(signal)
    telling = strengths >= np.minimum(strengths[:, -1:], 1)
    directions *= telling[:, None]
    surprise, covariance = T(directions) @ surprise, T(directions) @ covariance @ directions
    diagonal(covariance)[:] += ~telling
    chi2 = np.maximum(np.sum(surprise * np.linalg.solve(covariance, surprise), (1, 2)), 0)
    # Neighbours that disagree are ranked far out in the tail.
    a, x = telling.sum(1) / 2, chi2 / 2
    tail = special.gammaincc(a, x)
    log_tail, far = np.log(np.clip(tail, 1e-300, _NEAR_ONE)), tail < 1e-300
    a, x = a[far], x[far]
    log_tail[far] = a * np.log(x) - x - special.gammaln(a) - np.log(x - a + 1)
    return -special.ndtri_exp(log_tail)


def size_along(surprise: Array, precision: Array, deviation: Array) -> tuple[Array, Array]:
    """How large the residuals are as a deviation of this covariance, and the degrees of freedom.

    The size is 1 on average if the residuals have the given `precision`.
    """
    pulled, weighed = precision @ surprise, precision @ deviation
    expected = diagonal(weighed).sum(1) + 1e-150
    size = np.sum(pulled * (deviation @ pulled), (1, 2)) / expected
    return size, np.maximum(expected**2 / (np.sum(weighed * T(weighed), (1, 2)) + 1e-300), 1)


def against_gains(gain: Array, error: Array, kept: Array) -> Array:
    """Whether a site shows the others' shape at another size or sign, as one in other units does.

    :param gain: the factor on that shape that suits the site best, and its standard `error`.
    """
    usual = np.median(gain[kept])
    if not np.median(np.abs(gain[kept] - usual)) < usual / 2:  # the sites share no shape
        return np.full(len(gain), -np.inf)
    return _outlying(gain / usual, error / usual, policy.ORDINARY_GAIN, kept)


def against_scales(variance: Array, rows: Array, kept: Array) -> Array:
    """Whether a site's targets vary on another scale than the others'. 0 stands for unknown."""
    known = (variance > 0) & (rows > 2)
    if not (kept & known).any():
        return np.full(len(rows), -np.inf)
    log_sd = np.log(np.where(known, variance, 1)) / 2
    scores = _outlying(log_sd, 3 / np.maximum(rows - 2, 1), policy.ORDINARY_LOG_SD, kept & known)
    return np.where(known, scores, -np.inf)


def _outlying(values: Array, error: Array, ordinary: float, kept: Array) -> Array:
    """Against the spread of the others that are kept, and an `ordinary` one on top."""
    gaps = values - np.median(values[kept])
    excess = np.maximum(gaps**2 - error**2, 0) * kept
    others = (excess.sum() - excess) / np.maximum(kept.sum() - kept, 1)
    score = np.abs(gaps) / np.sqrt(error**2 + others + ordinary**2)
    return -special.ndtri_exp(np.minimum(np.log(2) + special.log_ndtr(-score), -1e-15))


def against_spread(sizes: Array, freedom: Array, kept: Array) -> Array:
    """For sites that differ anyway: whether any kind of deviation `[kinds, K]` stands out.

    The yardstick is the other sites' own sizes, as a faulty one has inflated the fitted spread.
    """
    squares, counted = sizes * freedom * kept, freedom * kept
    others = counted.sum(1, keepdims=True) - counted
    usual = (squares.sum(1, keepdims=True) - squares + 1e-100) / np.maximum(others, 1e-9)
    # The others were measured against each other, which uses up one of them.
    others = np.maximum(others * (1 - 1 / np.maximum(kept.sum() - kept, 1)), 1e-9)
    tails = special.fdtrc(freedom, others, np.maximum(sizes, 0) / usual)
    scores = -special.ndtri(np.clip(tails, 1e-300, _NEAR_ONE))
    # Where deviations vary in size from one region to the next, so that is ordinary too.
    low, high = np.quantile(scores[:, kept], [0.25, 0.75], axis=1, keepdims=True)
    scores /= np.maximum((high - low) / 1.349, 1)
    log_none = len(sizes) * special.log_ndtr(scores.max(0))
    return -special.ndtri(np.clip(-np.expm1(log_none), 1e-300, _NEAR_ONE))
