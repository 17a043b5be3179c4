"""Passes over large arrays on several cores. One core reaches a small part of the memory's speed, above all on pages
that are touched for the first time. NumPy lets go of the interpreter meanwhile."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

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


def copy_into(to: np.ndarray, values: np.ndarray) -> np.ndarray:
    """They have one shape, with at least one axis."""
    on_all_cores(lambda span: np.copyto(to[span], values[span], "unsafe"), len(to), to.nbytes)
    return to


def copied(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """In C's order."""
    if array.nbytes < 2 * LEAST_BYTES:
        return array.astype(dtype or array.dtype, "C")
    return copy_into(np.empty(array.shape, dtype or array.dtype), array)


def take_into(to: np.ndarray, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`to[...] = values[rows]`, for rows that are in range. `to` is contiguous."""
    if values.dtype != to.dtype or not values.flags.c_contiguous:
        values = copied(values, to.dtype)
    on_all_cores(lambda span: values.take(rows[span], 0, to[span], "clip"), len(to), to.nbytes)
    return to
