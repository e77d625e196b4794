"""The one bridge between a model's GPflow variables and the plain arrays that all else uses."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import gpflow
import numpy as np
from gpflow.functions import Function
from gpflow.inducing_variables import (
    InducingPoints,
    InducingVariables,
    SharedIndependentInducingVariables,
)
from gpflow.kernels import Kernel
from gpflow.likelihoods import Likelihood

from ..aliases import Array
from ..blueprints.describe import describe
from ..blueprints.tree import slots_of
from ..core.posterior import Posterior
from ..core.spec import Spec
from ..core.structure import inducing_inputs
from ..likelihoods.heterogeneous import HeterogeneousLikelihood, output_likelihoods


class Parts(NamedTuple):
    """A model's objects."""

    kernel: Kernel
    mean_function: Function
    likelihood: Likelihood
    inducing_variable: InducingVariables
    q_mu: gpflow.Parameter
    q_sqrt: gpflow.Parameter

    def spec(self, sources: list[gpflow.Parameter] | None = None) -> Spec:
        inducing = inducing_inputs(self.inducing_variable, self.q_mu.shape[1])
        return Spec.of(self.kernel, self.mean_function, self.likelihood, inducing, sources)

    def assign(self, gp: Spec, q: Posterior, roots: Array | None = None) -> None:
        """Take the values of `gp`, held ones too, and `q`.

        :param roots: each latent's `L`, for a model that is not whitened.
        """
        sources: list[gpflow.Parameter] = []
        before = self.spec(sources)
        for index in (slot.index for slot in slots_of(gp.tree) if slot.trainable is not None):
            if not np.array_equal(gp.values[index], before.values[index]):
                sources[index].assign(gp.values[index])
        mean, root = q.mean[0], q.root[0]
        if roots is not None:
            mean, root = (roots @ mean[..., None])[..., 0], roots @ root
        self.q_mu.assign(mean.T)
        self.q_sqrt.assign(root)

    def copy_at(self, Z: Array, q: Posterior) -> "Parts":
        """With variables of its own, on these points and with this `q`."""
        kernel, mean, likelihood, inducing = gpflow.utilities.deepcopy(self[:4])
        if Z.tobytes() != self.inducing_bytes():
            inducing = inducing_for(kernel, inducing_points_at(Z))
        return Parts(kernel, mean, likelihood, inducing, *q_parameters(q))

    def has_free_q(self) -> bool:
        """Whether `q` may be any Gaussian, so that it can be solved for."""
        free = (
            getattr(p, "trainable", False) and p.prior is None for p in (self.q_mu, self.q_sqrt)
        )
        return all(free) and len(self.q_sqrt.shape) == 3

    def inducing_bytes(self) -> bytes:
        return np.asarray(inducing_inputs(self.inducing_variable, 1)[0]).tobytes()

    def digest(self) -> str:
        """Of `q`'s mean and the inducing points, which any training changes."""
        arrays = self.q_mu, *inducing_inputs(self.inducing_variable, 1)
        return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()


@contextmanager
def all_or_nothing(model: gpflow.Module) -> Iterator[None]:
    """If anything goes wrong, put the model's attributes and variables back as they were."""
    state, values = dict(vars(model)), [(v, v.numpy()) for v in model.variables]
    try:
        yield
    except BaseException:
        for name, value in state.items():
            if vars(model)[name] is not value:
                setattr(model, name, value)
        for variable, value in values:
            variable.assign(value)
        raise


def retire(q_mu: gpflow.Parameter) -> None:
    """Make whatever still holds this replaced parameter fail, and not go stale."""
    q_mu.unconstrained_variable.assign(np.nan * q_mu.unconstrained_variable)


def q_parameters(q: Posterior) -> tuple[gpflow.Parameter, gpflow.Parameter]:
    q_sqrt = gpflow.Parameter(q.root[0], transform=gpflow.utilities.triangular(), dtype=np.float64)
    return gpflow.Parameter(q.mean[0].T, dtype=np.float64), q_sqrt


def inducing_points_at(Z: Array) -> InducingPoints:
    """In float64, whatever GPflow's `default_float` is."""
    return InducingPoints(gpflow.Parameter(Z, dtype=np.float64))


def with_defaults(
    likelihood: Likelihood, outputs: Sequence[str], sketches: Mapping[str, Likelihood]
) -> Likelihood:
    """`likelihood`, in which each output named in `sketches` has that one, built."""
    built = {
        name: (blueprint := describe(part)).build(blueprint.tree) for name, part in sketches.items()
    }
    if not isinstance(likelihood, HeterogeneousLikelihood):
        return built.get(outputs[0], likelihood)
    if built:  # a new list, as TensorFlow will not checkpoint one that was changed in place
        parts = zip(outputs, likelihood.likelihoods)
        likelihood.likelihoods = [built.get(name, part) for name, part in parts]
    return likelihood


def assign_alike(
    likelihood: Likelihood, outputs: Sequence[str], sketches: Mapping[str, Likelihood]
) -> dict[str, Likelihood]:
    """Assign each sketch's values to its output's parameters. Returns those of another form."""
    others = {}
    for name, part in zip(outputs, output_likelihoods(likelihood, len(outputs))):
        if name not in sketches:
            continue
        parameters: list[gpflow.Parameter] = []
        old, new = describe(part, parameters).values, describe(sketches[name]).values
        same = [value.shape for value in old] == [value.shape for value in new]
        if same and all(isinstance(source, gpflow.Parameter) for source in parameters):
            for parameter, value in zip(parameters, new):
                parameter.assign(value)
        else:
            others[name] = sketches[name]
    return others


def inducing_for(kernel: Kernel, inducing: InducingVariables) -> InducingVariables:
    """Plain inducing points are shared among the latents of a multi-output kernel."""
    several = isinstance(kernel, gpflow.kernels.MultioutputKernel)
    plain = isinstance(inducing, InducingPoints)
    return SharedIndependentInducingVariables(inducing) if several and plain else inducing


def likelihood_sketches(
    gp: Spec, outputs: Sequence[str], names: Collection[str]
) -> dict[str, Likelihood]:
    """The likelihoods of some outputs."""
    pairs = zip(outputs, gp.structure.outputs)
    return {name: gp.sketch(output.node) for name, output in pairs if name in names}
