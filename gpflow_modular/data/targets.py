"""The values that an output may take, and its column read as floats."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from ..aliases import Array
from ..errors import ArgumentError, DataError, listing
from .cells import as_numbers
from .columns import ColumnKey, Columns

Support: TypeAlias = Literal["real", "counts", "non-negative", "positive", "fractions"]

_SUPPORTS: dict[Support, tuple[str, Callable[[Array], Array]]] = {
    "real": ("finite", np.isfinite),
    "counts": ("whole numbers from 0 up", lambda y: (y >= 0) & (y == np.floor(y))),
    "non-negative": ("0 or more", lambda y: y >= 0),
    "positive": ("above 0", lambda y: y > 0),
    "fractions": ("strictly between 0 and 1", lambda y: (y > 0) & (y < 1)),
}


@dataclass(frozen=True)
class Targets:
    """Those of one output."""

    # The name of its likelihood, for messages.
    likelihood: str
    support: Support = "real"
    # Each class label with the number that stands for it, if it has classes.
    codes: Mapping[Hashable, float] = field(default_factory=dict)
    # The column of `X` that the likelihood reads, if any, the values that this may hold, and
    # which targets go with which of those.
    column: ColumnKey | None = None
    column_support: Support = "positive"
    admits: Callable[[Array, Array], Array] | None = None

    def __post_init__(self) -> None:
        if self.support not in _SUPPORTS:
            raise ArgumentError(
                f"The support of {self.likelihood} must be one of {listing(_SUPPORTS)}, "
                f"not {self.support!r}."
            )

    def read(self, column: Array | pd.Series, what: str) -> Array:
        """With NaN where it was not observed."""
        if self.codes:
            return self._read_classes(column, what)
        try:
            y = as_numbers(column, what)
        except DataError as error:
            raise DataError(f"{error} For labels, declare the likelihood's classes.") from None
        seen = y[~np.isnan(y)]
        for description, inside in _SUPPORTS["real"], _SUPPORTS[self.support]:
            if not inside(seen).all():
                raise DataError(
                    f"{what} holds {listing(np.unique(seen[~inside(seen)]).tolist())}, but the "
                    f"targets of a {self.likelihood} likelihood must be {description}."
                )
        return y

    def read_given(self, cells: Array, columns: Columns, y: Array | None = None) -> Array:
        """The likelihood's column. Beside targets, it is needed only where those are observed."""
        assert self.column is not None
        given, (description, inside) = (
            cells[:, columns.position(self.column)],
            _SUPPORTS[self.column_support],
        )
        needed = np.ones(len(given), bool) if y is None else ~np.isnan(y)
        subject = f"Column {self.column!r} of X, which the {self.likelihood} likelihood reads,"
        if needed.any() and np.isnan(given).all():
            raise DataError(f"{subject} is missing or empty.")
        for row in np.flatnonzero(needed & ~inside(given))[:1]:
            raise DataError(f"{subject} must be {description}, but row {row} is {given[row]}.")
        if y is not None and self.admits:
            for row in np.flatnonzero(needed & ~self.admits(given, y))[:1]:
                raise DataError(
                    f"{subject} is {given[row]} in row {row}, which rules out {y[row]}."
                )
        return np.where(needed, given, 1.0)

    def _read_classes(self, column: Array | pd.Series, what: str) -> Array:
        positions, distinct = pd.factorize(column)
        labels = distinct.tolist()
        if unknown := [label for label in labels if label not in self.codes]:
            raise DataError(
                f"{what} holds {listing(unknown)}, but its classes are {listing(self.codes)}. "
                "Declare the classes, the same at every site: gpflow_modular.likelihoods."
                "Bernoulli(classes=...) or Categorical(classes=...)."
            )
        return np.array([*(self.codes[label] for label in labels), np.nan])[positions]


def naming_columns(expected: Iterable[Targets]) -> list[Targets]:
    return [targets for targets in expected if targets.column is not None]


def keys_of(expected: Iterable[Targets]) -> list[ColumnKey]:
    return [targets.column for targets in expected if targets.column is not None]
