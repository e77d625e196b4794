"""Which rows a reader could tell from the crowd, and which points would lead to them.

All of it works on stacks `[K, n, D]` of parts, since most parts are too small to repay a call each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from .. import policy
from ..aliases import Array
from ..data.inputs import spread
from ..numerics.linalg import T

# Distances in input sds that differ by less than this are equal, whatever units they came in.
_TIE = 1e-6


@cache
def _slant(columns: int) -> Array:
    return np.random.default_rng(0).uniform(1, 2, columns)


def shadows(X: Array, *points: Array) -> list[Array]:
    """Each of `points` along a line on which only equal rows of `X` meet. A column spans 1 to 2."""
    extent = np.ptp(np.ascontiguousarray(T(X)), axis=-1)[..., None]
    direction = _slant(X.shape[-1])[:, None] / np.where(extent > 0, extent, np.inf)
    # Not a matrix product, whose rounding depends on a row's place.
    moved = (np.subtract(T(group), T(X[..., :1, :]), order="C") for group in points)
    return [np.multiply(group, direction, out=group).sum(-2) for group in moved]


def _level_counts(ordered: Array) -> Array:
    return 1 + np.count_nonzero(ordered[..., 1:] > ordered[..., :-1], -1)


@dataclass(frozen=True, eq=False)
class Repeats:
    """For each row of a part, the first row that equals it and the number that do."""

    first: Array
    count: Array
    # Whether the rows take half of all combinations of their columns' values, as one input always
    # does. Any guess then hits a row, so a hit tells a reader nothing.
    on_grid: bool

    @classmethod
    def of(cls, X: Array) -> "Repeats":
        return cls.each(X[None])[0]

    @classmethod
    def each(cls, X: Array) -> list["Repeats"]:
        (line,), rows = shadows(X, X), np.arange(X.shape[1])
        distinct = _level_counts(np.sort(line))
        on_grid = np.ones(len(X), bool)
        if X.shape[2] > 1:
            on_grid = np.log(_level_counts(np.sort(T(X)))).sum(1) <= np.log(2 * distinct) + 1e-9
        first, count = np.tile(rows, (len(X), 1)), np.ones(line.shape, int)
        if (repeated := np.flatnonzero(distinct < len(rows))).size:
            order = np.argsort(line[repeated], kind="stable")
            starts = np.diff(np.take_along_axis(line[repeated], order, 1), prepend=-np.inf) > 0
            runs = np.cumsum(starts).reshape(order.shape) - 1
            first[repeated[:, None], order] = order[starts][runs]
            count[repeated[:, None], order] = np.bincount(runs.ravel())[runs]
        return list(map(cls, first, count, on_grid.tolist()))

    @cached_property
    def distinct(self) -> Array:
        return np.flatnonzero(self.first == np.arange(len(self.first)))

    @property
    def groups(self) -> Array:
        """A label for each row. Fewer than five equal rows may be one person, and share one."""
        return np.where(self.count < policy.LEAST_ROWS, self.first, np.arange(len(self.first)))


def usual_range(X: Array) -> tuple[Array, Array]:
    """Each column's limits `[..., 1, D]`, without far values that fewer than five rows have."""
    ordered = np.sort(np.ascontiguousarray(T(X)))
    if X.shape[-2] < 2 * policy.LEAST_ROWS:
        return T(ordered[..., :1]), T(ordered[..., -1:])
    ends = np.stack(
        [ordered[..., : policy.LEAST_ROWS], ordered[..., : -policy.LEAST_ROWS - 1 : -1]]
    )
    gaps, rest = np.abs(np.diff(ends)), np.abs(ends[..., 1:] - ends[::-1, ..., :1])
    far = gaps > policy.FAR_RANGES * rest
    # Beside a constant rest any gap is infinite, but in a small part a few rows are no rarity.
    far[..., 1:] &= rest[..., 1:] > 0
    far |= gaps > (policy.FAR_SDS + _TIE) * spread(T(ordered))[..., None]
    beyond = (far * np.arange(1, policy.LEAST_ROWS)).max(-1, keepdims=True)
    low, high = T(np.take_along_axis(ends, beyond, -1))
    return low, high


def in_sds(X: Array, *points: Array) -> list[Array]:
    """Each of `points` in sds of the rows `X` from their mean, and 0 in a constant column."""
    by_column = T(np.ascontiguousarray(T(X)))  # NumPy reduces a long last axis much faster
    centre, sd = by_column.mean(-2, keepdims=True), spread(by_column)[..., None, :]
    return [(group - centre) / np.where(sd > 0, sd, np.inf) for group in points]


def linear_leverage(X: Array) -> Array:
    """Each row's share in its own fitted value, in a linear model."""
    (rows,) = in_sds(X, X)
    inverse = np.linalg.inv(T(rows) @ rows + 1e-6 * np.eye(X.shape[-1]))
    return 1 / X.shape[-2] + np.einsum("...nd,...nd->...n", rows @ inverse, rows)


def five_nearest(points: Array, rows: Array, usable: Array) -> tuple[Array, Array]:
    """The distances to the five nearest `usable [K, n]` rows, in order, and those: `[K, M, 5]`."""
    # Of rows that are equally near the first is taken, so that rounding errors do not choose.
    base = 0.5 * np.einsum("knd,knd->kn", rows, rows) + np.linspace(0, _TIE, rows.shape[1])
    base = np.where(usable, base, np.inf)[:, None]
    step = max(policy.BATCH_ENTRIES // usable.size, 1)
    chunks = []
    for start in range(0, points.shape[1], step):
        gaps = -points[:, start : start + step] @ T(rows)
        gaps += base
        chosen = np.empty((*gaps.shape[:2], policy.LEAST_ROWS), int)
        for k in range(policy.LEAST_ROWS):
            chosen[..., k] = gaps.argmin(2)
            np.put_along_axis(gaps, chosen[..., k, None], np.inf, 2)
        chunks.append(chosen)
    nearest = np.concatenate(chunks, 1)
    return np.linalg.norm(gathered(rows, nearest) - points[:, :, None], axis=3), nearest


def gathered(rows: Array, chosen: Array) -> Array:
    """Each part's `rows [K, n, ...]` at its own `chosen [K, M, 5]`."""
    return rows[np.arange(len(rows))[:, None, None], chosen]


class Reader:
    """Guesses rows from points: as they are, or rounded to the values that each column takes."""

    def __init__(self, X: Array, repeats: Sequence[Repeats]) -> None:
        self.X, (self.rows,) = X, in_sds(X, X)
        self.distinct = np.stack([part.first for part in repeats]) == np.arange(X.shape[1])
        self.rare = np.stack([part.count for part in repeats]) < policy.LEAST_ROWS
        self.levels = np.sort(np.ascontiguousarray(T(self.rows)))
        counts = _level_counts(self.levels)
        # Values that never recur are on no scale that a reader could round to.
        self.rounds = ((counts > 1) & (counts < self.distinct.sum(1, keepdims=True))).any(1)
        self.near_share = np.minimum(
            policy.HIT_CHANCE ** (1 / np.sum(counts > 1, 1)), policy.HIT_SHARE
        )

    @classmethod
    def of(cls, X: Array, repeats: Repeats | None = None) -> "Reader | None":
        """For one part, or None if guessing would tell nothing."""
        if X.shape[1] == 1 or (repeats := repeats or Repeats.of(X)).on_grid:
            return None
        return cls(X[None], [repeats])

    def hits(self, points: Array) -> Array:
        """Which `points [K, M, D]` lead to a row that fewer than five rows share."""
        (points,) = in_sds(self.X, points)
        gaps, nearest = five_nearest(points, self.rows, self.distinct)
        guessed = np.zeros(nearest.shape, bool)
        if self.rounds.any():
            # A row that rounding gives is as near as any in every column, so among the nearest.
            offsets = np.abs(gathered(self.rows, nearest) - points[:, :, None])
            guessed = (offsets <= self._to_a_level(points)[:, :, None] + _TIE).all(3)
            guessed &= self.rounds[:, None, None]
        guessed[..., 0] |= gaps[..., 0] < self.near_share[:, None] * gaps[..., -1]
        return (guessed & gathered(self.rare, nearest)).any(2)

    def _to_a_level(self, points: Array) -> Array:
        """How far each cell of `points` is from a value that its column takes."""
        K, D, n = self.levels.shape
        # No row is √n sds out, so columns that are shifted apart by more can be searched as one.
        column, reach = np.arange(K * D).reshape(K, D, 1), np.sqrt(n)
        cells = np.clip(T(points), -reach, reach) + 3 * reach * column
        above = np.searchsorted((self.levels + 3 * reach * column).ravel(), cells) - n * column
        sides = (
            np.take_along_axis(self.levels, np.clip(i, 0, n - 1), 2) for i in (above - 1, above)
        )
        return T(np.minimum(*(np.abs(side - T(points)) for side in sides)))

    def surroundings(self, points: Array) -> tuple[Array, Array]:
        """The mean and the sd of the five distinct rows that are nearest to each point."""
        (points,) = in_sds(self.X, points)
        rows = gathered(self.X, five_nearest(points, self.rows, self.distinct)[1])
        return rows[:, :, 0] + (rows - rows[:, :, :1]).mean(2), spread(rows)

    def telling_hits(self, points: Array) -> int:
        """One part's number of hits, if it is well above that of decoys near the same points."""
        if (hits := np.count_nonzero(self.hits(points[None]))) <= 2:
            return 0
        draws = np.random.default_rng(0).normal(size=(policy.DECOYS, *points.shape))
        decoys = points + 2 * self.surroundings(points[None])[1] * draws
        # Points seek out the rows, so even harmless ones hit about twice as often as decoys.
        chance = 2 * np.count_nonzero(self.hits(np.concatenate(decoys)[None])) / policy.DECOYS
        return int(hits) if hits > chance + 3 * np.sqrt(chance) + 2 else 0
