"""Read a GP's blueprint as latents, functions and outputs that the engine can compute with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tensorflow as tf
from gpflow import functions, inducing_variables, kernels, likelihoods
from gpflow.base import TensorType

from ..aliases import Array
from ..blueprints.build import bind
from ..blueprints.tree import Node, Slot, Tree, holds, slots_of
from ..data.targets import Targets, naming_columns
from ..errors import UnsupportedModelError
from ..likelihoods import HeterogeneousLikelihood
from ..likelihoods.family import Family, function_count
from ..likelihoods.heterogeneous import output_likelihoods
from ..likelihoods.levels import level_at
from ..likelihoods.stock import family_of, targets_of
from ..numerics.linalg import T
from ..numerics.ops import NUMPY
from .covariance import PROFILES, Covariance, Pull, Sloped, Stationary, Traced, evaluate
from .cycles import Seasons
from .functions import UNUSED_ROWS, LocalNoise, local_noise
from .kernels import SlopedMatern52
from .seasonal import Seasonal
from .traced import Gradients, Values


class Field:
    """A mean or a noise level: a constant in a slot, zero, or any GPflow function of the input."""

    def __init__(self, source: Tree, method: Callable[..., tf.Tensor] | None = None) -> None:
        is_node = isinstance(source, Node)
        constant = source["c"] if is_node and source.cls is functions.Constant else source
        self.slot = constant.index if isinstance(constant, Slot) else None
        self.zero = is_node and source.cls is functions.Zero
        self.source, self.method = source, method or _call

    def constant(self, values: Values) -> Array:
        """The first problem's columns, if it is zero or a constant."""
        return np.zeros(1) if self.slot is None else values[self.slot][0].ravel()

    def __call__(self, values: Values, X: Array, columns: Sequence[int]) -> tuple[Array, Pull]:
        """Some columns at `X`, `[B, columns, n]`; a single column stands for all."""
        shape = len(X), len(columns), X.shape[1]
        if self.zero:
            return np.broadcast_to(0.0, shape), lambda G: {}
        if self.slot is not None:
            whole = values[self.slot].reshape(len(X), 1, -1)
        else:
            whole, pull_whole = evaluate(self.source, self.method, values, X)
        chosen = [0] * len(columns) if whole.shape[2] == 1 else list(columns)

        def pull(G: Array) -> Gradients:
            gradient = np.zeros_like(whole)
            for place, column in enumerate(chosen):
                part = G[:, place]
                gradient[..., column] += part if self.slot is None else part.sum(1, keepdims=True)
            if self.slot is None:
                return pull_whole(gradient)
            return {self.slot: gradient.reshape(values[self.slot].shape)}

        return np.broadcast_to(T(whole[..., chosen]), shape), pull


class LocalNoiseField(Field):
    """A `LocalNoise` that is not being trained, which needs no tracing."""

    def __call__(self, values: Values, X: Array, columns: Sequence[int]) -> tuple[Array, Pull]:
        patches = [
            values[self.source[name].index] for name in ("centres", "widths", "rows", "noise")
        ]
        patches = [array[:, (patches[2] > UNUSED_ROWS).any(0)] for array in patches]
        noise = np.stack([local_noise(NUMPY, *arrays) for arrays in zip(X, *patches)])
        return T(noise), lambda G: {}


def _noise_field(likelihood: Node) -> Field:
    variance = likelihood["variance"]
    if isinstance(variance, Slot):
        return Field(variance)
    held = not any(slot.trainable for slot in slots_of(variance))
    local = held and getattr(variance, "cls", None) is LocalNoise
    return LocalNoiseField(variance) if local else Field(likelihood, _noise)


def _call(function: functions.Function, X: tf.Tensor) -> tf.Tensor:
    return function(X)


def _noise(likelihood: likelihoods.Gaussian, X: tf.Tensor) -> tf.Tensor:
    return level_at(likelihood, "scale" if likelihood.variance is None else "variance", X)


@dataclass(frozen=True, eq=False)
class Output:
    """One column of targets. `likelihood` has slots for parameters; `noise` is set if Gaussian."""

    node: Node
    likelihood: likelihoods.Likelihood
    functions: slice
    noise: Field | None
    column: int
    # Its place among the columns that follow the inputs, if its likelihood names one.
    given: int | None

    @cached_property
    def family(self) -> Family:
        return family_of(self.likelihood)

    @cached_property
    def learns_noise(self) -> bool:
        return self.noise is not None and any(slot.trainable for slot in slots_of(self.node))

    def beside(self, X: Array, given: Array | None) -> Array:
        """The inputs `[..., D]` as its likelihood takes them: with its column, if it names one."""
        if self.given is None or given is None:
            return X
        return np.concatenate([X, given[..., self.given, None]], -1)

    def noise_at(self, values: Values, X: Array) -> tuple[Array, Pull]:
        assert self.noise is not None
        return self.noise(values, X, [self.column])


class Structure:
    """The layout of a tree `(kernel, mean, likelihood, Z of each latent)`."""

    def __init__(self, tree: Tree, functions: int | None) -> None:
        self.tree = tree
        self.kernel, self.mean_node, self.likelihood, inducing = tree
        self.inducing = [slot.index for slot in inducing]
        self.learns_inducing = any(slot.trainable for slot in inducing)
        self.latents = _latent_nodes(self.kernel, len(inducing))
        self.covariances = [covariance_of(node) for node in self.latents]
        self.mixing = mixing_slot(tree)
        self.learns_mixing = self.mixing is not None and self.kernel["W"].trainable
        self.functions = functions or len(inducing)
        self.mean = Field(self.mean_node)
        self.has_white = holds(self.kernel, kernels.White)

        mixed = issubclass(self.likelihood.cls, HeterogeneousLikelihood)
        self.outputs: list[Output] = []
        self.given: list[Targets] = []
        start = 0
        for d, part in enumerate(output_likelihoods(bind(self.likelihood), self.functions)):
            node = self.likelihood["likelihoods"]["items"][d] if mixed else self.likelihood
            noise = _noise_field(node) if node.cls is likelihoods.Gaussian else None
            span = slice(start, start + function_count(part))
            start = span.stop
            given = len(self.given) if family_of(part).column is not None else None
            self.given += naming_columns(targets_of([part]))
            self.outputs.append(Output(node, part, span, noise, 0 if mixed else d, given))
        if start != self.functions or len(self.latents) != len(inducing):
            raise UnsupportedModelError(
                f"The likelihood needs {start} function(s), but the kernel gives {self.functions} "
                f"from {len(self.latents)} latent(s). W must have one row for each function."
            )

    def per_unit(self, Y: Array, given: Array | None) -> Array:
        """Targets `[..., outputs]` as if each likelihood's column were 1."""
        Y = Y if given is None else Y.copy()
        for d, output in enumerate(self.outputs):
            if given is not None and output.given is not None:
                Y[..., d] = output.family.per_unit(given[..., output.given], Y[..., d])
        return Y

    @property
    def likelihoods(self) -> list[likelihoods.Likelihood]:
        return [output.likelihood for output in self.outputs]


def inducing_inputs(
    inducing: inducing_variables.InducingVariables, latents: int
) -> list[TensorType]:
    """Each latent's `Z`, from any GPflow arrangement of inducing points."""
    if isinstance(inducing, inducing_variables.MultioutputInducingVariables):
        parts = list(inducing.inducing_variables)
    else:
        parts = [inducing]
    if any(type(part) is not inducing_variables.InducingPoints for part in parts):
        raise UnsupportedModelError(
            f"Only inducing points are supported, not {type(parts[0]).__name__}."
        )
    return [part.Z for part in parts] * (latents if len(parts) == 1 else 1)


def mixing_slot(tree: Tree) -> int | None:
    mixes = issubclass(tree[0].cls, kernels.LinearCoregionalization)
    return tree[0]["W"].index if mixes else None


def _latent_nodes(kernel: Node, count: int) -> list[Node]:
    if issubclass(kernel.cls, kernels.LinearCoregionalization | kernels.SeparateIndependent):
        return list(kernel["kernels"]["items"])
    if issubclass(kernel.cls, kernels.SharedIndependent):
        return [kernel["kernel"]] * count
    if issubclass(kernel.cls, kernels.MultioutputKernel):
        raise UnsupportedModelError(
            f"{kernel.cls.__name__} is not supported: use ModularCoregionalization, "
            "SeparateIndependent or SharedIndependent."
        )
    return [kernel] * count


def covariance_of(node: Node) -> Covariance:
    if node.cls is SlopedMatern52 and not (node["slopes"].trainable or node["centre"].trainable):
        return Sloped(node)
    if node.cls is Seasonal:
        _, *cycles, _ = node["terms"]["kernels"]["items"]
        if not any(cycle["kernels"]["items"][1]["period"].trainable for cycle in cycles):
            return Seasons(node)
    return Stationary(node) if node.cls in PROFILES else Traced(node)
