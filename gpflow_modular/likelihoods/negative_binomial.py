"""Counts that scatter more than a Poisson's."""

import numpy as np
import tensorflow as tf
from gpflow.base import Parameter
from gpflow.utilities import positive
from scipy import special

from .. import policy
from ..aliases import Array
from ..data.columns import ColumnKey
from .counts import Rate

# From here on Stirling's series is good to 1e-11, and a difference of log gammas is not.
_STIRLING_SHAPE = 1e3


class NegativeBinomial(Rate):
    """Counts with mean `exposure · exp f`, and variance `mean + dispersion · mean²`.

    :param exposure: the name of a column of `X`, or its position in an array. With None it is 1.
    """

    def __init__(self, exposure: ColumnKey | None = None) -> None:
        super().__init__(exposure)
        self.dispersion = Parameter(
            policy.START_DISPERSION, transform=positive(policy.LEAST_DISPERSION)
        )

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        dispersion = np.asarray(self._excess())
        return special.betainc(1 / dispersion, y + 1, 1 / (1 + dispersion * mean))

    def _excess(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.dispersion, tf.float64)

    def _log_mass(self, size: tf.Tensor, f: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        shape, log_mean = 1 / self._excess(), f + tf.math.log(size)
        constant = _log_rising(shape, y) - tf.math.lgamma(y + 1)
        return constant + y * log_mean - (y + shape) * tf.nn.softplus(log_mean - tf.math.log(shape))

    def _slopes(self, size: tf.Tensor, f: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        shape = 1 / self._excess()
        share = tf.sigmoid(f + tf.math.log(size / shape))
        return y - (y + shape) * share, (y + shape) * share * (1 - share)


def _log_rising(shape: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """`log Γ(shape + y) − log Γ(shape) − y log shape`, which vanishes as the shape grows."""
    direct = tf.math.lgamma(shape + y) - tf.math.lgamma(shape) - y * tf.math.log(shape)
    series = (shape + y - 0.5) * tf.math.log1p(y / shape) - y - y / (12 * shape * (shape + y))
    return tf.where(shape > _STIRLING_SHAPE, series, direct)
