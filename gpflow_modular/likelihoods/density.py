"""A likelihood's predictive log density, also where GPflow's grid is too coarse for it."""

import tensorflow as tf
from gpflow import logdensities
from gpflow.base import TensorType
from gpflow.likelihoods import Likelihood, Poisson

from .quadrature import expect, log_normal

_NEWTON_STEPS = 8


def log_density(
    likelihood: Likelihood, X: TensorType, mean: TensorType, var: TensorType, y: TensorType
) -> tf.Tensor:
    if type(likelihood) is Poisson and likelihood.invlink is tf.exp:
        log_rate = mean + tf.math.log(tf.cast(likelihood.binsize, tf.float64))
        return tf.reduce_sum(_of_counts(log_rate, tf.sqrt(var), y), -1)
    return likelihood.predict_log_density(X, mean, var, y)


def _of_counts(mean: tf.Tensor, sd: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """A large count's peak falls between the nodes of the prior's grid, so this one is put on it.

    The log rate is `mean + sd · z`, for a standard normal `z`.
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

    return expect(ratio, peak, width, log=True)
