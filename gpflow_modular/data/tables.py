"""Any library's DataFrame or Series as plain columns with their labels."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import tensorflow as tf

from ..aliases import Array
from ..errors import DataError
from .cells import is_plain


@dataclass(frozen=True, eq=False)
class Table:
    """`columns` holds an array or a pandas Series for each label, or is an array `[columns, N]`."""

    labels: Sequence[Hashable]
    columns: Sequence[Array | pd.Series] | Array
    index: pd.Index | None = None
    is_series: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(str, self.labels))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.columns[0]) if self.labels else 0, len(self.labels)


def as_table(values: Any, what: str, wanted: Sequence[str] | None = None) -> Any:
    """A DataFrame or a Series as a `Table`, and anything else as it is.

    :param wanted: if it has all these columns, no others are converted or computed.
    """
    if isinstance(values, np.ndarray) and values.dtype.names:
        values = pd.DataFrame(values)
    if isinstance(values, np.ndarray | list | tuple | tf.Tensor | Table):
        return values
    # pandas is read directly for its index, its own types of cell and its speed.
    if isinstance(values, pd.Index):
        return Table([None], [pd.Series(values)], is_series=True)
    if isinstance(values, pd.Series):
        return Table([values.name], [values], values.index, is_series=True)
    if isinstance(values, pd.DataFrame):
        return _from_pandas(_narrowed(values, wanted))
    if is_lazy(values):  # Narwhals leaves Dask to a plugin, which has no Series
        framed = isinstance(getattr(values, "columns", None), pd.Index)
        return as_table((_narrowed(values, wanted) if framed else values).compute(), what, wanted)
    try:
        return _through_narwhals(values, wanted)
    except nw.exceptions.DuplicateError as error:
        raise DataError(f"{what} has more than one column of a name. {error}") from None


def is_lazy(values: object) -> bool:
    """Whether this is a Dask collection: a frame, a series, an array or a delayed object."""
    return hasattr(type(values), "__dask_graph__") and hasattr(type(values), "compute")


def check_alignment(first: object, second: object, what: str) -> None:
    """Refuse to pair by position the rows of two tables whose labels would pair them otherwise."""
    index, other = (part.index if isinstance(part, Table) else None for part in (first, second))
    if index is None or other is None or index.nlevels != other.nlevels or index.equals(other):
        return
    if index.isin(other).all() and other.isin(index).all():
        by_label = "Select both with one .loc" if index.is_unique else "Take both from one table"
        raise DataError(
            f"{what} have the same index in different orders. {by_label} to match rows by label, "
            "or pass either's .to_numpy() to match them by position."
        )


def _to_read(present: Sequence[str], wanted: Sequence[str] | None) -> Sequence[str]:
    """All columns if one is missing, so that the error can list them."""
    return wanted if wanted and set(wanted) <= set(present) else present


def _narrowed(frame: pd.DataFrame, wanted: Sequence[str] | None) -> pd.DataFrame:
    if not wanted or len(frame.columns) <= len(wanted):
        return frame
    labels = {str(label): label for label in frame.columns}
    return frame[[labels[name] for name in _to_read(list(labels), wanted)]]


def _from_pandas(frame: pd.DataFrame) -> Table:
    types = set(frame.dtypes)
    if all(map(is_plain, types)):
        columns = frame.to_numpy(float if len(types) > 1 else None).T
    else:
        columns = [column for _, column in frame.items()]
    return Table(frame.columns.tolist(), columns, frame.index)


def _through_narwhals(values: Any, wanted: Sequence[str] | None) -> Any:
    table = nw.from_native(values, pass_through=True, allow_series=True)
    if table is values and hasattr(values, "__arrow_c_stream__") and hasattr(values, "schema"):
        table = nw.from_arrow(values, backend="pyarrow")  # such as a RecordBatch
    if isinstance(table, nw.Series):
        return Table([table.name or None], [_cells(table)], is_series=True)
    if isinstance(table, nw.LazyFrame):
        table = table.select(_to_read(table.collect_schema().names(), wanted)).collect()
    if not isinstance(table, nw.DataFrame):
        return values
    names = _to_read(table.columns, wanted)
    return Table(names, [_cells(table.get_column(name)) for name in names])


def _cells(column: nw.Series[Any]) -> Array | pd.Series:
    if isinstance(column.dtype, nw.Categorical | nw.Enum):
        return pd.Series(column.to_list(), dtype="category")
    # NumPy would spread a nested cell over a row.
    if isinstance(column.dtype, nw.List | nw.Array | nw.Struct):
        return pd.Series(column.to_list()).to_numpy()
    return column.to_numpy()
