"""A sparse GP's prediction in TensorFlow: for gradients, full covariances and export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gpflow
import tensorflow as tf
from gpflow import inducing_variables, posteriors
from gpflow.base import MeanAndVariance, TensorType
from gpflow.conditionals.util import sample_mvn
from tensorflow.autograph.experimental import do_not_convert

from .engine.blocks import block_length
from .engine.structure import inducing_inputs
from .inputs import Columns, read_tensor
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
        length, rows = block_length(self.Z[0].shape[0] or 256), tf.shape(X)[0]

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
            return tf.cond(rows > 8 * length, by_chunk, whole)
        return by_chunk() if X.shape[0] > 8 * length else whole()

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


class ModularPosterior(posteriors.BasePosterior):
    """GPflow's posterior interface, with jitter relative to each latent's variance."""

    def __init__(
        self,
        *arguments: Any,
        jitter: float | None = None,
        columns: Columns | None = None,
        **options: Any,
    ) -> None:
        self.jitter = gpflow.default_jitter() if jitter is None else jitter
        self.columns = columns
        super().__init__(*arguments, **options)

    @do_not_convert
    def predict_f(
        self, Xnew: Any, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        return super().predict_f(self._read(Xnew), full_cov, full_output_cov)

    @do_not_convert
    def fused_predict_f(
        self, Xnew: Any, full_cov: bool = False, full_output_cov: bool = False
    ) -> MeanAndVariance:
        return super().fused_predict_f(self._read(Xnew), full_cov, full_output_cov)

    def sample(
        self, Xnew: Any, num_samples: int | None, full_cov: bool, full_output_cov: bool
    ) -> tf.Tensor:
        """`predict_f_samples`, drawn in units of the prior sd, as GPflow adds absolute jitter."""
        if full_cov and full_output_cov:
            raise NotImplementedError("Samples take full_cov or full_output_cov, not both.")
        latents = [tf.reduce_mean(kernel(Z, full_cov=False)) for kernel, Z in zip(*self._latents())]
        sd = tf.sqrt(mix_variances(tf.stack(latents), mixing_weights(self.kernel), False))
        mean, cov = self.fused_predict_f(Xnew, full_cov, full_output_cov)
        if full_cov:
            mean, cov = tf.linalg.adjoint(mean / sd), cov / sd[:, None, None] ** 2
            return sd * tf.linalg.adjoint(sample_mvn(mean, cov, True, num_samples))
        cov /= sd * (sd[:, None] if full_output_cov else sd)
        return sd * sample_mvn(mean / sd, cov, full_output_cov, num_samples)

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

    def _read(self, X: Any) -> Any:
        return read_tensor(X, self.columns) if self.columns else X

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
