"""GPflow's posterior interface, from a model's parameters to its `Conditional`."""

from collections.abc import Sequence
from typing import Any

import gpflow
import tensorflow as tf
from gpflow import inducing_variables, posteriors
from gpflow.base import MeanAndVariance, TensorType
from tensorflow.autograph.experimental import do_not_convert

from .conditional import Conditional, DeviatingConditional
from .deviations import graph
from .engine.structure import inducing_inputs
from .inputs import Columns, read_tensor
from .kernels import (
    ModularCoregionalization,
    covariance,
    latent_kernels,
    mixing_weights,
)

_RETIRED = (
    "q is not finite. If fit has changed the meta-GP's form since this function or posterior was "
    "made, make it again"
)


class ModularPosterior(posteriors.BasePosterior):
    """GPflow's posterior interface, with jitter relative to each latent's variance."""

    def __init__(
        self,
        *arguments: Any,
        jitter: float | None = None,
        columns: Columns | None = None,
        sites: graph.DeviatingSites | None = None,
        **options: Any,
    ) -> None:
        self.jitter = gpflow.default_jitter() if jitter is None else jitter
        self.columns, self.sites = columns, sites if sites and sites.each else None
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

    def whitened(self) -> list[tuple[tf.Tensor, tf.Tensor, tf.Tensor]]:
        """For each latent: `L⁻¹`, and the mean `[M, 1]` and root `[M, M]` of the whitened `q`."""
        latents = []
        for q, (kernel, Z) in enumerate(zip(*self._latents())):
            K = covariance(kernel, Z, Z)
            eye = tf.eye(tf.shape(K)[0], dtype=K.dtype)
            L = tf.linalg.cholesky(K + self.jitter * tf.reduce_mean(tf.linalg.diag_part(K)) * eye)
            whitener = tf.linalg.triangular_solve(L, eye)
            mean = tf.debugging.check_numerics(self.q_mu[:, q : q + 1], _RETIRED)
            root = tf.convert_to_tensor(self.q_sqrt)
            root = tf.linalg.diag(root[:, q]) if root.shape.rank == 2 else root[q]
            if not self.whiten:
                mean, root = whitener @ mean, whitener @ root
            latents.append((whitener, mean, root))
        return latents

    def conditional(self) -> Conditional:
        """At the parameters' present values, and differentiable in them."""
        if self.sites:
            return self._conditional(self.whitened())
        factors = []
        for whitener, mean, root in self.whitened():
            ones = tf.ones_like(whitener[:1])
            G = tf.concat([whitener, tf.matmul(root, whitener, transpose_a=True)], 0)
            factors.append((tf.transpose(mean) @ whitener, G, tf.concat([ones, -ones], 1)))
        return self._conditional(factors)

    def _conditional(self, factors: Sequence[Sequence[tf.Tensor]]) -> Conditional:
        parts = *self._latents(), mixing_weights(self.kernel), factors
        if self.sites:
            return DeviatingConditional(*parts, self.mean_function, self.sites.each)
        return Conditional(*parts)

    def _read(self, X: Any) -> Any:
        return read_tensor(X, self.columns) if self.columns else X

    def _latents(self) -> tuple[list[gpflow.kernels.Kernel], list[tf.Tensor]]:
        count = self.q_mu.shape[1]
        Z = [tf.convert_to_tensor(Z) for Z in inducing_inputs(self.X_data, count)]
        return latent_kernels(self.kernel, count), Z

    @do_not_convert
    def _precompute(self) -> tuple[posteriors.PrecomputedValue, ...]:
        factors = self.whitened()
        for q, (whitener, mean, root) in enumerate([] if self.sites else factors):
            # In the eigenvectors of S, one product does the work of two.
            variances, directions = tf.linalg.eigh(tf.matmul(root, root, transpose_b=True))
            G = tf.matmul(directions, whitener, transpose_a=True)
            factors[q] = tf.transpose(mean) @ whitener, G, 1 - variances[None]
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
        factors = [[part[q] for part in cache] for q in range(self.q_mu.shape[1])]
        return self._conditional(factors)(Xnew, full_cov, full_output_cov)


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
