"""Classes that only files of format version 2 hold, so that those predict as they did."""

import tensorflow as tf
from gpflow import kernels
from gpflow.base import TensorType
from gpflow.functions import Function

from .neighbours import shares_in_tensorflow


class SlopedMatern52(kernels.Matern52):
    """A Matérn kernel plus a linear one: a slope on each input, with the prior sd `slopes`."""

    slopes: TensorType
    centre: TensorType

    def K(self, X: TensorType, X2: TensorType | None = None) -> tf.Tensor:
        x, x2 = X - self.centre, None if X2 is None else X2 - self.centre
        rises = x * self.slopes**2
        if x2 is None:
            return super().K(x) + tf.matmul(rises, x, transpose_b=True)
        return super().K(x, x2) + tf.tensordot(rises, x2, [[-1], [-1]])

    def K_diag(self, X: TensorType) -> tf.Tensor:
        return super().K_diag(X) + tf.reduce_sum(((X - self.centre) * self.slopes) ** 2, -1)


class PointNoise(Function):
    """The noise variance at `x`, from that at each of the modules' points near `x`."""

    def __call__(self, X: TensorType) -> tf.Tensor:
        usual = tf.reduce_sum(self.mass * self.noise) / tf.reduce_sum(self.mass)
        near = self.origin, self.unit, self.points, self.owner, self.mass, self.spacing
        rest = self.noise / usual, self.alone, 0 * usual
        found = shares_in_tensorflow([*near, *rest], tf.reshape(X, [-1, self.points.shape[1]]))
        return tf.reshape(usual * found.relative_noise, tf.shape(X[..., :1]))
