"""Notice any change to a model's parameters, quickly enough to check on every prediction."""

from collections.abc import Callable
from typing import Any

import gpflow
import numpy as np
import tensorflow as tf

from ..blueprint import attributes


def fingerprint(item: Any, marks: list[Any] | None = None) -> list[Any]:
    """A list that is equal for two calls only if nothing below `item` has changed between them."""
    marks = [] if marks is None else marks
    if item is None or isinstance(item, int | float | str | slice):
        marks.append(item)
    elif isinstance(item, gpflow.Parameter):
        marks += id(item.bijector), item.unconstrained_variable.numpy().tobytes()
    elif isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            fingerprint(part, marks)
    elif isinstance(item, tf.Module):
        marks.append(type(item))
        fingerprint(attributes(item), marks)
    elif isinstance(item, tf.Variable | tf.Tensor | np.ndarray):
        marks.append(np.asarray(item).tobytes())
    else:
        marks.append(id(item))
    return marks


class Cache:
    """Values that hold while their sources are unchanged. Copies and pickles start empty."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[list[Any], Any]] = {}

    def __reduce__(self) -> Any:
        return Cache, ()

    def get(self, key: str, sources: Any, make: Callable[[], Any]) -> Any:
        marks, entry = fingerprint(sources), self._entries.get(key)
        if entry is None or entry[0] != marks:
            entry = self._entries[key] = marks, make()
        return entry[1]

    def forget(self, key: str) -> None:
        self._entries.pop(key, None)
