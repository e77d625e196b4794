"""Make a default module pass the disclosure guard, at the least cost in evidence."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist

from ..data import Dataset
from ..inputs import Array, spread
from ..modules.disclosure import LEAST_ROWS, MOST_LEVERAGE
from .placement import move_off_rows, standardise
from .recipe import fewest_observed

# Rounds of dropping inducing points, before the rows that still stand out are withheld.
_DROP_ROUNDS = 4
# The limit for a row whose nearest neighbour is this many input sds away. Below 0 means "withhold".
_APART = ((1.0, 0.4), (4.0, -1.0))
# How many of the outermost rows are looked at.
_PROBES = 8


def leverage_limits(X: Array) -> Array:
    """The most leverage that each row may have: less than the guard allows, if it lies apart.

    A row's own input is easy to guess when it is an outlier, and the prediction there gives back
    its leverage's share of its target. A row that is very far off also shapes the hyperparameters.
    """
    limits = np.full(len(X), MOST_LEVERAGE)
    points = standardise(X, X.mean(0), spread(X))
    radii = np.einsum("nd,nd->n", points, points)
    if len(X) < 2 * LEAST_ROWS or radii.max() < 4:
        return limits
    outer = np.argsort(radii)[-_PROBES:]
    probes = np.concatenate([outer, np.linspace(0, len(X) - 1, _PROBES).astype(int)])
    gaps = np.sqrt(
        [np.partition(radii - 2 * points @ points[n], 1)[1] + radii[n] + 1e-9 for n in probes]
    )
    gaps, usual = gaps[: len(outer)], np.median(gaps[len(outer) :])
    for least, limit in _APART:
        limits[outer[gaps > max(least, 8 * usual)]] = limit
    return limits


def protect(
    Z: Array,
    data: Dataset,
    leverage: Array,
    unit: Array,
    leverage_of: Callable[[Array, Dataset], Array],
) -> tuple[Array, Dataset]:
    """Inducing points and rows among which no row is past its limit of leverage.

    :param unit: the scale of each input column, to measure nearness in.
    """
    limits, rounds = leverage_limits(data.X), 0
    while (exposed := leverage > limits).any() and not exposed.all():
        rounds += 1
        if rounds % (_DROP_ROUNDS + 1) and len(Z) > 1 and limits.min() > 0:
            rows, points = (standardise(p, Z[0], unit) for p in (data.X[exposed], Z))
            order = np.argsort(cdist(rows, points), 1, kind="stable")
            # At first the second nearest goes: the nearest is then shared with more rows, and
            # still spans the edge of the data. That cannot help a row that lies apart.
            own = rounds > _DROP_ROUNDS // 2
            dropped = np.where(own | (limits[exposed] < MOST_LEVERAGE), order[:, 0], order[:, 1])
            Z = np.delete(Z, np.unique(dropped)[: len(Z) // 2], 0)
        else:
            kept = limits > 0 if limits.min() < 0 else ~exposed
            data, limits = data.take(kept), limits[kept]
            Z = Z[: max(fewest_observed(data) // LEAST_ROWS, 1)]
            Z = move_off_rows(Z, data.X, 0)[0]
        leverage = leverage_of(Z, data)
    return Z, data
