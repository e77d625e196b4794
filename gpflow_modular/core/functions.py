"""Functions of the input that the package adds, for means and for noise levels."""

from collections.abc import Container

import tensorflow as tf
from gpflow.base import TensorType
from gpflow.functions import Function, MeanFunction

from ..aliases import Numbers
from ..blueprints.internals import PartlySaved
from ..numerics.ops import TENSORFLOW, Ops
from .neighbours import Neighbourhood, shares_in_tensorflow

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


class LocalNoise(PartlySaved, Function):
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

    def _left_out(self, of_checkpoint: bool) -> Container[str]:
        # A meta-GP's checkpoint holds its noise itself, as `fit` may give that another form.
        return vars(self) if of_checkpoint else ()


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
    """The noise variance at `x`: that of each module, by its share of the rows near `x`."""

    def __init__(self, near: Neighbourhood) -> None:
        super().__init__()
        for name, array in near._asdict().items():
            setattr(self, name, array)

    def __call__(self, X: TensorType) -> tf.Tensor:
        near = Neighbourhood(
            *(tf.convert_to_tensor(getattr(self, f)) for f in Neighbourhood._fields)
        )
        noise = shares_in_tensorflow(near, tf.reshape(X, [-1, near.points.shape[1]])).noise
        return tf.reshape(noise, tf.shape(X[..., :1]))


class Selected(MeanFunction):
    """Some of the `width` columns of another function."""

    def __init__(self, base: Function, width: int, columns: list[int]) -> None:
        super().__init__()
        self.base, self.width, self.columns = base, width, columns

    def __call__(self, X: TensorType) -> tf.Tensor:
        whole = self.base(X) + tf.zeros(self.width, tf.float64)
        return tf.gather(whole, list(self.columns), axis=-1)
