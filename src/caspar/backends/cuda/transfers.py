"""Copies between the host and a GPU, on the current stream.

One thread moves ordinary memory at a tenth of the bus's speed, so several do, each through a pinned piece of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from mmap import PAGESIZE
from typing import Any

import numpy as np

from caspar.threads import LEAST_BYTES, on_all_cores

#: With smaller pieces, the threads wait for their turns in the interpreter.
PIECE_BYTES = 1 << 23
#: The flag by which pages count as pinned for every GPU.
PORTABLE = 1
#: The pinned pieces, and those that no thread is using.
_all: list[np.ndarray] = []
_idle: list[np.ndarray] = []


def upload(to: Any, values: np.ndarray) -> None:
    """`to` is contiguous, and has the same shape."""
    if to.nbytes < 2 * LEAST_BYTES:
        return to.set(np.ascontiguousarray(values, to.dtype).reshape(to.shape))
    flat = values.reshape(-1)

    def move(there: Any, pinned: np.ndarray, span: slice, stream: Any) -> None:
        pinned[...] = flat[span]
        there.set(pinned, stream)
        stream.synchronize()

    _in_pieces(to, move)


def download(to: np.ndarray, values: Any) -> np.ndarray:
    """Both are contiguous, of one shape and type."""
    if to.nbytes < 2 * LEAST_BYTES:
        return values.get(out=to)
    flat = to.reshape(-1)

    def move(there: Any, pinned: np.ndarray, span: slice, stream: Any) -> None:
        flat[span] = there.get(stream, out=pinned)

    _in_pieces(values, move)
    return to


def _in_pieces(array: Any, move: Callable[[Any, np.ndarray, slice, Any], None]) -> None:
    import cupy

    flat, stream, length = array.reshape(-1), cupy.cuda.get_current_stream(), PIECE_BYTES // array.itemsize

    def work(part: slice) -> None:
        with array.device:
            piece = _pinned_piece()
            for start in range(part.start, part.stop, length):
                there = flat[span := slice(start, min(start + length, part.stop))]
                move(there, piece.view(array.dtype)[: len(there)], span, stream)
            _idle.append(piece)

    on_all_cores(work, len(flat), array.nbytes)


def _pinned_piece() -> np.ndarray:
    """Pinning pages that the process has is ten times quicker than asking the driver for them. They stay pinned."""
    import cupy

    try:
        return _idle.pop()
    except IndexError:
        room = np.ones(PIECE_BYTES + PAGESIZE, np.uint8)
        _all.append(piece := room[-room.ctypes.data % PAGESIZE :][:PIECE_BYTES])
        cupy.cuda.runtime.hostRegister(piece.ctypes.data, PIECE_BYTES, PORTABLE)
        return piece
