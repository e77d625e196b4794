"""Evidence, in blocks of bounded size: rows of data, and the pseudo-observations of sites.

Both observe linear functionals of `f`, so the bound treats them alike. Each observation enters the
solve as a Gaussian factor `exp(t f − ½ β f²)`; `Factors` stacks `β` and `t` as `[B, 2, J, n]`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ..blueprint import slots_of
from ..inputs import Array
from . import traced
from .covariance import Covariance, Pull
from .linalg import T, padded_size
from .structure import Output, Structure
from .traced import Gradients, Values, accumulate

Factors: TypeAlias = Array

# Entries of a kernel matrix that are worked on at a time: about what a core's cache holds.
BLOCK_ENTRIES = 1 << 17
# The same for a batch of small problems, where the cost of each call counts for more.
BATCH_ENTRIES = 4 * BLOCK_ENTRIES


def block_length(inducing: int) -> int:
    return max(BLOCK_ENTRIES // inducing, 512)


@dataclass(frozen=True, eq=False)
class Site:
    """A likelihood approximation `log t(u) = c − ½‖y − R u‖²` on `u = f(Z)`, without its `c`."""

    Z: Array
    R: Array
    y: Array

    def __reduce__(self) -> Any:
        return Site, (self.Z, self.R, self.y)  # no caches

    @cached_property
    def precision(self) -> Array:
        """How much evidence each point stands for."""
        return self.R.sum(1) @ self.R

    @cached_property
    def shares(self) -> Array:
        """The share of the rows at each point: about even among those that the rows reach."""
        precision = np.abs(self.precision) + np.finfo(float).tiny
        reached = precision / (precision + precision.mean() / 20)
        return reached / reached.sum()

    @cached_property
    def centre(self) -> Array:
        return self.Z[0] + self.shares @ (self.Z - self.Z[0])

    @cached_property
    def varies(self) -> Array:
        """For each column, whether the points differ in it."""
        return (self.Z[0] != self.Z).any(0)


@dataclass(frozen=True, eq=False)
class Score:
    """The expected log-likelihood `[B]`, the factors that match it, and its gradient by slot."""

    value: Array
    factors: Factors | None
    gradients: Gradients


@dataclass(frozen=True, eq=False)
class Rows:
    """Inputs `[B, n, D]`, and targets and weights `[B, outputs, n]`. Weight 0 is "not observed"."""

    structure: Structure
    points: Array
    y: Array
    weight: Array

    @classmethod
    def split(cls, structure: Structure, X: Array, Y: Array, length: int) -> list["Rows"]:
        """Blocks of `length` rows from `X` and `Y` `[B, N, ·]`, where NaN is "not observed"."""
        blocks = []
        for start in range(0, X.shape[1], length):
            y = T(Y[:, start : start + length])
            seen = ~np.isnan(y)
            if not seen.all():  # a hole takes any valid target, which its weight then cancels
                valid = np.take_along_axis(y, seen.argmax(2)[..., None], 2)
                y = np.where(seen, y, np.nan_to_num(valid, nan=0.5))
            blocks.append(cls(structure, X[:, start : start + length], y, seen))
        return blocks

    @property
    def functions(self) -> Sequence[int]:
        return range(self.structure.functions)

    @property
    def conjugate(self) -> bool:
        return all(output.noise for output in self.structure.outputs)

    def take(self, problems: Array) -> "Rows":
        return Rows(self.structure, self.points[problems], self.y[problems], self.weight[problems])

    def observe(self, at_points: Array) -> Array:
        return at_points

    def unobserve(self, gradient: Array) -> Array:
        return gradient

    def prior_variance(self, covariance: Covariance, values: Values) -> tuple[Array, Pull]:
        return covariance.diagonal(values, self.points)

    def factors(self, values: Values, others: Factors | None) -> Factors:
        """The exact factors of the Gaussian outputs, beside `others` for the rest."""
        shape = len(self.y), 2, self.structure.functions, self.y.shape[2]
        factors = np.zeros(shape) if others is None else others.copy()
        for d, output in enumerate(self.structure.outputs):
            if output.noise:
                beta, t = factors[:, :, output.functions.start].swapaxes(0, 1)
                np.divide(
                    self.weight[:, d], output.noise_at(values, self.points)[0][:, 0], out=beta
                )
                np.multiply(beta, self.y[:, d], out=t)
        return factors

    def score(self, values: Values, mean: Array, var: Array, active: Array | None = None) -> Score:
        """At the marginals `[B, J, n]`. Problems that are not `active` may be skipped."""
        value, gradients = np.zeros(len(mean)), dict[Any, Array]()
        factors = None if self.conjugate else np.zeros((len(mean), 2, *mean.shape[1:]))
        for d, output in enumerate(self.structure.outputs):
            own, y, weight = output.functions, self.y[:, d], self.weight[:, d]
            if factors is None or output.noise:
                noise, pull = output.noise_at(values, self.points)
                noise = noise[:, 0, :1] if noise.strides[2] == 0 else noise[:, 0]
                misfit = ((y - mean[:, own.start]) ** 2 + var[:, own.start]) / noise
                value -= 0.5 * np.sum(weight * (misfit + np.log(2 * np.pi * noise)), 1)
                accumulate(gradients, pull((weight * (misfit - 1) / (2 * noise))[:, None]))
                continue
            weight = weight if active is None else weight * active[:, None]
            cells = self.points, T(mean[:, own]), T(var[:, own]), y[..., None]
            each, by_mean, by_var, by_slot = _expectations(output, values, cells, weight)
            value += np.sum(weight * each, 1)
            factors[:, 0, own] = beta = -2 * T(by_var)
            factors[:, 1, own] = T(by_mean) + beta * mean[:, own]
            accumulate(gradients, by_slot)
        return Score(value, factors, gradients)


def _variational_expectations(likelihood: Any, X: Any, mean: Any, var: Any, y: Any) -> Any:
    return likelihood.variational_expectations(X, mean, var, y)


def _expectations(output: Output, values: Values, cells: Values, weight: Array) -> Any:
    """Each cell's expected log-likelihood, and weighted gradients by mean, variance and slot."""
    node, method = output.node, _variational_expectations
    if len(weight) > 1 and slots_of(node):
        each, by_cell, by_slot = traced.pull_back(node, method, values, cells, weight * 1.0)
        return each, by_cell[1], by_cell[2], by_slot
    # The problems share one likelihood, so one flat call serves, on the observed cells alone.
    seen = weight > 0
    results = np.zeros(weight.shape), np.zeros(cells[1].shape), np.zeros(cells[2].shape)
    if not seen.any():
        return *results, {slot.index: np.zeros_like(values[slot.index]) for slot in slots_of(node)}
    flat = [cell[seen][None] for cell in cells]
    each, by_cell, by_slot = traced.pull_back(node, method, values, flat, weight[seen][None] * 1.0)
    for whole, part in zip(results, (each, by_cell[1], by_cell[2])):
        whole[seen] = part[0]
    return *results, by_slot


@dataclass(frozen=True, eq=False)
class Sites:
    """`K` sites of one function, padded: `Z [B, K, m, D]`, `R [B, K, r, m]` and `y [B, K, r]`."""

    function: int
    Z: Array
    R: Array
    y: Array
    conjugate = True

    @classmethod
    def pack(cls, function: int, sites: Sequence[Site], length: int) -> list["Sites"]:
        """Blocks of about `length` points, for one problem."""
        by_size = defaultdict(list)
        for site in sites:
            if len(site.y):
                by_size[padded_size(len(site.Z))].append(site)
        blocks = []
        for size, alike in sorted(by_size.items()):
            step = max(length // size, 1)
            blocks += [cls.stack(function, alike[i : i + step]) for i in range(0, len(alike), step)]
        return blocks

    @classmethod
    def stack(cls, function: int, sites: Sequence[Site]) -> "Sites":
        rank, size = max(len(site.y) for site in sites), max(len(site.Z) for site in sites)
        Z = np.empty((len(sites), size, sites[0].Z.shape[1]))
        R, y = np.zeros((len(sites), rank, size)), np.zeros((len(sites), rank))
        for k, site in enumerate(sites):
            r, m = site.R.shape
            Z[k, :m], Z[k, m:], R[k, :r, :m], y[k, :r] = site.Z, site.Z[0], site.R, site.y
        return cls(function, Z[None], R[None], y[None])

    @property
    def functions(self) -> Sequence[int]:
        return [self.function]

    @property
    def points(self) -> Array:
        return self.Z.reshape(len(self.Z), -1, self.Z.shape[-1])

    @cached_property
    def precision(self) -> Array:
        return T(self.R) @ self.R

    def take(self, problems: Array) -> "Sites":
        return replace(self, Z=self.Z[problems], R=self.R[problems], y=self.y[problems])

    def observe(self, at_points: Array) -> Array:
        """`R ·` site by site, from `[B, ·, K m]` to `[B, ·, K r]`."""
        return _apply(at_points, T(self.R))

    def unobserve(self, gradient: Array) -> Array:
        return _apply(gradient, self.R)

    def prior_variance(self, covariance: Covariance, values: Values) -> tuple[Array, Pull]:
        """`tr(R K Rᵀ)`, shared evenly among a site's observations: only their sum is ever used."""
        K, pull = covariance.within(values, self.Z)
        rank = self.y.shape[2]
        trace = np.einsum("bkij,bkij->bk", self.precision, K)
        return (
            np.repeat(trace / rank, rank, 1),
            lambda G: pull(self.precision * G[:, ::rank, None, None]),
        )

    def factors(self, values: Values, others: Factors | None) -> Factors:
        y = self.y.reshape(len(self.y), 1, -1)
        return np.stack([np.ones_like(y), y], 1)

    def score(self, values: Values, mean: Array, var: Array, active: Array | None = None) -> Score:
        return Score(
            -0.5 * np.sum((self.y.reshape(mean.shape) - mean) ** 2 + var, (1, 2)), None, {}
        )


Block = Rows | Sites


def _apply(wide: Array, matrices: Array) -> Array:
    B, K, _, width = matrices.shape
    result = np.empty((B, wide.shape[1], K, width))
    by_site = np.ascontiguousarray(wide).reshape(B, wide.shape[1], K, -1).swapaxes(1, 2)
    np.matmul(by_site, matrices, out=result.swapaxes(1, 2))
    return result.reshape(B, wide.shape[1], -1)
