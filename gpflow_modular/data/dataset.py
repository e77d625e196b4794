"""The one place where `data` is checked and converted, for every entry point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..aliases import Array, Inputs, OutputNames
from ..errors import ArgumentError, DataError, listing
from .cells import as_array
from .inputs import Columns, read_inputs
from .tables import Table, as_table, check_alignment
from .targets import Targets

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

    def take(self, rows: Array | slice) -> "Dataset":
        weights = None if self.weights is None else self.weights[rows]
        return Dataset(self.X[rows], self.Y[rows], self.columns, self.outputs, weights)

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
) -> Dataset:
    """Read `(X, y)` or `{output: (X, y)}`.

    :param expected: a list with one for each output, or one that serves any number.
    :param outputs: the model's names, if it has any; otherwise they come from the data.
    """
    tables: list[tuple[Array, dict[str | int, Array | pd.Series]]] = []
    for key, pair in data.items() if isinstance(data, Mapping) else [(None, data)]:
        of = "" if key is None else f" of output {key!r}"
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise DataError(f"data{of} must be a pair (X, y), not a {type(pair).__name__}.")
        inputs = as_table(pair[0], f"X{of}", columns.names if columns else None)
        y = as_table(pair[1], f"y{of}")
        X, columns = read_inputs(inputs, columns, f"X{of}")
        targets = _target_columns(y, len(X), f"y{of}")
        check_alignment(inputs, y, f"X and y{of}")
        if key is not None and len(targets) != 1:
            raise DataError(f"y{of} must be one column, not {len(targets)}.")
        tables.append((X, targets if key is None else {str(key): next(iter(targets.values()))}))
    if columns is None or not tables:
        raise DataError("data is an empty dict.")

    labels = [label for _, targets in tables for label in targets]
    if not isinstance(expected, list):
        expected = [expected] * len(outputs or labels)
    names, places = _match(labels, outputs, len(expected), isinstance(data, Mapping))
    Y = np.full((sum(len(X) for X, _ in tables), len(names)), np.nan)
    start = 0
    for X, targets in tables:
        for label, column in targets.items():
            d = places[label]
            Y[start : start + len(X), d] = expected[d].read(column, f"Output {names[d]!r}")
        start += len(X)
    X = tables[0][0] if len(tables) == 1 else np.concatenate([X for X, _ in tables])
    return Dataset(X, Y, columns, names)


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
