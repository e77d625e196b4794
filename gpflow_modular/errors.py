"""What the package raises and warns. Every error is a `ValueError`."""

from collections.abc import Callable, Iterable
from inspect import signature
from numbers import Integral, Real
from typing import Any


class ModularError(ValueError):
    """The base of every error in the package."""


class DataError(ModularError):
    """Inputs or targets cannot be used as given."""


class ArgumentError(ModularError):
    """An option has a value that makes no sense."""


class UnsupportedModelError(ModularError):
    """A model, or one of its parts, cannot be trained or frozen."""


class IncompatibleModulesError(ModularError):
    """Modules disagree on their columns, outputs, classes or links."""


class DuplicateEvidenceError(ModularError):
    """The same evidence, or the same name, would enter a meta-GP twice."""


class DisclosureError(ModularError):
    """A file could give away rows."""


class UnregisteredClassError(ModularError):
    """A file would need a class or function that was not passed to `register`."""


class FileFormatError(ModularError):
    """A file is damaged, too new, too large or not ours."""


class NumericalError(ModularError):
    """The bound or the posterior is not finite."""


class PartsError(ModularError):
    """Some parts failed. `modules` holds the finished ones, `failures` each error by part."""

    def __init__(self, modules: list[Any], failures: dict[Any, Exception]) -> None:
        super().__init__(modules, failures)
        self.modules = modules
        self.failures = failures

    def __str__(self) -> str:
        causes = "".join(f"\n  part {k!r}: {e}" for k, e in list(self.failures.items())[:8])
        return (
            f"{len(self.failures)} of {len(self.failures) + len(self.modules)} parts failed. The "
            f"rest are in this error's `modules`, and every cause is in its `failures`.{causes}"
        )


class ConvergenceWarning(UserWarning):
    """A fit stopped before its bound had levelled off."""


class WithheldRowsWarning(UserWarning):
    """Isolated rows were left out of a module, so that they cannot be read back from it."""


def listing(items: Iterable[object], limit: int = 8) -> str:
    """A few items, for a message."""
    shown = [repr(item) for item in items]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Refuse an option that is neither None nor a whole number of at least `least`."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if value is not None and not (whole and value >= least):
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_type(name: str, value: object, kind: type) -> None:
    """Refuse an option that is neither None nor an instance of `kind`."""
    if value is not None and not isinstance(value, kind):
        hint = f" Did you mean {value.__name__}()?" if isinstance(value, type) else ""
        raise ArgumentError(f"{name} must be an instance of {kind.__name__}, not {value!r}.{hint}")


def check_options(caller: str, options: Iterable[str], target: Callable[..., object]) -> None:
    """Refuse, before any work is done, keywords that `target` does not take."""
    known = [name for name, p in signature(target).parameters.items() if p.kind is p.KEYWORD_ONLY]
    if unknown := [name for name in options if name not in known]:
        raise ArgumentError(f"{caller} has no option {listing(unknown)}; it has {listing(known)}.")


def check_level(level: object) -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ArgumentError(
            f"level must be a probability between 0 and 1, such as 0.95, not {level!r}."
        )
