"""A likelihood's predictive log density, also where GPflow's grid is too coarse for it."""

import tensorflow as tf
from gpflow import logdensities
from gpflow.base import TensorType
from gpflow.likelihoods import Likelihood, Poisson

from .quadrature import expect, log_normal

_NEWTON_STEPS = 8
# The variance of a count's peak, over the prior's. Above this GPflow's grid holds, and is kept.
_NARROW_PEAK = 1 / 3


def log_density(
    likelihood: Likelihood, X: TensorType, mean: TensorType, var: TensorType, y: TensorType
) -> tf.Tensor:
    own = likelihood.predict_log_density(X, mean, var, y)
    if type(likelihood) is not Poisson or likelihood.invlink is not tf.exp:
        return own
    log_rate = mean + tf.math.log(tf.cast(likelihood.binsize, tf.float64))
    on_peak, width = _of_counts(log_rate, tf.sqrt(var), y)
    return tf.where(tf.reduce_any(width < _NARROW_PEAK, -1), tf.reduce_sum(on_peak, -1), own)


def _of_counts(mean: tf.Tensor, sd: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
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
