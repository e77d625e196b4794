"""Run NumPy on all cores by splitting the work, rather than inside each matrix product.

Kernels are elementwise, which BLAS threads cannot help, and the products are small enough that
those threads mostly wait. One BLAS thread also gives the same digits on any number of cores.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_lock = threading.Lock()
_limits: list[list[tuple[LibController, int]]] = []
_local = threading.local()


@cache
def _blas() -> ThreadpoolController:
    # Once glibc has freed a block this large, it stops handing every array of about a megabyte
    # back to the system, whose page faults would cost more than the arithmetic on it.
    np.empty(30 << 20, np.uint8)
    return ThreadpoolController().select(user_api="blas")


@cache
def _workers() -> int:
    """As many as BLAS was allowed, so that OMP_NUM_THREADS and its kin still hold."""
    return min(max((lib["num_threads"] for lib in _blas().info()), default=os.cpu_count() or 1), 8)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_workers(), initializer=lambda: setattr(_local, "inside", True))


@contextmanager
def computing() -> Iterator[None]:
    """Hold BLAS to one thread, and let a trial step overflow quietly into NaN."""
    with _lock:
        _workers()
        # Library by library, as threadpoolctl's own `limit` would cost a small prediction dear.
        libraries = [] if _limits else _blas().lib_controllers
        _limits.append([(library, library.num_threads) for library in libraries])
        for library in libraries:
            library.set_num_threads(1)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        with _lock:
            for library, count in _limits.pop():
                library.set_num_threads(count)


def even_runs(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    """Runs of at most `most` items, of which every thread gets as many."""
    if 2 * len(items) <= most:  # threads would mostly wait for the interpreter
        return [items]
    count = min(-(-len(items) // (most * _workers())) * _workers(), len(items))
    return [items[k * len(items) // count : (k + 1) * len(items) // count] for k in range(count)]


def each(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map` over threads, in order, with only a few results held at a time."""
    if len(items) < 2 or _workers() == 1 or getattr(_local, "inside", False):
        yield from map(function, items)
        return
    task = computing()(function)
    running: deque[Future[Result]] = deque()
    try:
        for item in items:
            running.append(_pool(os.getpid()).submit(task, item))
            if len(running) > 2 * _workers():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()
