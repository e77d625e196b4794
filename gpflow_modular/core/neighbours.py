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


class Neighbourhood(NamedTuple):
    """All modules' points `[P, D]`, as `(z − origin) / unit`, in runs that are near each other."""

    origin: Numbers
    unit: Numbers
    points: Numbers
    # For each point: its module, its rows, its module's squared spacing, and the noise variance.
    owner: Numbers
    mass: Numbers
    spacing: Numbers
    noise: Numbers
    # From 1 for a module with few others around its rows, to 0 for one in a crowd.
    alone: Numbers

    @classmethod
    def of(cls, Z: Sequence[Array], mass: Array, noise: Array) -> "Neighbourhood":
        """:param Z: each module's points; `mass` and `noise` run over all of them."""
        owner = np.repeat(np.arange(len(Z)), [len(inputs) for inputs in Z])
        near_rows = mass >= policy.LEAST_MASS * _by_module(owner, mass)[owner]
        points, owner, mass, noise = (a[near_rows] for a in (np.concatenate(Z), owner, mass, noise))
        origin, unit = points.min(0), metric(points, owner, mass)
        points = (points - origin) / unit
        # With the owner as one more coordinate, a point's nearest is one of its own module.
        apart = np.column_stack([points, owner * _FAR])
        keys = np.ascontiguousarray(apart).view(f"V{apart[0].nbytes}")[:, 0]
        _, first, same = np.unique(keys, return_index=True, return_inverse=True)
        points, apart, owner, noise = (a[first] for a in (points, apart, owner, noise))
        mass = np.bincount(same, mass)  # an exact GP repeats a point for each row there
        gaps = KDTree(apart).query(apart, 2)[0][:, 1]
        gaps = np.where(gaps < _FAR / 2, gaps**2, np.sum(points.var(0)))
        spacing = _by_module(owner, gaps)[owner] + 1e-12
        tree = KDTree(points)
        alone = _alone(tree, owner, spacing)[owner]
        order, padding = tree.indices, _RUN + -len(points) % _RUN

        def padded(array: Array, fill: float) -> Array:
            return np.concatenate([array[order], np.full((padding, *array.shape[1:]), fill)])

        by_point = (padded(array, 0.0) for array in (owner, mass, spacing, noise, alone))
        return cls(origin, unit, padded(points, _FAR), *by_point)

    def scaled(self, X: Numbers) -> Numbers:
        return (X - self.origin) / self.unit


class Shares(NamedTuple):
    """For each of `n` inputs."""

    # The modules of the nearest points, and their weights, `[n, NEAREST]`. What the weights lack
    # of 1 is the share of modules that were not looked at.
    owner: Numbers
    weight: Numbers
    noise: Numbers


def metric(points: Array, owner: Array, mass: Array) -> Array:
    """Each column's sd within a module, so that those which tell modules apart count for most."""
    moved = points - points[0]
    centres = np.stack([_by_module(owner, column) for column in moved.T], 1)
    within = np.sqrt(np.average((moved - centres[owner]) ** 2, 0, mass))
    extent = spread(points)
    return np.where(extent > 0, np.maximum(within, 1e-3 * extent), np.finfo(float).max)


def shares(ops: Ops, near: Neighbourhood, X: Numbers, nearest: Numbers) -> Shares:
    """:param nearest: the `NEAREST + 1` points nearest to each input, in order."""
    steps = ops.gather(near.points, nearest) - near.scaled(X)[:, None]
    gaps = ops.dot(steps, steps) + 1e-30
    owner, mass, spacing, noise, alone = (
        ops.gather(part, nearest[:, :-1])
        for part in (near.owner, near.mass, near.spacing, near.noise, near.alone)
    )
    gaps, edge = gaps[:, :-1], gaps[:, -1:]
    taper = ops.maximum(1 - gaps / edge, 0.0) ** 2 + 1e-60
    reach = ops.sum(taper, -1)[:, None]
    width = ops.dot(taper, spacing)[:, None] / reach + 1e-12
    weight = _normalised(
        ops, mass * taper * ((width + gaps[:, :1]) / (width + gaps)) ** policy.SHARPNESS
    )
    by_module = ops.dot(ops.indicator(owner[:, :, None] == owner[:, None]), weight[:, None])
    weight = _normalised(
        ops, weight * (1 - policy.LEAST_SHARE / ops.maximum(by_module, policy.LEAST_SHARE))
    )
    # No module is picked far from all their rows, or where all points are as near as the edge.
    weight *= ops.minimum(policy.NEAR_SPACINGS * ops.sqrt(width / gaps[:, :1]), 1.0) * ops.minimum(
        100 * reach, 1.0
    )
    usual = ops.dot(near.mass, near.noise) / ops.sum(near.mass)
    noise = ops.dot(weight, noise) + ops.maximum(1 - ops.sum(weight, -1), 0.0) * usual
    return Shares(owner, weight * alone, noise)


def shares_in_tensorflow(near: Neighbourhood, X: tf.Tensor) -> Shares:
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


def _alone(tree: KDTree, owner: Array, spacing: Array) -> Array:
    """By module, from how many have a point within a spacing of its own, at three of those."""
    order, sizes = np.argsort(owner, kind="stable"), np.bincount(owner)
    probes = order[(np.cumsum(sizes) - sizes)[:, None] + sizes[:, None] * np.array([1, 3, 5]) // 6]
    gaps, near = tree.query(tree.data[probes], np.arange(min(3 * policy.CROWD[1], tree.n)) + 1)
    others = np.sort(np.where(gaps**2 <= 0.6 * spacing[probes, None], owner[near], -1), -1)
    count = np.count_nonzero(np.diff(others, prepend=-1), -1)
    return np.interp(np.median(count, 1), policy.CROWD, [1, 0])


def _normalised(ops: Ops, weight: Numbers) -> Numbers:
    return weight / (ops.sum(weight, -1)[:, None] + 1e-150)


def _by_module(owner: Array, values: Array) -> Array:
    return np.bincount(owner, values) / np.bincount(owner)
