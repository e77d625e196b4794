"""GPflow objects for the parts of a meta-GP that the package makes."""

from collections.abc import Mapping, Sequence
from typing import Any

import gpflow

from ..blueprint import describe
from ..engine.prior import Posterior
from ..likelihoods import HeterogeneousLikelihood


def q_parameters(q: Posterior) -> tuple[gpflow.Parameter, gpflow.Parameter]:
    q_sqrt = gpflow.Parameter(q.root[0], transform=gpflow.utilities.triangular())
    return gpflow.Parameter(q.mean[0].T), q_sqrt


def with_defaults(likelihood: Any, outputs: Sequence[str], sketches: Mapping[str, Any]) -> Any:
    """`likelihood`, in which each output named in `sketches` has that one, built."""
    built = {name: (own := describe(part)).build(own.tree) for name, part in sketches.items()}
    if not isinstance(likelihood, HeterogeneousLikelihood):
        return built.get(outputs[0], likelihood)
    if built:  # a new list, as TensorFlow will not checkpoint one that was changed in place
        parts = zip(outputs, likelihood.likelihoods)
        likelihood.likelihoods = [built.get(name, part) for name, part in parts]
    return likelihood
