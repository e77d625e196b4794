"""The mixed model's prediction in TensorFlow: for gradients, full covariances and export.

Nothing is cached. Each site that a batch of rows needs is conditioned afresh, so the result follows
the parameters, and a SavedModel holds no more than the sites.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from .. import policy
from ..aliases import Array
from ..blueprints.internals import Trackable
from ..blueprints.variables import Held
from ..core.conditional import SharedFunction
from ..core.neighbours import Neighbourhood, Shares, shares_in_tensorflow
from ..numerics.threads import computing
from .formulas import at_site, condition
from .model import Deviations
from .stack import Stack


class MixtureMoments(NamedTuple):
    # Without the mean function.
    mean: tf.Tensor
    # `[n]`, or `[n, n]` if asked for.
    variance: tf.Tensor
    # The part of the error that comes from the shared inducing values, `[n, F]`.
    doubt: tf.Tensor


class Pairs(NamedTuple):
    """The sites that each of `rows` rows draws on, and their weights, sorted by site."""

    site: tf.Tensor
    row: tf.Tensor
    weight: tf.Tensor
    rows: tf.Tensor

    @classmethod
    def of(cls, shares: Shares) -> "Pairs":
        rows, cells = tf.shape(shares.weight, tf.int64)[0], tf.where(shares.weight > 0)
        keys = tf.gather_nd(shares.site, cells) * rows + cells[:, 0]
        pairs, weights = tf.unique(tf.sort(keys)).y, tf.gather_nd(shares.weight, cells)
        weights = tf.math.unsorted_segment_sum(
            weights, tf.searchsorted(pairs, keys), tf.size(pairs)
        )
        return cls(pairs // rows, pairs % rows, weights, rows)

    def total(self, by_pair: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(self.weight[:, None] * by_pair, self.row, self.rows)

    def sum(
        self,
        of_site: Callable[[tf.Tensor, slice], tuple[tf.Tensor, tf.Tensor]],
        variance: tf.Tensor,
        columns: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Call `of_site` on each site's run of pairs, for a (co)variance and some columns.

        Returns the weighted sum of the first, shaped as `variance`, and the second end to end.
        """
        used, _, counts = tf.unique_with_counts(self.site)
        ends, count = tf.cumsum(counts), tf.size(used)

        def step(
            i: tf.Tensor, total: tf.Tensor, kept: tf.TensorArray
        ) -> tuple[tf.Tensor, tf.Tensor, tf.TensorArray]:
            span = slice(ends[i] - counts[i], ends[i])
            (part, more), rows, weight = of_site(used[i], span), self.row[span], self.weight[span]
            cells = rows[:, None]
            if variance.shape.rank == 2:
                cells = tf.stack(tf.meshgrid(rows, rows, indexing="ij"), -1)
                weight = tf.sqrt(weight) * tf.sqrt(weight)[:, None]
            return i + 1, tf.tensor_scatter_nd_add(total, cells, weight * part), kept.write(i, more)

        shape = [None, columns.shape[1]]
        kept = tf.TensorArray(tf.float64, count + 1, infer_shape=False, element_shape=shape)
        start = 0, tf.zeros_like(variance), kept.write(count, columns[:0])  # there may be no row
        _, total, kept = tf.while_loop(lambda i, *_: i < count, step, start)
        return total, kept.concat()


class SiteTensors(Trackable):
    """Each function's `Deviations`, and the arrays that graphs need of them."""

    def __init__(self, deviations: tuple[Deviations, ...], live: bool = False) -> None:
        """:param live: whether graphs read variables, which follow `assign`, and not constants."""
        self.deviations, self.live = deviations, live
        self._made: dict[Hashable, tuple[Callable[[], object], Any]] = {}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SiteTensors, (self.deviations, self.live)

    def assign(self, deviations: tuple[Deviations, ...]) -> None:
        self.deviations = deviations
        for make, held in self._made.values():
            tf.nest.map_structure(Held.assign, held, make())

    def tensors(self, key: Hashable, make: Callable[[], object], resizable: bool = False) -> Any:
        """The nest of arrays that `make` gives. It is called once, and again by each `assign`."""
        if key not in self._made:
            with tf.init_scope(), computing():
                hold = partial(Held, resizable=resizable) if self.live else tf.constant
                self._made[key] = make, tf.nest.map_structure(hold, make())
        return tf.nest.map_structure(tf.convert_to_tensor, self._made[key][1])

    def end_to_end(self, function: int) -> tuple[list[tuple[tf.Tensor, tf.Tensor]], Neighbourhood]:
        """Each field of a `Stack` as one vector for all sites, with where each starts in it."""

        def make() -> tuple[list[tuple[Array, Array]], Neighbourhood]:
            sites, parts = self.deviations[function], {}
            for positions, stack in sites.stacks(policy.SITE_ROWS, range(len(sites.witnesses))):
                for place, k in enumerate(positions):
                    parts[k] = [np.ravel(array[place]) for array in stack]
            fields = zip(*(parts[k] for k in sorted(parts)))
            return [(np.concatenate(f), np.cumsum([0, *map(len, f)])) for f in fields], sites.near

        return self.tensors(function, make, resizable=True)

    def _trackable_children(self, save_type: str = "checkpoint", **_: object) -> dict[str, object]:
        held = tf.nest.flatten([held for _, held in self._made.values()])
        return {str(i): one for i, one in enumerate(held) if save_type != "checkpoint"}


def mixture_moments(
    shared: SharedFunction, sites: SiteTensors, X: tf.Tensor, full: bool
) -> MixtureMoments:
    """The mixture's moments at `X [n, D]`.

    Two rows' errors share the inducing values, and of the rest the root of each site's two weights.
    """
    fields, near = sites.end_to_end(shared.index)
    features, pairs = shared.features(X), Pairs.of(shares_in_tensorflow(near, X))

    def square(errors: tf.Tensor) -> tf.Tensor:
        return tf.matmul(errors, errors, transpose_b=True) if full else tf.reduce_sum(errors**2, 1)

    def predict(k: tf.Tensor, span: slice) -> tuple[tf.Tensor, tf.Tensor]:
        flat = Stack(*(whole[starts[k] : starts[k + 1]] for whole, starts in fields))
        inputs = near.points.shape[1]
        size = tf.size(flat.Z) // inputs
        shapes = [size, inputs], [-1, size], [-1], [5], [], [inputs], [], [], [], [size, size]
        stack = Stack(*map(tf.reshape, flat, [*shapes, shapes[0], shapes[0]]))
        rows = (tf.gather(part, pairs.row[span]) for part in (X, features))
        shift, own, local, *_ = at_site(shared, condition(shared, stack), *rows, full)
        # A site's mean is one more column of error, as it varies from one site to the next.
        mean = shift + tf.linalg.matvec(own, shared.weights)
        return local, tf.concat([mean[:, None], shared.doubt(own)], 1)

    nothing, columns = square(X[:, :0]), tf.pad(features, [[0, 0], [1, 0]])
    local, errors = pairs.sum(predict, nothing, columns)
    common = pairs.total(errors)
    errors -= tf.gather(common, pairs.row)
    if full:
        local += pairs.sum(lambda _, span: (square(errors[span]), errors[:0]), nothing, errors)[0]
    else:
        local += pairs.total(square(errors)[:, None])[:, 0]
    return MixtureMoments(common[:, 0], local + square(common[:, 1:]), common[:, 1:])
