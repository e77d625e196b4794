"""A column of text as levels, and the near misses that would blend or split them in silence."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import compress
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from .. import policy
from ..aliases import Array
from ..errors import DataError, ModularError, listing
from .cells import is_plain
from .columns import BLANK, Column

_NUMBER = re.compile(r"[-+−(]?\s*[$€£]?\s*[-+−]?(\d[\d.,'’\s]*|[.,]\d+)([eE][-+]?\d+)?\s*[%$€£)]?")
_WHOLE = re.compile(r"-?\d+")
_TIME = re.compile(r"\d{1,4}([-/.])(\d{1,2}|[A-Za-z]{3})\1\d{1,4}([ T].*)?|\d{1,2}:\d\d(:\d\d)?")


class Labelled(NamedTuple):
    """A column's distinct labels as text, and each row's position among them, or -1 if empty."""

    labels: list[str]
    positions: Array
    # Whether they were numbers, and whether the column's type declared them to be a category.
    numbered: bool
    declared: bool

    @classmethod
    def of(cls, column: Array | pd.Series) -> "Labelled":
        positions, distinct = pd.factorize(pd.Series(column))
        texts = np.array([as_label(label) or None for label in distinct], object)
        merged, labels = pd.factorize(texts)  # 1 and "1" are one label, and "" is none
        numbered = all(isinstance(label, Real) for label in distinct)
        declared = isinstance(column.dtype, pd.CategoricalDtype)
        return cls(list(labels), np.append(merged, -1)[positions], numbered, declared)

    def cells(self, column: Column, what: str) -> Array:
        """Their codes in `column`, and one that is none of those for a label that it lacks."""
        codes = dict(zip(column.labels, column.codes))
        if unknown := [label for label in self.labels if label not in codes]:
            check_spelling([*codes, *unknown], f"{what} and the model have the levels")
            if self.numbered and not any(map(_NUMBER.fullmatch, codes)):
                raise DataError(f"{what} holds numbers, but its levels are {listing(codes)}.")
        other = min(codes.values(), default=0) - 1
        return np.array([*(codes.get(label, other) for label in self.labels), np.nan])[
            self.positions
        ]

    def category(self, what: str) -> Column:
        """The column that these make, unless they only look like a category."""
        if not self.labels:
            return BLANK
        if not self.declared:
            self._check_not_numbers(what)
        count, rows = len(self.labels), np.count_nonzero(self.positions >= 0)
        if count > max(policy.FEW_LABELS, policy.DISTINCT_SHARE * rows):
            raise DataError(
                f"{what} has {count} different labels in {rows} rows, such as "
                f"{listing(self.labels, 2)}, as an identifier or free text has. Leave it out."
            )
        check_level_count(count, what)
        check_spelling(self.labels, f"{what} has the levels")
        empty = [None] * (rows < len(self.positions))
        return Column("category", (*sorted(self.labels), *empty), self.numbered)

    def _check_not_numbers(self, what: str) -> None:
        """A few whole numbers may be labels, also beside "3+", but not beside "?" or "none"."""
        counts = np.bincount(self.positions + 1)[1:]
        for pattern, kind, convert in (
            (_TIME, "times", "to_datetime"),
            (_NUMBER, "numbers", "to_numeric"),
        ):
            matches = np.array([bool(pattern.fullmatch(label.strip())) for label in self.labels])
            alike, others = (list(compress(self.labels, mask)) for mask in (matches, ~matches))
            are_labels = len(alike) <= policy.FEW_LABELS and all(map(_WHOLE.fullmatch, alike))
            are_labels = are_labels and all(re.search(r"\d", label) for label in others)
            if 2 * counts[matches].sum() > counts.sum() and not are_labels:
                stray = self.labels.index((others or alike)[0])
                raise DataError(
                    f"{what} holds {kind} as text: row {np.argmax(self.positions == stray)} is "
                    f"{self.labels[stray]!r:.80}. Convert it with pandas.{convert}, or, if these "
                    'are labels, with .astype("category").'
                )


def is_text(column: Array | pd.Series) -> bool:
    """Whether a column holds labels: text, or a declared category of numbers."""
    if is_plain(column.dtype):
        return False
    if isinstance(column.dtype, pd.CategoricalDtype):
        kind = pd.api.types.infer_dtype(column.dtype.categories)
        return kind in ("string", "mixed", "mixed-integer", "integer", "floating")
    kind = pd.api.types.infer_dtype(pd.Series(column).dropna())
    mixed = kind in ("mixed", "mixed-integer") and any(isinstance(cell, str) for cell in column)
    return kind == "string" or mixed


def folded(name: str) -> str:
    """Equal for names that differ only in case, spaces or the way that a letter is encoded."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def check_spelling(
    labels: Iterable[str], subject: str, error: type[ModularError] = DataError
) -> None:
    seen: dict[str, str] = {}
    for label in labels:
        if (other := seen.setdefault(folded(label), label)) != label:
            raise error(
                f"{subject} {other!r} and {label!r}, which differ only in case or spaces. Spell "
                "them alike if they are one, and further apart if not."
            )


def check_level_count(count: int, what: str, error: type[ModularError] = DataError) -> None:
    if count > policy.MOST_LEVELS:
        raise error(
            f"{what} has {count} levels, past the limit of {policy.MOST_LEVELS}. Group them, leave "
            "it out, or make a module of each level."
        )


def as_label(label: object) -> str:
    if isinstance(label, Real) and not isinstance(label, bool) and float(label).is_integer():
        return str(int(float(label)))
    return str(label) if str(label).strip() else ""
