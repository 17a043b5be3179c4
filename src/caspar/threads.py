"""Work on several threads. NumPy and native code let go of the interpreter meanwhile."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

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
