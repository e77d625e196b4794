"""Hand batches of work to the caller's executor or Dask client, or do them here."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from ..data.tables import is_lazy
from ..errors import ArgumentError, DataError
from ..numerics.threads import each

if TYPE_CHECKING:
    from distributed import Client, Future

Result = TypeVar("Result")

# How long to wait for a task before checking that its worker is alive.
_CHECK_SECONDS = 0.5


def remote_pieces(part: object) -> list[Any]:
    """The Dask futures and delayed objects that a part is, or holds."""
    if isinstance(part, tuple | list | dict):
        inside = part.values() if isinstance(part, dict) else part
        return (
            [piece for item in inside for piece in remote_pieces(item)] if len(part) < 100 else []
        )
    return [part] if is_lazy(part) or type(part).__module__.startswith("distributed.") else []


class Workers:
    def __init__(self, executor: "Executor | Client | None") -> None:
        if executor is not None and not hasattr(executor, "submit"):
            raise ArgumentError(
                "executor must be a concurrent.futures.Executor or a dask.distributed.Client, "
                f"not a {type(executor).__name__}."
            )
        self.executor: Any = executor
        self.is_dask = hasattr(executor, "who_has")

    def map(
        self, function: Callable[..., Result], items: Sequence[object], *shared: object
    ) -> Iterator[Result | Exception]:
        """`function(item, *shared)` for each item, in order. A task that failed gives its error."""
        if self.executor is None:
            yield from each(lambda item: _attempt(function, item, *shared), items)
            return
        tasks = self.start(function, items, *shared)
        try:
            for task in tasks:
                yield _attempt(task.result)
        finally:
            for task in tasks:
                task.cancel()

    def start(
        self, function: Callable[..., object], items: Sequence[object], *shared: object
    ) -> list[Any]:
        """Submit the work. On Dask, results stay where they are made, and can be items in turn."""
        if self.is_dask:
            return [_DaskTask(self.executor, function, item, shared) for item in items]
        return [self.executor.submit(function, item, *shared) for item in items]

    def is_remote(self, part: object) -> bool:
        """Without a client, a Dask frame is computed where it is read, as any lazy frame is."""
        pieces = remote_pieces(part)
        return bool(pieces) if self.is_dask else not all(map(_is_frame, pieces))

    def by_worker(
        self, parts: dict[Hashable, object]
    ) -> tuple[list[dict[Hashable, object]], dict[Hashable, Exception]]:
        """Compute lazy parts. Gives the parts as futures, grouped by worker, and the errors."""
        if not self.is_dask:
            raise ArgumentError(
                "Parts that are Dask objects need executor=dask.distributed.Client."
            )
        lazy = {
            key: _as_delayed(part)
            for key, part in parts.items()
            if any(map(is_lazy, remote_pieces(part)))
        }
        parts = parts | dict(zip(lazy, self.executor.compute(list(lazy.values()))))
        futures = {key: remote_pieces(part) for key, part in parts.items()}
        failures = {
            key: error
            for key, pieces in futures.items()
            for future in pieces
            if (error := _failure(future)) is not None
        }
        firsts = {key: pieces[0] for key, pieces in futures.items() if key not in failures}
        homes = self.executor.who_has(list(firsts.values()))
        groups: dict[str, dict[Hashable, object]] = defaultdict(dict)
        for key, first in firsts.items():
            groups[min(homes.get(first.key) or [""])][key] = parts[key]
        return list(groups.values()), failures


class _DaskTask:
    """A call on a list or on another task's result, pinned to the worker that holds the rows.

    Dask would let an idle worker steal an unpinned task, rows and all. It would also wait for ever
    for a pinned task's dead worker, so such a task is submitted again.
    """

    future: "Future"
    homes: set[str]

    def __init__(
        self,
        client: "Client",
        function: Callable[..., object],
        item: Any,
        shared: tuple[object, ...],
    ) -> None:
        self.client, self.call, self.item = client, _Sealed((function, shared)), item
        self._submit()

    def result(self) -> object:
        patience = _CHECK_SECONDS
        while True:
            try:
                if (error := self.future.exception(_CHECK_SECONDS)) is None:
                    # The worker can die even now. A fetch that is only slow gets longer each time.
                    patience *= 2
                    return self.future.result(patience)
            except TimeoutError:
                self._revive()
            else:
                raise error

    def cancel(self) -> None:
        if not self.future.done():
            self.future.cancel()

    def _submit(self) -> None:
        if isinstance(self.item, _DaskTask):
            item, self.homes = self.item.future, self.item.homes
        elif held := [future for part in self.item for future in remote_pieces(part)]:
            item = [part if remote_pieces(part) else _Sealed(part) for part in self.item]
            self.homes = {min(holders) for holders in self.client.who_has(held).values() if holders}
        else:
            item, self.homes = _Sealed(self.item), set()
        place = list(self.homes) or None
        self.future = self.client.submit(_unsealed, self.call, item, pure=False, workers=place)

    def _revive(self) -> None:
        if self.homes and not self.homes <= set(self.client.nthreads()):
            if isinstance(self.item, _DaskTask):
                self.item._revive()
            self._submit()


@dataclass(frozen=True, eq=False)
class _Sealed:
    """Keeps Dask from searching a local value for tasks, and from taking a name for a key."""

    value: Any


def _is_frame(piece: object) -> bool:
    return hasattr(type(piece), "map_partitions")


def _as_delayed(part: Any) -> object:
    """A part as one task. A Dask frame goes by its partitions: `delayed` cannot take every one."""
    from dask import delayed

    if isinstance(part, dict):
        return delayed({key: _as_delayed(item) for key, item in part.items()})
    if isinstance(part, tuple | list) and remote_pieces(part):
        return delayed(tuple(map(_as_delayed, part)))
    if _is_frame(part):
        return delayed(pd.concat)(part.to_delayed())
    return delayed(part) if is_lazy(part) else part


def _failure(future: "Future") -> Exception | None:
    """Wait for a part's future, without fetching it."""
    error = future.exception()
    if future.cancelled():
        return DataError("Its future was cancelled, or its worker was lost. Send the part again.")
    return error


def _unsealed(call: _Sealed, item: object) -> object:
    function, shared = call.value
    return function(list(map(_opened, item)) if type(item) is list else _opened(item), *shared)


def _opened(item: object) -> object:
    return item.value if isinstance(item, _Sealed) else item


def _attempt(function: Callable[..., Result], *arguments: object) -> Result | Exception:
    try:
        return function(*arguments)
    except Exception as error:
        return error
