"""Python's threads. They gain only where NumPy or native code lets go of the interpreter.

Short passes over arrays share a pool. Work that is long, or that waits for other work, has threads that end with it:
in the pool it would starve other solves, or wait for itself.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, Generic, TypeVar

from caspar import system

T = TypeVar("T")
#: More threads than this wait for each other's turns in the interpreter; and each should have so many bytes.
MOST_THREADS, LEAST_BYTES = 8, 1 << 21


@functools.cache
def _pool() -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(MOST_THREADS - 1, "caspar-arrays")


system.after_fork(_pool.cache_clear)


def on_all_cores(work: Callable[[slice], T], count: int, nbytes: int) -> list[T]:
    """The results of `work` on consecutive parts of `count` items, which have `nbytes` in all."""
    if nbytes < 2 * LEAST_BYTES or (threads := min(system.cores(), MOST_THREADS, nbytes // LEAST_BYTES, count)) < 2:
        return [work(slice(0, count))]
    from concurrent.futures import wait

    own, *others = (slice(count * k // threads, count * (k + 1) // threads) for k in range(threads))
    pending = [_pool().submit(work, span) for span in others]
    try:
        first = work(own)
    finally:
        wait(pending)
    return [first, *(part.result() for part in pending)]


def side_by_side(work: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """The results of long `work` on each item. They begin in their order."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


class Task(Generic[T]):
    """Once it is `done`, it has a result or an error. A `Future` would add an import to every first solve."""

    result: T
    error: BaseException | None = None

    def __init__(self) -> None:
        self.done = threading.Event()

    def run(self, work: Callable[[], T]) -> None:
        try:
            self.result = work()
        except BaseException as error:
            self.error = error
        finally:
            self.done.set()


@contextmanager
def in_background(work: Callable[[], T], cancel: Callable[[], None] = lambda: None) -> Iterator[Task[T]]:
    """Run `work` beside the block, whose end waits for it and raises its error. A block that fails calls `cancel`."""
    task = Task[T]()
    thread = threading.Thread(target=copy_context().run, args=(task.run, work), name="caspar-task")
    try:
        thread.start()
        yield task
    except BaseException:
        cancel()
        raise
    finally:
        if thread.ident is not None:  # Ctrl-C may come before it starts
            task.done.wait()
    if task.error is not None:
        raise task.error
