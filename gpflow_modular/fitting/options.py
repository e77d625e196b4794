"""Check the parts of a GP that a user passes to any entry point."""

import gpflow
import numpy as np
import tensorflow_probability as tfp
from gpflow.functions import Function
from gpflow.kernels import Kernel
from gpflow.likelihoods import Likelihood

from ..aliases import Array, Inducing, Likelihoods
from ..blueprints.describe import describe
from ..core.kernels import check_mixing
from ..core.structure import inducing_inputs
from ..data.cells import as_array
from ..data.columns import Columns
from ..data.inputs import learn_columns, read_cells
from ..data.tables import Table, as_table
from ..data.targets import keys_of
from ..errors import ArgumentError, DataError, UnsupportedModelError, check_count, check_type
from ..likelihoods import HeterogeneousLikelihood
from ..likelihoods.heterogeneous import check_likelihood, targets_in
from ..likelihoods.levels import ROW_LEVELS, has_row_levels


def check_parts(
    kernel: Kernel | None, mean_function: Function | None, likelihood: Likelihoods | None
) -> Likelihood | None:
    """Check the types of a GP's parts. Returns the likelihood, a list or dict of them as one."""
    check_type("kernel", kernel, Kernel)
    check_type("mean_function", mean_function, Function)
    if isinstance(likelihood, list | tuple | dict):
        likelihood = HeterogeneousLikelihood(likelihood)
    check_likelihood(likelihood)
    if has_row_levels(likelihood):
        raise UnsupportedModelError(
            f"This {type(likelihood).__name__} likelihood has a value for each row. {ROW_LEVELS}"
        )
    check_mixing(kernel)
    for part in filter(None, (kernel, mean_function, likelihood)):
        _check_underived(part)
    return likelihood


def _check_underived(part: gpflow.Module) -> None:
    """Training sees a derived value as a constant, and would leave its variables as they are."""
    sources: list[gpflow.Parameter] = []
    describe(part, sources)
    derived = (source for source in sources if type(source) is tfp.util.DeferredTensor)
    if any(tensor.trainable_variables for tensor in derived):
        raise UnsupportedModelError(
            f"This {type(part).__name__} holds a DeferredTensor of trainable variables, which "
            "cannot be trained here. Use a gpflow.Parameter, or train with GPflow and freeze."
        )


def read_inducing(
    inducing: Inducing | None,
    count: int | None,
    columns: Columns | None,
    likelihood: Likelihood | None,
) -> tuple[Array | None, Columns | None]:
    """The options `inducing_variable` and `num_inducing`, as points and their columns.

    A table gives rows, and an array the kernel's own inputs, as `module.Z` has them.
    """
    check_count("num_inducing", count)
    if inducing is None:
        return None, columns
    if isinstance(inducing, gpflow.inducing_variables.InducingVariables):
        inducing = inducing_inputs(inducing, 1)[0]
    what, keys = "inducing_variable", keys_of(targets_in(likelihood))
    table = as_table(inducing, what)
    if not isinstance(table, Table):
        array = as_array(table, what)
        width = columns.width if columns else array.shape[1] if array.ndim > 1 else 1
        Z, found = read_cells(array, Columns.numbers(width), what)
        columns = columns or found.beside(keys)
    elif columns is None:
        cells, columns = learn_columns(table, what=what, keys=keys)
        Z = columns.encode(cells)
    else:
        Z = columns.encode(read_cells(table, columns, what)[0])
    if np.isnan(Z).any():
        raise DataError("inducing_variable has an empty cell that the model has no input for.")
    if not len(Z) or count not in (None, len(Z)):
        asked = "" if count is None else f", but num_inducing is {count}. Give one of the two"
        raise ArgumentError(f"inducing_variable has {len(Z)} points{asked}.")
    return Z.copy(), columns
