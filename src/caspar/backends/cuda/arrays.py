"""The half of `backends.exchange` that knows CuPy.

Imports are ordered on CuPy's current stream, for which a solver's stream then waits. Exports are complete.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from caspar.backends.cuda.transfers import upload


@contextmanager
def library_of(gpu: int) -> Iterator[Any]:
    with cupy.cuda.Device(gpu):
        yield cupy


def as_stream(stream: Any) -> Any:
    """CuPy's stream for its own, PyTorch's or cuda-core's, or for a raw handle."""
    handle = getattr(stream, "cuda_stream", stream)  # only recent versions of PyTorch have the stream protocol
    raw = SimpleNamespace(__cuda_stream__=lambda: (0, handle), owner=stream)
    return cupy.cuda.Stream.from_external(raw if isinstance(handle, int) else stream)


def uploaded(x: np.ndarray) -> Any:
    """One number that was spread over a shape needs no transfer."""
    if not any(x.strides):
        return cupy.full(x.shape, x.flat[0])
    upload(there := cupy.empty(x.shape, x.dtype), x)
    return there


def address_of(x: Any) -> int:
    return x.data.ptr


def unpooled_copy(array: Any) -> Any:
    """A copy in memory that no pool recycles, since its last reader may be on a stream that we know nothing of."""
    with cupy.cuda.using_allocator(None):
        own = cupy.array(array, order="C")
        cupy.cuda.get_current_stream().synchronize()
        return own
