"""Successes in a known number of trials."""

import numpy as np
import tensorflow as tf
from gpflow.base import TensorType
from numpy.typing import ArrayLike
from scipy import special

from .. import policy
from ..aliases import Array, Numbers
from ..data.columns import ColumnKey
from .counts import Counts
from .family import column_key
from .quadrature import sigmoid_moments


class Binomial(Counts):
    """Counts with mean `trials · σ(f)`.

    :param trials: the name of a column of `X`, or its position in an array.
    """

    link, column_support = "logit", "counts"

    def __init__(self, trials: ColumnKey) -> None:
        super().__init__()
        self.column = column_key("trials", trials)

    @property
    def trials(self) -> ColumnKey | None:
        return self.column

    def admits(self, given: Array, y: Array) -> Array:
        return y <= given

    def per_unit(self, given: Array, y: Array) -> Array:
        return y / np.maximum(given, 1)

    def start(self, mean: Array, variance: Array) -> tuple[ArrayLike, ArrayLike]:
        return special.logit(
            np.clip(mean, policy.LEAST_START_SHARE, 1 - policy.LEAST_START_SHARE)
        ), 1.0

    def cdf(self, X: Array, y: Array, mean: Array, variance: Array) -> Array:
        trials = self.given(X)
        failing = np.clip(1 - mean / np.maximum(trials, 1), 0, 1)
        return np.where(y < trials, special.betainc(np.maximum(trials - y, 1), y + 1, failing), 1)

    def _log_mass(self, size: tf.Tensor, f: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        ways = tf.math.lgamma(size + 1) - tf.math.lgamma(y + 1) - tf.math.lgamma(size - y + 1)
        return ways + y * f - size * tf.nn.softplus(f)

    def _slopes(self, size: tf.Tensor, f: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        share = tf.sigmoid(f)
        return y - size * share, size * share * (1 - share)

    def _conditional_mean(self, X: TensorType, F: TensorType) -> tf.Tensor:
        return self.given(X) * tf.sigmoid(F)

    def _conditional_variance(self, X: TensorType, F: TensorType) -> tf.Tensor:
        return self.given(X) * tf.sigmoid(F) * tf.sigmoid(-F)

    def mean_and_var(self, X: Numbers, Fmu: Numbers, Fvar: Numbers) -> tuple[Numbers, Numbers]:
        trials, (share, spread) = self.given(X), sigmoid_moments(Fmu, Fvar)
        return trials * share, trials * (share * (1 - share) + (trials - 1) * spread)
