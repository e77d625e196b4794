"""A `Seasonal` kernel in NumPy."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from ..aliases import Array
from ..blueprints.tree import Node
from .covariance import INPUT, Pull, Stationary
from .traced import Gradients, Values, accumulate


class Cyclic(Stationary):
    """A `Periodic` kernel of one input with a held period: its base kernel, on a circle."""

    def __init__(self, node: Node) -> None:
        super().__init__(node["base_kernel"])
        self.period, self.time, self.dims = node["period"].index, self.dims, slice(None)

    def between(self, values: Values, Z: Array, X: Array) -> tuple[Array, Pull]:
        rate = 2 * np.pi / values[self.period].reshape(-1, *[1] * (Z.ndim - 1))
        phases = (rate * (points[..., self.time] - Z[..., :1, self.time]) for points in (Z, X))
        z, x = (np.concatenate([np.cos(phase), np.sin(phase)], -1) / 2 for phase in phases)
        K, pull_circle = super().between(values, z, x)

        def pull(G: Array) -> Gradients:
            by_slot, by_input = pull_circle(G), np.zeros_like(Z)
            by_input[..., self.time] = rate * (by_slot[INPUT] * z[..., ::-1]) @ [[-1], [1]]
            return by_slot | {INPUT: by_input}

        return K, pull


class Seasons:
    """A `Seasonal` kernel: a sum of terms, each the product of one or two factors."""

    def __init__(self, node: Node) -> None:
        trend, *cycles, local = node["terms"]["kernels"]["items"]
        pairs = (cycle["kernels"]["items"] for cycle in cycles)
        self.terms = [[Stationary(trend)], [Stationary(local)]]
        self.terms += [[Stationary(drift), Cyclic(repeated)] for drift, repeated in pairs]

    def check(self, values: Values, inputs: int) -> None:
        self.terms[0][0].check(values, inputs)

    def between(self, values: Values, Z: Array, X: Array) -> tuple[Array, Pull]:
        return self._joined(lambda factor: factor.between(values, Z, X))

    def within(self, values: Values, Z: Array) -> tuple[Array, Pull]:
        return self._joined(lambda factor: factor.within(values, Z))

    def diagonal(self, values: Values, X: Array) -> tuple[Array, Pull]:
        return self._joined(lambda factor: factor.diagonal(values, X))

    def _joined(self, method: Callable[[Stationary], tuple[Array, Pull]]) -> tuple[Array, Pull]:
        terms = [[method(factor) for factor in term] for term in self.terms]

        def pull(G: Array) -> Gradients:
            gradients: Gradients = {}
            for term in terms:
                for (_, pull_factor), (other, _) in zip(term, term[::-1]):
                    accumulate(gradients, pull_factor(G * other if term[1:] else G))
            return gradients

        return reduce(np.add, (reduce(np.multiply, [K for K, _ in term]) for term in terms)), pull
