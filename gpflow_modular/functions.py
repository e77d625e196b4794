"""Functions of the input that the package adds, for means and for noise levels."""

from types import SimpleNamespace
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
        arrays = X, self.centres, self.widths, self.rows, self.noise
        return local_noise(_TENSORFLOW, *map(tf.convert_to_tensor, arrays))


def local_noise(ops: Any, X: Any, centres: Any, widths: Any, rows: Any, noise: Any) -> Any:
    """`LocalNoise`'s formula. `ops` is NumPy, or the same few names from TensorFlow."""
    x, centres, precision = X - centres[0], centres - centres[0], 1 / (widths * widths)
    base = ops.log(rows) - ops.sum(ops.log(widths) + 0.5 * centres * centres * precision, -1)
    slopes = ops.concatenate([centres * precision, -0.5 * precision], -1)
    density = ops.concatenate([x, x * x], -1) @ ops.transpose(slopes) + base
    weights = ops.exp(density - ops.max(density, -1)[..., None])
    return weights @ noise[:, None] / ops.sum(weights, -1)[..., None]


_TENSORFLOW = SimpleNamespace(
    log=tf.math.log,
    exp=tf.exp,
    sum=tf.reduce_sum,
    max=tf.reduce_max,
    concatenate=tf.concat,
    transpose=tf.transpose,
)


class Selected(MeanFunction):
    """Some of the `width` columns of another function."""

    def __init__(self, base: Function, width: int, columns: list[int]) -> None:
        super().__init__()
        self.base, self.width, self.columns = base, width, columns

    def __call__(self, X: TensorType) -> tf.Tensor:
        whole = self.base(X) + tf.zeros(self.width, tf.float64)
        return tf.gather(whole, list(self.columns), axis=-1)
