"""Copies between the host and a GPU, on the current stream.

One thread moves ordinary memory at a tenth of the bus's speed, so several take turns through pinned pieces.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

THREADS, PIECE_BYTES = 6, 1 << 21
_pool = ThreadPoolExecutor(THREADS, "caspar-copy")  # its threads start when first needed


def upload(to: Any, values: np.ndarray) -> None:
    """`to` is contiguous, and has the same shape."""
    if to.nbytes < 2 * PIECE_BYTES:
        return to.set(np.ascontiguousarray(values, to.dtype).reshape(to.shape))
    flat = values.reshape(-1)

    def move(there: Any, pinned: np.ndarray, span: slice, stream: Any) -> None:
        pinned[...] = flat[span]
        there.set(pinned, stream)
        stream.synchronize()

    _in_pieces(to, move)


def download(to: np.ndarray, values: Any) -> np.ndarray:
    """Both are contiguous, of one shape and type."""
    if to.nbytes < 2 * PIECE_BYTES:
        return values.get(out=to)
    flat = to.reshape(-1)

    def move(there: Any, pinned: np.ndarray, span: slice, stream: Any) -> None:
        flat[span] = there.get(stream, out=pinned)

    _in_pieces(values, move)
    return to


def _in_pieces(array: Any, move: Callable[[Any, np.ndarray, slice, Any], None]) -> None:
    import cupy

    flat, stream, length = array.reshape(-1), cupy.cuda.get_current_stream(), PIECE_BYTES // array.itemsize

    def work(first: int) -> None:
        with array.device:
            pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(PIECE_BYTES), array.dtype, length)
            for start in range(first * length, len(flat), THREADS * length):
                there = flat[span := slice(start, start + length)]
                move(there, pinned[: len(there)], span, stream)

    turns = [_pool.submit(work, first) for first in range(min(THREADS, -(-len(flat) // length)))]
    for turn in wait(turns).done:
        turn.result()
