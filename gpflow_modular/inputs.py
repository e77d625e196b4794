"""Turn inputs, as people hold them, into a finite float64 matrix with known columns."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import tensorflow as tf

from .errors import DataError, listing

Array: TypeAlias = np.ndarray

_NUMBERS = {"integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty"}
_TIMES = {"datetime64", "datetime", "date"}


@dataclass(frozen=True)
class Columns:
    """How many inputs a model takes, and their names if it met them in a DataFrame."""

    count: int
    names: tuple[str, ...] | None = None


def read_inputs(X: Any, columns: Columns | None = None, what: str = "X") -> tuple[Array, Columns]:
    """`X` as `[N, D]`. Named columns are matched by name, all others by position."""
    names = columns.names if columns else None
    labels = None
    if isinstance(X, pd.Series) and isinstance(X.name, str) and (not columns or columns.count == 1):
        X = X.to_frame()
    if isinstance(X, pd.DataFrame):
        X, labels = _by_name(X, names, what), X.index
        names = names or tuple(map(str, X.columns))
    elif isinstance(X, pd.Series | pd.Index):
        X = pd.Series(X).to_frame()
    else:
        X = as_array(X, what)
        X = X[:, None] if X.ndim == 1 else X
    if X.ndim != 2 or X.shape[1] == 0:
        raise DataError(f"{what} must have shape [rows, columns], not {list(X.shape)}.")
    if columns and X.shape[1] != columns.count:
        raise DataError(
            f"{what} has {X.shape[1]} column(s), but the model takes {columns.count}. "
            f"Pass shape [rows, {columns.count}]; a single row is [1, {columns.count}]."
        )
    X = _as_floats(X, names, what)
    if not np.isfinite(X).all():
        row, column = np.argwhere(~np.isfinite(X))[0]
        label = "" if labels is None or labels[row] == row else f" (index {labels[row]})"
        raise DataError(
            f"{what} has {X[row, column]} in column {(names[column] if names else int(column))!r}, "
            f"row {row}{label}. Inputs must be finite: drop or fill such rows."
        )
    return X, Columns(X.shape[1], names)


def read_tensor(X: Any, columns: Columns) -> Any:
    """Like `read_inputs`, but a tensor stays one, so that gradients and batch axes survive."""
    if not tf.is_tensor(X) and getattr(X, "ndim", 0) <= 2:
        return tf.constant(read_inputs(X, columns)[0])
    X = tf.cast(X, tf.float64)
    X = X[:, None] if X.shape.rank == 1 else X
    if X.shape.rank and X.shape[-1] not in (None, columns.count):
        raise DataError(f"X has {X.shape[-1]} column(s), but the model takes {columns.count}.")
    return X


def as_array(values: Any, what: str) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError(f"{what} is not a rectangular array: {error}") from None
    # NumPy turns a list of text and numbers into text throughout.
    return np.asarray(values, dtype=object) if array.dtype.kind in "US" else array


def as_numbers(column: Any, what: str) -> Array:
    """One column as floats. Empty cells become NaN, and times Unix seconds (UTC if zoneless)."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        return np.asarray(column, dtype=float)
    column = pd.Series(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    kind = pd.api.types.infer_dtype(column, skipna=True)
    if kind in _TIMES:
        column, kind = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC"), "timedelta"
    if kind.startswith("timedelta"):
        return pd.to_timedelta(column).dt.total_seconds().to_numpy(float, na_value=np.nan)
    if kind not in _NUMBERS and column.notna().any():
        # One stray cell makes a whole column text, so point to that cell and not to the first.
        stray = column.notna() & pd.to_numeric(column.astype(str), errors="coerce").isna()
        row = (stray if stray.any() else column.notna()).argmax()
        raise DataError(
            f"{what} holds {kind} values, not numbers or times: row {row} is "
            f"{column.iloc[row]!r:.80}. Convert it, or leave it out."
        )
    return column.to_numpy(float, na_value=np.nan)


def spread(X: Array) -> Array:
    """The sd of each column of `[..., N, D]`, and exactly 0 for a constant one."""
    return (X - X[..., :1, :]).std(axis=-2)


def _by_name(frame: pd.DataFrame, names: tuple[str, ...] | None, what: str) -> pd.DataFrame:
    found = [str(label) for label in frame.columns]
    repeated = [n for n, count in Counter(found).items() if count > 1 and n in (names or found)]
    if repeated:
        raise DataError(f"{what} has more than one column named {listing(repeated)}.")
    if names is None or list(names) == found:
        return frame
    if missing := [name for name in names if name not in found]:
        raise DataError(f"{what} lacks the column(s) {listing(missing)}; it has {listing(found)}.")
    return frame.iloc[:, [found.index(name) for name in names]]


def _as_floats(X: Any, names: tuple[str, ...] | None, what: str) -> Array:
    framed = isinstance(X, pd.DataFrame)
    if all(
        isinstance(t, np.dtype) and t.kind in "fiub" for t in (X.dtypes if framed else [X.dtype])
    ):
        return X.to_numpy(float) if framed else np.asarray(X, dtype=float)
    cells = X.iloc if framed else X
    labels = names or range(X.shape[1])
    return np.stack(
        [as_numbers(cells[:, i], f"Column {name!r} of {what}") for i, name in enumerate(labels)], 1
    )
