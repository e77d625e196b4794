"""Measurements that come with their standard errors."""

from collections.abc import Sequence

import tensorflow as tf
from gpflow.base import TensorType
from gpflow.likelihoods import ScalarLikelihood
from scipy import special

from ..aliases import Array, Numbers
from ..data.columns import ColumnKey
from .family import DENSITY_METHODS, OnArrays, column_key
from .quadrature import log_normal
from .quantiles import normal_quantiles


class KnownNoise(OnArrays, ScalarLikelihood):
    """`y ~ N(f, sd²)`, with a known sd for each row.

    :param sd: the name of a column of `X`, or its position in an array.
    """

    support, link = "real", "identity"

    def __init__(self, sd: ColumnKey) -> None:
        super().__init__()
        self.column = column_key("sd", sd)

    @property
    def sd(self) -> ColumnKey | None:
        return self.column

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        return special.ndtr((y - mean) / variance**0.5)

    def quantiles(self, X: Array, f: Sequence[Array], y: Sequence[Array], tails: Array) -> Array:
        if self._keeps("cdf", DENSITY_METHODS):
            return normal_quantiles(y[0], y[1], tails)
        return super().quantiles(X, f, y, tails)

    def _noise(self, X: TensorType) -> tf.Tensor:
        return self.given(X) ** 2

    def _scalar_log_prob(self, X: TensorType, F: TensorType, Y: TensorType) -> tf.Tensor:
        return log_normal(Y, F, self._noise(X))

    def _conditional_mean(self, X: TensorType, F: TensorType) -> tf.Tensor:
        return tf.identity(F)

    def _conditional_variance(self, X: TensorType, F: TensorType) -> tf.Tensor:
        return self._noise(X) + tf.zeros_like(F)

    def _variational_expectations(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        noise = self._noise(X)
        return tf.reduce_sum(log_normal(Y, Fmu, noise) - Fvar / (2 * noise), -1)

    def mean_and_var(self, X: Numbers, Fmu: Numbers, Fvar: Numbers) -> tuple[Numbers, Numbers]:
        return Fmu, Fvar + self._noise(X)

    def _predict_log_density(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        return tf.reduce_sum(log_normal(Y, Fmu, Fvar + self._noise(X)), -1)
