"""Expectations over one Gaussian at a time, on a Gauss-Hermite grid."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from gpflow import logdensities
from scipy.stats import kstwobign

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(20)
WEIGHTS /= WEIGHTS.sum()

# A logistic variable is a normal one whose sd is twice a Kolmogorov variable. This is that mixture
# on an even grid in log sd, which holds its relative accuracy out to log odds of 30.
_LOGISTIC_SDS = np.geomspace(0.5, 7.0, 20)
_LOGISTIC_SHARES = _LOGISTIC_SDS * kstwobign.pdf(_LOGISTIC_SDS / 2)
_LOGISTIC_SHARES /= _LOGISTIC_SHARES.sum()


def expect(
    function: Callable[[tf.Tensor], tf.Tensor], mean: tf.Tensor, var: tf.Tensor, log: bool = False
) -> tf.Tensor:
    """`E[function(f)]` cell by cell, or with `log`, `log E[exp function(f)]`.

    `function` gets `f` with one more axis, last, for the grid.
    """
    values = function(mean[..., None] + tf.sqrt(var)[..., None] * NODES)
    if log:
        return tf.reduce_logsumexp(values + np.log(WEIGHTS), -1)
    return tf.tensordot(values, WEIGHTS, 1)


def mean_sigmoid(mean: tf.Tensor, var: tf.Tensor) -> tf.Tensor:
    """`E[σ(f)]`, at any variance. A grid over `f` is too coarse for `σ` once the sd passes 5."""
    scores = mean[..., None] * tf.math.rsqrt(2 * (var[..., None] + _LOGISTIC_SDS**2))
    return tf.tensordot(tf.math.erfc(-scores), _LOGISTIC_SHARES / 2, 1)


def log_normal(y: tf.Tensor, mean: tf.Tensor, var: tf.Tensor) -> tf.Tensor:
    return -0.5 * (np.log(2 * np.pi) + tf.math.log(var) + tf.square(y - mean) / var)


_NEWTON_STEPS = 8


def poisson_log_density(
    mean: tf.Tensor, sd: tf.Tensor, y: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """A large count's peak falls between the nodes of the prior's grid, so this one is put on it.

    The log rate is `mean + sd · z`, for a standard normal `z`. Also gives the peak's variance.
    """
    peak = sd * (y + 0.5) * (tf.math.log(y + 0.5) - mean) / (1 + sd**2 * (y + 0.5))
    for _ in range(_NEWTON_STEPS):
        rate = tf.exp(mean + sd * peak)
        width = 1 / (1 + sd**2 * rate)
        peak += width * (sd * (y - rate) - peak)

    def ratio(z: tf.Tensor) -> tf.Tensor:
        counted = logdensities.poisson(y[..., None], tf.exp(mean[..., None] + sd[..., None] * z))
        prior = log_normal(z, tf.zeros_like(z), tf.ones_like(z))
        return counted + prior - log_normal(z, peak[..., None], width[..., None])

    return expect(ratio, peak, width, log=True), width
