"""GPflow's `Ordinal`, made to work on TensorFlow 2.21, where `erf(±∞)` is NaN."""

import tensorflow as tf
from gpflow.base import TensorType
from gpflow.likelihoods import Likelihood, Ordinal
from gpflow.likelihoods.utils import inv_probit

from ..blueprints.build import sketch
from ..blueprints.inherits import inherits
from ..blueprints.internals import attributes


class _FiniteOrdinal(Ordinal):
    def _between(self, F: TensorType, bins: tf.Tensor) -> tf.Tensor:
        far = tf.constant([1e10], tf.float64)
        edges = tf.concat([-far, self.bin_edges / self.sigma, far], 0)
        low, high = (inv_probit(tf.gather(edges, b) - F / self.sigma) for b in (bins, bins + 1))
        return high - low

    def _scalar_log_prob(self, X: TensorType, F: TensorType, Y: TensorType) -> tf.Tensor:
        return tf.math.log(self._between(F, tf.cast(Y, tf.int32)) + 1e-6)

    def _make_phi(self, F: TensorType) -> tf.Tensor:
        return self._between(tf.reshape(F, (-1, 1)), tf.range(self.num_bins))


def computable(likelihood: Likelihood) -> Likelihood:
    """The likelihood itself, or for an `Ordinal` a stand-in on the same parameters."""
    stock = inherits(likelihood, Ordinal)
    return sketch(_FiniteOrdinal, **attributes(likelihood)) if stock else likelihood
