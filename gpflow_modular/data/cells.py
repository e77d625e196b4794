"""One column of numbers, booleans, times or durations as floats."""

from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd

from ..aliases import Array
from ..errors import DataError

_NUMBERS = {"integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty"}
_TIMES = {"datetime64", "datetime", "date", "period"}
_DURATIONS = {"timedelta64", "timedelta"}


def is_plain(dtype: object) -> bool:
    """Whether these are NumPy's own numbers or booleans."""
    return isinstance(dtype, np.dtype) and dtype.kind in "fiub"


def as_array(values: object, what: str) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError(f"{what} is not a rectangular array: {error}") from None
    # NumPy turns a list of text and numbers into text throughout.
    return np.asarray(values, dtype=object) if array.dtype.kind in "US" else array


def as_numbers(column: Array | pd.Series, what: str) -> Array:
    """One column as floats. Empty cells become NaN, and times Unix seconds (UTC if zoneless)."""
    if is_plain(column.dtype):
        return np.asarray(column, dtype=float)
    column = pd.Series(column)
    if isinstance(column.dtype, pd.ArrowDtype):
        column = pd.Series(column.array.__arrow_array__().to_pandas(date_as_object=False))
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    kind = pd.api.types.infer_dtype(column, skipna=True)
    if kind in _TIMES | _DURATIONS:
        return _seconds(column, kind)
    if kind not in _NUMBERS and column.notna().any():
        # One stray cell makes a whole column text, so point to that cell and not to the first.
        text = column.astype(str)
        stray = column.notna() & pd.to_numeric(text, errors="coerce").isna()
        stray &= pd.to_datetime(text, errors="coerce", format="ISO8601", utc=True).isna()
        row = (stray if stray.any() else column.notna()).argmax()
        raise DataError(
            f"{what} holds {kind} values, not numbers or times: row {row} is "
            f"{column.iloc[row]!r:.80}. Convert it, with pandas.to_numeric or to_datetime, or "
            "leave it out."
        )
    return column.to_numpy(float, na_value=np.nan)


def cell_number(cell: object) -> float:
    """Any one cell as a number or a time, or else NaN. A time as text must be in ISO form."""
    with suppress(ValueError, OverflowError):
        if isinstance(cell, date | timedelta | np.datetime64 | np.timedelta64 | pd.Period):
            return _cell_seconds(cell)
        if isinstance(cell, Real | Decimal | np.bool_ | str):
            return float(cell)
    with suppress(ValueError, OverflowError):
        return _cell_seconds(datetime.fromisoformat(cell)) if isinstance(cell, str) else np.nan
    return np.nan


def _seconds(column: pd.Series, kind: str) -> Array:
    """Never by way of nanoseconds, which reach only from 1677 to 2262."""
    if column.dtype == object:
        return column.map(_cell_seconds, "ignore").to_numpy(float, na_value=np.nan)
    if kind == "period":
        cells = column.array.asfreq("us", how="start").asi8.view("datetime64[us]")
    else:
        cells = np.asarray(column.values)  # in UTC
    return (cells if kind in _DURATIONS else cells - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _cell_seconds(cell: object) -> float:
    if isinstance(cell, pd.Period):
        return cell.asfreq("us", how="start").ordinal / 1e6
    if isinstance(cell, timedelta | np.timedelta64):
        return pd.Timedelta(cell).total_seconds()
    return pd.Timestamp(cell).timestamp()
