"""Evidence, in blocks of bounded size: rows of data, and the pseudo-observations of sites.

Both observe linear functionals of `f`, so the bound treats them alike. Each observation enters the
solve as a Gaussian factor `exp(t f − ½ β f²)`; `Factors` stacks `β` and `t` as `[B, 2, J, n]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from gpflow.likelihoods import Likelihood

from .. import policy
from ..aliases import Array
from ..blueprints.tree import slots_of
from ..numerics.linalg import T
from . import traced
from .covariance import Covariance, Pull
from .site import Site, alike_in_size
from .structure import Output, Structure
from .traced import Gradients, Values, accumulate

Factors: TypeAlias = Array


def block_length(inducing: int) -> int:
    return max(policy.BLOCK_ENTRIES // inducing, policy.LEAST_BLOCK_ROWS)


@dataclass(frozen=True, eq=False)
class Score:
    """The expected log-likelihood `[B]`, the factors that match it, and its gradient by slot."""

    value: Array
    factors: Factors | None
    gradients: Gradients


@dataclass(frozen=True, eq=False)
class RowBlock:
    """Inputs `[B, n, D]`, and targets and weights `[B, outputs, n]`. Weight 0 is "not observed"."""

    structure: Structure
    points: Array
    y: Array
    weight: Array
    # The columns that the likelihoods name, `[B, n, ·]`.
    given: Array | None = None

    @classmethod
    def split(
        cls, structure: Structure, X: Array, Y: Array, length: int, given: Array | None = None
    ) -> list["RowBlock"]:
        """Blocks of `length` rows from `X` and `Y` `[B, N, ·]`, where NaN is "not observed"."""
        blocks = []
        for start in range(0, X.shape[1], length):
            span = slice(start, start + length)
            y = T(Y[:, span])
            seen = ~np.isnan(y)
            if not seen.all():  # a hole takes any valid target, which its weight then cancels
                valid = np.take_along_axis(y, seen.argmax(2)[..., None], 2)
                y = np.where(seen, y, np.nan_to_num(valid, nan=0.5))
            blocks.append(
                cls(structure, X[:, span], y, seen, None if given is None else given[:, span])
            )
        return blocks

    @property
    def functions(self) -> Sequence[int]:
        return range(self.structure.functions)

    @property
    def conjugate(self) -> bool:
        return all(output.noise for output in self.structure.outputs)

    def take(self, problems: Array) -> "RowBlock":
        given = None if self.given is None else self.given[problems]
        points, y, weight = self.points[problems], self.y[problems], self.weight[problems]
        return RowBlock(self.structure, points, y, weight, given)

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
        value, gradients = np.zeros(len(mean)), Gradients()
        factors = None if self.conjugate else np.zeros((len(mean), 2, *mean.shape[1:]))
        for d, output in enumerate(self.structure.outputs):
            span, y, weight = output.functions, self.y[:, d], self.weight[:, d]
            if factors is None or output.noise:
                noise, pull = output.noise_at(values, self.points)
                noise = noise[:, 0, :1] if noise.strides[2] == 0 else noise[:, 0]
                misfit = ((y - mean[:, span.start]) ** 2 + var[:, span.start]) / noise
                value -= 0.5 * np.sum(weight * (misfit + np.log(2 * np.pi * noise)), 1)
                accumulate(gradients, pull((weight * (misfit - 1) / (2 * noise))[:, None]))
                continue
            weight = weight if active is None else weight * active[:, None]
            cells = (
                output.beside(self.points, self.given),
                T(mean[:, span]),
                T(var[:, span]),
                y[..., None],
            )
            expected, by_mean, by_var, by_slot = _expectations(output, values, cells, weight)
            value += np.sum(weight * expected, 1)
            factors[:, 0, span] = beta = -2 * T(by_var)
            factors[:, 1, span] = T(by_mean) + beta * mean[:, span]
            accumulate(gradients, by_slot)
        return Score(value, factors, gradients)


def _variational_expectations(
    likelihood: Likelihood, X: tf.Tensor, mean: tf.Tensor, var: tf.Tensor, y: tf.Tensor
) -> tf.Tensor:
    return likelihood.variational_expectations(X, mean, var, y)


def _expectations(
    output: Output, values: Values, cells: Values, weight: Array
) -> tuple[Array, Array, Array, Gradients]:
    """Each cell's expected log-likelihood, and weighted gradients by mean, variance and slot."""
    node, method = output.node, _variational_expectations
    if len(weight) > 1 and slots_of(node):
        # A hole takes an observed row's place, as its own inputs may not suit the target put there.
        first = np.take_along_axis(cells[0], weight.argmax(1)[:, None, None], 1)
        cells = np.where(weight[..., None] > 0, cells[0], first), *cells[1:]
        expected, by_cell, by_slot = traced.pull_back(node, method, values, cells, weight * 1.0)
        return expected, by_cell[1], by_cell[2], by_slot
    # The problems share one likelihood, so one flat call serves, on the observed cells alone.
    seen = weight > 0
    results = np.zeros(weight.shape), np.zeros(cells[1].shape), np.zeros(cells[2].shape)
    if not seen.any():
        return *results, {slot.index: np.zeros_like(values[slot.index]) for slot in slots_of(node)}
    flat = [cell[seen][None] for cell in cells]
    expected, by_cell, by_slot = traced.pull_back(
        node, method, values, flat, weight[seen][None] * 1.0
    )
    for whole, part in zip(results, (expected, by_cell[1], by_cell[2])):
        whole[seen] = part[0]
    return *results, by_slot


@dataclass(frozen=True, eq=False)
class SiteBlock:
    """`K` sites of one function, with the leading axes `[B, K]`."""

    function: int
    site: Site
    conjugate = True

    @classmethod
    def pack(cls, function: int, sites: Sequence[Site], length: int) -> list["SiteBlock"]:
        """Blocks of about `length` points, for one problem."""
        sites = [site for site in sites if len(site.y)]
        groups = alike_in_size(sites, length)
        return [cls(function, Site.stack([sites[k] for k in group])[None]) for group in groups]

    @property
    def functions(self) -> Sequence[int]:
        return [self.function]

    @property
    def points(self) -> Array:
        return self.site.Z.reshape(len(self.site.Z), -1, self.site.Z.shape[-1])

    @cached_property
    def precision(self) -> Array:
        return T(self.site.R) @ self.site.R

    def take(self, problems: Array) -> "SiteBlock":
        return replace(self, site=self.site[problems])

    def observe(self, at_points: Array) -> Array:
        """`R ·` site by site, from `[B, ·, K m]` to `[B, ·, K r]`."""
        return _apply(at_points, T(self.site.R))

    def unobserve(self, gradient: Array) -> Array:
        return _apply(gradient, self.site.R)

    def prior_variance(self, covariance: Covariance, values: Values) -> tuple[Array, Pull]:
        """`tr(R K Rᵀ)`, shared evenly among a site's observations: only their sum is ever used."""
        K, pull = covariance.within(values, self.site.Z)
        rank = self.site.y.shape[2]
        trace = np.einsum("bkij,bkij->bk", self.precision, K)
        return (
            np.repeat(trace / rank, rank, 1),
            lambda G: pull(self.precision * G[:, ::rank, None, None]),
        )

    def factors(self, values: Values, others: Factors | None) -> Factors:
        y = self.site.y.reshape(len(self.site.y), 1, -1)
        return np.stack([np.ones_like(y), y], 1)

    def score(self, values: Values, mean: Array, var: Array, active: Array | None = None) -> Score:
        return Score(
            -0.5 * np.sum((self.site.y.reshape(mean.shape) - mean) ** 2 + var, (1, 2)), None, {}
        )


Block = RowBlock | SiteBlock


def _apply(wide: Array, matrices: Array) -> Array:
    B, K, _, width = matrices.shape
    result = np.empty((B, wide.shape[1], K, width))
    by_site = np.ascontiguousarray(wide).reshape(B, wide.shape[1], K, -1).swapaxes(1, 2)
    np.matmul(by_site, matrices, out=result.swapaxes(1, 2))
    return result.reshape(B, wide.shape[1], -1)
