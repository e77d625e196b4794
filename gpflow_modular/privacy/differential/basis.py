"""The features of a row, fixed by the public bounds alone, so that sites' sums can be added.

They are a constant, a slope for each number, contrasts for each category, a mark for each column's
empty cells, and Chebyshev polynomials in one or two numbers, whose size falls with their degree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy.linalg import helmert

from ... import policy
from ...aliases import Array
from ...data.columns import ColumnKey
from ...errors import ArgumentError
from .axes import Levels, Range, input_axis
from .budget import Privacy


class Curve(NamedTuple):
    """The product of a polynomial in one column and one in another, which may be of degree 0."""

    size: float
    first: int
    degree: int
    second: int
    second_degree: int


@dataclass(frozen=True)
class Basis:
    """Its *cells* have a column for each key, as that column's axis reads it."""

    keys: tuple[ColumnKey, ...]
    axes: tuple[Range | Levels, ...]

    @classmethod
    def of(cls, privacy: Privacy, keys: Sequence[ColumnKey]) -> "Basis":
        keys = tuple(sorted(keys))  # so that the order of a site's columns does not matter
        basis = cls(keys, tuple(input_axis(privacy.of(key, "column")) for key in keys))
        if (count := basis.starts[-1] + len(keys)) > policy.MOST_PRIVATE_FEATURES:
            raise ArgumentError(
                f"The columns and levels in bounds make {count} features, past the limit of "
                f"{policy.MOST_PRIVATE_FEATURES} for a private module. Each adds noise: use fewer."
            )
        return basis

    @cached_property
    def starts(self) -> list[int]:
        """Where each column's slope or contrasts start among the features, and then the marks."""
        widths = [1 if isinstance(axis, Range) else len(axis.labels) - 1 for axis in self.axes]
        return np.cumsum([1, *widths]).tolist()

    @cached_property
    def curves(self) -> list[Curve]:
        most = {
            c: 1 if axis.two_valued else policy.CURVES + 1
            for c, axis in enumerate(self.axes)
            if isinstance(axis, Range)
        }
        found = []
        for a, b in combinations_with_replacement(most, 2):
            if a == b:
                found += [Curve(i**-policy.CURVE_DECAY, a, i, a, 0) for i in range(2, most[a] + 1)]
                continue
            # Too many pairs would crowd out the curves of single columns.
            size, reach = policy.INTERACTION / len(most), policy.CURVES // len(most) + 1
            degrees = product(*(range(1, min(most[c], reach) + 1) for c in (a, b)))
            found += [Curve(size * (i * j) ** -policy.CURVE_DECAY, a, i, b, j) for i, j in degrees]
        return sorted(found, key=lambda curve: -curve.size)[: policy.CURVES]

    @cached_property
    def sizes(self) -> Array:
        """What each feature is multiplied by, which is its share of the budget."""
        slopes = [
            [1.0] if isinstance(axis, Range) else [policy.CONTRAST_SIZE] * (len(axis.labels) - 1)
            for axis in self.axes
        ]
        marks, curves = [1.0] * len(self.axes), [policy.CURVE_SIZE * c.size for c in self.curves]
        by_column = np.concatenate([*slopes, marks, curves]) / len(self.axes) ** 0.5
        return np.append(policy.CONSTANT_SIZE, by_column)

    def cells(self, columns: Mapping[ColumnKey, Array]) -> Array:
        return np.column_stack([axis.read(columns[key]) for key, axis in zip(self.keys, self.axes)])

    def features(self, cells: Array) -> Array:
        empty = np.isnan(cells)
        cells, parts = np.where(empty, 0, cells), [np.ones(len(cells))]
        for axis, column, lacking in zip(self.axes, cells.T, empty.T):
            coded = (
                column[:, None] if isinstance(axis, Range) else contrasts(axis)[column.astype(int)]
            )
            parts.append(coded * ~lacking[:, None])
        tops: dict[int, int] = {}
        for _, a, i, b, j in self.curves:
            tops[a] = max(tops.get(a, 0), i)
            tops[b] = max(tops.get(b, 0), j)
        polynomials = {
            c: chebvander(cells[:, c], top).T
            * np.sqrt(1 + (np.arange(top + 1) > 0))[:, None]
            * ~empty[:, c]
            for c, top in tops.items()
        }
        curves = [polynomials[a][i] * polynomials[b][j] for _, a, i, b, j in self.curves]
        return np.column_stack([*parts, empty, *curves]) * self.sizes


def contrasts(axis: Levels) -> Array:
    """A row of length 1 for each level. The rows sum to 0."""
    count = len(axis.labels)
    return helmert(count).T / np.sqrt(1 - 1 / count)


def budget_weights(features: Array) -> Array:
    """What brings a row with the largest target to length 1, so that each uses its whole budget."""
    return 1 / (np.sum(features**2, 1) + policy.TARGET_SIZE**2)
