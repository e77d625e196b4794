"""Prediction in TensorFlow, with GPflow's shapes: for gradients, full covariances and export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tensorflow as tf
from gpflow.base import MeanAndVariance, TensorType

from .. import policy
from ..core.blocks import block_length
from ..core.conditional import Conditional
from ..core.kernels import mix_variances
from ..deviations.graph import DeviatingSites, SiteTensors, mixture_moments


@dataclass(frozen=True)
class Graph:
    """The functions without their mean function, in memory that does not grow with the rows."""

    conditional: Conditional

    @staticmethod
    def of(conditional: Conditional, sites: DeviatingSites) -> "Graph":
        return DeviatingGraph(conditional, sites.each) if sites.each else Graph(conditional)

    def __call__(
        self, X: TensorType, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        X, conditional = tf.convert_to_tensor(X, tf.float64), self.conditional
        Q, W = len(conditional.latents), conditional.W
        flat = tf.reshape(X, [-1, conditional.latents[0].Z.shape[-1] or tf.shape(X)[-1]])
        means, variances = (
            tf.ensure_shape(
                tf.reshape(t, tf.concat([tf.shape(X)[:-1], [Q]], 0)), X.shape[:-1] + [Q]
            )
            for t in self.in_chunks(conditional.latent_marginals, flat)
        )
        mean = means if W is None else tf.einsum("...q,jq->...j", means, W)
        if full_cov:
            return mean, self._covariance(X, full_output_cov)
        return mean, mix_variances(variances, W, full_output_cov)

    def marginals(self, X: tf.Tensor) -> MeanAndVariance:
        """Each function's mean and variance at `[N, D]`, all at once."""
        return self.conditional.marginals(X)

    def prior_sd(self) -> tf.Tensor:
        """Each function's, at the inducing points."""
        variances = [tf.reduce_mean(v.kernel.variance(v.Z)) for v in self.conditional.latents]
        return tf.sqrt(mix_variances(tf.stack(variances), self.conditional.W, False))

    def in_chunks(
        self, function: Callable[[tf.Tensor], Sequence[tf.Tensor]], X: tf.Tensor
    ) -> list[tf.Tensor]:
        """`function(X)` for a function of rows, a cache-sized run of them at a time."""
        (length, most), rows = self._chunk_sizes(), tf.shape(X)[0]

        def whole() -> list[tf.Tensor]:
            return list(function(X))

        def by_chunk() -> list[tf.Tensor]:
            padded = tf.concat([X, tf.repeat(X[:1], -rows % length, 0)], 0)
            chunks = tf.reshape(padded, [-1, length, X.shape[1] or tf.shape(X)[1]])
            traced = tf.function(lambda x: function(x), autograph=False).get_concrete_function(
                tf.TensorSpec(chunks.shape[1:], tf.float64)
            )
            types = [tf.float64] * len(traced.outputs)
            outputs = tf.map_fn(lambda x: list(traced(x)), chunks, fn_output_signature=types)
            return [tf.reshape(t, [-1, t.shape[-1] or tf.shape(t)[-1]])[:rows] for t in outputs]

        if X.shape[0] is None:
            return tf.cond(rows > most, by_chunk, whole)
        return by_chunk() if X.shape[0] > most else whole()

    def _chunk_sizes(self) -> tuple[int, int]:
        """The rows of a chunk, and the most that are worked on whole."""
        length = block_length(self.conditional.latents[0].Z.shape[0] or policy.MOST_PART_INDUCING)
        return length, policy.WHOLE_CHUNKS * length

    def _covariance(self, X: tf.Tensor, full_output_cov: bool) -> tf.Tensor:
        by_latent = []
        for latent in self.conditional.latents:
            kernel = latent.kernel
            features = tf.einsum("rm,m...n->...nr", latent.basis, kernel.covariance(latent.Z, X))
            prior = tf.linalg.set_diag(kernel.covariance(X), kernel.variance(X))
            explained, doubt = (
                tf.matmul(a, a, transpose_b=True) for a in (features, latent.doubt(features))
            )
            by_latent.append(prior - explained + doubt)
        W = (
            tf.eye(len(by_latent), dtype=tf.float64)
            if self.conditional.W is None
            else self.conditional.W
        )
        if full_output_cov:
            return tf.einsum("...qnm,iq,jq->...nimj", tf.stack(by_latent, -3), W, W)
        return tf.einsum("...qnm,jq->...jnm", tf.stack(by_latent, -3), tf.square(W))


@dataclass(frozen=True)
class DeviatingGraph(Graph):
    """The same under deviations."""

    sites: Sequence[SiteTensors]

    def __call__(
        self, X: TensorType, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        X, J = tf.convert_to_tensor(X, tf.float64), len(self.sites)
        D, lead, rows = self.conditional.latents[0].Z.shape[-1], tf.shape(X)[:-2], tf.shape(X)[-2]

        def of_set(X: tf.Tensor) -> MeanAndVariance:
            return self._moments(X, full_cov, full_output_cov)

        if not (full_cov or full_output_cov):
            mean, var = self.in_chunks(self.marginals, tf.reshape(X, [-1, D]))
        elif X.shape.rank == 2:
            mean, var = of_set(tf.ensure_shape(X, [None, D]))
        else:
            sets = tf.reshape(X, [-1, rows, D])
            mean, var = tf.map_fn(of_set, sets, fn_output_signature=(tf.float64, tf.float64))
        if full_cov:
            shape = [rows, J, rows, J] if full_output_cov else [J, rows, rows]
        else:
            shape = [rows, J, J] if full_output_cov else [rows, J]
        mean = tf.reshape(mean, tf.concat([lead, [rows, J]], 0))
        return tf.ensure_shape(mean, X.shape[:-1] + [J]), tf.reshape(
            var, tf.concat([lead, shape], 0)
        )

    def marginals(self, X: tf.Tensor) -> MeanAndVariance:
        return self._moments(X, False, False)

    def _moments(self, X: tf.Tensor, full_cov: bool, full_output_cov: bool) -> MeanAndVariance:
        pairs = zip(self.conditional.functions, self.sites)
        means, variances, doubts = zip(*(mixture_moments(*pair, X, full_cov) for pair in pairs))
        mean = tf.stack(means, -1)
        if not full_output_cov:
            return mean, tf.stack(variances, 0 if full_cov else -1)
        # Two functions' errors share only the inducing values, and those only if they are mixed.
        eye, doubt = tf.eye(len(means), dtype=tf.float64), tf.stack(doubts)
        others = (1 - eye) * (self.conditional.W is not None)
        if full_cov:
            between = tf.einsum("inf,jmf,ij->nimj", doubt, doubt, others)
            return mean, between + tf.einsum("inm,ij->nimj", tf.stack(variances), eye)
        between = tf.einsum("inf,jnf,ij->nij", doubt, doubt, others)
        return mean, between + tf.linalg.diag(tf.stack(variances, -1))

    def _chunk_sizes(self) -> tuple[int, int]:
        return policy.DEVIATING_CHUNK_ROWS, policy.DEVIATING_CHUNK_ROWS
