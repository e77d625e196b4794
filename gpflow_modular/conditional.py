"""A sparse GP's prediction in TensorFlow: for gradients, full covariances and export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gpflow
import tensorflow as tf
from gpflow.base import MeanAndVariance, TensorType

from .deviations import graph
from .deviations.formulas import condition, expected_log_site
from .deviations.witness import Stack
from .engine.blocks import block_length
from .kernels import (
    covariance,
    mix_variances,
)


def moments(K: Any, alpha: Any, G: Any, shares: Any) -> tuple[Any, Any]:
    """A latent's mean, and the prior variance that `q` removes, each `[1, n]`. Arrays or tensors.

    :param K: covariances `[M, n]` with the inducing values.
    :param alpha: `K_ZZ⁻¹ μ` as `[1, M]`.
    :param G: with `shares [1, r]`, the factors `Gᵀ diag(shares) G = K_ZZ⁻¹ (K_ZZ − S) K_ZZ⁻¹`.
    """
    projected = G @ K
    projected *= projected
    return alpha @ K, shares @ projected


def _halved(G: tf.Tensor, shares: tf.Tensor) -> list[tf.Tensor]:
    """The same `Gᵀ diag(shares) G` from a square `G`, with the same first two derivatives.

    Eigenvectors have no gradient where eigenvalues repeat, as they do wherever `q` is still the
    prior. So they are held fixed, and the series of `√(I + Y)` at `Y = 0` carries the gradient.
    """
    R = tf.linalg.qr(tf.stop_gradient(G))[1]
    Qt = tf.linalg.triangular_solve(R, tf.transpose(G), lower=False, adjoint=True)
    middle = tf.matmul(Qt * shares, Qt, transpose_b=True)
    values, V = tf.linalg.eigh(tf.stop_gradient(middle))
    values = tf.where(tf.abs(values) > 1e-10, values, 1e-10 * tf.ones_like(values))
    Y = tf.transpose(V / values) @ (middle - tf.stop_gradient(middle)) @ V
    root = tf.eye(tf.shape(Y)[0], dtype=Y.dtype) + Y / 2 - Y @ Y / 8
    return [root @ tf.transpose(V) @ R, values[None]]


@dataclass(frozen=True)
class Conditional:
    """`p(f | u)` averaged over `q(u)`, without the mean function. `factors` are as in `moments`."""

    kernels: Sequence[gpflow.kernels.Kernel]
    Z: Sequence[Any]
    W: Any
    factors: Sequence[Sequence[tf.Tensor]]

    def __call__(
        self, X: TensorType, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        """With GPflow's shapes, and in working memory that does not grow with the rows."""
        X = tf.convert_to_tensor(X, tf.float64)
        lead, flat = tf.shape(X)[:-1], tf.reshape(X, [-1, self.Z[0].shape[-1] or tf.shape(X)[-1]])
        means, variances = (
            tf.reshape(t, tf.concat([lead, [len(self.Z)]], 0))
            for t in self.in_chunks(Conditional.latent_marginals, flat)
        )
        means, variances = (
            tf.ensure_shape(t, X.shape[:-1] + [len(self.Z)]) for t in (means, variances)
        )
        if full_cov:
            return self._mix(means), self._covariance(X, full_output_cov)
        return self._mix(means), mix_variances(variances, self.W, full_output_cov)

    def prior_sd(self) -> tf.Tensor:
        """Each function's, at the inducing points."""
        each = [tf.reduce_mean(own(Z, full_cov=False)) for own, Z in zip(self.kernels, self.Z)]
        return tf.sqrt(mix_variances(tf.stack(each), self.W, False))

    def marginals(self, X: tf.Tensor) -> MeanAndVariance:
        """Each function's mean and variance at `[N, D]`, all at once."""
        means, variances = self.latent_marginals(X)
        return self._mix(means), mix_variances(variances, self.W, False)

    def latent_marginals(self, X: tf.Tensor) -> MeanAndVariance:
        means, variances = [], []
        for kernel, Z, factors in zip(self.kernels, self.Z, self.factors):
            mean, removed = moments(covariance(kernel, Z, X), *factors)
            means.append(mean[0])
            variances.append(tf.nn.relu(kernel(X, full_cov=False) - removed[0]))
        return tf.stack(means, -1), tf.stack(variances, -1)

    def in_chunks(
        self, function: Callable[["Conditional", tf.Tensor], Any], X: tf.Tensor
    ) -> list[tf.Tensor]:
        """`function(self, X)` for a function of rows, a cache-sized run of them at a time."""
        (length, most), rows = self._chunk_sizes(), tf.shape(X)[0]

        def whole() -> list[tf.Tensor]:
            return list(function(self, X))

        def by_chunk() -> list[tf.Tensor]:
            own = self._for_many_rows()
            padded = tf.concat([X, tf.repeat(X[:1], -rows % length, 0)], 0)
            chunks = tf.reshape(padded, [-1, length, X.shape[1] or tf.shape(X)[1]])
            traced = tf.function(lambda x: function(own, x), autograph=False).get_concrete_function(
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
        length = block_length(self.Z[0].shape[0] or 256)
        return length, 8 * length

    def _for_many_rows(self) -> "Conditional":
        """Factors that were not precomputed are twice as tall as they need be."""
        height, width = self.factors[0][1].shape
        if not (height and width and height > width):
            return self
        return replace(self, factors=[[alpha, *_halved(*rest)] for alpha, *rest in self.factors])

    def _mix(self, means: tf.Tensor) -> tf.Tensor:
        return means if self.W is None else tf.einsum("...q,jq->...j", means, self.W)

    def _covariance(self, X: tf.Tensor, full_output_cov: bool) -> tf.Tensor:
        each = []
        for kernel, Z, (_, G, shares) in zip(self.kernels, self.Z, self.factors):
            projected = tf.einsum("rm,m...n->...nr", G, covariance(kernel, Z, X))
            prior = tf.linalg.set_diag(covariance(kernel, X), kernel(X, full_cov=False))
            each.append(prior - tf.matmul(projected * shares[0], projected, transpose_b=True))
        W = tf.eye(len(each), dtype=tf.float64) if self.W is None else self.W
        if full_output_cov:
            return tf.einsum("...qnm,iq,jq->...nimj", tf.stack(each, -3), W, W)
        return tf.einsum("...qnm,jq->...jnm", tf.stack(each, -3), tf.square(W))


@dataclass(frozen=True)
class DeviatingConditional(Conditional):
    """The same under deviations. Here `factors` are `L⁻¹` and the whitened mean and root of `q`."""

    mean_function: Any
    sites: Sequence[graph.SiteTensors]

    def __call__(
        self, X: TensorType, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        X, J, D = tf.convert_to_tensor(X, tf.float64), len(self.sites), self.Z[0].shape[-1]
        shape = tf.shape(X)
        lead, rows = shape[:-2], shape[-2]

        def of_set(X: tf.Tensor) -> MeanAndVariance:
            return self._moments(X, full_cov, full_output_cov)

        if not (full_cov or full_output_cov):
            mean, var = self.in_chunks(lambda own, x: own.marginals(x), tf.reshape(X, [-1, D]))
        elif X.shape.rank == 2:
            mean, var = of_set(tf.ensure_shape(X, [None, D]))
        else:
            sets = tf.reshape(X, [-1, rows, D])
            mean, var = tf.map_fn(of_set, sets, fn_output_signature=(tf.float64, tf.float64))
        own = [rows, J, rows, J] if full_output_cov else [J, rows, rows]
        own = own if full_cov else [rows, J, J] if full_output_cov else [rows, J]
        mean = tf.reshape(mean, tf.concat([lead, [rows, J]], 0))
        return tf.ensure_shape(mean, X.shape[:-1] + [J]), tf.reshape(var, tf.concat([lead, own], 0))

    def marginals(self, X: tf.Tensor) -> MeanAndVariance:
        return self._moments(X, False, False)

    def site_term(self, function: int, stack: Stack) -> tf.Tensor:
        shared, spread = self._shared(function), self.sites[function].deviations.spread
        return expected_log_site(shared, condition(shared, spread, Stack(*map(tf.constant, stack))))

    def _moments(self, X: tf.Tensor, full_cov: bool, full_output_cov: bool) -> MeanAndVariance:
        each = [
            graph.moments(self._shared(j), own, X, full_cov) for j, own in enumerate(self.sites)
        ]
        means, variances, doubts = zip(*each)
        if not full_output_cov:
            return tf.stack(means, -1), tf.stack(variances, 0 if full_cov else -1)
        # Two functions' errors share only the inducing values, and those only if they are mixed.
        own, doubt = tf.eye(len(each), dtype=tf.float64), tf.stack(doubts)
        others = (1 - own) * (self.W is not None)
        if full_cov:
            between = tf.einsum("inf,jmf,ij->nimj", doubt, doubt, others)
            return tf.stack(means, -1), between + tf.einsum(
                "inm,ij->nimj", tf.stack(variances), own
            )
        between = tf.einsum("inf,jnf,ij->nij", doubt, doubt, others)
        return tf.stack(means, -1), between + tf.linalg.diag(tf.stack(variances, -1))

    def _shared(self, j: int) -> graph.SharedTensors:
        latents = [
            graph.Latent(k, Z, *own) for k, Z, own in zip(self.kernels, self.Z, self.factors)
        ]
        if self.W is None:
            return graph.SharedTensors([latents[j]], [1.0], self.mean_function, j)
        return graph.SharedTensors(latents, tf.unstack(self.W[j]), self.mean_function, j)

    def _chunk_sizes(self) -> tuple[int, int]:
        return 8192, 8192  # long, as each chunk conditions its sites afresh

    def _for_many_rows(self) -> Conditional:
        return self
