"""Hand batches of work to the caller's executor or Dask client, or do them here."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..engine.threads import each
from ..errors import ArgumentError


@dataclass(frozen=True, eq=False)
class Sealed:
    """Keeps Dask from searching a large local value for tasks."""

    value: Any


def is_remote(part: Any) -> bool:
    """Whether a part is, or holds, a Dask future or delayed object."""
    if isinstance(part, tuple | list | dict):
        return len(part) < 100 and any(
            map(is_remote, part.values() if isinstance(part, dict) else part)
        )
    return type(part).__module__.partition(".")[0] in ("dask", "distributed")


class Workers:
    def __init__(self, executor: Any) -> None:
        if executor is not None and not hasattr(executor, "submit"):
            raise ArgumentError(
                "executor must be a concurrent.futures.Executor or a dask.distributed.Client, "
                f"not a {type(executor).__name__}."
            )
        self.executor, self.is_dask = executor, hasattr(executor, "who_has")

    def map(
        self, function: Callable[..., Any], items: Sequence[Any], *shared: Any
    ) -> Iterator[Any]:
        """`function(item, *shared)` for each item, in order. A task that failed gives its error."""
        if self.executor is None:
            yield from each(lambda item: _attempt(function, item, *shared), items)
            return
        futures = [self._submit(function, item, shared) for item in items]
        try:
            for future in futures:
                yield _attempt(future.result)
        finally:
            for future in futures:
                if not future.done():
                    future.cancel()

    def keep(self, function: Callable[..., Any], items: Sequence[Any], *shared: Any) -> list[Any]:
        """Like `map` on Dask, but the results stay where they are made, to be items themselves."""
        return [self._submit(function, item, shared) for item in items]

    def by_worker(self, parts: dict[Any, Any]) -> tuple[list[dict[Any, Any]], dict[Any, Exception]]:
        """Compute lazy parts. Gives their futures grouped by worker, and the errors of the rest."""
        if not self.is_dask:
            raise ArgumentError(
                "Parts that are Dask objects need executor=dask.distributed.Client."
            )
        import dask
        from distributed import Future, wait

        lazy = {
            key: dask.delayed(part) for key, part in parts.items() if not isinstance(part, Future)
        }
        futures = parts | dict(zip(lazy, self.executor.compute(list(lazy.values()))))
        wait(list(futures.values()))
        homes = self.executor.who_has(list(futures.values()))
        groups: dict[Any, dict[Any, Any]] = defaultdict(dict)
        failures = {key: f.exception() for key, f in futures.items() if f.status == "error"}
        for key, future in futures.items():
            if key not in failures:
                groups[min(homes.get(future.key) or [""])][key] = future
        return list(groups.values()), failures

    def _submit(self, function: Callable[..., Any], item: Any, shared: tuple[Any, ...]) -> Any:
        if not self.is_dask:
            return self.executor.submit(function, item, *shared)
        futures = [part for part in (item if isinstance(item, list) else [item]) if is_remote(part)]
        homes = (
            {home for own in self.executor.who_has(futures).values() for home in own}
            if futures
            else None
        )
        # A preference, not a rule, so that the task survives the death of its worker.
        place = {"workers": list(homes), "allow_other_workers": True} if homes else {}
        item = item if futures else Sealed(item)
        return self.executor.submit(
            _unsealed, Sealed((function, shared)), item, pure=False, **place
        )


def _unsealed(call: Sealed, item: Any) -> Any:
    function, shared = call.value
    return function(item.value if isinstance(item, Sealed) else item, *shared)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return error
