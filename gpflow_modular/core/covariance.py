"""Kernel matrices and their gradients: in NumPy for the usual kernels, traced for all others.

Each method returns a value and a `pull`, which takes the bound's gradient by that value and gives
its gradient by slot. `between` adds the gradient by its first input, under the key `INPUT`.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import tensorflow as tf
from gpflow import kernels

from ..aliases import Array
from ..blueprints.build import bind
from ..blueprints.tree import Node
from ..errors import UnsupportedModelError
from ..numerics.linalg import T
from . import traced
from .kernels import SlopedMatern52, covariance
from .traced import Gradients, Values

Pull = Callable[[Array], Gradients]
INPUT = "input"


# The kernel, and its slope in `s = −½ (scaled distance)²` as an array and a factor on that.
Profiled = tuple[Array, Array, float]


def _squared_exponential(z: Array, x: Array, log_variance: Array) -> Profiled:
    z = z.copy()
    z[..., -2:-1] += log_variance
    k = z @ x
    return np.exp(k, out=k), k, 1.0


def decayed(z: Array, x: Array, log_variance: Array, factor: float) -> tuple[Array, Array]:
    """`r = √factor · distance` and `variance · exp(−r)`."""
    r = (-2 * factor * z) @ x
    np.sqrt(np.abs(r, out=r), out=r)  # rounding can leave a square below 0
    decay = log_variance - r
    return r, np.exp(decay, out=decay)


def _matern12(z: Array, x: Array, log_variance: Array) -> Profiled:
    r, decay = decayed(z, x, log_variance, 1)
    met = r < 1e-7  # the root of a rounding error
    np.copyto(decay, np.exp(log_variance), where=met)
    r[met] = np.inf  # the kernel has no slope where two points meet
    return decay, np.divide(decay, r, out=r), 1.0


def _matern32(z: Array, x: Array, log_variance: Array) -> Profiled:
    k, decay = decayed(z, x, log_variance, 3)
    k += 1
    k *= decay
    return k, decay, 3.0


def _matern52(z: Array, x: Array, log_variance: Array) -> Profiled:
    k, slope = decayed(z, x, log_variance, 5)
    linear = slope * k
    slope += linear
    k *= linear
    k *= 1 / 3
    k += slope
    return k, slope, 5 / 3


# They take `extended` points. Each pass over a matrix counts, so constants go into those.
PROFILES: dict[type, Callable[[Array, Array, Array], Profiled]] = {
    kernels.SquaredExponential: _squared_exponential,
    kernels.Matern12: _matern12,
    kernels.Matern32: _matern32,
    kernels.Matern52: _matern52,
}


def extended(Z: Array, X: Array, lengthscales: Array) -> tuple[Array, Array]:
    """The scaled `[z, ·]` and `[x, ·]ᵀ`, whose product is `s = −½‖z − x‖²`, `[..., M, n]`."""
    origin = Z[..., :1, :]
    return T(_extended(Z, origin, lengthscales, 0)), _extended(X, origin, lengthscales, 1)


def _extended(points: Array, origin: Array, lengthscales: Array, side: int) -> Array:
    """`[..., D + 2, n]`: the scaled points, and then `−½‖·‖²` and 1, in an order for each side."""
    *lead, count, D = points.shape
    extended = np.empty((*lead, D + 2, count))
    coordinates = np.subtract(T(points), T(origin), out=extended[..., :D, :])
    coordinates /= lengthscales[..., None]
    extended[..., D + side, :] = -0.5 * np.einsum("...dn,...dn->...n", coordinates, coordinates)
    extended[..., D + 1 - side, :] = 1
    return extended


class Covariance(Protocol):
    def check(self, values: Values, inputs: int) -> None:
        """Refuse parameters that do not fit so many inputs."""

    def between(self, values: Values, Z: Array, X: Array) -> tuple[Array, Pull]: ...

    def within(self, values: Values, Z: Array) -> tuple[Array, Pull]:
        """The matrices of a stack of small sets, `[B, K, m, m]`."""

    def diagonal(self, values: Values, X: Array) -> tuple[Array, Pull]: ...


class Stationary:
    """A squared-exponential or Matérn kernel."""

    def __init__(self, node: Node) -> None:
        self.profile = PROFILES[stationary_part(node.cls)]
        self.variance = node["variance"].index
        self.lengthscales = node["lengthscales"].index
        self.dims = bind(node["active_dims"])

    def check(self, values: Values, inputs: int) -> None:
        try:
            active = len(np.arange(inputs)[self.dims])
        except IndexError:
            raise UnsupportedModelError(
                f"The kernel's active_dims {self.dims} reach past the {inputs} input column(s)."
            ) from None
        if (count := values[self.lengthscales][0].size) not in (1, active):
            raise UnsupportedModelError(
                f"The kernel has {count} lengthscales, but acts on {active} input column(s)."
            )

    def between(self, values: Values, Z: Array, X: Array) -> tuple[Array, Pull]:
        lead = (len(Z),) + (1,) * (Z.ndim - 3)
        variance = values[self.variance].reshape(*lead, 1, 1)
        lengthscales = values[self.lengthscales].reshape(*lead, -1)
        z, x = extended(Z[..., self.dims], X[..., self.dims], lengthscales)
        K, slope, scale = self.profile(z, x, np.log(variance))

        def pull(G: Array) -> Gradients:
            B, D = len(G), z.shape[-1] - 2
            H, left, right = G * slope, z[..., :D], x[..., :D, :]
            moments = H @ T(np.concatenate([x[..., : D + 1, :], right * right], -2)) * scale
            first, total, second = moments[..., :D], moments[..., D : D + 1], moments[..., D + 1 :]
            by_left = first - total * left
            by_scale = (second - left * (first + by_left)) / lengthscales[..., None, :]
            by_scale = by_scale.reshape(B, -1, lengthscales.shape[-1]).sum(1)
            weighted = total if slope is K else np.einsum("...mn,...mn->...m", G, K)
            by_input = np.zeros_like(Z)
            by_input[..., self.dims] = by_left / lengthscales[..., None, :]
            return {
                **self._by_variance(values, weighted.reshape(B, -1).sum(1) / variance.ravel()),
                self.lengthscales: by_scale.reshape(values[self.lengthscales].shape),
                INPUT: by_input,
            }

        return K, pull

    def within(self, values: Values, Z: Array) -> tuple[Array, Pull]:
        K, pull = self.between(values, Z, Z)
        return K, lambda G: {slot: g for slot, g in pull(G).items() if slot != INPUT}

    def diagonal(self, values: Values, X: Array) -> tuple[Array, Pull]:
        variance = np.broadcast_to(values[self.variance].reshape(-1, 1), X.shape[:2])
        return variance, lambda G: self._by_variance(values, G.sum(1))

    def from_points(self, values: Values, Z: Array) -> Callable[[Array], Array]:
        """`between` for one problem's `Z [M, D]` and any `X [n, D]`, with no gradient."""
        log_variance = np.log(values[self.variance].ravel())
        origin, lengthscales = Z[:1, self.dims], values[self.lengthscales].ravel()
        z = T(_extended(Z[:, self.dims], origin, lengthscales, 0))

        def covariance(X: Array) -> Array:
            x = _extended(X[:, self.dims], origin, lengthscales, 1)
            return self.profile(z, x, log_variance)[0]

        return covariance

    def _by_variance(self, values: Values, gradient: Array) -> Gradients:
        return {self.variance: gradient.reshape(values[self.variance].shape)}


class Sloped(Stationary):
    """A `SlopedMatern52` whose slopes are held."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.slopes, self.centre = node["slopes"].index, node["centre"].index

    def between(self, values: Values, Z: Array, X: Array) -> tuple[Array, Pull]:
        K, pull_stationary = super().between(values, Z, X)
        x = self._scaled(values, X)

        def pull(G: Array) -> Gradients:
            gradients = pull_stationary(G)
            gradients[INPUT] += G @ x * self._by_problem(values[self.slopes], X)
            return gradients

        linear = self._scaled(values, Z) @ T(x)
        return np.add(linear, K, out=linear), pull

    def diagonal(self, values: Values, X: Array) -> tuple[Array, Pull]:
        variance, pull = super().diagonal(values, X)
        return variance + np.sum(self._scaled(values, X) ** 2, -1), pull

    def _scaled(self, values: Values, X: Array) -> Array:
        centre, slopes = (self._by_problem(values[slot], X) for slot in (self.centre, self.slopes))
        return (X - centre) * slopes

    @staticmethod
    def _by_problem(by_input: Array, X: Array) -> Array:
        return by_input.reshape(len(X), *[1] * (X.ndim - 2), -1)


class Traced:
    """Any other kernel."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def check(self, values: Values, inputs: int) -> None:
        """Tracing finds any mismatch."""

    def between(self, values: Values, Z: Array, X: Array) -> tuple[Array, Pull]:
        return evaluate(self.node, covariance, values, Z, X)

    def within(self, values: Values, Z: Array) -> tuple[Array, Pull]:
        return evaluate(self.node, covariance, values, Z)

    def diagonal(self, values: Values, X: Array) -> tuple[Array, Pull]:
        return evaluate(self.node, _diagonal, values, X)


def stationary_part(cls: type) -> type:
    return kernels.Matern52 if cls is SlopedMatern52 else cls


def evaluate(
    node: Node, method: Callable[..., tf.Tensor], values: Values, *inputs: Array
) -> tuple[Array, Pull]:
    def pull(G: Array) -> Gradients:
        _, by_input, by_slot = traced.pull_back(node, method, values, inputs, G)
        return {**by_slot, INPUT: by_input[0]} if len(inputs) == 2 else by_slot

    return traced.call(node, method, values, *inputs)[0], pull


def _diagonal(kernel: kernels.Kernel, X: tf.Tensor) -> tf.Tensor:
    return kernel(X, full_cov=False)
