"""Names for the types that recur, above all those of what users pass in."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from gpflow.inducing_variables import InducingVariables
from gpflow.likelihoods import Likelihood
from numpy.typing import ArrayLike


class Frame(Protocol):
    """A table of pandas, Polars, Arrow or Dask."""

    @property
    def columns(self) -> object: ...


Array: TypeAlias = np.ndarray
# An array under NumPy, and a tensor under TensorFlow.
Numbers: TypeAlias = Any
PathLike: TypeAlias = str | os.PathLike[str]

Inputs: TypeAlias = ArrayLike | Frame
Pair: TypeAlias = tuple[Inputs, Inputs]
# `(X, y)`, or one such pair for each output.
Data: TypeAlias = Pair | Mapping[str, Pair]
Likelihoods: TypeAlias = Likelihood | Sequence[Likelihood] | Mapping[str, Likelihood]
Inducing: TypeAlias = Inputs | InducingVariables
OutputNames: TypeAlias = str | Sequence[str]
