"""A sparse GP's prediction in TensorFlow: for gradients, full covariances and export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gpflow
import tensorflow as tf
from gpflow import inducing_variables, posteriors
from gpflow.base import MeanAndVariance, TensorType
from tensorflow.autograph.experimental import do_not_convert

from .engine.blocks import block_length
from .engine.structure import inducing_inputs
from .kernels import (
    ModularCoregionalization,
    covariance,
    latent_kernels,
    mix_variances,
    mixing_weights,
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
            for t in in_chunks(self.latent_marginals, flat, self.Z[0].shape[0] or 256)
        )
        means, variances = (
            tf.ensure_shape(t, X.shape[:-1] + [len(self.Z)]) for t in (means, variances)
        )
        if full_cov:
            return self._mix(means), self._covariance(X, full_output_cov)
        return self._mix(means), mix_variances(variances, self.W, full_output_cov)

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


def in_chunks(function: Callable[[tf.Tensor], Any], X: tf.Tensor, inducing: int) -> list[tf.Tensor]:
    """`function(X)` for a function of rows, a cache-sized run of them at a time."""
    length, rows = block_length(inducing), tf.shape(X)[0]

    def whole() -> list[tf.Tensor]:
        return list(function(X))

    def by_chunk() -> list[tf.Tensor]:
        padded = tf.concat([X, tf.repeat(X[:1], -rows % length, 0)], 0)
        chunks = tf.reshape(padded, [-1, length, X.shape[1] or tf.shape(X)[1]])
        traced = tf.function(function, autograph=False).get_concrete_function(
            tf.TensorSpec(chunks.shape[1:], tf.float64)
        )
        types = [tf.float64] * len(traced.outputs)
        outputs = tf.map_fn(lambda x: list(traced(x)), chunks, fn_output_signature=types)
        return [tf.reshape(t, [-1, t.shape[-1] or tf.shape(t)[-1]])[:rows] for t in outputs]

    if X.shape[0] is None:
        return tf.cond(rows > 8 * length, by_chunk, whole)
    return by_chunk() if X.shape[0] > 8 * length else whole()


class ModularPosterior(posteriors.BasePosterior):
    """GPflow's posterior interface, with jitter relative to each latent's variance."""

    def __init__(self, *arguments: Any, jitter: float | None = None, **options: Any) -> None:
        self.jitter = gpflow.default_jitter() if jitter is None else jitter
        super().__init__(*arguments, **options)

    def whitened(self) -> list[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]:
        """For each latent: `L⁻¹`, and the mean `[M, 1]` and root `[M, M]` of the whitened `q`."""
        latents = []
        for q, (kernel, Z) in enumerate(zip(*self._latents())):
            K = covariance(kernel, Z, Z)
            eye = tf.eye(tf.shape(K)[0], dtype=K.dtype)
            L = tf.linalg.cholesky(K + self.jitter * tf.reduce_mean(tf.linalg.diag_part(K)) * eye)
            whitener = tf.linalg.triangular_solve(L, eye)
            mean, root = self.q_mu[:, q : q + 1], tf.convert_to_tensor(self.q_sqrt)
            root = tf.linalg.diag(root[:, q]) if root.shape.rank == 2 else root[q]
            if not self.whiten:
                mean, root = whitener @ mean, whitener @ root
            latents.append((whitener, mean, root))
        return latents

    def conditional(self) -> Conditional:
        """At the parameters' present values, and differentiable in them."""
        factors = []
        for whitener, mean, root in self.whitened():
            ones = tf.ones_like(whitener[:1])
            G = tf.concat([whitener, tf.matmul(root, whitener, transpose_a=True)], 0)
            factors.append((tf.transpose(mean) @ whitener, G, tf.concat([ones, -ones], 1)))
        return Conditional(*self._latents(), mixing_weights(self.kernel), factors)

    def _latents(self) -> tuple[list[gpflow.kernels.Kernel], list[tf.Tensor]]:
        count = self.q_mu.shape[1]
        Z = [tf.convert_to_tensor(Z) for Z in inducing_inputs(self.X_data, count)]
        return latent_kernels(self.kernel, count), Z

    @do_not_convert
    def _precompute(self) -> tuple[posteriors.PrecomputedValue, ...]:
        factors = []
        for whitener, mean, root in self.whitened():
            # In the eigenvectors of S, one product does the work of two.
            variances, directions = tf.linalg.eigh(tf.matmul(root, root, transpose_b=True))
            G = tf.matmul(directions, whitener, transpose_a=True)
            factors.append((tf.transpose(mean) @ whitener, G, 1 - variances[None]))
        static = (False, False, False)
        return tuple(posteriors.PrecomputedValue(tf.stack(part), static) for part in zip(*factors))

    @do_not_convert
    def _conditional_fused(
        self, Xnew: TensorType, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        return self.conditional()(Xnew, full_cov, full_output_cov)

    @do_not_convert
    def _conditional_with_precompute(
        self,
        cache: tuple[tf.Tensor, ...],
        Xnew: TensorType,
        full_cov: bool = False,
        full_output_cov: bool = False,
    ) -> MeanAndVariance:
        kernels, Z = self._latents()
        factors = [[part[q] for part in cache] for q in range(len(Z))]
        conditional = Conditional(kernels, Z, mixing_weights(self.kernel), factors)
        return conditional(Xnew, full_cov, full_output_cov)


posteriors.get_posterior_class.add(
    (
        ModularCoregionalization,
        (
            inducing_variables.SharedIndependentInducingVariables,
            inducing_variables.SeparateIndependentInducingVariables,
        ),
    ),
    lambda kernel, inducing_variable: ModularPosterior,
)
