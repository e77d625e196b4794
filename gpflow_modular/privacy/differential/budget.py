"""What a site promises, and the public facts that the promise rests on."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ...data.cells import cell_number
from ...data.labels import as_label, check_level_count, check_spelling
from ...errors import ArgumentError, listing

Label: TypeAlias = str | bool | int | float
# A tuple is a range, and a list holds levels.
Bound: TypeAlias = tuple[float, float] | list[Label]

_FORM = "(low, high) or a list of levels, known without looking at the rows"


@dataclass(frozen=True, init=False)
class Privacy:
    """(ε, δ)-differential privacy for adding or removing one row.

    :param bounds: for each input and the target, by name or position: `(low, high)`, or a list of
        levels. They are public, so they must not be read off the rows.
    """

    epsilon: float
    delta: float
    bounds: dict[str | int, Bound]

    def __init__(
        self, epsilon: float, delta: float, bounds: Mapping[Any, object] | None = None
    ) -> None:
        if not (_is_number(epsilon) and 0 < epsilon < math.inf):
            raise ArgumentError(f"epsilon must be a number above 0, such as 1.0, not {epsilon!r}.")
        if not (_is_number(delta) and 0 < delta < 1):
            raise ArgumentError(
                f"delta must lie between 0 and 1, and well below one over the number of rows, "
                f"such as 1e-5. It is {delta!r}."
            )
        if not (isinstance(bounds, Mapping) and bounds):
            raise ArgumentError(f"bounds must be a dict that gives each input and target {_FORM}.")
        read = {
            int(key) if isinstance(key, Integral) else str(key): _read_bound(key, bound)
            for key, bound in bounds.items()
        }
        vars(self).update(epsilon=float(epsilon), delta=float(delta), bounds=read)

    def __hash__(self) -> int:
        return hash((self.epsilon, self.delta))

    def of(self, key: str | int, what: str) -> Bound:
        for spelling in key, str(key):
            if spelling in self.bounds:
                return self.bounds[spelling]
        raise ArgumentError(
            f"bounds lacks {what} {key!r}; it has {listing(self.bounds)}. Give it {_FORM}."
        )

    def after(self, earlier: "Privacy") -> "Privacy":
        """What two releases of the same rows cost together."""
        return Privacy(self.epsilon + earlier.epsilon, self.delta + earlier.delta, self.bounds)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _read_bound(key: Hashable, bound: object) -> Bound:
    what = f"bounds[{key!r}]"
    if not pd.api.types.is_list_like(bound, allow_sets=False) or isinstance(bound, Mapping):
        raise ArgumentError(f"{what} must be {_FORM}, not {bound!r}.")
    items = list(bound)  # type: ignore[call-overload]
    ends = [cell_number(item) for item in items]
    is_pair = isinstance(bound, tuple) and len(items) == 2
    if is_pair and not isinstance(items[0], bool | np.bool_):
        if not -math.inf < ends[0] < ends[1] < math.inf:
            raise ArgumentError(
                f"{what} must be two finite numbers or times with low below high, not {bound!r}. "
                "Levels go in a list."
            )
        return ends[0], ends[1]
    levels = [item.item() if isinstance(item, np.generic) else item for item in items]
    plain = all(isinstance(level, Label) and level == level for level in levels)
    labels = [as_label(level) for level in levels]
    if not (plain and all(labels) and len(set(labels)) == len(levels) > 1):
        raise ArgumentError(
            f"{what} must list two or more distinct texts or numbers, without empty cells, which "
            f"are always allowed. It is {listing(items)}. A range goes in a tuple."
        )
    check_level_count(len(labels), what, ArgumentError)
    check_spelling(labels, f"{what} has the levels", ArgumentError)
    return levels
