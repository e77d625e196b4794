"""Split one table into compact regional parts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from .. import policy
from ..aliases import Array, Inputs, Pair
from ..errors import ArgumentError, DataError, check_count
from .cells import as_array
from .columns import Column
from .inputs import learn_columns, spread, standardise
from .tables import Table, as_table, check_alignment


class Regions(dict[str, Pair]):
    """Parts whose borders were read off the rows."""


def partition(data: Pair, *, rows: int | None = None) -> dict[str, Pair]:
    """`(X, y)` as named parts of about equal size, each a box of the inputs, for `fit_modules`.

    :param rows: the most rows of a part.
    """
    check_count("rows", rows)
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ArgumentError(
            f"data must be a pair (X, y), not a {type(data).__name__}. For several outputs, give y "
            "a column for each, with NaN where it was not observed."
        )
    X, y = (as_table(part, what) for part, what in zip(data, "Xy"))
    check_alignment(X, y, "X and y")
    cells, columns = learn_columns(X)
    points = np.where(np.isnan(cells), [_place_of_empty(column) for column in columns.each], cells)
    X, y = _sliceable(X, "X"), _sliceable(y, "y")
    if not len(points) or y.ndim == 0 or len(y) != len(points):
        raise DataError(f"X has {len(points)} rows, and y has shape {list(y.shape)}.")
    count = -(-len(points) // (rows or policy.PART_ROWS))
    categories = [c for c, column in enumerate(columns.each) if column.levels]
    boxes = halved(standardise(points, points.min(0), spread(points)), count, categories)
    digits = len(str(count - 1))
    return Regions(
        (f"region {k:0{digits}}", (X.take(box, axis=0), y.take(box, axis=0)))
        for k, box in enumerate(map(np.sort, boxes))
    )


def _place_of_empty(column: Column) -> float:
    return min(column.codes, default=0) - 1 if column.levels else column.fill or 0.0


def halved(points: Array, count: int, categories: Sequence[int] = ()) -> list[Array]:
    """The positions of `count` groups of about equal size, by cutting across the widest column.

    :param categories: columns of codes, which are as wide as they have levels.
    """

    def split(box: Array, groups: int) -> list[Array]:
        if groups == 1:
            return [box]
        widths = np.round(points[box].std(0), 6)
        for c in categories:
            widths[c] = (len(np.unique(points[box, c])) - 1) / policy.LEVELS_AN_SD
        # Rows that tie at the cut are told apart by the next widest column.
        box = box[np.lexsort(points[box].T[np.argsort(widths, kind="stable")[-2:]])]
        cut = len(box) * (groups // 2) // groups
        return split(box[:cut], groups // 2) + split(box[cut:], groups - groups // 2)

    return split(np.arange(len(points)), count)


def _sliceable(part: Inputs | Table, what: str) -> pd.DataFrame | pd.Series | Array:
    if not isinstance(part, Table):
        return as_array(part, what)
    frame = pd.DataFrame(dict(enumerate(part.columns)), index=part.index)
    return (
        frame[0].rename(part.labels[0]) if part.is_series else frame.set_axis(part.labels, axis=1)
    )
