"""Notice any change to a model's parameters, quickly enough to check on every prediction."""

import threading
from collections.abc import Callable, Iterable
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, cast

import gpflow
import numpy as np
import tensorflow as tf

from ..blueprints.internals import is_bookkeeping, read_together

Made = TypeVar("Made")


def fingerprint(item: Any) -> list[object]:
    """A list that is equal for two calls only if nothing below `item` has changed between them."""
    marks: list[object] = []
    _marker(item.__class__)(item, marks)
    places = [k for k, mark in enumerate(marks) if type(mark) is _Unread]
    for k, value in zip(places, read_together([cast(_Unread, marks[k])[0] for k in places])):
        marks[k] = bytes(memoryview(value))
    return marks


class _Unread(tuple[tf.Variable]):
    pass


def _mark_parameter(parameter: gpflow.Parameter, marks: list[object]) -> None:
    marks += id(parameter.bijector), _Unread([parameter.unconstrained_variable])


def _mark_each(items: Iterable[Any], marks: list[object]) -> None:
    for item in items:
        _marker(item.__class__)(item, marks)


def _mark_module(module: tf.Module, marks: list[object]) -> None:
    marks.append(type(module))
    _mark_each([part for name, part in vars(module).items() if not is_bookkeeping(name)], marks)


@cache
def _marker(cls: type) -> Callable[..., None]:
    markers: list[tuple[type | UnionType, Callable[..., None]]] = [
        (int | float | str | slice | NoneType | np.generic, lambda item, marks: marks.append(item)),
        (gpflow.Parameter, _mark_parameter),
        (tf.Variable, lambda item, marks: marks.append(_Unread([item]))),
        (tf.Module, _mark_module),
        (tf.Tensor, lambda item, marks: marks.append(item.ref())),  # it cannot change
        (np.ndarray, lambda item, marks: marks.append(item.tobytes())),
    ]
    return next((marker for kinds, marker in markers if issubclass(cls, kinds)), _mark_other)


def _mark_other(item: object, marks: list[object]) -> None:
    # TensorFlow's proxies for tuples and dicts only show what they are to isinstance.
    if isinstance(item, list | tuple | dict):
        marks.append(len(item))
        _mark_each(item.values() if isinstance(item, dict) else item, marks)
    else:
        marks.append(item if type(item).__eq__ is object.__eq__ else id(item))


class Cache:
    """Values that hold while their sources are unchanged. Copies and pickles start empty."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[list[object], Any]] = {}
        # Held while several parameters change together, so that no reader sees only some.
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[type["Cache"], tuple[()]]:
        return Cache, ()

    def get(self, key: str, sources: Callable[[], object], make: Callable[[], Made]) -> Made:
        with self.lock:
            marks, entry = fingerprint(sources()), self._entries.get(key)
            if entry is None or entry[0] != marks:
                entry = self._entries[key] = marks, make()
            return entry[1]
