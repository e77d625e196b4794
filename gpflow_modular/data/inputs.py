"""Inputs as a finite float64 matrix with known columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from ..aliases import Array, Inputs
from ..errors import DataError, listing
from .cells import as_array, as_numbers, is_plain
from .tables import Table, as_table


@dataclass(frozen=True)
class Columns:
    """How many inputs a model takes, and their names if it met them in a DataFrame."""

    count: int
    names: tuple[str, ...] | None = None


def read_inputs(
    X: Inputs | Table, columns: Columns | None = None, what: str = "X"
) -> tuple[Array, Columns]:
    """`X` as `[N, D]`. Named columns are matched by name, all others by position."""
    names, index = columns.names if columns else None, None
    X = as_table(X, what, names)
    shape: tuple[int, ...]
    if isinstance(X, Table):
        if not X.labels:
            raise DataError(f"{what} has no columns. If it is from a file, check the separator.")
        cells, shape, index = X.columns, X.shape, X.index
        one_input = not columns or columns.count == 1
        if not X.is_series or (one_input and isinstance(X.labels[0], str)):
            names = names or X.names
            cells, shape = _by_name(X, names, what), (shape[0], len(names))
    else:
        X = as_array(X, what)
        X = X[:, None] if X.ndim == 1 else X
        cells, shape = X.T, X.shape
    if len(shape) != 2 or shape[1] == 0:
        raise DataError(f"{what} must have shape [rows, columns], not {list(shape)}.")
    if columns and shape[1] != columns.count:
        raise DataError(
            f"{what} has {shape[1]} column(s), but the model takes {columns.count}. "
            f"Pass shape [rows, {columns.count}]; a single row is [1, {columns.count}]."
        )
    X = _as_floats(cells, names, what)
    if not np.isfinite(X).all():
        row, column = np.argwhere(~np.isfinite(X))[0]
        label = "" if index is None or str(index[row]) == str(row) else f" (index {index[row]})"
        raise DataError(
            f"{what} has {X[row, column]} in column {(names[column] if names else int(column))!r}, "
            f"row {row}{label}. Inputs must be finite: drop or fill such rows."
        )
    return X, Columns(X.shape[1], names)


def read_tensor(X: Inputs | tf.Tensor, columns: Columns) -> tf.Tensor:
    """Like `read_inputs`, but a tensor stays one, so that gradients and batch axes survive."""
    if not tf.is_tensor(X) and getattr(X, "ndim", 0) <= 2:
        return tf.constant(read_inputs(X, columns)[0])
    X = tf.cast(X, tf.float64)
    X = X[:, None] if X.shape.rank == 1 else X
    if X.shape.rank and X.shape[-1] not in (None, columns.count):
        raise DataError(f"X has {X.shape[-1]} column(s), but the model takes {columns.count}.")
    return X


def spread(X: Array) -> Array:
    """The sd of each column of `[..., N, D]`, and exactly 0 for a constant one."""
    return (X - X[..., :1, :]).std(axis=-2)


def _by_name(table: Table, names: tuple[str, ...], what: str) -> Sequence[Array] | Array:
    present = table.names
    if repeated := [n for n, count in Counter(present).items() if count > 1 and n in names]:
        raise DataError(f"{what} has more than one column named {listing(repeated)}.")
    if names == present:
        return table.columns
    if missing := [name for name in names if name not in present]:
        raise DataError(
            f"{what} lacks the column(s) {listing(missing)}; it has {listing(present)}."
        )
    return [table.columns[present.index(name)] for name in names]


def _as_floats(cells: Sequence[Array] | Array, names: tuple[str, ...] | None, what: str) -> Array:
    if isinstance(cells, np.ndarray) and is_plain(cells.dtype):
        return np.asarray(cells.T, dtype=float)
    labelled = zip(names or range(len(cells)), cells)
    floats = [as_numbers(column, f"Column {name!r} of {what}") for name, column in labelled]
    return np.array(floats).T


def standardise(X: Array, origin: Array, unit: Array) -> Array:
    """Rounded, so that ties fall the same way whatever units the inputs came in."""
    return np.round((X - origin) / np.where(unit > 0, unit, np.inf) * (1e6 * np.pi)) / (1e6 * np.pi)
