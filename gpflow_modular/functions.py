"""Functions of the input that the package adds, for means and for noise levels."""

from typing import Any

import tensorflow as tf
from gpflow.base import TensorType
from gpflow.functions import Function, MeanFunction


class RescaledFunction(MeanFunction):
    """`shift + gain · g((x − offset) / scale)`: a function of standardised data, in raw units."""

    def __init__(self, base: Function, offset: Any, scale: Any, shift: Any, gain: Any) -> None:
        super().__init__()
        self.base, self.offset, self.scale, self.shift, self.gain = base, offset, scale, shift, gain

    def __call__(self, X: TensorType) -> tf.Tensor:
        return self.shift + self.gain * self.base((X - self.offset) / self.scale)


class LocalNoise(Function):
    """The noise variance at `x`: the mean over the modules' rows near `x`.

    Rows are summed up as Gaussian patches, with `centres` and `widths` of shape `[A, D]`, and a
    number of `rows` and their `noise` of shape `[A]`.
    """

    def __init__(self, centres: Any, widths: Any, rows: Any, noise: Any) -> None:
        super().__init__()
        self.centres, self.widths, self.rows, self.noise = centres, widths, rows, noise

    def __call__(self, X: TensorType) -> tf.Tensor:
        origin = self.centres[0]
        x, centres, precision = X - origin, self.centres - origin, 1 / tf.square(self.widths)
        base = tf.math.log(self.rows) - tf.reduce_sum(
            tf.math.log(self.widths) + 0.5 * tf.square(centres) * precision, -1
        )
        slopes = tf.concat([centres * precision, -0.5 * precision], -1)
        density = base + tf.tensordot(tf.concat([x, x * x], -1), slopes, [[-1], [-1]])
        return tf.tensordot(tf.nn.softmax(density), self.noise[:, None], 1)


class Selected(MeanFunction):
    """Some of the `width` columns of another function."""

    def __init__(self, base: Function, width: int, columns: list[int]) -> None:
        super().__init__()
        self.base, self.width, self.columns = base, width, columns

    def __call__(self, X: TensorType) -> tf.Tensor:
        whole = self.base(X) + tf.zeros(self.width, tf.float64)
        return tf.gather(whole, list(self.columns), axis=-1)
