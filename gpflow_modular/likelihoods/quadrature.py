"""Expectations over one Gaussian at a time, on a Gauss-Hermite grid."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy.stats import kstwobign

from ..numerics.ops import ops_of

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(20)
WEIGHTS /= WEIGHTS.sum()

# A logistic variable is a normal one whose sd is twice a Kolmogorov variable. This is that mixture
# on an even grid in log sd, which holds its relative accuracy out to log odds of 30.
_LOGISTIC_SDS = np.geomspace(0.5, 7.0, 20)
_LOGISTIC_SHARES = _LOGISTIC_SDS * kstwobign.pdf(_LOGISTIC_SDS / 2)
_LOGISTIC_SHARES /= _LOGISTIC_SHARES.sum()


def on_grid(mean: tf.Tensor, var: tf.Tensor) -> tf.Tensor:
    """The values of `f` that `WEIGHTS` are for, along a new last axis."""
    return mean[..., None] + ops_of(var).sqrt(var)[..., None] * NODES


def expect(
    function: Callable[[tf.Tensor], tf.Tensor], mean: tf.Tensor, var: tf.Tensor, log: bool = False
) -> tf.Tensor:
    """`E[function(f)]` cell by cell, or with `log`, `log E[exp function(f)]`.

    `function` gets `f` with one more axis, last, for the grid.
    """
    values = function(on_grid(mean, var))
    if log:
        return tf.reduce_logsumexp(values + np.log(WEIGHTS), -1)
    return ops_of(values).weighed(values, WEIGHTS)


def mean_sigmoid(mean: tf.Tensor, var: tf.Tensor) -> tf.Tensor:
    """`E[σ(f)]`, at any variance. A grid over `f` is too coarse for `σ` once the sd passes 5."""
    ops = ops_of(mean)
    scores = -mean[..., None] / ops.sqrt(2 * (var[..., None] + _LOGISTIC_SDS**2))
    return ops.weighed(ops.erfc(scores), _LOGISTIC_SHARES / 2)


def sigmoid_moments(mean: tf.Tensor, var: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and the variance of `σ(f)`."""
    ops, share = ops_of(mean), mean_sigmoid(mean, var)
    by_grid = expect(lambda f: (ops.sigmoid(f) - share[..., None]) ** 2, mean, var)
    # `σ² = σ − σ′` holds where the grid is too coarse, but cancels at a small variance.
    widths = var[..., None] + _LOGISTIC_SDS**2
    densities = ops.exp(-0.5 * mean[..., None] ** 2 / widths) / ops.sqrt(2 * np.pi * widths)
    by_slope = share * (1 - share) - ops.weighed(densities, _LOGISTIC_SHARES)
    return share, ops.where(var < 1, by_grid, ops.maximum(by_slope, 0))


def log_normal(y: tf.Tensor, mean: tf.Tensor, var: tf.Tensor) -> tf.Tensor:
    return -0.5 * (np.log(2 * np.pi) + tf.math.log(var) + tf.square(y - mean) / var)


# Halvings of the range of `asinh z`. They bring Newton's method, which can cycle, close enough.
_HALVINGS, _NEWTON_STEPS = 6.0 / 2 ** np.arange(12), 3


def on_peak(
    log_mass: Callable[[tf.Tensor], tf.Tensor],
    slopes: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]],
    mean: tf.Tensor,
    var: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """`log E[exp log_mass(f)]` for a concave `log_mass`, and its peak's variance over `var`.

    A large count's peak falls between the nodes of the prior's grid, so this one is put on it.
    `log_mass` gets `f` with the grid's axis, and `slopes` gives its `∂/∂f` and `−∂²/∂f²` without.
    """
    sd = tf.sqrt(var)
    place = tf.zeros_like(mean + sd)
    for step in _HALVINGS:
        z = tf.sinh(place)
        place += step * tf.sign(sd * slopes(mean + sd * z)[0] - z)
    peak = tf.sinh(tf.stop_gradient(place))
    for _ in range(_NEWTON_STEPS):
        slope, curvature = slopes(mean + sd * peak)
        width = 1 / (1 + var * curvature)
        peak += width * (sd * slope - peak)

    def ratio(z: tf.Tensor) -> tf.Tensor:
        prior = log_normal(z, tf.zeros_like(z), tf.ones_like(z))
        placed = log_normal(z, peak[..., None], width[..., None])
        return log_mass(mean[..., None] + sd[..., None] * z) + prior - placed

    return expect(ratio, peak, width, log=True), width
