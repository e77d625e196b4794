"""Kernels that the package adds, and the way it evaluates any kernel."""

import operator
from collections.abc import Sequence
from functools import partial, reduce

import gpflow
import numpy as np
import tensorflow as tf
from check_shapes import inherit_check_shapes
from gpflow import kernels
from gpflow.base import TensorType
from numpy.typing import ArrayLike

from ..aliases import Array
from ..blueprints.build import sketch
from ..blueprints.inherits import inherits
from ..blueprints.internals import attributes
from ..blueprints.tree import free
from ..errors import ArgumentError, UnsupportedModelError
from .seasonal import Seasonal

# A stationary kernel that keeps these methods sees its inputs only through their differences.
_DIFFERENCING = (
    "__call__",
    "slice",
    "K",
    "scale",
    "scaled_squared_euclid_dist",
    "scaled_difference_matrix",
)
_STATIONARY = kernels.IsotropicStationary, kernels.AnisotropicStationary


class ModularCoregionalization(kernels.LinearCoregionalization):
    """Functions `f_j = Σ_q W_jq v_q` of independent latents `v_q ~ GP(0, kernels[q])`.

    Unlike its parent, it honours each latent's `active_dims`.
    """

    def __init__(
        self, kernels: Sequence[kernels.Kernel], W: ArrayLike, name: str | None = None
    ) -> None:
        weights = np.asarray(W, dtype=float)
        if weights.ndim != 2 or weights.shape[1] != len(kernels):
            raise ArgumentError(
                f"W must have shape [functions, {len(kernels)}], one column for each kernel, "
                f"not {list(weights.shape)}."
            )
        if not np.isfinite(weights).all() or not weights.any():
            raise ArgumentError("W must be finite and not all zero: at W = 0 nothing is learned.")
        super().__init__(kernels, W if tf.is_tensor(W) else weights, name=name)

    @inherit_check_shapes
    def Kgg(self, X: TensorType, X2: TensorType) -> tf.Tensor:
        return tf.stack([kernel(X, X2) for kernel in self.kernels])

    @inherit_check_shapes
    def K_diag(self, X: TensorType, full_output_cov: bool = True) -> tf.Tensor:
        latent = tf.stack([kernel(X, full_cov=False) for kernel in self.kernels], -1)
        return mix_variances(latent, self.W, full_output_cov)

    def function_kernel(self, index: int) -> kernels.Kernel:
        """The kernel `Σ_q W_jq² k_q` of one function, at the present `W`."""
        weights = np.asarray(self.W)[index]
        return kernels.Sum(
            [kernels.Constant(w**2) * kernel for w, kernel in zip(weights, self.kernels) if w]
        )

    def output_correlation(self, X: TensorType | None = None) -> Array:
        """The prior correlation between the functions, `[J, J]`.

        Latents whose variance changes with the input need `X`, the inputs to average over.
        """
        if X is None:
            variances = [_constant_variance(kernel) for kernel in self.kernels]
        else:
            variances = [np.mean(kernel(X, full_cov=False)) for kernel in self.kernels]
        return correlation(np.asarray(self.W), np.array(variances))


class SlopedMatern52(kernels.Matern52):
    """A Matérn kernel plus a linear one: a slope on each input, with the prior sd `slopes`."""

    def __init__(
        self, variance: TensorType, lengthscales: TensorType, slopes: TensorType, centre: TensorType
    ) -> None:
        super().__init__(variance, lengthscales)
        self.slopes = gpflow.Parameter(slopes, trainable=False)
        self.centre = gpflow.Parameter(centre, trainable=False)

    def K(self, X: TensorType, X2: TensorType | None = None) -> tf.Tensor:
        x, x2 = X - self.centre, None if X2 is None else X2 - self.centre
        rises = x * self.slopes**2
        linear = (
            tf.matmul(rises, x, transpose_b=True)
            if x2 is None
            else tf.tensordot(rises, x2, [[-1], [-1]])
        )
        return super().K(x, x2) + linear

    def K_diag(self, X: TensorType) -> tf.Tensor:
        return super().K_diag(X) + tf.reduce_sum(((X - self.centre) * self.slopes) ** 2, -1)


class Rescaled(kernels.Kernel):
    """`variance · k((x − offset) / scale)`: a kernel of standardised data, in raw units."""

    def __init__(
        self, base: kernels.Kernel, offset: TensorType, scale: TensorType, variance: TensorType
    ) -> None:
        super().__init__()
        self.base, self.offset, self.scale, self.variance = base, offset, scale, variance

    def standardise(self, X: TensorType | None) -> tf.Tensor | None:
        return None if X is None else (X - self.offset) / self.scale

    def K(self, X: TensorType, X2: TensorType | None = None) -> tf.Tensor:
        return self.variance * self.base(self.standardise(X), self.standardise(X2))

    def K_diag(self, X: TensorType) -> tf.Tensor:
        return self.variance * self.base(self.standardise(X), full_cov=False)


def mixed(latents: list[kernels.Kernel], W: Array) -> ModularCoregionalization:
    """A sketch of the kernel that mixes these latents."""
    return sketch(ModularCoregionalization, active_dims=slice(None), kernels=latents, W=free(W))


def covariance(kernel: kernels.Kernel, X: tf.Tensor, X2: tf.Tensor | None = None) -> tf.Tensor:
    """`kernel(X, X2)` without `White` terms, which are noise, and exact far from the origin."""
    if inherits(kernel, (kernels.Sum, kernels.Product)):
        join = operator.add if isinstance(kernel, kernels.Sum) else operator.mul
        return reduce(join, (covariance(part, X, X2) for part in kernel.kernels))
    if type(kernel) is kernels.ChangePoints:
        parts = [partial(covariance, part) for part in kernel.kernels]
        return sketch(type(kernel), **attributes(kernel) | {"kernels": parts})(X, X2)
    if type(kernel) is Seasonal:
        return covariance(kernel.terms, X, X2)
    if type(kernel) is Rescaled:
        standard = kernel.standardise(X), kernel.standardise(X2)
        return kernel.variance * covariance(kernel.base, *standard)
    if inherits(kernel, kernels.White, "__call__", "K"):
        return tf.zeros_like(kernel(X, X2))
    if inherits(kernel, _STATIONARY, *_DIFFERENCING):
        # Squared distances lose their digits when the inputs share a large offset.
        origin = tf.stop_gradient(X[..., :1, :])
        return kernel(X - origin, None if X2 is None else X2 - origin)
    if (
        X2 is None
        and type(kernel) is not SlopedMatern52
        and not type(kernel).__module__.startswith("gpflow.")
    ):
        # A user's kernel may take no batch, and may add noise to one set of points but not to two.
        shape = tf.shape(X)
        sets = tf.reshape(X, [tf.reduce_prod(shape[:-2]), shape[-2], X.shape[-1] or shape[-1]])
        matrices = tf.map_fn(lambda x: kernel(x, x), sets)
        return tf.reshape(matrices, tf.concat([shape[:-1], shape[-2:-1]], 0))
    return kernel(X, X2)


def check_mixing(kernel: kernels.Kernel | None) -> None:
    """Refuse a multi-output kernel that does more than combine latents as its stock base does."""
    known = (
        ModularCoregionalization,
        kernels.LinearCoregionalization,
        kernels.SeparateIndependent,
        kernels.SharedIndependent,
    )
    if isinstance(kernel, known) and not inherits(kernel, known):
        raise UnsupportedModelError(
            f"{type(kernel).__name__} overrides methods of a multi-output kernel, of which only "
            "the latent kernels and W are used. Put the change in the latent kernels."
        )


def latent_kernels(kernel: kernels.Kernel, count: int) -> list[kernels.Kernel]:
    """One kernel for each of `count` latents."""
    latents = (
        list(kernel.latent_kernels) if isinstance(kernel, kernels.MultioutputKernel) else [kernel]
    )
    return latents * count if len(latents) == 1 else latents


def mixing_weights(kernel: kernels.Kernel) -> TensorType | None:
    """`W`, or None where each function is its own latent."""
    return kernel.W if isinstance(kernel, kernels.LinearCoregionalization) else None


def mix_variances(latent: tf.Tensor, W: TensorType | None, full_output_cov: bool) -> tf.Tensor:
    """Variances `[..., Q]` of independent latents as those of functions, `[..., J(, J)]`."""
    if W is None:
        return tf.linalg.diag(latent) if full_output_cov else latent
    if full_output_cov:
        return tf.einsum("...q,iq,jq->...ij", latent, W, W)
    return tf.einsum("...q,jq->...j", latent, tf.square(W))


def correlation(W: Array, variances: Array) -> Array:
    between = (W * variances) @ W.T
    sd = np.sqrt(np.maximum(np.diag(between), np.finfo(float).tiny))
    return between / sd / sd[:, None]


def _constant_variance(kernel: kernels.Kernel) -> float:
    if type(kernel) in (kernels.Sum, kernels.Product):
        parts = [_constant_variance(part) for part in kernel.kernels]
        return float(np.sum(parts) if type(kernel) is kernels.Sum else np.prod(parts))
    if type(kernel) is Seasonal:
        return _constant_variance(kernel.terms)
    if type(kernel) is kernels.Periodic:
        return _constant_variance(kernel.base_kernel)
    if not inherits(kernel, (kernels.Stationary, kernels.Static), "__call__", "K_diag"):
        raise ArgumentError(
            f"The variance of a {type(kernel).__name__} kernel depends on the input: "
            "call output_correlation(X)."
        )
    return float(np.squeeze(kernel.variance))
