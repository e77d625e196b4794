"""The one place where `data` is checked and converted, for every entry point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from .. import policy
from ..aliases import Array, Inputs, OutputNames
from ..errors import ArgumentError, DataError, listing
from .align import Holder, aligned, joint_columns
from .cells import as_array
from .columns import Column, ColumnKey, Columns
from .inputs import RawColumn, learn_columns, middle, read_cells, split_columns
from .tables import Table, as_table, check_alignment
from .targets import Targets, keys_of

DEFAULT_OUTPUT = "y"


@dataclass(frozen=True, eq=False)
class Dataset:
    """Inputs `[N, D]` and targets `[N, outputs]`, with NaN for "not observed"."""

    X: Array
    Y: Array
    columns: Columns
    outputs: tuple[str, ...]
    # What each row's log-likelihood is multiplied by, `[N, 1]`, if not by 1.
    weights: Array | None = None
    # The column of each output whose likelihood names one, `[N, ·]`.
    given: Array | None = None
    # What `X` was encoded from, if the columns were known beforehand.
    cells: Array | None = None

    @property
    def with_given(self) -> Array:
        """The rows as a `Snapshot` takes them."""
        return self.X if self.given is None else np.hstack([self.X, self.given])

    def take(self, rows: Array | slice) -> "Dataset":
        return replace(self, **{name: array[rows] for name, array in self.by_row().items()})

    def by_row(self) -> dict[str, Any]:
        """The fields that have a value for each row."""
        return {name: part for name, part in vars(self).items() if isinstance(part, np.ndarray)}

    def on(self, columns: Columns) -> "Dataset":
        """The same rows, on columns that include their own."""
        return replace(self, X=aligned(self.X, self.columns, columns), columns=columns, cells=None)

    def sample(self, size: int, seed: int = 0) -> "Dataset":
        return self.take(np.sort(np.random.default_rng(seed).choice(len(self.X), size, False)))

    def observed(self) -> "Dataset":
        """Without the rows that have no target at all. Refuses to leave none."""
        empty = np.isnan(self.Y).all(1)
        if empty.all():
            raise DataError("data has no rows with a target: y is empty or all NaN.")
        return self.take(~empty) if empty.any() else self


def default_outputs(count: int) -> tuple[str, ...]:
    return (DEFAULT_OUTPUT,) if count == 1 else tuple(f"{DEFAULT_OUTPUT}{d}" for d in range(count))


def output_names(output: OutputNames | None) -> tuple[str, ...] | None:
    """The `output=` option, a name or a list of names, as a tuple."""
    if output is None:
        return None
    names = tuple(output) if isinstance(output, list | tuple) else (output,)
    if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise ArgumentError(f"output must be a name or a list of distinct names, not {output!r}.")
    return names


def read_data(
    data: object,
    expected: Targets | list[Targets],
    columns: Columns | None = None,
    outputs: Sequence[str] | None = None,
    learn: bool = False,
) -> Dataset:
    """Read `(X, y)` or `{output: (X, y)}`.

    :param expected: a list with one for each output, or one that serves any number.
    :param outputs: the model's names, if it has any; otherwise they come from the data.
    :param learn: whether `columns` only give names, and their kinds come from the data.
    """
    learn, pairs = learn or columns is None, _pairs(data, columns)
    labels = [label for *_, targets in pairs for label in targets]
    if not isinstance(expected, list):
        expected = [expected] * len(outputs or labels)
    names, places = _match(labels, outputs, len(expected), isinstance(data, Mapping))
    parts: list[Dataset] = []
    keys = keys_of(expected)
    for what, inputs, targets in pairs:
        if learn or columns is None:
            like = columns or (parts[0].columns if parts else None)
            cells, found = learn_columns(inputs, like, what, keys)
        else:
            cells, found = read_cells(inputs, columns, what, keys)
            columns = found
        Y = np.full((len(cells), len(names)), np.nan)
        for label, column in targets.items():
            Y[:, places[label]] = expected[places[label]].read(
                column, f"Output {names[places[label]]!r}"
            )
        given = [
            t.read_given(cells, found, y) for t, y in zip(expected, Y.T) if t.column is not None
        ]
        arrays = np.stack(given, 1) if given else None, None if learn or found.is_plain else cells
        parts.append(Dataset(found.encode(cells), Y, found, names, None, *arrays))
    if len(parts) == 1:
        return parts[0]
    if learn:
        joint = joint_columns([Holder(what, p.columns, p.X) for (what, *_), p in zip(pairs, parts)])
        parts = [part.on(joint) for part in parts]
    joined: dict[str, Any] = {
        name: np.concatenate([vars(part)[name] for part in parts]) for name in parts[0].by_row()
    }
    return replace(parts[-1], **joined)


def raw_columns(data: object) -> tuple[dict[ColumnKey, RawColumn], str | None, RawColumn]:
    """The inputs by name or position, and the one target with any name. No cell is looked at."""
    try:
        ((_, inputs, targets),) = _pairs(_with_lists_untyped(data), None)
        ((label, y),) = targets.items()
        columns = split_columns(inputs)
    except (ValueError, TypeError):  # whose message may quote a cell or count the rows
        raise DataError(
            "A private module needs data=(X, y): a table whose columns have distinct names, and "
            "one column of targets with the same rows in the same order. For several outputs, "
            "make a module of each, and add up their budgets."
        ) from None
    return columns, label if isinstance(label, str) else None, y


def _with_lists_untyped(data: Any) -> object:
    """NumPy would give a list the type of its oddest cell."""
    if isinstance(data, Mapping):
        return {key: _with_lists_untyped(pair) for key, pair in data.items()}
    return [np.array(part, object) if isinstance(part, list | tuple) else part for part in data]


def _pairs(
    data: object, columns: Columns | None
) -> list[tuple[str, Inputs | Table, dict[str | int, RawColumn]]]:
    """For each pair: what to call its inputs, those, and its columns of targets."""
    pairs: list[tuple[str, Inputs | Table, dict[str | int, RawColumn]]] = []
    for key, pair in data.items() if isinstance(data, Mapping) else [(None, data)]:
        of = "" if key is None else f" of output {key!r}"
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise DataError(f"data{of} must be a pair (X, y), not a {type(pair).__name__}.")
        inputs, y = (
            as_table(pair[0], f"X{of}", columns.names if columns else None),
            as_table(pair[1], f"y{of}"),
        )
        inputs = (
            inputs
            if isinstance(inputs, Table)
            or (not isinstance(inputs, np.ndarray) and tf.is_tensor(inputs))
            else as_array(inputs, f"X{of}")
        )
        if isinstance(inputs, Table) and not inputs.labels or not len(inputs.shape):
            learn_columns(inputs, what=f"X{of}")  # which says what is wrong
        targets = _target_columns(y, inputs.shape[0], f"y{of}")
        check_alignment(inputs, y, f"X and y{of}")
        if key is not None and len(targets) != 1:
            raise DataError(f"y{of} must be one column, not {len(targets)}.")
        pairs.append(
            (f"X{of}", inputs, targets if key is None else {str(key): [*targets.values()][0]})
        )
    if not pairs:
        raise DataError("data is an empty dict.")
    return pairs


def for_training(data: Dataset, lenient: bool = False) -> Dataset:
    """Observed rows that were read by known columns, without what those have no input for.

    A few such cells take the usual value of the rest. More would be blended in silence.

    :param lenient: for rows that the columns were made from, of which the guard hid some levels.
    """
    data = data.observed()
    if data.columns.is_plain and not data.columns.takes_empty:
        return data
    X, columns = data.X.copy(), data.columns
    for c, column in enumerate(columns.each):
        inputs = columns.inputs_of(c)
        strange = np.isnan(X[:, inputs]).any(1) | (bool(column.levels) & (X[:, inputs] < 0).any(1))
        if (count := np.count_nonzero(strange)) and lenient and None in column.levels:
            X[np.ix_(strange, inputs)] = np.eye(len(inputs))[-1]
        elif count and (strange.all() or (count >= policy.LEAST_ROWS and not lenient)):
            raise DataError(
                f"Column {columns.keys[c]!r} has a new level or an empty cell in {count} row(s), "
                "which the model has no input for. Make a module of these rows, and merge that."
            )
        elif count:
            X[np.ix_(strange, inputs)] = stand_in(X[~strange][:, inputs], column)
    return replace(data, X=X)


def stand_in(inputs: Array, column: Column) -> Array | float:
    """The usual value of a column's inputs `[n, ·]`: the levels' shares, or the middle number."""
    return inputs.mean(0) if column.levels else middle(inputs[:, 0])


def _target_columns(y: Inputs | Table, rows: int, what: str) -> dict[str | int, Array | pd.Series]:
    """Each column by its name, or by its position if it has none."""
    columns: dict[str | int, Array | pd.Series]
    if isinstance(y, Table):
        unnamed = y.labels in ([None], list(range(y.shape[1])))
        columns = dict(enumerate(y.columns) if unnamed else zip(y.names, y.columns))
        if len(columns) < y.shape[1]:
            raise DataError(f"{what} repeats a column name: {listing(y.labels)}.")
    else:
        y = as_array(y, what)
        if y.ndim not in (1, 2):
            raise DataError(
                f"{what} must have shape [rows] or [rows, outputs], not {list(y.shape)}."
            )
        columns = dict(enumerate([y] if y.ndim == 1 else y.T))
    if y.shape[0] != rows or not columns:
        raise DataError(f"X has {rows} rows, but {what} has shape {list(y.shape)}.")
    return columns


def _match(
    labels: list[str | int], outputs: Sequence[str] | None, count: int, keyed: bool
) -> tuple[tuple[str, ...], dict[str | int, int]]:
    """The outputs' names, and the output that each column of targets belongs to."""
    named = isinstance(labels[0], str)
    lone = count == 1 and len(labels) == 1 and not keyed
    if outputs is not None and len(outputs) != count:
        raise DataError(f"There are {count} output(s), but the names are {listing(outputs)}.")
    if named and not lone and (outputs or set(labels) <= set(default_outputs(count))):
        names = tuple(outputs or default_outputs(count))
        if unknown := [label for label in labels if label not in names]:
            raise DataError(
                f"data has the output(s) {listing(unknown)}, but the model's are {listing(names)}. "
                "To give a meta-GP a new output, use MetaGP(modules, likelihood={name: ...})."
            )
        return names, {label: names.index(label) for label in labels}
    if len(labels) != count:
        raise DataError(
            f"y has {len(labels)} column(s), but there are {count} output(s). Give one column for "
            "each, with NaN where it was not observed, or a dict {output: (X, y)}."
        )
    names = tuple(outputs or (map(str, labels) if named else default_outputs(count)))
    return names, {label: d for d, label in enumerate(labels)}


def fewest_observed(data: Dataset) -> int:
    """The rows of the output that has the fewest, leaving out any that has none."""
    observed = len(data.Y) - np.isnan(data.Y).sum(0)
    return int(observed[observed > 0].min())
