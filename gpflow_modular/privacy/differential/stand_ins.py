"""Points that lie roughly as the rows do, from their noisy sums. They carry a private site."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, special
from scipy.stats import qmc

from ... import policy
from ...aliases import Array
from ...data.columns import Column, ColumnKey, Columns
from .axes import Levels, Range
from .basis import Basis, contrasts


def matched(features: Array, weights: Array, sums: Array, noise: float) -> Array:
    """Weights near these, with which the points' own sums are the rows', to within the noise."""
    weights = weights * np.where(_is_wide(len(weights)), policy.WIDE_WEIGHT, 1)
    weights = weights / (weights @ features[:, 0] ** 2) * max(sums[0, 0], noise)
    scaled = features * np.sqrt(weights / noise)[:, None]
    # Least squares for a factor on each weight, under a prior of 1 ± 1.
    root = np.linalg.cholesky((scaled @ scaled.T) ** 2 / 2 + np.eye(len(weights)))
    pull = np.sum(scaled @ sums * scaled, 1) / noise / 2 + 1
    factors = optimize.nnls(root.T, np.linalg.solve(root, pull), maxiter=100 * len(pull))[0]
    return weights * np.maximum(factors, 1e-3)


def _is_wide(count: int) -> Array:
    return np.arange(count) >= count * (1 - policy.WIDE_SHARE)


class Margins:
    """The rows' means, spreads and shares of each level, allowing for the noise.

    :param sums: of the products of the features. `noise` is the sd of each.
    """

    def __init__(self, basis: Basis, sums: Array, noise: float) -> None:
        self.basis, sizes = basis, np.outer(basis.sizes, basis.sizes)
        total = max(sums[0, 0], noise) / sizes[0, 0]
        self.moments, self.errors = sums / sizes / total, noise / sizes / total
        self.marks = basis.starts[-1] + np.arange(len(basis.axes))
        self.empty = np.clip(np.diag(self.moments)[self.marks], 0, 0.99)

    def columns(self, keys: Sequence[ColumnKey]) -> Columns:
        """In this order, and with an input for the empty cells of any that clearly has some."""
        clear = self.empty > policy.CLEAR_SUM * np.diag(self.errors)[self.marks]
        each = {}
        for c, (key, axis) in enumerate(zip(self.basis.keys, self.basis.axes)):
            if isinstance(axis, Levels):
                levels = (*axis.labels, None) if clear[c] else axis.labels
                each[key] = Column("category", levels, axis.numbered)
            else:
                fill = axis.middle + axis.half * self._mean(c) if clear[c] else None
                each[key] = Column(fill=fill, two_valued=axis.two_valued)
        names = tuple(map(str, keys)) if isinstance(keys[0], str) else None
        return Columns(tuple(each[key] for key in keys), names, takes_empty=True)

    def points(self, count: int, columns: Columns) -> tuple[Array, Array]:
        """Quasi-random rows, as the basis's cells and as the inputs of `columns`.

        Each number follows a beta distribution between its bounds, under a Gaussian copula.
        """
        basis, D = self.basis, len(self.basis.axes)
        draws = qmc.Sobol(2 * D, seed=0).random(1 << int(np.ceil(np.log2(count))))[:count]
        numbers = [c for c, axis in enumerate(basis.axes) if isinstance(axis, Range)]
        cells, raw = np.empty((count, D)), np.empty((count, D))
        cells[:, numbers] = self._numbers(numbers, draws[:, numbers])
        for c, (key, axis) in enumerate(zip(basis.keys, basis.axes)):
            column = columns.each[place := columns.position(key)]
            if isinstance(axis, Levels):
                cells[:, c] = found = np.searchsorted(self._cumulated(c, axis)[:-1], draws[:, c])
                raw[:, place] = np.take(column.codes, found)
            else:
                raw[:, place] = axis.middle + axis.half * cells[:, c]
            if column.fill is not None or None in column.levels:
                empty = draws[:, D + c] < max(self.empty[c], 2 / count)
                cells[empty, c] = raw[empty, place] = np.nan
        return cells, columns.encode(raw)

    def _mean(self, c: int) -> float:
        mean = self.moments[0, self.basis.starts[c]] / (1 - self.empty[c])
        return float(np.clip(mean, -0.95, 0.95))

    def _numbers(self, numbers: list[int], draws: Array) -> Array:
        places, filled = np.take(self.basis.starts, numbers).astype(int), 1 - self.empty[numbers]
        mean, among = np.array([self._mean(c) for c in numbers]), np.ix_(places, places)
        covariance = self.moments[among] / np.sqrt(np.outer(filled, filled))
        covariance -= np.outer(mean, mean) * np.sqrt(np.outer(filled, filled))
        variance = np.diag(self.moments[among]) / filled - mean**2
        most = 0.99 * (1 - mean**2)
        variance = np.clip(np.maximum(variance, 0) + np.diag(self.errors[among]), 1e-6, most)
        correlation = np.clip(covariance / np.sqrt(np.outer(variance, variance)), -1, 1)
        np.fill_diagonal(correlation, 1)
        strengths, directions = np.linalg.eigh(correlation)
        root = directions * np.sqrt(np.maximum(strengths, 1e-3)) @ directions.T
        ranks = special.ndtr(special.ndtri(draws) @ root / np.linalg.norm(root, axis=0))
        variance = np.minimum(
            np.where(_is_wide(len(draws))[:, None], policy.WIDE_VARIANCE, 1) * variance, most
        )
        size = ((1 - mean**2) / variance - 1) / 2
        values = 2 * special.betaincinv(size * (1 + mean), size * (1 - mean), ranks) - 1
        axes = (self.basis.axes[c] for c in numbers)
        two = [isinstance(axis, Range) and axis.two_valued for axis in axes]
        return np.where(two, np.where(ranks > (1 - mean) / 2, 1, -1), values)

    def _cumulated(self, c: int, axis: Levels) -> Array:
        """The levels' shares, raised so that each gets some points."""
        count, span = len(axis.labels), slice(*self.basis.starts[c : c + 2])
        off_even = contrasts(axis) @ self.moments[0, span] * (1 - 1 / count) / (1 - self.empty[c])
        shares = np.maximum(1 / count + off_even, 0.25 / count)
        return np.cumsum(shares) / shares.sum()
