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
from ..blueprints.internals import assign_resized
from ..blueprints.variables import Held, Resizable
from ..core.functions import SiteNoise
from ..core.mixed import MixedKernel
from ..core.posterior import Posterior
from ..core.spec import Spec
from ..core.structure import inducing_inputs
from ..likelihoods.heterogeneous import HeterogeneousLikelihood


class Parts(NamedTuple):
    """A model's objects."""

    kernel: Kernel
    mean_function: Function
    likelihood: Likelihood
    inducing_variable: InducingVariables
    q_mu: gpflow.Parameter
    q_sqrt: gpflow.Parameter
    # Each function's `DeviationKernel`, in a mixed model.
    deviations: Sequence[Kernel] = ()

    def spec(self, sources: list[gpflow.Parameter] | None = None) -> Spec:
        inducing = inducing_inputs(self.inducing_variable, self.q_mu.shape[1])
        return Spec.of(
            self.kernel,
            self.mean_function,
            self.likelihood,
            inducing,
            *self.deviations,
            sources=sources,
        )

    def assign(self, gp: Spec, q: Posterior | None, roots: Array | None = None) -> None:
        """Take the values of `gp`, held ones too, and `q`.

        :param roots: each latent's `L`, for a model that is not whitened.
        """
        sources: list[gpflow.Parameter] = []
        before = self.spec(sources)
        for source, old, new in zip(sources, before.values, gp.values, strict=True):
            if not np.array_equal(old, new):
                source.assign(new)
        if q is None:
            return
        mean, root = q.mean[0], q.root[0]
        if roots is not None:
            mean, root = (roots @ mean[..., None])[..., 0], roots @ root
        self.q_mu.assign(mean.T)
        self.q_sqrt.assign(root)

    def live(self, resizable: bool) -> "Parts":
        """With variables for all that a meta-GP's `fit` may change, so that graphs follow it.

        :param resizable: whether that includes the number of inducing points.
        """
        for module in (
            m for part in (*self[:3], *self.deviations) for m in (part, *part.submodules)
        ):
            if isinstance(module, MixedKernel) and not isinstance(module.scaling, Held):
                module.scaling = Held(module.scaling)
            if isinstance(module, SiteNoise) and isinstance(module.variances, gpflow.Parameter):
                module.near = [Held(array.numpy(), i > 1) for i, array in enumerate(module.near)]
                module.variances = Resizable.like(module.variances, [None], [None])
        if not (resizable and self.has_free_q()):
            return self
        points = getattr(self.inducing_variable, "inducing_variable", self.inducing_variable)
        inputs, latents = points.Z.shape[1], self.q_mu.shape[1]
        points.Z = Resizable.like(points.Z, [None, inputs], [None, inputs])
        return self._replace(
            q_mu=Resizable.like(self.q_mu, [None, latents], [None, latents]),
            q_sqrt=Resizable.like(self.q_sqrt, [latents, None, None], [latents, None]),
        )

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
    state, values = dict(vars(model)), [(v, v.read_value()) for v in model.variables]
    try:
        yield
    except BaseException:
        for name, value in state.items():
            if vars(model)[name] is not value:
                setattr(model, name, value)
        for variable, value in values:
            assign_resized(variable, value)
        raise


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
