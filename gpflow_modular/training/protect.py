"""Make a default module pass the disclosure guard, at the least cost in evidence."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from ..data import Dataset
from ..engine.linalg import T
from ..inputs import Array
from ..modules.disclosure import MOST_LEVERAGE, by_group, far_groups, row_groups
from ..modules.standouts import LEAST_ROWS, Repeats, in_sds, linear_leverage, usual_range
from .placement import move_off_rows, standardise
from .recipe import fewest_observed

# Rounds of dropping inducing points, before the rows that still stand out are withheld.
_DROP_ROUNDS = 4
# The limit for rows that lie apart: an input sd from the rest, and this many of the usual gaps.
_APART_LEVERAGE, _APART_GAPS = 0.4, 8
# How many of the outermost rows are looked at.
_PROBES = 8
# A row with this much leverage in a linear model has a direction of the inputs to itself.
_OWN_DIRECTION = 0.98
# The share of a part's rows, beyond two, that may be withheld for their far values.
_MOST_WITHHELD = 0.05


def need_screening(X: Array) -> Array:
    """A quick first look at a stack of parts: False where `screen` would change nothing."""
    low, high = usual_range(X)
    return ((low > X) | (high < X)).any((1, 2)) | _in_own_direction(X).any(1)


def _in_own_direction(X: Array) -> Array:
    if not 1 < X.shape[-1] <= X.shape[-2] / LEAST_ROWS:
        return np.zeros(X.shape[:-1], bool)
    return linear_leverage(X) > _OWN_DIRECTION


def screen(data: Dataset, whole: Sequence[int] = ()) -> tuple[Dataset, int]:
    """The rows without those that their inputs single out, and how many were blunted instead.

    This comes before the fit, since such a row would shape the hyperparameters too. Where they
    are many, as with a category of many rare levels, the rows stay and the far values go.

    :param whole: columns that name a task, where no other value can stand in.
    """
    # The far rows of any one column can always be spared.
    largest = max(map(len, far_groups(data.X)), default=0)
    budget, blunted = max(2 + _MOST_WITHHELD * len(data.X), largest), np.zeros(len(data.X), bool)
    while True:
        X, (low, high) = data.X, usual_range(data.X)
        beyond = (low > X) | (high < X)
        if (far := beyond.any(1)).sum() > budget:
            far, blunted = beyond[:, whole].any(1), blunted | far
            data = replace(data, X=np.where(far[:, None], X, np.clip(X, low, high)))
        elif not far.any() and budget > 0:
            far = _in_own_direction(X)
        if not (far.any() or beyond.any()):
            return data, int(blunted.sum())
        data, blunted, budget = data.take(~far), blunted[~far], max(budget - far.sum(), 0)


def _apart(X: Array, first: Array) -> Iterator[tuple[int, Array, float]]:
    """Up to four rows that lie apart in a stack: their part, them, and their gap over the least.

    :param first: for each row, the first that equals it.
    """
    (rows,), (K, n, _) = in_sds(X, X), X.shape
    if n < 2 * LEAST_ROWS:
        return
    radii = np.einsum("knd,knd->kn", rows, rows)
    outer = np.argpartition(np.round(radii, 6) * (first == np.arange(n)), -_PROBES, 1)[:, -_PROBES:]
    probes = np.hstack([outer, np.tile(np.linspace(0, n - 1, _PROBES).astype(int), (K, 1))])
    part = np.arange(K)[:, None]
    squares = radii[part, probes, None] - 2 * rows[part, probes] @ T(rows) + radii[:, None]
    apart, among = np.split(np.where(squares > 1e-9, squares, 0), 2, 1)
    usual = np.median(np.sqrt(np.where(among > 0, among, np.inf).min(2)), 1)
    nearest = np.sort(np.partition(apart, LEAST_ROWS, 2)[..., :LEAST_ROWS])
    gaps = np.sqrt(nearest) / np.maximum(_APART_GAPS * usual, 1)[:, None, None]
    # A group is much closer together than it is to the next row.
    found = (gaps[..., 1:] > 1) & (gaps[..., 1:] > 4 * gaps[..., :-1])
    for k, row, size in np.argwhere(found & (radii.max(1) >= 4)[:, None, None]):
        yield k, apart[k, row] <= nearest[k, row, size], gaps[k, row, size + 1]


def may_be_exposed(X: Array, repeats: Sequence[Repeats], leverage: Array) -> Array:
    """A quick first look at a stack of parts: False where `protect` would change nothing."""
    first, count = (np.stack(own) for own in zip(*((r.first, r.count) for r in repeats)))
    exposed = np.max(leverage * np.minimum(count, LEAST_ROWS - 1), 1) > MOST_LEVERAGE
    if (LEAST_ROWS - 1) * leverage.max() > _APART_LEVERAGE:
        for k, members, _ in _apart(X, first):
            exposed[k] |= leverage[k, members].sum() > _APART_LEVERAGE
    return exposed


def _exposure(data: Dataset) -> tuple[Array, Array]:
    """Each row's group, and the most leverage that the group may have.

    That is less than the guard allows for rows that lie apart. Their input is easy to guess, and
    the prediction there gives back their leverage's share of their target.
    """
    groups, limits = row_groups(data), np.full(len(data.X), MOST_LEVERAGE)
    for _, members, gap in _apart(data.X[None], Repeats.of(data.X).first[None]):
        # The mean of several replicates says less of each, so they must lie further off.
        if gap > len(np.unique(groups[members])):
            groups[members], limits[members] = groups[members][0], _APART_LEVERAGE
    return groups, limits


def protect(
    Z: Array,
    data: Dataset,
    leverage: Array,
    unit: Array,
    whole: Sequence[int],
    leverage_of: Callable[[Array, Dataset], Array],
) -> tuple[Array, Dataset]:
    """Inducing points and rows among which no row is past its limit of leverage.

    :param unit: the scale of each input column, to measure nearness in.
    :param whole: the columns of `Z` that must stay whole numbers.
    """
    (groups, limits), rounds = _exposure(data), 0
    while (exposed := by_group(groups, leverage) > limits).any() and not exposed.all():
        rounds += 1
        if rounds % (_DROP_ROUNDS + 1) and len(Z) > 1:
            rows, points = (standardise(p, Z[0], unit) for p in (data.X[exposed], Z))
            order = np.argsort(cdist(rows, points), 1, kind="stable")
            # At first the second nearest goes: the nearest is then shared with more rows, and
            # still spans the edge of the data. That cannot help a row that lies apart.
            own = rounds > _DROP_ROUNDS // 2
            dropped = np.where(own | (limits[exposed] < MOST_LEVERAGE), order[:, 0], order[:, 1])
            Z = np.delete(Z, np.unique(dropped)[: len(Z) // 2], 0)
        else:
            data, groups, limits = data.take(~exposed), groups[~exposed], limits[~exposed]
            Z = Z[: max(fewest_observed(data) // LEAST_ROWS, 1)]
            Z = move_off_rows(Z, data.X, 0, whole)[0]
        leverage = leverage_of(Z, data)
    return Z, data
