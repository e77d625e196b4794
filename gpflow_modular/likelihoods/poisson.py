"""Counts of independent events."""

import tensorflow as tf
from gpflow.base import TensorType
from scipy import special

from ..aliases import Array
from .counts import Rate


def log_mass(size: tf.Tensor, f: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return y * (f + tf.math.log(size)) - size * tf.exp(f) - tf.math.lgamma(y + 1)


def slopes(size: tf.Tensor, f: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    mean = size * tf.exp(f)
    return y - mean, mean


class Poisson(Rate):
    """Counts with mean `exposure · exp f`.

    :param exposure: the name of a column of `X`, or its position in an array. With None it is 1.
    """

    is_poisson = True
    _log_mass, _slopes = staticmethod(log_mass), staticmethod(slopes)

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        return special.pdtr(y, mean)

    def _variational_expectations(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        return tf.reduce_sum(log_mass(self._size(X), Fmu + Fvar / 2, Y) - Y * Fvar / 2, -1)
