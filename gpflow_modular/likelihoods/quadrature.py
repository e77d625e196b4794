"""Expectations over one Gaussian at a time, on GPflow's Gauss-Hermite grid."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from gpflow.quadrature.gauss_hermite import gh_points_and_weights

_POINTS = 20


def expect(
    function: Callable[[tf.Tensor], tf.Tensor], mean: tf.Tensor, var: tf.Tensor, log: bool = False
) -> tf.Tensor:
    """`E[function(f)]` cell by cell, or with `log`, `log E[exp function(f)]`.

    `function` gets `f` with one more axis, last, for the grid.
    """
    nodes, weights = gh_points_and_weights(_POINTS)
    values = function(mean[..., None] + tf.sqrt(var)[..., None] * nodes)
    if log:
        return tf.reduce_logsumexp(values + tf.math.log(weights), -1)
    return tf.tensordot(values, weights, 1)


def log_normal(y: tf.Tensor, mean: tf.Tensor, var: tf.Tensor) -> tf.Tensor:
    return -0.5 * (np.log(2 * np.pi) + tf.math.log(var) + tf.square(y - mean) / var)
