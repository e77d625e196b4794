"""Tell the same class, defined twice as a notebook's cell is run again, from two of one name."""

import dis
import inspect
from contextlib import suppress
from types import CodeType, FunctionType

import numpy as np

# These say where a class was written, and not what it does.
_ABOUT_A_CLASS = {"__module__", "__doc__"}
# How far references are followed. They may run in circles.
_DEPTH = 3


def definition_of(subject: object) -> object:
    """A value that is equal for classes or functions with the same code and the same constants."""

    def walk(item: object, depth: int) -> object:
        item = getattr(item, "fget", getattr(item, "__func__", item))
        if item is None or isinstance(
            item, str | int | float | frozenset | np.ndarray | np.generic
        ):
            return repr(item)
        if isinstance(item, tuple):
            return [walk(part, depth) for part in item]
        if isinstance(item, CodeType):
            return item.co_code, item.co_names, walk(item.co_consts, depth)
        item = inspect.unwrap(item) if isinstance(item, FunctionType) else item
        if depth and getattr(item, "__module__", None) == subject.__module__:
            if isinstance(item, type):
                members = (pair for pair in vars(item).items() if pair[0] not in _ABOUT_A_CLASS)
                return walk((item.__bases__, *sorted(members)), depth - 1)
            if isinstance(item, FunctionType):
                used = _used_by(item, apart_from=getattr(subject, "__name__", ""))
                return walk((item.__code__, item.__defaults__, *used), depth - 1)
        return getattr(item, "__name__", type(item).__name__)

    return walk(subject, _DEPTH)


def _used_by(function: FunctionType, apart_from: str) -> list[tuple[str, object]]:
    """The globals and the enclosed values that a function reads."""
    code = function.__code__
    names = (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    used = {name: function.__globals__.get(name) for name in names}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # it has no value yet
            used[name] = cell.cell_contents
    return [(name, value) for name, value in used.items() if name != apart_from]
