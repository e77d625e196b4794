"""GPflow objects for the parts of a meta-GP that the package makes."""

from collections.abc import Mapping, Sequence
from typing import Any

import gpflow
import numpy as np
from gpflow.inducing_variables import InducingPoints

from ..blueprint import describe
from ..engine.prior import Posterior
from ..inputs import Array
from ..likelihoods import HeterogeneousLikelihood
from ..likelihoods.heterogeneous import output_likelihoods


def q_parameters(q: Posterior) -> tuple[gpflow.Parameter, gpflow.Parameter]:
    q_sqrt = gpflow.Parameter(q.root[0], transform=gpflow.utilities.triangular(), dtype=np.float64)
    return gpflow.Parameter(q.mean[0].T, dtype=np.float64), q_sqrt


def inducing_points_at(Z: Array) -> InducingPoints:
    """In float64, whatever GPflow's `default_float` is."""
    return InducingPoints(gpflow.Parameter(Z, dtype=np.float64))


def with_defaults(likelihood: Any, outputs: Sequence[str], sketches: Mapping[str, Any]) -> Any:
    """`likelihood`, in which each output named in `sketches` has that one, built."""
    built = {name: (own := describe(part)).build(own.tree) for name, part in sketches.items()}
    if not isinstance(likelihood, HeterogeneousLikelihood):
        return built.get(outputs[0], likelihood)
    if built:  # a new list, as TensorFlow will not checkpoint one that was changed in place
        parts = zip(outputs, likelihood.likelihoods)
        likelihood.likelihoods = [built.get(name, part) for name, part in parts]
    return likelihood


def assign_alike(
    likelihood: Any, outputs: Sequence[str], sketches: Mapping[str, Any]
) -> dict[str, Any]:
    """Assign each sketch's values to its output's parameters. Returns those of another form."""
    others = {}
    for name, part in zip(outputs, output_likelihoods(likelihood, len(outputs))):
        if name not in sketches:
            continue
        parameters: list[Any] = []
        old, new = describe(part, parameters).values, describe(sketches[name]).values
        same = [value.shape for value in old] == [value.shape for value in new]
        if same and all(isinstance(own, gpflow.Parameter) for own in parameters):
            for parameter, value in zip(parameters, new):
                parameter.assign(value)
        else:
            others[name] = sketches[name]
    return others
