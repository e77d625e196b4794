"""A column as its public bounds describe it. Each cell is read alone, and none is refused."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd

from ...aliases import Array
from ...data.cells import as_numbers, cell_number
from ...data.labels import as_label, folded, is_text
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
        is_typed = column.dtype != object and not is_text(column)
        numbers = as_numbers(column, "X") if is_typed else np.array([*map(cell_number, column)])
        return (np.clip(numbers, self.low, self.high) - self.middle) / self.half


@dataclass(frozen=True)
class Levels:
    labels: tuple[str, ...]
    numbered: bool

    def read(self, column: Array | pd.Series) -> Array:
        """Each cell's position among the labels, or NaN if it is none of them."""
        by_meaning = {_meaning(label): k for k, label in enumerate(self.labels)}
        by_text = {label: k for k, label in enumerate(self.labels)}
        cells = pd.Series(column)
        places, texts = pd.factorize(cells.astype(str).where(cells.notna()))
        found = [by_text.get(text, by_meaning.get(_meaning(text), np.nan)) for text in texts]
        return np.array([*found, np.nan])[places]


def input_axis(bound: Bound) -> Range | Levels:
    """Two numbers are a range in a list too, as that holds them whether or not more were meant."""
    if len(bound) == 2 and all(isinstance(end, Real) for end in bound):
        low, high = sorted(map(float, bound))
        return Range(low, high, isinstance(bound, list) and (low, high) == (0, 1))
    numbered = all(isinstance(level, Real) for level in bound)
    return Levels(tuple(sorted(map(as_label, bound))), numbered)


def _meaning(text: str) -> str | float:
    """Equal for "Male" and " male", and for 1, 1.0 and True."""
    text = folded(text)
    try:
        return float({"false": 0, "true": 1}.get(text, text))
    except ValueError:
        return text
