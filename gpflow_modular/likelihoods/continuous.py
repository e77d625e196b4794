"""Likelihoods with one function for the mean and one for the spread."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from gpflow.base import TensorType
from gpflow.likelihoods import MultiLatentLikelihood
from gpflow.quadrature import NDiagGHQuadrature
from numpy.typing import ArrayLike
from scipy import special

from ..aliases import Array, Numbers
from ..numerics.ops import ops_of
from .family import DENSITY_METHODS, OnArrays
from .quadrature import WEIGHTS, expect, log_normal, on_grid
from .quantiles import Grid, Outcomes, beta_cdf, gamma_cdf


class _TwoFunctions(OnArrays, MultiLatentLikelihood):
    def __init__(self, **options: Any) -> None:
        super().__init__(latent_dim=2, **options)

    def _distribution(self, f: tf.Tensor, g: tf.Tensor) -> tfp.distributions.Distribution:
        raise NotImplementedError

    def _log_prob(self, X: TensorType, F: TensorType, Y: TensorType) -> tf.Tensor:
        return self._distribution(F[..., 0], F[..., 1]).log_prob(Y[..., 0])

    def _conditional_mean(self, X: TensorType, F: TensorType) -> tf.Tensor:
        return self._distribution(F[..., :1], F[..., 1:]).mean()

    def _conditional_variance(self, X: TensorType, F: TensorType) -> tf.Tensor:
        return self._distribution(F[..., :1], F[..., 1:]).variance()


class HetGaussian(_TwoFunctions):
    """`y ~ N(f, exp g)`: a mean and a log variance."""

    support = "real"

    def start(self, mean: Array, variance: Array) -> tuple[ArrayLike, ArrayLike]:
        return np.hstack([mean, np.log(variance / 2)]), np.hstack([variance, variance**0])

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        return special.ndtr((y - mean) / np.sqrt(variance))

    def _mixture(self, X: Array, mean: Array, var: Array, grid: Grid | None = None) -> Outcomes:
        if not self._keeps("cdf", DENSITY_METHODS):
            return super()._mixture(X, mean, var, grid)
        g = on_grid(mean[:, 1], var[:, 1])  # f integrates out exactly
        f = np.broadcast_to(mean[:, :1], g.shape)
        return Outcomes(WEIGHTS, np.stack([f, g], -1), f, var[:, :1] + np.exp(g))

    def _distribution(self, f: tf.Tensor, g: tf.Tensor) -> tfp.distributions.Distribution:
        return tfp.distributions.Normal(f, tf.exp(g / 2))

    def _variational_expectations(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        squares = tf.square(Y[..., 0] - Fmu[..., 0]) + Fvar[..., 0]
        precision = tf.exp(Fvar[..., 1] / 2 - Fmu[..., 1])
        return -0.5 * (np.log(2 * np.pi) + Fmu[..., 1] + squares * precision)

    def mean_and_var(self, X: Numbers, Fmu: Numbers, Fvar: Numbers) -> tuple[Numbers, Numbers]:
        return Fmu[..., :1], Fvar[..., :1] + ops_of(Fmu).exp(Fmu[..., 1:] + Fvar[..., 1:] / 2)

    def _predict_log_density(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        def given(g: tf.Tensor) -> tf.Tensor:
            return log_normal(Y, Fmu[..., :1], Fvar[..., :1] + tf.exp(g))

        return expect(given, Fmu[..., 1], Fvar[..., 1], log=True)


class Gamma(_TwoFunctions):
    """`y > 0`, with mean `exp f` and shape `exp g`."""

    support = "positive"

    def start(self, mean: Array, variance: Array) -> tuple[ArrayLike, ArrayLike]:
        return np.hstack([np.log(mean), np.clip(np.log(mean**2 / variance), 0, 10)]), 1.0

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        return gamma_cdf(y, mean, variance)

    def _distribution(self, f: tf.Tensor, g: tf.Tensor) -> tfp.distributions.Distribution:
        return tfp.distributions.Gamma(tf.exp(g), log_rate=g - f)

    def _variational_expectations(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        log_y, f, g = tf.math.log(Y[..., 0]), Fmu[..., 0], Fmu[..., 1]
        shape = tf.exp(g + Fvar[..., 1] / 2)
        normaliser = expect(lambda g: g * tf.exp(g) - tf.math.lgamma(tf.exp(g)), g, Fvar[..., 1])
        return normaliser + shape * (log_y - f - tf.exp(log_y - f + Fvar[..., 0] / 2)) - log_y

    def mean_and_var(self, X: Numbers, Fmu: Numbers, Fvar: Numbers) -> tuple[Numbers, Numbers]:
        ops = ops_of(Fmu)
        mean = ops.exp(Fmu[..., :1] + Fvar[..., :1] / 2)
        within = ops.exp(Fvar[..., :1] + Fvar[..., 1:] / 2 - Fmu[..., 1:])
        return mean, mean**2 * (ops.expm1(Fvar[..., :1]) + within)


class Beta(_TwoFunctions):
    """`0 < y < 1`, with mean `σ(f)` and precision `a + b = exp g`."""

    support = "fractions"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # The log density is smooth in f and g, so training needs a quarter of prediction's grid.
        self.training_quadrature = NDiagGHQuadrature(2, 10)

    def start(self, mean: Array, variance: Array) -> tuple[ArrayLike, ArrayLike]:
        precision = np.clip(mean * (1 - mean) / variance - 1, 1, 1e4)
        return np.hstack([0 * mean, np.log(precision)]), 1.0

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        return beta_cdf(y, mean, variance)

    def _distribution(self, f: tf.Tensor, g: tf.Tensor) -> tfp.distributions.Distribution:
        return tfp.distributions.Beta(tf.sigmoid(f) * tf.exp(g), tf.sigmoid(-f) * tf.exp(g))

    def _variational_expectations(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        return self.training_quadrature(self._quadrature_log_prob, Fmu, Fvar, X=X, Y=Y)[..., 0]

    def mean_and_var(self, X: Numbers, Fmu: Numbers, Fvar: Numbers) -> tuple[Numbers, Numbers]:
        ops, f, g = ops_of(Fmu), (Fmu[..., :1], Fvar[..., :1]), (Fmu[..., 1:], Fvar[..., 1:])
        shares = ops.sigmoid(on_grid(*f))
        share = ops.weighed(shares, WEIGHTS)
        spread = ops.weighed((shares - share[..., None]) ** 2, WEIGHTS)
        # Given the functions, the variance is `σ(f) σ(−f) σ(−g)`.
        return share, spread + (share * (1 - share) - spread) * expect(ops.sigmoid, -g[0], g[1])
