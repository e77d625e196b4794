"""Make a default module pass the disclosure guard, at the least cost in evidence."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from .. import policy
from ..aliases import Array
from ..data.dataset import Dataset, fewest_observed
from ..data.inputs import standardise
from ..numerics.linalg import T
from .guard import by_group, exposing, far_and_read, far_groups, row_groups
from .standouts import Reader, Repeats, in_sds, linear_leverage, usual_range


def need_screening(X: Array) -> Array:
    """A quick first look at a stack of parts: False where `screen` would change nothing."""
    low, high = usual_range(X)
    return ((low > X) | (high < X)).any((1, 2)) | _in_own_direction(X).any(1)


def _in_own_direction(X: Array) -> Array:
    if not 1 < X.shape[-1] <= X.shape[-2] / policy.LEAST_ROWS:
        return np.zeros(X.shape[:-1], bool)
    return linear_leverage(X) > policy.OWN_DIRECTION


def screen(data: Dataset, whole: Sequence[int] = ()) -> tuple[Dataset, int]:
    """The rows without those that their inputs single out, and how many were blunted instead.

    This comes before the fit, since such a row would shape the hyperparameters too. Where they
    are many, as with a category of many rare levels, the rows stay and the far values go.

    :param whole: columns that name a task, where no other value can stand in.
    """
    # The far rows of any one column can always be spared.
    largest = max(map(len, far_groups(data.X)), default=0)
    budget = max(2 + policy.MOST_WITHHELD * len(data.X), largest)
    blunted = np.zeros(len(data.X), bool)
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
    if n < 2 * policy.LEAST_ROWS:
        return
    radii = np.einsum("knd,knd->kn", rows, rows)
    outer = np.argpartition(np.round(radii, 6) * (first == np.arange(n)), -policy.APART_PROBES, 1)[
        :, -policy.APART_PROBES :
    ]
    probes = np.hstack(
        [outer, np.tile(np.linspace(0, n - 1, policy.APART_PROBES).astype(int), (K, 1))]
    )
    part = np.arange(K)[:, None]
    squares = radii[part, probes, None] - 2 * rows[part, probes] @ T(rows) + radii[:, None]
    apart, among = np.split(np.where(squares > 1e-9, squares, 0), 2, 1)
    usual = np.median(np.sqrt(np.where(among > 0, among, np.inf).min(2)), 1)
    nearest = np.sort(np.partition(apart, policy.LEAST_ROWS, 2)[..., : policy.LEAST_ROWS])
    gaps = np.sqrt(nearest) / np.maximum(policy.APART_GAPS * usual, 1)[:, None, None]
    # A group is much closer together than it is to the next row.
    isolated = (gaps[..., 1:] > 1) & (gaps[..., 1:] > 4 * gaps[..., :-1])
    for k, row, size in np.argwhere(isolated & (radii.max(1) >= 4)[:, None, None]):
        yield k, apart[k, row] <= nearest[k, row, size], gaps[k, row, size + 1]


def may_be_exposed(X: Array, repeats: Sequence[Repeats], leverage: Array) -> Array:
    """A quick first look at a stack of parts: False where `protect` would change nothing."""
    first, count = (np.stack(field) for field in zip(*((r.first, r.count) for r in repeats)))
    exposed = np.max(leverage * np.minimum(count, policy.LEAST_ROWS - 1), 1) > policy.MOST_LEVERAGE
    if (policy.LEAST_ROWS - 1) * leverage.max() > policy.APART_LEVERAGE:
        for k, members, _ in _apart(X, first):
            exposed[k] |= leverage[k, members].sum() > policy.APART_LEVERAGE
    return exposed


def _exposure(data: Dataset) -> tuple[Array, Array]:
    """Each row's group, and the most leverage that the group may have.

    That is less than the guard allows for rows that lie apart. Their input is easy to guess, and
    the prediction there gives back their leverage's share of their target.
    """
    groups, limits = row_groups(data), np.full(len(data.X), policy.MOST_LEVERAGE)
    for _, members, gap in _apart(data.X[None], Repeats.of(data.X).first[None]):
        # The mean of several replicates says less of each, so they must lie further off.
        if gap > len(np.unique(groups[members])):
            groups[members], limits[members] = groups[members][0], policy.APART_LEVERAGE
    return groups, limits


def protect(
    Z: Array,
    data: Dataset,
    leverage: Array,
    unit: Array,
    whole: Sequence[int],
    leverage_of: Callable[[Array, Dataset], Array],
    last: bool,
) -> tuple[Array, Dataset]:
    """Inducing points and rows among which no row is past its limit of leverage.

    :param unit: the scale of each input column, to measure nearness in.
    :param whole: the columns of `Z` that must stay whole numbers.
    :param last: whether the rows that are left will not be screened again.
    """
    (groups, limits), rounds = _exposure(data), 0

    def past_limits() -> Array:
        far = far_groups(data.X) if last else []
        return (by_group(groups, leverage) > limits) | far_and_read(far, leverage)

    while (exposed := past_limits()).any() and not exposed.all():
        rounds += 1
        if rounds % (policy.DROP_ROUNDS + 1) and len(Z) > 1:
            rows, points = (standardise(p, Z[0], unit) for p in (data.X[exposed], Z))
            order = np.argsort(cdist(rows, points), 1, kind="stable")
            # At first the second nearest goes: the nearest is then shared with more rows, and
            # still spans the edge of the data. That cannot help a row that lies apart.
            late = rounds > policy.DROP_ROUNDS // 2
            dropped = np.where(
                late | (limits[exposed] < policy.MOST_LEVERAGE), order[:, 0], order[:, 1]
            )
            Z = np.delete(Z, np.unique(dropped)[: len(Z) // 2], 0)
        else:
            data, groups, limits = data.take(~exposed), groups[~exposed], limits[~exposed]
            Z = Z[: max(fewest_observed(data) // policy.LEAST_ROWS, 1)]
            Z = move_off_rows(Z, data.X, 0, whole)[0]
        leverage = leverage_of(Z, data)
    return Z, data


def move_off_rows(
    Z: Array, X: Array, seed: int, whole: Sequence[int] = (), repeats: Repeats | None = None
) -> tuple[Array, bool]:
    """`Z`, moved wherever it would lead a reader to a row, and whether that cleared all of it.

    :param whole: columns that stay as they are.
    """
    reader = Reader.of(X, repeats)

    def telling(points: Array) -> Array:
        """2 for a point on a row, and 1 for one that only leads to it."""
        return np.maximum(2 * exposing(points, X), reader.hits(points[None])[0] if reader else 0)

    if not (bad := np.flatnonzero(left := telling(Z))).size:
        return Z, True
    random, Z, free = np.random.default_rng(seed), Z.copy(), ~np.isin(range(X.shape[1]), whole)
    nudge = np.broadcast_to(np.ptp(X, axis=0) * 0.05 / len(Z), Z.shape).copy()
    if reader:
        (blends,), (nudge[bad],) = reader.surroundings(Z[None, bad])
        Z[bad] = np.where(free, blends, Z[bad])
    # Each column's draws go with its values, so that the order of the columns does not matter.
    turn = np.argsort(np.argsort(np.arange(len(X)) @ in_sds(X, X)[0]))
    for attempt in range(20):
        # Dense rows leave few gaps, so each look at them tries many nudges, the smallest first.
        sizes = np.linspace(0 if reader else 1, 1 + min(attempt, 1), 16)[:, None, None]
        tries = (
            Z[bad] + free * nudge[bad] * sizes * random.normal(size=(16, *Z[bad].shape))[..., turn]
        )
        faults = telling(np.concatenate(tries)).reshape(16, -1)
        Z[bad], left[bad] = tries[faults.argmin(0), np.arange(len(bad))], faults.min(0)
        # Where every nudge rounds to some row, the rows are so dense that this tells nothing.
        if not (bad := np.flatnonzero(left > min(attempt, 1))).size:
            break
    return Z, not left.any()
