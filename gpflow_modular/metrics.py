"""Scores on held-out data. Each is a mean over rows, and skips targets that are NaN."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gpflow.models import GPModel

from .aliases import Array, Data, Inputs
from .data.cells import as_array, as_numbers
from .data.dataset import read_data
from .data.tables import Table, as_table, check_alignment
from .errors import ArgumentError, DataError
from .likelihoods.heterogeneous import output_likelihoods
from .likelihoods.stock import family_of, targets_of
from .prediction.predictor import Predictor

__all__ = ["mae", "nlpd", "rmse"]


def nlpd(
    model: Predictor | GPModel | Inputs, data: Data | Inputs, variance: Inputs | None = None
) -> float:
    """The negative log predictive density, in nats a row.

    Call `nlpd(model, (X, y))` for any module or GPflow model, or `nlpd(y, mean, variance)` for
    Gaussian predictions, such as those of `ensemble_predict`.
    """
    if hasattr(model, "predict_log_density"):
        X, Y = _rows(model, data)
        log_density = (
            model.snapshot().log_density(X, Y)
            if isinstance(model, Predictor)
            else model.predict_log_density((X, Y))
        )
        return -float(np.mean(log_density))
    if variance is None:
        raise ArgumentError("nlpd takes (model, data) or (y, mean, variance).")
    y, mean, var = _cells(model, data, variance)
    return float(np.mean(0.5 * (np.log(2 * np.pi * var) + (y - mean) ** 2 / var)))


def rmse(y: Inputs | Predictor | GPModel, predicted: Inputs | Data) -> float:
    """The root mean squared error of `(y, predicted)`, or of `(model, (X, y))`."""
    return float(np.sqrt(np.mean(_errors(y, predicted) ** 2)))


def mae(y: Inputs | Predictor | GPModel, predicted: Inputs | Data) -> float:
    """The mean absolute error of `(y, predicted)`, or of `(model, (X, y))`."""
    return float(np.mean(np.abs(_errors(y, predicted))))


def _errors(first: Any, second: Inputs | Data) -> Array:
    if hasattr(first, "predict_y"):
        X, Y = _rows(first, second)
        model = first.snapshot() if isinstance(first, Predictor) else first
        first, second = _as_predicted(first, Y), model.predict_y(X)[0]
    y, predicted = _cells(first, second)
    return y - predicted


def _as_predicted(model: GPModel, Y: Array) -> Array:
    """Targets in the columns of `predict_y`, where a class is 1 or 0 whatever its label."""
    pairs = zip(output_likelihoods(model.likelihood, Y.shape[1]), Y.T[..., None])
    return np.hstack([family_of(part).as_predicted(y) for part, y in pairs])


def _rows(model: Predictor | GPModel, data: Any) -> tuple[Array, Array]:
    if isinstance(model, Predictor):
        snapshot = model.snapshot()
        rows = read_data(
            data, targets_of(snapshot.structure.likelihoods), snapshot.columns, snapshot.outputs
        ).observed()
    else:
        rows = read_data(data, family_of(model.likelihood).targets).observed()
        if not rows.columns.is_plain:
            raise DataError("A stock GPflow model takes inputs that are numbers and all finite.")
    return rows.with_given, rows.Y


def _in_order_of(y: object, values: object) -> Array:
    """`values` as an array, with its columns matched to `y`'s by name if they have the same."""
    if not isinstance(values, Table):
        return as_array(values, "y")
    check_alignment(y, values, "The targets and predictions")
    order: Sequence[int] = range(values.shape[1])
    if isinstance(y, Table) and y.names != values.names and sorted(y.names) == sorted(values.names):
        order = [values.names.index(name) for name in y.names]
    return np.array([as_numbers(values.columns[d], "y") for d in order]).T


def _cells(*arrays: object) -> list[Array]:
    """The cells where the first array is observed. `[N]` and `[N, 1]` are the same shape."""
    tables = [as_table(array, "y") for array in arrays]
    ordered = [_in_order_of(tables[0], table) for table in tables]
    shapes = [array.shape[:-1] if array.shape[1:] == (1,) else array.shape for array in ordered]
    if len(set(shapes)) > 1:
        raise DataError(f"The targets and predictions differ in shape: {shapes}.")
    cells = [as_numbers(array.ravel(), "y") for array in ordered]
    if not (seen := ~np.isnan(cells[0])).any():
        raise DataError("There are no targets to score: y is empty or all NaN.")
    return [values[seen] for values in cells]
