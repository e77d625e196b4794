"""Functions of the input that the package adds, for means and for noise levels."""

from collections.abc import Sequence

import tensorflow as tf
from gpflow.base import TensorType
from gpflow.functions import Function, MeanFunction

from ..aliases import Array, Numbers
from ..numerics.ops import TENSORFLOW, Ops
from .neighbours import shares_in_tensorflow

# The rows of a patch that only fills a `LocalNoise` up to its size.
UNUSED_ROWS = 1e-300


class RescaledFunction(MeanFunction):
    """`shift + gain · g((x − offset) / scale)`: a function of standardised data, in raw units."""

    def __init__(
        self,
        base: Function,
        offset: TensorType,
        scale: TensorType,
        shift: TensorType,
        gain: TensorType,
    ) -> None:
        super().__init__()
        self.base, self.offset, self.scale, self.shift, self.gain = base, offset, scale, shift, gain

    def __call__(self, X: TensorType) -> tf.Tensor:
        return self.shift + self.gain * self.base((X - self.offset) / self.scale)


class LocalNoise(Function):
    """The noise variance at `x`: the mean over the modules' rows near `x`.

    Rows are summed up as Gaussian patches, with `centres` and `widths` of shape `[A, D]`, and a
    number of `rows` and their `noise` of shape `[A]`. That is coarser than `SiteNoise`, but costs
    a fraction of its search, which a model without deviations has no other need for.
    """

    def __init__(
        self, centres: TensorType, widths: TensorType, rows: TensorType, noise: TensorType
    ) -> None:
        super().__init__()
        self.centres, self.widths, self.rows, self.noise = centres, widths, rows, noise

    def __call__(self, X: TensorType) -> tf.Tensor:
        arrays = X, self.centres, self.widths, self.rows, self.noise
        return local_noise(TENSORFLOW, *map(tf.convert_to_tensor, arrays))


def local_noise(
    ops: Ops, X: Numbers, centres: Numbers, widths: Numbers, rows: Numbers, noise: Numbers
) -> Numbers:
    """`LocalNoise`'s formula."""
    x, centres, precision = X - centres[0], centres - centres[0], 1 / (widths * widths)
    base = ops.log(rows) - ops.sum(ops.log(widths) + 0.5 * centres * centres * precision, -1)
    slopes = ops.concatenate([centres * precision, -0.5 * precision], -1)
    density = ops.concatenate([x, x * x], -1) @ ops.transpose(slopes) + base
    weights = ops.exp(density - ops.max(density, -1)[..., None])
    return weights @ noise[:, None] / ops.sum(weights, -1)[..., None]


class SiteNoise(Function):
    """The noise variance at `x`: that of each site, by its share of the rows near `x`.

    `variances` has one for each site, and last that of a new site. `assign` and `numpy` set and
    get them, as they do where a likelihood's variance is one parameter.
    """

    def __init__(self, variances: TensorType, near: Sequence[TensorType]) -> None:
        """:param near: the fields of a `Neighbourhood`."""
        super().__init__()
        self.variances, self.near = variances, list(near)

    def __call__(self, X: TensorType) -> tf.Tensor:
        rows = tf.reshape(X, [-1, X.shape[-1] or tf.shape(X)[-1]])
        noise = shares_in_tensorflow(self.near, rows).noise(TENSORFLOW, self.variances)
        return tf.reshape(noise, tf.shape(X[..., :1]))

    def assign(self, variances: TensorType) -> None:
        self.variances.assign(variances + 0 * self.variances)

    def numpy(self) -> Array:
        return self.variances.numpy()


class Selected(MeanFunction):
    """Some of the `width` columns of another function."""

    def __init__(self, base: Function, width: int, columns: list[int]) -> None:
        super().__init__()
        self.base, self.width, self.columns = base, width, columns

    def __call__(self, X: TensorType) -> tf.Tensor:
        whole = self.base(X) + tf.zeros(self.width, tf.float64)
        return tf.gather(whole, list(self.columns), axis=-1)
