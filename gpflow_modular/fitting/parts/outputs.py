"""Each output's likelihood in a new module, from the one that was given or from its targets."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from gpflow import functions, likelihoods
from gpflow.likelihoods import Likelihood

from ... import policy
from ...blueprints.blueprint import Blueprint
from ...blueprints.describe import describe
from ...blueprints.internals import attributes
from ...blueprints.tree import Value
from ...core.functions import Selected
from ...data.cells import as_array
from ...data.dataset import Dataset
from ...data.tables import Table, as_table
from ...errors import UnsupportedModelError
from ...likelihoods.levels import ROW_LEVELS, for_output


def is_default_gaussian(likelihood: Likelihood | None) -> bool:
    """Whether this is `Gaussian()`, or one that differs only in where its noise starts."""
    if type(likelihood) is not likelihoods.Gaussian:
        return False
    given, stock = describe(likelihood), _stock_gaussian()
    return given.tree == stock.tree and given.values[0].size == 1


@cache
def _stock_gaussian() -> Blueprint:
    return describe(likelihoods.Gaussian())


def boolean_outputs(data: Any, rows: Dataset) -> tuple[bool, ...]:
    """Which outputs of `rows` were booleans in `data`, from which they were read."""
    is_boolean = dict.fromkeys(rows.outputs, False)
    if ((rows.Y == 0) | (rows.Y == 1) | np.isnan(rows.Y)).all(0).any():
        for key, (_, y) in data.items() if isinstance(data, Mapping) else [(None, data)]:
            # A pandas frame of booleans and numbers would be read as numbers throughout.
            typed = [column for _, column in y.items()] if isinstance(y, pd.DataFrame) else None
            y = as_table(y, "y")
            columns = y.columns if isinstance(y, Table) else np.atleast_2d(as_array(y, "y").T)
            names = (str(key),) if key is not None else getattr(y, "names", rows.outputs)
            for name, column in zip(
                names if set(names) <= set(is_boolean) else rows.outputs, typed or columns
            ):
                cells = pd.Series(column).dropna().to_numpy()
                is_boolean[name] = pd.api.types.infer_dtype(cells) == "boolean"
    return tuple(is_boolean.values())


def likelihood_of(sketch: Likelihood, output: int, outputs: int) -> Likelihood:
    """A likelihood's sketch, cut down to one of the outputs that it serves."""
    likelihood = for_output(sketch, output, outputs)
    for name, part in attributes(likelihood).items():
        if outputs > 1 and isinstance(part, functions.Function):
            setattr(likelihood, name, Selected(part, outputs, [output]))
    return likelihood


def check_no_row_values(sketch: Likelihood, rows: int) -> None:
    """Refuse a class of the user's that holds a flat array as long as the data."""
    for name, part in attributes(sketch).items() if rows >= policy.LEAST_ROWS else ():
        array = part.array if isinstance(part, Value) else part
        if isinstance(array, np.ndarray) and array.shape == (rows,) and name != "bin_edges":
            raise UnsupportedModelError(
                f"The {type(sketch).__name__} likelihood's {name} has a value for each row, which "
                f"its file would publish. {ROW_LEVELS}"
            )
