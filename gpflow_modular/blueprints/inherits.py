"""Tell a subclass that computes as its base does from one that may not."""

import inspect
from functools import lru_cache


def inherits(thing: object, bases: type | tuple[type, ...], *methods: str) -> bool:
    """Whether `thing` is one of `bases` and overrides none of these methods: by default, of all.

    `isinstance` is too weak a test for a fast path, since a subclass may compute something else.
    """
    cls: type = type(thing)
    return _inherits(cls, bases if isinstance(bases, tuple) else (bases,), methods)


@lru_cache(maxsize=1024)
def _inherits(cls: type, bases: tuple[type, ...], methods: tuple[str, ...]) -> bool:
    def overrides(base: type, name: str) -> bool:
        actual, stock = (inspect.getattr_static(holder, name, None) for holder in (cls, base))
        return actual is not stock and (callable(stock) or isinstance(stock, property))

    return any(
        issubclass(cls, base)
        and not any(overrides(base, name) for name in methods or set(dir(base)) - {"__init__"})
        for base in bases
    )
