"""The one factorisation behind every prediction, for NumPy and TensorFlow alike.

With `L Lᵀ = K_ZZ`, a latent is `φ(x)ᵀ v` plus a remainder that `Z` cannot represent, where the
features are `φ(x) = L⁻¹ k(Z, x)`. Under `q`, `v` has a `mean` and a covariance `root rootᵀ`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf
from gpflow.functions import Function
from gpflow.kernels import Kernel

from .. import policy
from ..aliases import Array, Numbers
from ..numerics.ops import NUMPY, TENSORFLOW, Ops
from .covariance import Covariance, Stationary
from .kernels import covariance, latent_kernels, mixing_weights
from .posterior import Posterior
from .prior import Prior
from .site import Site
from .traced import Values


class Evaluator(Protocol):
    """A kernel at fixed values, on a set `[n, D]` or a stack of sets."""

    def covariance(self, X: Numbers, X2: Numbers | None = None) -> Numbers:
        """Without `White` terms."""

    def variance(self, X: Numbers) -> Numbers: ...


class ArrayKernel(NamedTuple):
    kernel: Covariance
    values: Values
    # A latent's points, and a quicker way from them, if the kernel has one.
    Z: Array | None = None
    from_Z: Callable[[Array], Array] | None = None

    @classmethod
    def of(cls, kernel: Covariance, values: Values, Z: Array) -> "ArrayKernel":
        return cls(
            kernel, values, Z, kernel.from_points(values, Z) if type(kernel) is Stationary else None
        )

    def covariance(self, X: Array, X2: Array | None = None) -> Array:
        if X is self.Z and X2 is not None and self.from_Z:
            return self.from_Z(X2)
        if X2 is None:
            return self.kernel.within(self.values, X[None])[0][0]
        if X.ndim == 2:
            return self.kernel.between(self.values, X[None], X2[None])[0][0]
        values = [np.broadcast_to(value, (len(X), *value.shape[1:])) for value in self.values]
        return self.kernel.between(values, X, X2)[0]

    def variance(self, X: Array) -> Array:
        if type(self.kernel) is Stationary:
            return np.full(X.shape[:-1], self.values[self.kernel.variance].item())
        flat = X.reshape(1, -1, X.shape[-1])
        return self.kernel.diagonal(self.values, flat)[0].reshape(X.shape[:-1])


class TensorKernel(NamedTuple):
    kernel: Kernel

    def covariance(self, X: tf.Tensor, X2: tf.Tensor | None = None) -> tf.Tensor:
        return covariance(self.kernel, X, X2)

    def variance(self, X: tf.Tensor) -> tf.Tensor:
        return self.kernel(X, full_cov=False)


class Shortcut(NamedTuple):
    """From `k(Z, x)` straight to a latent's marginals, in about half the products.

    The variance that `q` removes is a sum of squares, whose factor can be made triangular. That is
    kept as strips of rows without their leading zeros.
    """

    weights: Numbers
    removing: tuple[Numbers, ...]
    # For the directions, if any, in which `q` is wider than the prior.
    adding: tuple[Numbers, ...]

    @classmethod
    def of(cls, turned: "Latent") -> "Shortcut":
        def strips(shares: Array) -> tuple[Array, ...]:
            factor = (np.sqrt(np.abs(shares))[:, None] * turned.basis)[shares > 0]
            upper, step = np.asarray(np.linalg.qr(factor, "r")), policy.STRIP_ROWS
            return tuple(upper[k : k + step, k:].copy() for k in range(0, len(upper), step))

        removed = 1 - turned.root**2
        return cls(turned.mean[None] @ turned.basis, strips(removed), strips(-removed))

    def mean_and_removed(self, ops: Ops, K: Numbers) -> tuple[Numbers, Numbers]:
        def squares(strips: Sequence[Numbers]) -> Numbers:
            return sum(ops.column_squares(strip @ K[-strip.shape[1] :]) for strip in strips)

        return (self.weights @ K)[0], squares(self.removing) - squares(self.adding)


class Latent(NamedTuple):
    """`basis` is `L⁻¹`, or a turn of it. `root` is `[M, M]`, or `[M]` if it is diagonal."""

    kernel: Evaluator
    Z: Numbers
    basis: Numbers
    mean: Numbers
    root: Numbers
    shortcut: Shortcut | None = None

    def turned(self, ops: Ops) -> "Latent":
        """In the eigenvectors of the covariance of `q`, where one product does the work of two.

        These have no gradient where eigenvalues repeat, so training does without.
        """
        variances, directions = ops.eigh(self.root @ ops.transpose(self.root))
        basis, mean = ops.transpose(directions) @ self.basis, (self.mean[None] @ directions)[0]
        return self._replace(basis=basis, mean=mean, root=ops.sqrt(ops.maximum(variances, 0.0)))

    def doubt(self, features: Numbers) -> Numbers:
        """The features `[..., M]` times the root."""
        return features * self.root if len(self.root.shape) == 1 else features @ self.root

    def marginals(self, ops: Ops, X: Numbers) -> tuple[Numbers, Numbers]:
        K = self.kernel.covariance(self.Z, X)
        mean, removed = (self.shortcut or self).mean_and_removed(ops, K)
        return mean, ops.maximum(self.kernel.variance(X) - removed, 0.0)

    def mean_and_removed(self, ops: Ops, K: Numbers) -> tuple[Numbers, Numbers]:
        features = self.basis @ K
        mean = (self.mean[None] @ features)[0]
        if len(self.root.shape) == 1:
            return mean, ((1 - self.root**2)[None] @ (features * features))[0]
        doubt = ops.transpose(self.root) @ features
        return mean, ops.column_squares(features) - ops.column_squares(doubt)


@dataclass(frozen=True)
class Conditional:
    """`p(f | u)` averaged over `q(u)`, for functions that `W` mixes from the latents, if any."""

    ops: Ops
    latents: Sequence[Latent]
    W: Numbers | None
    # From `[n, D]` to `[n, J]`, or to one column that stands for all.
    mean: Callable[[Numbers], Numbers]
    # The latents that reach some functions.
    latents_of: Callable[[Sequence[int]], Sequence[int]]

    @classmethod
    def of(cls, prior: Prior, q: Posterior | None = None) -> "Conditional":
        """In NumPy, for the first of a batch. Without `q`, it only serves for its features."""
        structure, values, zeros = prior.structure, prior.values, np.zeros(prior.size)
        latents = []
        for i, kernel in enumerate(structure.covariances):
            Z = prior.Z[i][0]
            parts = ArrayKernel.of(kernel, values, Z), Z, prior.whiteners[i][0]
            if q is not None and q.root.size:
                latent = Latent(*parts, q.mean[0, i], q.root[0, i]).turned(NUMPY)
            else:  # an exact GP's inducing values are known for sure
                latent = Latent(*parts, zeros if q is None else q.mean[0, i], zeros)
            latents.append(latent if q is None else latent._replace(shortcut=Shortcut.of(latent)))

        def mean(X: Array) -> Array:
            if structure.mean.zero or structure.mean.slot is not None:
                return np.zeros((len(X), 1)) + structure.mean.constant(values)
            return structure.mean(values, X[None], range(structure.functions))[0][0].T

        W = None if structure.mixing is None else prior.W[0]
        return cls(NUMPY, latents, W, mean, prior.latents_of)

    @classmethod
    def of_tensors(
        cls, kernel: Kernel, mean: Function, factors: Sequence[Sequence[tf.Tensor]]
    ) -> "Conditional":
        """:param factors: for each latent, the fields of a `Latent` from `Z` on."""
        pairs = zip(latent_kernels(kernel, len(factors)), factors)
        latents, W = [Latent(TensorKernel(k), *rest) for k, rest in pairs], mixing_weights(kernel)
        if W is None:
            return cls(TENSORFLOW, latents, None, mean, lambda functions: functions)
        return cls(
            TENSORFLOW, latents, tf.convert_to_tensor(W), mean, lambda _: range(len(latents))
        )

    @property
    def functions(self) -> list["SharedFunction"]:
        return [
            self.function(j)
            for j in range(len(self.latents) if self.W is None else self.W.shape[0])
        ]

    def function(self, j: int) -> "SharedFunction":
        reaching = self.latents_of([j])
        loadings = [1.0 if self.W is None else self.W[j, q] for q in reaching]
        return SharedFunction(self, j, [self.latents[q] for q in reaching], loadings)

    def latent_marginals(self, X: Numbers) -> tuple[Numbers, Numbers]:
        """Each latent's mean and variance at `[n, D]`."""
        means, variances = zip(*(latent.marginals(self.ops, X) for latent in self.latents))
        return self.ops.stack(means, -1), self.ops.stack(variances, -1)

    def marginals(self, X: Numbers) -> tuple[Numbers, Numbers]:
        """Each function's mean, without the mean function, and its variance."""
        means, variances = self.latent_marginals(X)
        if self.W is None:
            return means, variances
        loadings = self.ops.transpose(self.W)
        return means @ loadings, variances @ loadings**2


@dataclass(frozen=True)
class SharedFunction:
    """One function of a `Conditional`, at inputs that may have leading axes."""

    whole: Conditional
    index: int
    latents: Sequence[Latent]
    loadings: Sequence[Numbers]

    @property
    def ops(self) -> Ops:
        return self.whole.ops

    @property
    def weights(self) -> Numbers:
        """The posterior mean of `v`, `[F]`."""
        return self.ops.concatenate([latent.mean for latent in self.latents], 0)

    def mean(self, X: Numbers) -> Numbers:
        def column(rows: Numbers) -> Numbers:
            means = self.whole.mean(rows)
            return means[:, self.ops.minimum(self.index, self.ops.shape(means)[1] - 1)]

        return self._by_row(column, X)

    def variance(self, X: Numbers) -> Numbers:
        return self._mixed(latent.kernel.variance(X) for latent in self.latents)

    def covariance(self, X: Numbers, X2: Numbers | None = None) -> Numbers:
        return self._mixed(latent.kernel.covariance(X, X2) for latent in self.latents)

    def features(self, X: Numbers) -> Numbers:
        """`φ`, `[..., n, F]`."""

        def of(rows: Numbers) -> Numbers:
            T, pairs = self.ops.transpose, zip(self.loadings, self.latents)
            return self._joined(
                [T(v.kernel.covariance(v.Z, rows)) @ T(w * v.basis) for w, v in pairs]
            )

        return self._by_row(of, X)

    def doubt(self, features: Numbers) -> Numbers:
        """The features times a root of the posterior covariance of `v`."""
        parts = self.ops.split(features, len(self.latents), -1)
        return self._joined([latent.doubt(part) for latent, part in zip(self.latents, parts)])

    def expected_log_site(self, site: Site) -> Numbers:
        """`E_q[log t]` of a stack of sites that see this very function, without their `c`."""
        ops, (Z, R, y) = self.ops, map(self.ops.constant, site.arrays)
        observed = R @ self.features(Z)
        misfit = y - ops.dot(R, self.mean(Z)[:, None]) - ops.dot(observed, self.weights)
        left = ops.sum(R @ self.covariance(Z) * R) - ops.sum(observed**2)
        return -0.5 * (ops.sum(misfit**2) + ops.sum(self.doubt(observed) ** 2) + left)

    def _by_row(self, function: Callable[[Numbers], Numbers], X: Numbers) -> Numbers:
        if len(X.shape) == 2:
            return function(X)
        flat = function(self.ops.reshape(X, [-1, X.shape[-1]]))
        return self.ops.reshape(flat, [*X.shape[:-1], *flat.shape[1:]])

    def _mixed(self, by_latent: Iterable[Numbers]) -> Numbers:
        return sum(w * w * part for w, part in zip(self.loadings, by_latent))

    def _joined(self, by_latent: list[Numbers]) -> Numbers:
        return by_latent[0] if len(by_latent) == 1 else self.ops.concatenate(by_latent, -1)
