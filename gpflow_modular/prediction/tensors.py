"""From a tensor of cells to what a `Graph` and a likelihood take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tensorflow as tf
from gpflow.base import MeanAndVariance, TensorType
from gpflow.functions import Function

from ..data.columns import ColumnKey, Columns
from ..numerics.ops import TENSORFLOW
from .gaps import Gaps


@dataclass(frozen=True)
class CellReader:
    columns: Columns
    # The inducing points, among which an empty cell is taken to be.
    Z: TensorType

    def inputs(self, cells: tf.Tensor) -> tf.Tensor:
        return (
            self._gaps.filled(self._encoded(cells))
            if self.columns.takes_empty
            else self._encoded(cells)
        )

    def for_likelihood(self, cells: tf.Tensor, keys: Sequence[ColumnKey]) -> tf.Tensor:
        """The inputs, followed by these columns."""
        if not keys:
            return self.inputs(cells)
        given = tf.gather(cells, list(map(self.columns.position, keys)), axis=-1)
        return tf.concat([self.inputs(cells), given], -1)

    def predict_f(
        self,
        cells: tf.Tensor,
        function: Callable[[tf.Tensor], MeanAndVariance],
        mean_function: Function,
        marginal: bool = True,
    ) -> Sequence[tf.Tensor]:
        """`function` of the inputs, plus the mean function. Marginals allow for empty cells."""

        def with_mean(X: tf.Tensor) -> MeanAndVariance:
            mean, var = function(X)
            return mean + mean_function(X), var

        if self.columns.takes_empty and marginal and cells.shape.rank == 2:
            return self._gaps.marginals(with_mean, self._encoded(cells))
        return with_mean(self.inputs(cells))

    @property
    def _gaps(self) -> Gaps:
        return Gaps(TENSORFLOW, tf.stop_gradient(tf.convert_to_tensor(self.Z)))

    def _encoded(self, cells: tf.Tensor) -> tf.Tensor:
        if self.columns.is_plain:
            return cells
        X = self.columns.encode(cells, tf.experimental.numpy)
        return tf.ensure_shape(X, cells.shape[:-1] + [self.columns.width])
