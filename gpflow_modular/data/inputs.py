"""Any table or array as the cells of known columns, or of columns that are learned from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeAlias, cast

import numpy as np
import pandas as pd
import tensorflow as tf

from .. import policy
from ..aliases import Array, Inputs
from ..errors import DataError, listing
from .cells import as_array, as_numbers, is_plain
from .columns import ASIDE, BLANK, NUMBER, Column, ColumnKey, Columns
from .labels import Labelled, check_spelling, is_text
from .tables import Table, as_table
from .targets import Targets, keys_of

RawColumn: TypeAlias = Array | pd.Series
_NUMBERS = NUMBER, Column(two_valued=True)


@dataclass(frozen=True)
class _Raw:
    """The columns of a table in a model's order, with None for each that it lacks."""

    columns: Sequence[RawColumn | None] | Array
    names: tuple[str, ...] | None
    rows: int
    index: pd.Index | None

    @property
    def matrix(self) -> Array | None:
        """The cells, if they are plain numbers already."""
        plain = isinstance(self.columns, np.ndarray) and is_plain(self.columns.dtype)
        return np.asarray(self.columns, dtype=float).T if plain else None


def read_inputs(X: Inputs | Table, columns: Columns, given: Sequence[Targets] = ()) -> Array:
    """The kernel's inputs for `X`, followed by the column that each of `given` names."""
    cells, columns = read_cells(X, columns, "X", keys_of(given))
    values = [targets.read_given(cells, columns) for targets in given]
    return np.column_stack([columns.encode(cells), *values]) if given else columns.encode(cells)


def read_tensor(
    X: Inputs | tf.Tensor, columns: Columns, keys: Sequence[ColumnKey] = ()
) -> tf.Tensor:
    """The cells of `X`. A tensor holds them already, and keeps its gradients and batch axes."""
    if not tf.is_tensor(X) and getattr(X, "ndim", 0) <= 2:
        return tf.constant(read_cells(X, columns, "X", keys)[0])
    X = tf.cast(X, tf.float64)
    X = X[:, None] if X.shape.rank == 1 else X
    if X.shape.rank and X.shape[-1] not in (None, columns.count):
        raise DataError(f"X has {X.shape[-1]} column(s), but the model takes {columns.count}.")
    return X


def read_cells(
    X: Inputs | Table, columns: Columns, what: str = "X", keys: Sequence[ColumnKey] = ()
) -> tuple[Array, Columns]:
    """`[N, columns]`, matched by name if both have names and else by position.

    :param keys: the likelihoods' columns that are needed.
    :return: also the columns, with the names of `X` if they had none.
    """
    raw = _split(X, columns, what, keys)
    if raw.names != columns.names:
        others = iter(columns.each)
        names, each = raw.names or (), [] if raw.names else list(columns.each)
        each += [ASIDE if name in keys else next(others) for name in names]
        columns = replace(columns, each=tuple(each), names=raw.names)
    if (cells := raw.matrix) is None or not columns.is_plain:
        cells = np.full((raw.rows, columns.count), np.nan)
        for c, (key, column, values) in enumerate(zip(columns.keys, columns.each, raw.columns)):
            unread = column.kind == "blank" or (
                column.kind == "aside" and not _among(c, keys, columns)
            )
            if values is not None and not unread:
                label = f"Column {key!r} of {what}"
                labelled = column.kind == "category" and not tf.is_tensor(X)
                cells[:, c] = (
                    Labelled.of(values).cells(column, label)
                    if labelled
                    else as_numbers(values, label)
                )
    _check_finite(cells, columns, raw.index, what)
    return cells, columns


def learn_columns(
    X: Inputs | Table, like: Columns | None = None, what: str = "X", keys: Sequence[ColumnKey] = ()
) -> tuple[Array, Columns]:
    """The cells of `X`, and the columns that it shows itself to have.

    :param like: columns whose names and order it is to have. It may lack some.
    :param keys: the likelihoods' columns, which are no inputs.
    """
    lenient = like and replace(like, each=tuple(replace(c, optional=True) for c in like.each))
    raw = _split(X, lenient, what, () if like else keys)
    if lacking := [
        key for key in keys if raw.names and isinstance(key, str) and key not in raw.names
    ]:
        # It may be another output's, and is refused where a target needs it.
        names = (*(raw.names or ()), *dict.fromkeys(lacking))
        raw = replace(raw, columns=[*raw.columns, *[None] * len(set(lacking))], names=names)
    plain = Columns.numbers(len(raw.columns), raw.names)
    if not keys and (cells := raw.matrix) is not None and np.isfinite(cells).all():
        return cells, replace(plain, each=tuple(_NUMBERS[two] for two in _two_valued(cells)))
    if raw.names and (positions := [key for key in keys if not isinstance(key, str)]):
        raise DataError(f"{what} has named columns, so name the likelihood's, not {positions[0]}.")
    each, cells = [], np.full((raw.rows, plain.count), np.nan)
    for c, (key, values) in enumerate(zip(plain.keys, raw.columns)):
        label, column = f"Column {key!r} of {what}", ASIDE if _among(c, keys, plain) else BLANK
        if values is not None and column is BLANK and is_text(values):
            column = (labelled := Labelled.of(values)).category(label)
            cells[:, c] = labelled.cells(column, label)
        elif values is not None:
            cells[:, c] = as_numbers(values, label)
            if column is BLANK and not (empty := np.isnan(cells[:, c])).all():
                column = (
                    Column(fill=middle(cells[~empty, c]))
                    if empty.any()
                    else _NUMBERS[_two_valued(cells[:, [c]])[0]]
                )
        each.append(column)
    if raw.rows and all(column.kind in ("blank", "aside") for column in each):
        raise DataError(f"{what} has no input with a value: {listing(plain.keys)} hold none.")
    inputs = [column.kind != "aside" for column in each]
    columns = Columns(tuple(each), raw.names, bool(np.isnan(cells[:, inputs]).any()))
    _check_finite(cells, columns, raw.index, what)
    return cells, columns


def split_columns(X: Inputs | Table) -> dict[ColumnKey, RawColumn]:
    raw = _split(X, None, "X", ())
    return dict(zip(raw.names or range(len(raw.columns)), cast(list[RawColumn], raw.columns)))


def middle(values: Array) -> float:
    """The mean of the middle half, and of five or more: it shows no far value, and no one row's."""
    spare = min(len(values) // 4, max(len(values) - policy.LEAST_ROWS, 0) // 2)
    return float(np.sort(values)[spare : len(values) - spare].mean())


def spread(X: Array) -> Array:
    """The sd of each column of `[..., N, D]`, and exactly 0 for a constant one."""
    return (X - X[..., :1, :]).std(axis=-2)


def standardise(X: Array, origin: Array, unit: Array) -> Array:
    """Rounded, so that ties fall the same way whatever units the inputs came in."""
    return np.round((X - origin) / np.where(unit > 0, unit, np.inf) * (1e6 * np.pi)) / (1e6 * np.pi)


def _split(
    X: Inputs | Table, columns: Columns | None, what: str, keys: Sequence[ColumnKey]
) -> _Raw:
    names, count = (columns.names, columns.count) if columns else (None, None)
    table = as_table(X, what, names)
    if isinstance(table, Table):
        if not table.labels:
            raise DataError(f"{what} has no columns. If it is from a file, check the separator.")
        raw = _Raw(table.columns, names, table.shape[0], table.index)
        if not table.is_series or (count in (None, 1) and isinstance(table.labels[0], str)):
            if columns and columns.names:
                return replace(raw, columns=_by_name(table, columns, what))
            _by_name(table, Columns.numbers(table.shape[1], table.names), what)
            raw = replace(raw, names=table.names)
            count = count and count + len(set(keys) & set(table.names))
    else:
        array = as_array(table, what)
        array = array[:, None] if array.ndim == 1 else array
        if array.ndim != 2 or array.shape[1] == 0:
            raise DataError(f"{what} must have shape [rows, columns], not {list(array.shape)}.")
        raw = _Raw(array.T, names, len(array), None)
    if count not in (None, len(raw.columns)):
        raise DataError(
            f"{what} has {len(raw.columns)} column(s), but the model takes {count}. "
            f"Pass shape [rows, {count}]; a single row is [1, {count}]."
        )
    return raw


def _by_name(table: Table, columns: Columns, what: str) -> Sequence[RawColumn | None] | Array:
    names, present = columns.names or (), table.names
    if repeated := [n for n, count in Counter(present).items() if count > 1 and n in names]:
        raise DataError(f"{what} has more than one column named {listing(repeated)}.")
    if names == present:
        return table.columns
    lacking = {name: column for name, column in zip(names, columns.each) if name not in present}
    needed = [name for name, column in lacking.items() if not column.optional]
    if needed or len(lacking) == len(names):
        raise DataError(
            f"{what} lacks the column(s) {listing(needed or lacking)}; it has {listing(present)}."
        )
    for name, other in product(lacking, set(present) - set(names)):
        check_spelling([name, other], f"The model and {what} have the columns")
    return [None if name in lacking else table.columns[present.index(name)] for name in names]


def _two_valued(cells: Array) -> list[bool]:
    def among_two(rows: Array) -> Array:
        return ((rows == rows.min(0, initial=np.inf)) | (rows == rows.max(0, initial=-np.inf))).all(
            0
        )

    # The first rows nearly always settle it.
    two = among_two(cells[:16]) & (len(cells) > 2)
    return (among_two(cells) if two.any() else two).tolist()


def _among(position: int, keys: Sequence[ColumnKey], columns: Columns) -> bool:
    return position in map(columns.position, keys)


def _check_finite(cells: Array, columns: Columns, index: pd.Index | None, what: str) -> None:
    if np.isfinite(cells).all():
        return
    strict = [column.kind == "number" and not columns.takes_empty for column in columns.each]
    for row, c in np.argwhere(np.isinf(cells) | (np.isnan(cells) & strict))[:1]:
        label = "" if index is None or str(index[row]) == str(row) else f" (index {index[row]})"
        why = "" if np.isinf(cells[row, c]) else " for a model that has met no empty cell"
        raise DataError(
            f"{what} has {cells[row, c]} in column {columns.keys[c]!r}, row {row}{label}. Inputs "
            f"must be finite{why}: drop or fill such rows."
        )
