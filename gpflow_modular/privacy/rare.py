"""Levels and empty cells that few rows have. A file would name them, and show those rows."""

from dataclasses import replace

import numpy as np

from .. import policy
from ..aliases import Array
from ..data.columns import BLANK, Column, ColumnKey, Columns, Input
from ..data.dataset import Dataset, stand_in
from ..data.inputs import middle


def rare_inputs(data: Dataset) -> list[ColumnKey]:
    """The columns with such a level, or with so few empty or filled cells."""
    columns, counts = data.columns, np.count_nonzero(data.X == 1, 0)
    rare = [
        one.column
        for one, count in zip(columns.inputs, counts)
        if (one.holds != "value" and 0 < count < policy.LEAST_ROWS)
        or (one.holds == "empty" and 0 < len(data.X) - count < policy.LEAST_ROWS)
    ]
    return [columns.keys[c] for c in dict.fromkeys(rare)]


def without_rare(data: Dataset, least: int) -> tuple[Dataset, int]:
    """With no input for what fewer than `least` rows have, and how many rows that blurs."""
    if data.columns.is_plain:
        return data, 0
    old, each, blurred = data.columns, [], np.zeros(len(data.X), bool)
    values: dict[Input, Array] = {}
    for c, column in enumerate(old.each):
        inputs = data.X[:, old.inputs_of(c)]
        if column.levels:
            column, inputs, changed = _common_levels(column, inputs, least)
        elif column.fill is not None:
            column, inputs, changed = _common_gaps(column, inputs, least)
        else:
            changed = np.zeros_like(blurred)
        each.append(column)
        blurred |= changed
        values |= {one._replace(column=c): x for one, x in zip(Columns((column,)).inputs, inputs.T)}
    columns = replace(old, each=tuple(each))
    columns = replace(columns, takes_empty=old.takes_empty or BLANK in each)
    X = np.stack([values[one] for one in columns.inputs], 1)
    return replace(data, X=X, columns=columns, cells=None), int(blurred.sum())


def _common_gaps(column: Column, inputs: Array, least: int) -> tuple[Column, Array, Array]:
    values, empty = inputs[:, 0], inputs[:, 1] == 1
    if np.count_nonzero(~empty) < least:
        return BLANK, 0 * inputs[:, :1], ~empty
    fill = middle(values[~empty])
    filled = np.column_stack([np.where(empty, fill, values), empty])
    if np.count_nonzero(empty) < least:
        return replace(column, fill=None), filled[:, :1], empty
    return replace(column, fill=fill), filled, np.zeros_like(empty)


def _common_levels(column: Column, inputs: Array, least: int) -> tuple[Column, Array, Array]:
    """Rare levels count as empty cells. Too few of those take the others' shares if that blurs
    the column little, and else the smallest level joins them."""
    counts, named = np.count_nonzero(inputs == 1, 0), np.arange(len(column.labels))
    kept = [level for level in named if counts[level] >= least]
    hidden = np.count_nonzero(inputs[:, kept].sum(1) < 0.5)
    if kept and policy.MOST_WITHHELD * len(inputs) < hidden < least:
        kept.remove(min(kept, key=counts.__getitem__))
    if not kept:
        return BLANK, 0 * inputs[:, :1], inputs[:, named].any(1)
    shares, levels = inputs[:, kept], [column.levels[level] for level in kept]
    rest = 1 - shares.sum(1)
    unnamed = rest > 0.5
    if np.count_nonzero(unnamed) >= least:
        changed = unnamed & inputs[:, named].any(1)
        return (
            replace(column, levels=(*levels, None)),
            np.column_stack([shares, np.round(rest, 12)]),
            changed,
        )
    shares[unnamed] = stand_in(shares[~unnamed], column)
    return replace(column, levels=tuple(levels)), shares, unnamed
