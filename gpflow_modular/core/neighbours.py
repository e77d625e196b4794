"""Which modules the rows near an input came from.

Each inducing point stands for some rows. An input is shared among the points nearest to it, with
weights that fall to zero at the first one left out, so the shares are continuous.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.spatial import KDTree

from .. import policy
from ..aliases import Array, Numbers
from ..data.inputs import spread
from ..numerics.ops import TENSORFLOW, Ops

# TensorFlow has no tree, so it searches runs of this many points by their bounding boxes.
_RUN = 64
_FAR = 1e9
_GATHER_COST = 12


class Overlap(NamedTuple):
    """How far modules share their regions, judged by their points."""

    # For each point: the squared distance to its module's nearest other one, and how many other
    # modules have a point nearer than that.
    gaps: Array
    others: Array
    # For each point: from 1 where its module is alone there, to 0 where it is not.
    alone: Array
    # The same, but 0 only where nearly all other modules have rows too, or a crowd of them. An
    # input there names no site.
    claim: Array

    @classmethod
    def of(cls, points: Array, owner: Array, ignored: int = 0) -> "Overlap":
        """
        :param points: `[P, D]`, in units in which distances count alike.
        :param ignored: how many modules not to count among "all other modules".
        """
        gaps = own_gaps(points, owner)
        tree, others = KDTree(points), np.zeros(len(points))
        met = np.flatnonzero(tree.query(points, 2)[0][:, 1] ** 2 < 0.999 * gaps)
        distances, near = tree.query(points[met], 1 + np.arange(min(3 * policy.CROWD, tree.n)))
        nearer = (distances**2 < 0.999 * gaps[met, None]) & (owner[near] != owner[met, None])
        modules = np.sort(np.where(nearer, owner[near], -1), 1)
        others[met] = np.count_nonzero(np.diff(modules, prepend=-1), 1)
        alone = np.interp(by_module(owner, others == 0), policy.ALONE_SHARES, [0, 1])[owner]
        rivals = others / np.clip(owner.max() - ignored, 1, policy.CROWD)
        claim = np.maximum(np.interp(rivals, policy.RIVAL_SHARES, [1, 0]), alone)
        return cls(gaps, others, alone, claim)


class Neighbourhood(NamedTuple):
    """All modules' points `[P, D]`, as `(z − origin) / unit`, in runs that are near each other."""

    origin: Numbers
    unit: Numbers
    points: Numbers
    # For each point: its module, its rows, its module's squared spacing, and the noise variance
    # over its module's mean one.
    owner: Numbers
    mass: Numbers
    spacing: Numbers
    noise: Numbers
    # The part of its weight that goes to its module, and the site that gets the rest.
    claim: Numbers
    fallback: Numbers

    @classmethod
    def of(cls, Z: Sequence[Array], mass: Array, noise: Array, fallback: int) -> "Neighbourhood":
        """
        :param Z: each module's points; `mass` and `noise` run over all of them.
        :param fallback: the position of the module that rows are taken to come from where their
            inputs point to no other, or the number of modules for a new site.
        """
        owner = np.repeat(np.arange(len(Z)), [len(inputs) for inputs in Z])
        near_rows = mass >= policy.LEAST_MASS * by_module(owner, mass)[owner]
        points, owner, mass, noise = (a[near_rows] for a in (np.concatenate(Z), owner, mass, noise))
        origin, unit = points.min(0), metric(points, owner, mass)
        points = (points - origin) / unit
        apart = np.column_stack([points, owner])
        keys = np.ascontiguousarray(apart).view(f"V{apart[0].nbytes}")[:, 0]
        _, first, same = np.unique(keys, return_index=True, return_inverse=True)
        points, owner, noise = (array[first] for array in (points, owner, noise))
        mass = np.bincount(same, mass)  # an exact GP repeats a point for each row there
        gaps, _, _, claim = Overlap.of(points, owner, fallback < len(Z))
        spacing = by_module(owner, gaps)[owner] + 1e-12
        if fallback < len(Z):
            claim *= 1 - _holding(Z, Z[fallback])[owner]
        order, padding = KDTree(points).indices, _RUN + -len(points) % _RUN

        def padded(array: Array, fill: float = 0.0) -> Array:
            return np.concatenate([array[order], np.full((padding, *array.shape[1:]), fill)])

        by_point = map(padded, (owner, mass, spacing, noise, claim))
        return cls(origin, unit, padded(points, _FAR), *by_point, np.array(1.0 * fallback))

    def scaled(self, X: Numbers) -> Numbers:
        return (X - self.origin) / self.unit


class Shares(NamedTuple):
    """For each of `n` inputs: some sites `[n, ·]`, with repeats, and weights that sum to 1."""

    site: Numbers
    weight: Numbers
    # The noise variance there, over the mean one of those sites, `[n]`.
    relative_noise: Numbers

    def noise(self, ops: Ops, variances: Numbers) -> Numbers:
        """The noise variance at each input, from that of each site."""
        return self.relative_noise * ops.dot(self.weight, ops.gather(variances, self.site))


def own_gaps(points: Array, owner: Array) -> Array:
    """Each point's squared distance to the nearest other of its module; for a lone one, to any."""
    # With the owner as one more coordinate, a point's nearest is one of its own module.
    apart = np.column_stack([points, owner * _FAR])
    gaps = KDTree(apart).query(apart, 2)[0][:, 1]
    return np.where(gaps < _FAR / 2, gaps**2, np.sum(points.var(0)))


def metric(points: Array, owner: Array, mass: Array) -> Array:
    """Each column's sd within a module, so that those which tell modules apart count for most."""
    moved = points - points[0]
    centres = np.stack([by_module(owner, column) for column in moved.T], 1)
    within = np.sqrt(np.average((moved - centres[owner]) ** 2, 0, mass))
    extent = spread(points)
    return np.where(extent > 0, np.maximum(within, 1e-3 * extent), np.finfo(float).max)


def shares(ops: Ops, near: Neighbourhood, X: Numbers, nearest: Numbers) -> Shares:
    """The sites that rows at `X [n, D]` may come from.

    :param nearest: the `NEAREST + 1` points nearest to each input, in order.
    """
    steps = ops.gather(near.points, nearest) - near.scaled(X)[:, None]
    gaps = ops.dot(steps, steps) + 1e-30
    owner, mass, spacing, noise, claim = (ops.gather(part, nearest[:, :-1]) for part in near[3:-1])
    gaps, edge = gaps[:, :-1], gaps[:, -1:]
    taper = ops.maximum(1 - gaps / edge, 0.0) ** 2 + 1e-60
    reach = ops.sum(taper, -1)[:, None]
    width = ops.dot(taper, spacing)[:, None] / reach + 1e-12
    weight = _normalised(
        ops, mass * taper * ((width + gaps[:, :1]) / (width + gaps)) ** policy.SHARPNESS
    )
    of_module = ops.dot(ops.indicator(owner[:, :, None] == owner[:, None]), weight[:, None])
    weight = _normalised(
        ops, weight * (1 - policy.LEAST_SHARE / ops.maximum(of_module, policy.LEAST_SHARE))
    )
    # No module is picked far from all their rows, or where all points are as near as the edge.
    weight *= ops.minimum(policy.NEAR_SPACINGS * ops.sqrt(width / gaps[:, :1]), 1.0)
    weight *= ops.minimum(100 * reach, 1.0)
    relative_noise, weight = 1 + ops.dot(weight, noise - 1), weight * claim
    rest = ops.maximum(1 - 1e-12 - ops.sum(weight, -1), 0.0)[:, None]
    sites = ops.concatenate([owner, near.fallback + 0 * owner[:, :1]], 1)
    return Shares(ops.as_index(sites), ops.concatenate([weight, rest], 1), relative_noise)


def shares_in_tensorflow(near: Sequence[Numbers], X: tf.Tensor) -> Shares:
    """:param near: the fields of a `Neighbourhood`, as anything that converts to tensors."""
    near = Neighbourhood(*map(tf.convert_to_tensor, near))
    return shares(TENSORFLOW, near, X, _nearest(near.points, tf.stop_gradient(near.scaled(X))))


def _nearest(points: tf.Tensor, X: tf.Tensor) -> tf.Tensor:
    """What a `KDTree` gives, from the runs whose bounding box is near enough to matter."""
    inputs, rows = points.shape[1], tf.shape(X)[0]
    runs = tf.reshape(points, [-1, _RUN, inputs])
    low, high = tf.reduce_min(runs, 1), tf.reduce_max(runs, 1)

    def search(x: tf.Tensor) -> tf.Tensor:
        outside = tf.maximum(tf.maximum(low - x[:, None], x[:, None] - high), 0)
        least = tf.reduce_sum(outside**2, -1)

        def among(count: tf.Tensor | int) -> tuple[tf.Tensor, tf.Tensor]:
            chosen = tf.math.top_k(-least, count).indices
            gaps = tf.reduce_sum((tf.gather(runs, chosen) - x[:, None, None]) ** 2, -1)
            best = tf.math.top_k(-tf.reshape(gaps, [-1, count * _RUN]), policy.NEAREST + 1)
            run = tf.gather(chosen, best.indices // _RUN, batch_dims=1)
            return -best.values[:, -1:], run * _RUN + best.indices % _RUN

        within = tf.math.count_nonzero(least <= among(2)[0], 1, dtype=tf.int32)
        count = tf.maximum(tf.reduce_max(within), 1)
        # Boxes rule out little in many dimensions, and one product is far quicker than a gather.
        return tf.cond(
            _GATHER_COST * count > tf.shape(runs)[0], lambda: among_all(x), lambda: among(count)[1]
        )

    def among_all(x: tf.Tensor) -> tf.Tensor:
        closeness = tf.matmul(x, points, transpose_b=True) - tf.reduce_sum(points**2, 1) / 2
        return tf.math.top_k(closeness, policy.NEAREST + 1).indices

    length = tf.clip_by_value((1 << 23) // tf.size(points), 1, tf.clip_by_value(rows, 1, 1024))
    padded = tf.pad(X, [[0, tf.maximum(-rows % length, 1 - rows)], [0, 0]])
    indices = tf.map_fn(
        search,
        tf.reshape(padded, [-1, length, inputs]),
        fn_output_signature=tf.int32,
        parallel_iterations=1,
    )
    return tf.reshape(indices, [-1, policy.NEAREST + 1])[:rows]


def _holding(Z: Sequence[Array], rows: Array) -> Array:
    """For each module, about what share of the box around these `rows` is within its own box."""
    low, high = (np.array([end(points, 0) for points in Z]) for end in (np.min, np.max))
    centre, widths, varies = rows.mean(0), np.ptp(rows, axis=0), (high > low).any(0)
    inside = ((low <= centre) & (centre <= high))[:, varies].all(1)
    return inside * np.minimum(2 * (high - low + 1e-300) / (widths + 1e-300), 1)[:, varies].prod(1)


def _normalised(ops: Ops, weight: Numbers) -> Numbers:
    return weight / (ops.sum(weight, -1)[:, None] + 1e-150)


def by_module(owner: Array, values: Array) -> Array:
    """The mean of each module's values."""
    return np.bincount(owner, values) / np.bincount(owner)
