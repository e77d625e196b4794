"""The modules' part of a meta-GP's bound in TensorFlow, for GPflow's own optimisers."""

from typing import Any

import tensorflow as tf

from ..conditional import Conditional, moments
from ..engine.blocks import Sites
from ..kernels import covariance


def site_term(conditional: Conditional, mean_function: Any, block: Sites) -> tf.Tensor:
    """`−½‖y − R m‖² − ½ tr(R S Rᵀ)`, summed over a block of sites."""
    Z, R, points = (tf.constant(array[0]) for array in (block.Z, block.R, block.points))
    (count, rank, size), j, W = R.shape, block.function, conditional.W
    means = mean_function(points)
    mean = tf.reshape(means[:, tf.minimum(j, tf.shape(means)[1] - 1)], [count, size])
    mean, trace = tf.reshape(tf.linalg.matvec(R, mean), [1, -1]), 0.0
    for q in [j] if W is None else range(len(conditional.Z)):
        kernel, weight = conditional.kernels[q], 1.0 if W is None else W[j, q]
        K = tf.reshape(covariance(kernel, points, conditional.Z[q]), [count, size, -1])
        observed = tf.transpose(tf.reshape(R @ K, [count * rank, -1]))
        own, removed = moments(observed, *conditional.factors[q])
        prior = tf.reduce_sum(block.precision[0] * covariance(kernel, Z))
        mean += weight * own
        trace += weight**2 * (prior - tf.reduce_sum(removed))
    return -0.5 * (tf.reduce_sum(tf.square(block.y.ravel() - mean)) + trace)
