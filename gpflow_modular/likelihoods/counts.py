"""What the likelihoods of counts share."""

import numpy as np
import tensorflow as tf
from gpflow.base import TensorType
from gpflow.likelihoods import ScalarLikelihood

from ..aliases import Array, Numbers
from ..data.columns import ColumnKey
from ..numerics.ops import ops_of
from .family import OnArrays, column_key
from .quadrature import expect, on_peak


class Counts(OnArrays, ScalarLikelihood):
    """A count of some size, an exposure or a number of trials, that is log-concave in `f`."""

    support = "counts"

    def _size(self, X: Numbers) -> Numbers:
        return np.ones(1) if self.column is None else self.given(X)

    def _log_mass(self, size: tf.Tensor, f: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def _slopes(self, size: tf.Tensor, f: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """`∂/∂f` and `−∂²/∂f²` of the log mass."""
        raise NotImplementedError

    def _scalar_log_prob(self, X: TensorType, F: TensorType, Y: TensorType) -> tf.Tensor:
        return self._log_mass(self._size(X), F, Y)

    def _variational_expectations(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        size, y = self._size(X)[..., None], Y[..., None]
        return tf.reduce_sum(expect(lambda f: self._log_mass(size, f, y), Fmu, Fvar), -1)

    def _predict_log_density(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        size = self._size(X)
        density, _ = on_peak(
            lambda f: self._log_mass(size[..., None], f, Y[..., None]),
            lambda f: self._slopes(size, f, Y),
            Fmu,
            Fvar,
        )
        return tf.reduce_sum(density, -1)


class Rate(Counts):
    """With mean `exposure · exp f`, and variance `mean + _excess · mean²`."""

    link = "log"

    def __init__(self, exposure: ColumnKey | None = None) -> None:
        super().__init__()
        self.column = None if exposure is None else column_key("exposure", exposure)

    @property
    def exposure(self) -> ColumnKey | None:
        return self.column

    def _excess(self) -> TensorType:
        return 0.0

    def per_unit(self, given: Array, y: Array) -> Array:
        return y / given

    def _conditional_mean(self, X: TensorType, F: TensorType) -> tf.Tensor:
        return self._size(X) * tf.exp(F)

    def _conditional_variance(self, X: TensorType, F: TensorType) -> tf.Tensor:
        mean = self._conditional_mean(X, F)
        return mean + self._excess() * tf.square(mean)

    def mean_and_var(self, X: Numbers, Fmu: Numbers, Fvar: Numbers) -> tuple[Numbers, Numbers]:
        ops = ops_of(Fmu)
        mean, excess = self._size(X) * ops.exp(Fmu + Fvar / 2), ops.constant(self._excess())
        return mean, mean + mean**2 * (ops.expm1(Fvar) + excess * ops.exp(Fvar))
