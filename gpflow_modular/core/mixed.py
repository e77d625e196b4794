"""The kernels of the mixed model `f_k = g + a_k + b_kᵀ s(x) + h_k`, in TensorFlow and in NumPy.

The shared function `g` and a site's deviation `f_k − g` have kernels of one form,

    k(x, x′) = intercept_variance + Σ_d slope_variances_d s_d(x) s_d(x′) + Matérn terms in s(x)

All parameters are in the raw units of the inputs and of the function.
"""

from typing import ClassVar

import numpy as np
import tensorflow as tf
from gpflow import kernels
from gpflow.base import Parameter, TensorType
from gpflow.utilities.ops import square_distance

from ..aliases import Array, Numbers
from ..blueprints.build import sketch
from ..blueprints.tree import Node, constant, positive
from ..numerics.linalg import T
from ..numerics.ops import NUMPY, TENSORFLOW, Ops
from .covariance import INPUT, Pull, Stationary
from .traced import Gradients, Values, accumulate


def compressed(ops: Ops, X: Numbers, centre: Numbers, reach: Numbers, width: Numbers) -> Numbers:
    """`s(x)`, which is `x − centre` up to `reach`, and levels off one `width` beyond it.

    So a far value of a skewed input cannot make a count explode. An input whose reach and width
    are 0 is ignored.
    """
    within = ops.minimum(ops.maximum(X - centre, -reach), reach)
    return within + width * ops.tanh((X - centre - within) / (width + ops.indicator(width == 0)))


class MixedKernel(kernels.Kernel):
    """An intercept, a slope on each input, and Matérn terms that share their `lengthscales`."""

    # For each Matérn term: the name of its variance, its family and a factor on the lengthscales.
    terms: ClassVar[tuple[tuple[str, type, float], ...]]
    intercept_variance: Parameter
    slope_variances: Parameter
    lengthscales: Parameter
    # The centre, reach and width of `compressed`, `[3, D]`.
    scaling: TensorType

    @classmethod
    def sketch(cls, inputs: int, **parameters: object) -> "MixedKernel":
        fields = {name: positive(1.0) for name, _, _ in cls.terms} | parameters
        lengthscales, scaling = positive(np.ones(inputs)), constant(np.zeros((3, inputs)))
        return sketch(
            cls, active_dims=slice(None), lengthscales=lengthscales, scaling=scaling, **fields
        )

    def K(self, X: TensorType, X2: TensorType | None = None) -> tf.Tensor:
        s, s2 = self._compressed(X), None if X2 is None else self._compressed(X2)
        if s2 is None:
            K = tf.matmul(s * self.slope_variances, s, transpose_b=True)
        else:
            K = tf.tensordot(s * self.slope_variances, s2, [[-1], [-1]])
        scaled = (part if part is None else part / self.lengthscales for part in (s, s2))
        distance = tf.sqrt(tf.maximum(square_distance(*scaled), 1e-36))
        for name, family, stretch in self.terms:
            K += sketch(family, variance=getattr(self, name)).K_r(distance / stretch)
        return K + self.intercept_variance

    def K_diag(self, X: TensorType) -> tf.Tensor:
        slopes = tf.reduce_sum(self._compressed(X) ** 2 * self.slope_variances, -1)
        return (
            sum((getattr(self, term[0]) for term in self.terms), slopes) + self.intercept_variance
        )

    def curved_variance(self) -> float:
        """That of the Matérn terms. Correlations between outputs leave the linear part out."""
        return float(sum(np.asarray(getattr(self, term[0])) for term in self.terms))

    def _compressed(self, X: TensorType) -> tf.Tensor:
        return compressed(TENSORFLOW, X, *tf.unstack(tf.convert_to_tensor(self.scaling)))


class SharedKernel(MixedKernel):
    """That of `g`. Its intercept and slopes have a broad prior, which is held.

    Its rough term keeps forecasts and gaps from being too sure.
    """

    terms = ("variance", kernels.Matern52, 1.0), ("rough_variance", kernels.Matern12, 3.0)

    @classmethod
    def default(cls, inputs: int) -> MixedKernel:
        level, slopes = positive(1.0, trainable=False), positive(np.ones(inputs), trainable=False)
        return cls.sketch(inputs, intercept_variance=level, slope_variances=slopes)


class DeviationKernel(MixedKernel):
    """That of a site's random intercept `a_k`, random slopes `b_k` and smooth deviation `h_k`.

    `regional_weight` is no part of `K`. It scales the detail that a module keeps in a region of
    its own: see `deviations/formulas.py`.
    """

    terms = (("variance", kernels.Matern32, 1.0),)
    regional_weight: Parameter

    @classmethod
    def default(cls, inputs: int) -> MixedKernel:
        return cls.sketch(
            inputs,
            intercept_variance=positive(1.0),
            slope_variances=positive(np.ones(inputs)),
            regional_weight=positive(1.0),
        )


class Mixed(Stationary):
    """A `MixedKernel` in NumPy. As a `Stationary`, it has the slots of its first Matérn term."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, node.cls.terms[0][1])  # type: ignore[attr-defined]
        self.terms = [
            (Stationary(node, family, name), stretch)
            for name, family, stretch in node.cls.terms  # type: ignore[attr-defined]
        ]
        self.intercept, self.slopes = (
            node["intercept_variance"].index,
            node["slope_variances"].index,
        )
        self.scaling = node["scaling"].index

    def compressed(self, values: Values, X: Array) -> Array:
        """`s(X)`, for `X [B, ..., n, D]`."""
        return compressed(NUMPY, X, *self._scaling(values, X))

    def between(self, values: Values, Z: Array, X: Array) -> tuple[Array, Pull]:
        z, x = self.compressed(values, Z), self.compressed(values, X)
        slopes = _by_problem(values[self.slopes], Z)
        K, pulls = (z * slopes) @ T(x), []
        K += _by_problem(values[self.intercept], Z)
        for term, stretch in self.terms:
            part, pull_term = term.between(values, z / stretch, x / stretch)
            K += part
            pulls.append((pull_term, stretch))

        def pull(G: Array) -> Gradients:
            by_z, count = G @ x, len(G)
            gradients: Gradients = {
                self.intercept: G.reshape(count, -1).sum(1),
                self.slopes: (by_z * z).reshape(count, -1, z.shape[-1]).sum(1),
                INPUT: by_z * slopes,
            }
            for pull_term, stretch in pulls:
                by_slot = pull_term(G)
                accumulate(gradients, by_slot | {INPUT: by_slot[INPUT] / stretch})
            _, reach, width = self._scaling(values, Z)
            beyond = np.maximum(np.abs(z) - reach, 0) / (width + (width == 0))
            return gradients | {INPUT: gradients[INPUT] * (width > 0) * (1 - beyond**2)}

        return K, pull

    def diagonal(self, values: Values, X: Array) -> tuple[Array, Pull]:
        squares = self.compressed(values, X) ** 2
        constants = [self.intercept, *(term.variance for term, _ in self.terms)]
        slopes = (squares @ values[self.slopes][..., None])[..., 0]

        def pull(G: Array) -> Gradients:
            return {self.slopes: (G[:, None] @ squares)[:, 0], **dict.fromkeys(constants, G.sum(1))}

        return slopes + sum(values[slot] for slot in constants)[:, None], pull  # type: ignore[index]

    def _scaling(self, values: Values, X: Array) -> list[Array]:
        return [_by_problem(row, X) for row in values[self.scaling].swapaxes(0, 1)]


def _by_problem(value: Array, X: Array) -> Array:
    """A value `[B]` or `[B, D]`, shaped to broadcast against `X [B, ..., D]`."""
    return value.reshape(len(X), *[1] * (X.ndim - 2), -1)
