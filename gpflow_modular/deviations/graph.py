"""The prediction under deviations in TensorFlow: for gradients, full covariances and export.

Nothing is cached. Each site that a batch of rows needs is conditioned afresh, so the result follows
the parameters, and a SavedModel holds no more than the sites.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..core.conditional import SharedFunction
from ..core.neighbours import Neighbourhood, shares_in_tensorflow
from .formulas import at_new_site, at_site, condition, interpolator
from .model import Deviations
from .witness import Stack, site_terms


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
        start = 0, tf.zeros_like(variance), kept.write(count, columns[:0])  # there may be no site
        _, total, kept = tf.while_loop(lambda i, *_: i < count, step, start)
        return total, kept.concat()


class SiteTensors:
    """One function's sites as constants, end to end, as they differ in size."""

    def __init__(self, deviations: Deviations) -> None:
        self.deviations, self.count = deviations, len(deviations.witnesses)

    @cached_property
    def _arrays(
        self,
    ) -> tuple[list[tuple[tf.Tensor, tf.Tensor]], list[tf.Tensor], tuple[tf.Tensor, ...]]:
        witnesses = self.deviations.witnesses
        sites = [witness.weighed for witness in witnesses]
        ragged = [[s.Z for s in sites], [s.R.ravel() for s in sites], [s.y for s in sites]]
        flat = [(np.concatenate(parts), np.cumsum([0, *map(len, parts)])) for parts in ragged]
        terms = zip(*(site_terms(witness, self.deviations.usual) for witness in witnesses))
        near = tuple(self.deviations.near) if self.count > 1 else ()
        with tf.init_scope():
            return tf.nest.map_structure(tf.constant, (flat, [*map(np.array, terms)], near))

    def stack(self, k: tf.Tensor) -> Stack:
        flat, terms, _ = self._arrays
        Z, R, y = (whole[ends[k] : ends[k + 1]] for whole, ends in flat)
        R = tf.reshape(R, [tf.shape(y)[0], tf.shape(Z)[0]])
        return Stack(Z, R, y, tf.zeros_like(Z[:, 0]), *(term[k] for term in terms))

    def pairs(self, X: tf.Tensor) -> Pairs:
        rows = tf.shape(X, tf.int64)[0]
        if self.count == 1:
            return Pairs(tf.zeros([rows], tf.int64), tf.range(rows), tf.ones_like(X[:, 0]), rows)
        shares = shares_in_tensorflow(Neighbourhood(*self._arrays[2]), X)
        cells = tf.where(shares.weight > 0)
        keys = tf.cast(tf.gather_nd(shares.owner, cells), tf.int64) * rows + cells[:, 0]
        pairs, weights = tf.unique(tf.sort(keys)).y, tf.gather_nd(shares.weight, cells)
        weights = tf.math.unsorted_segment_sum(
            weights, tf.searchsorted(pairs, keys), tf.size(pairs)
        )
        return Pairs(pairs // rows, pairs % rows, weights, rows)


class DeviatingSites:
    """Each function's `SiteTensors`. Being no list, it keeps them out of TensorFlow's tracking."""

    def __init__(self, deviations: tuple[Deviations, ...]) -> None:
        self.deviations = deviations
        self.each = [SiteTensors(of_function) for of_function in deviations]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return DeviatingSites, (self.deviations,)


def mixture_moments(
    shared: SharedFunction, sites: SiteTensors, X: tf.Tensor, full: bool
) -> MixtureMoments:
    """The mixture's moments at `X [n, D]`.

    Two rows' errors share the inducing values, and of the rest the root of each site's two weights.
    """
    features = shared.features(X)
    mean = tf.linalg.matvec(features, shared.weights)
    new, doubt = at_new_site(shared, sites.deviations, X, features, full), shared.doubt(features)

    def square(errors: tf.Tensor) -> tf.Tensor:
        return tf.matmul(errors, errors, transpose_b=True) if full else tf.reduce_sum(errors**2, 1)

    if not sites.count:
        return MixtureMoments(mean, new + square(doubt), doubt)
    pairs, spread = sites.pairs(X), sites.deviations.spread
    # A site's shift is one more column of error, as it varies from one site to the next.
    new_errors = tf.pad(doubt, [[0, 0], [1, 0]])

    def predict(site: tf.Tensor, span: slice) -> tuple[tf.Tensor, tf.Tensor]:
        stack, rows = sites.stack(site), pairs.row[span]
        fixed = condition(shared, spread, stack), interpolator(shared, stack)
        prediction = at_site(
            shared, spread, *fixed, tf.gather(X, rows), tf.gather(features, rows), full
        )
        root = tf.sqrt(prediction.support)[:, None]
        columns = (
            prediction.support[:, None],
            prediction.shift[:, None],
            shared.doubt(prediction.features),
        )
        return prediction.local * square(root), tf.concat(columns, 1)

    local, columns = pairs.sum(predict, new, tf.pad(new_errors, [[0, 0], [1, 0]]))
    support, errors = columns[:, :1], columns[:, 1:]
    seen = pairs.total(tf.ones_like(support)) + 1e-100
    scale, unseen = seen / (pairs.total(support) + 1e-100), tf.maximum(1 - seen, 0)
    local *= square(tf.sqrt(scale))
    pairs = pairs._replace(weight=pairs.weight * (support * tf.gather(scale, pairs.row))[:, 0])
    common = pairs.total(errors) + unseen * new_errors
    errors -= tf.gather(common, pairs.row)
    if full:
        local += pairs.sum(lambda _, span: (square(errors[span]), errors[:0]), new, errors)[0]
    else:
        local += pairs.total(square(errors)[:, None])[:, 0]
    local += square(tf.sqrt(unseen + 1e-300)) * (new + square(new_errors - common))
    return MixtureMoments(mean + common[:, 0], local + square(common[:, 1:]), common[:, 1:])
