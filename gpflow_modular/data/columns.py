"""What a model's columns are, and the numeric inputs that its kernel sees in their place.

A table is read as *cells*: a float for each column, with a code for a level and NaN for "empty".
Tensors hold cells. The kernel's *inputs* are one for each column, in order, and after those one for
each further level of a category and one that marks a number's empty cells.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from types import ModuleType
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from .. import policy
from ..aliases import Array, Numbers
from ..errors import DataError, listing

ColumnKey: TypeAlias = str | int


@dataclass(frozen=True)
class Column:
    # "blank" is empty throughout. "aside" is a likelihood's, such as an exposure, and no input.
    kind: Literal["number", "category", "blank", "aside"] = "number"
    # A category's, sorted. None is that of its empty cells, and comes last.
    levels: tuple[str | None, ...] = ()
    # Whether its labels were numbers, which then are their own codes.
    numbered: bool = False
    # What stands in a number's empty cells, if it has an input that marks them.
    fill: float | None = None
    # Whether some site lacks it, so that any table may.
    optional: bool = False
    # Whether a number has at most two values at any one site, as a treatment or a site's trait has.
    two_valued: bool = False

    @property
    def labels(self) -> list[str]:
        return [level for level in self.levels if level is not None]

    @property
    def codes(self) -> list[float]:
        return [float(label if self.numbered else i) for i, label in enumerate(self.labels)]


NUMBER, BLANK, ASIDE = Column(), Column("blank", optional=True), Column("aside", optional=True)


class Input(NamedTuple):
    """An input of the kernel: its column's position, and what it holds of that."""

    column: int
    holds: Literal["value", "level", "empty"]
    level: str | None = None


@dataclass(frozen=True)
class Columns:
    each: tuple[Column, ...]
    # None if the model only met arrays.
    names: tuple[str, ...] | None = None
    # Whether any site had an empty cell. If none had, one is taken for a mistake.
    takes_empty: bool = False

    @classmethod
    def numbers(cls, count: int, names: tuple[str, ...] | None = None) -> "Columns":
        return cls((NUMBER,) * count, names)

    @property
    def count(self) -> int:
        return len(self.each)

    @property
    def keys(self) -> Sequence[ColumnKey]:
        return self.names or range(self.count)

    @cached_property
    def is_plain(self) -> bool:
        """Whether the inputs are the cells."""
        return all(column.kind == "number" and column.fill is None for column in self.each)

    @property
    def is_study(self) -> bool:
        """Whether any column is no plain measurement. Such tables are asked for effects."""
        return any(
            c.levels or c.two_valued or c.fill is not None or c.kind == "aside" for c in self.each
        )

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        first, further = [], []
        for c, column in enumerate(self.each):
            levels = [Input(c, "level", level) for level in column.levels]
            first += [] if column.kind == "aside" else levels[:1] or [Input(c, "value")]
            further += levels[1:] + [Input(c, "empty")] * (column.fill is not None)
        return (*first, *further)

    @property
    def width(self) -> int:
        return len(self.inputs)

    @cached_property
    def groups(self) -> tuple[int, ...]:
        """For each input, the first that shares its lengthscale: a category's levels share one."""
        firsts: dict[tuple[int, str], int] = {}
        return tuple(firsts.setdefault(one[:2], i) for i, one in enumerate(self.inputs))

    def inputs_of(self, column: int) -> list[int]:
        return [i for i, one in enumerate(self.inputs) if one.column == column]

    def position(self, key: ColumnKey) -> int:
        if isinstance(key, str) and self.names and key in self.names:
            return self.names.index(key)
        if isinstance(key, Integral) and -self.count <= key < self.count:
            return int(key) % self.count
        raise DataError(f"There is no column {key!r}; there are {listing(self.keys)}.")

    def only(self, names: tuple[str, ...]) -> "Columns":
        return replace(
            self, each=tuple(self.each[self.position(name)] for name in names), names=names
        )

    def beside(self, keys: Iterable[ColumnKey]) -> "Columns":
        """With these columns of the likelihoods too. A name waits until the columns have names."""
        each, names = list(self.each), self.names
        for key in sorted(set(keys), key=lambda key: (isinstance(key, str), key)):
            if isinstance(key, str):
                if names and key not in names:
                    each, names = [*each, ASIDE], (*names, key)
            elif names:
                raise DataError(f"The columns have names, so name the likelihood's, not {key}.")
            elif not (-len(each) <= key < len(each) and each[key].kind == "aside"):
                each.insert(key if key >= 0 else len(each) + 1 + key, ASIDE)
        return self if len(each) == self.count else replace(self, each=tuple(each), names=names)

    def encode(self, cells: Numbers, xp: ModuleType = np) -> Numbers:
        """Cells `[..., count]` as inputs, in NumPy or `tf.experimental.numpy`.

        A number's empty cell stays NaN if no input marks it.
        """
        if self.is_plain:
            return cells
        if xp is np and cells.ndim == 2 and len(cells) > (step := policy.ENCODED_ROWS):
            # All at once, its steps would take six times the memory of their result.
            X = np.empty((len(cells), self.width))
            for start in range(0, len(cells), step):
                X[start : start + step] = self.encode(cells[start : start + step])
            return X
        source, is_value, code, fill, marks_empty, fellows, unknown = self._encoding
        taken = xp.take(cells, source, axis=-1)
        if is_value.all():  # only the likelihoods' columns were to go
            return taken
        empty, ones = xp.isnan(taken), xp.ones_like(taken)
        hit = xp.where((taken == code) | (empty & marks_empty), ones, 0 * ones)
        indicators = hit + unknown * (1 - xp.tensordot(hit, fellows, 1))
        return xp.where(is_value, xp.where(empty, fill * ones, taken), indicators)

    @cached_property
    def _encoding(self) -> list[Array]:
        rows = []
        for c, holds, level in self.inputs:
            column, count = self.each[c], len(self.each[c].levels)
            code = np.nan if level is None else column.codes[column.levels.index(level)]
            is_value = holds == "value" and column.kind == "number"
            fill = np.nan if column.fill is None else column.fill
            # With all its indicators at this value, a row is as far from each level as they are
            # from each other: where a new level's own indicator would put it.
            unknown = (1 - (1 + count) ** 0.5) / count if count else 0.0
            rows.append((c, is_value, code, fill, holds != "value" and level is None, unknown))
        *first, unknown_at = map(np.array, zip(*rows))
        return [*first, 1.0 * np.equal.outer(self.groups, self.groups), unknown_at]


def pooled_by_group(values: Array, groups: Sequence[int], pool: Callable[..., Array]) -> Array:
    """`values [..., inputs]`, with those of each category replaced by their `pool`."""
    values = np.array(values, float)
    for group in (group for group, count in Counter(groups).items() if count > 1):
        members = np.equal(groups, group)
        values[..., members] = pool(values[..., members], axis=-1, keepdims=True)
    return values
