"""Likelihoods for classes."""

from collections.abc import Hashable, Iterable
from numbers import Integral

import numpy as np
import tensorflow as tf
from gpflow.base import TensorType
from gpflow.likelihoods import Likelihood

from ..aliases import Array, Numbers
from ..errors import ArgumentError
from ..numerics.ops import ops_of
from .family import OnArrays
from .quadrature import expect, mean_sigmoid


class Categorical(OnArrays, Likelihood):
    """One of `K` classes, from `K − 1` functions, by stick-breaking.

    Function `k` is the log odds of class `k` against all later classes, shifted so that `f = 0`
    makes every class equally likely. Each expectation is then a sum of one-dimensional integrals:
    deterministic, and linear in `K`.

    :param classes: the labels, in the same order at every site, or their number. In a tensor,
        numeric labels stand for themselves, and text labels are positions in `classes`.
    """

    def __init__(self, classes: int | Iterable[Hashable]) -> None:
        labels = range(int(classes)) if isinstance(classes, Integral) else classes
        ordered = (
            labels if isinstance(labels, Iterable) and not isinstance(labels, str | set) else ()
        )
        values = tuple(c.item() if isinstance(c, np.generic) else c for c in ordered)
        plain = all(isinstance(c, str | int | float) and c == c for c in values)
        if not plain or len(set(values)) != len(values) or len(values) < 2:
            raise ArgumentError(
                f"classes must be a list of two or more distinct numbers or texts, not {classes!r}."
            )
        super().__init__(input_dim=None, latent_dim=len(values) - 1, observation_dim=1)
        self.classes = values

    def as_predicted(self, y: Array) -> Array:
        return np.where(np.isnan(y), np.nan, y == list(self.codes.values()))

    def expected_curvature(self, Fmu: TensorType, Fvar: TensorType) -> tf.Tensor:
        """`−∂²/∂f² log p`, averaged over `f` and over the class.

        A row only reaches the functions up to its own class, so the observed curvature of a late
        function would single out the few rows of the last classes.
        """
        odds = self._odds(Fmu)
        passed = tf.math.cumprod(expect(tf.sigmoid, -odds, Fvar), axis=-1, exclusive=True)
        return passed * expect(lambda f: tf.sigmoid(f) * tf.sigmoid(-f), odds, Fvar)

    def _odds(self, F: TensorType) -> tf.Tensor:
        return F - np.log(np.arange(self.latent_dim, 0, -1.0))

    def _signs(self, Y: TensorType) -> tf.Tensor:
        """+1 at the row's class, −1 before it and 0 after it; NaN for a label that is no class."""
        hit = tf.cast(tf.cast(Y, tf.float64) == np.array(list(self.codes.values())), tf.float64)
        signs = hit - tf.cumsum(hit, axis=-1, exclusive=True, reverse=True)
        return signs[..., :-1] / tf.reduce_sum(hit, -1, keepdims=True)

    def _means(self, stop: tf.Tensor, go_on: tf.Tensor) -> tf.Tensor:
        ops, one = ops_of(stop), 0 * stop[..., :1] + 1
        return ops.concatenate([stop, one], -1) * ops.concatenate([one, ops.cumprod(go_on, -1)], -1)

    def _log_prob(self, X: TensorType, F: TensorType, Y: TensorType) -> tf.Tensor:
        signs = self._signs(Y)
        return tf.reduce_sum(tf.abs(signs) * tf.math.log_sigmoid(signs * self._odds(F)), -1)

    def _conditional_mean(self, X: TensorType, F: TensorType) -> tf.Tensor:
        return self._means(tf.sigmoid(self._odds(F)), tf.sigmoid(-self._odds(F)))

    def _conditional_variance(self, X: TensorType, F: TensorType) -> tf.Tensor:
        p = self._conditional_mean(X, F)
        return p * (1 - p)

    def _variational_expectations(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        signs = self._signs(Y)
        losses = expect(tf.nn.softplus, -signs * self._odds(Fmu), Fvar)
        return -tf.reduce_sum(tf.abs(signs) * losses, -1)

    def mean_and_var(self, X: Numbers, Fmu: Numbers, Fvar: Numbers) -> tuple[Numbers, Numbers]:
        stop = ops_of(Fmu).minimum(mean_sigmoid(self._odds(Fmu), Fvar), 1.0)
        p = self._means(stop, 1 - stop)
        return p, p * (1 - p)

    def _predict_log_density(
        self, X: TensorType, Fmu: TensorType, Fvar: TensorType, Y: TensorType
    ) -> tf.Tensor:
        signs = self._signs(Y)
        chances = tf.maximum(mean_sigmoid(signs * self._odds(Fmu), Fvar), np.finfo(float).tiny)
        return tf.reduce_sum(tf.abs(signs) * tf.math.log(chances), -1)


class Bernoulli(Categorical):
    """Two classes with a logit link: `p(classes[1]) = σ(f)`, which is also `predict_y`'s mean."""

    link = "logit"
    expected_curvature = None  # type: ignore[assignment]

    def __init__(self, classes: Iterable[Hashable] = (0, 1)) -> None:
        super().__init__(classes)
        if len(self.classes) != 2:
            raise ArgumentError(f"Bernoulli takes two classes, not {classes!r}: use Categorical.")

    def as_predicted(self, y: Array) -> Array:
        return super().as_predicted(y)[:, 1:]

    def _odds(self, F: TensorType) -> tf.Tensor:
        return -ops_of(F).constant(F)

    def _means(self, stop: tf.Tensor, go_on: tf.Tensor) -> tf.Tensor:
        return go_on
