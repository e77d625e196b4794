"""A column as its public bounds describe it. Each cell is read alone, and none is refused."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real

import numpy as np
import pandas as pd

from ...aliases import Array
from ...data.cells import as_numbers, cell_number
from ...data.labels import as_label, folded
from .budget import Bound


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    # Whether it takes its ends alone, so that a straight line is all there is to learn.
    two_valued: bool = False

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    @property
    def half(self) -> float:
        return (self.high - self.low) / 2

    def read(self, column: Array | pd.Series) -> Array:
        """Clipped and scaled to [−1, 1], with NaN for a cell that is no number."""
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiubMm":
            numbers = as_numbers(column, "X")
        else:
            numbers = np.array([cell_number(cell) for cell in column], float)
        return (np.clip(numbers, self.low, self.high) - self.middle) / self.half


@dataclass(frozen=True)
class Levels:
    labels: tuple[str, ...]
    numbered: bool

    def read(self, column: Array | pd.Series) -> Array:
        """Each cell's position among the labels, or NaN if it is none of them."""
        positions = {key: k for k, label in enumerate(self.labels) for key in _meanings(label)[1:]}
        positions |= {label: k for k, label in enumerate(self.labels)}

        def position(cell: object) -> float:
            return next((positions[key] for key in _meanings(cell) if key in positions), np.nan)

        remembered = lru_cache(typed=True)(position)
        return np.array(
            [
                (remembered if type(cell) in (str, int, float) else position)(cell)
                for cell in column
            ],
            float,
        )


def input_axis(bound: Bound) -> Range | Levels:
    """Two numbers in a list stay numbers, as they do at an ordinary site."""
    if len(bound) == 2 and all(isinstance(end, Real) for end in bound):
        low, high = sorted(map(float, bound))
        return Range(low, high, isinstance(bound, list))
    numbered = all(isinstance(level, Real) for level in bound)
    return Levels(tuple(sorted(map(as_label, bound))), numbered)


def _meanings(cell: object) -> list[Hashable]:
    """What a cell may be matched by, from the strictest: "Male" is " male", and 1 is True."""
    texts: list[Hashable] = [cell, folded(cell)] if isinstance(cell, str) else []
    number = {"false": 0.0, "true": 1.0}.get(str(texts[1]) if texts else "", cell_number(cell))
    if np.isnan(number):
        return texts
    # A fraction that was a float32 is no longer the number that was listed.
    return [*texts, number, *([] if number.is_integer() else [("rounded", f"{number:.6g}")])]
