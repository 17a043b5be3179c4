"""Arrays of PyTorch, CuPy and JAX, in and out through DLPack. Inside, an array on a GPU is always CuPy's.

Imports are ordered on CuPy's current stream, for which a solver's stream then waits. Exports are complete.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from caspar.arrays.transfers import upload

#: DLPack's numbers for memory that a GPU owns, and for managed memory.
_ON_GPU = (2, 13)
#: The module whose `from_dlpack` makes each library's arrays.
_MAKERS = {"torch": "torch", "jax": "jax.numpy", "jaxlib": "jax.numpy"}


def gpu_of(x: Any) -> int | None:
    """The number of the GPU that holds x, if one holds all of it and can share it."""
    if type(x) is np.ndarray or not hasattr(x, "__dlpack_device__"):
        return None
    try:
        kind, number = x.__dlpack_device__()
    except (BufferError, ValueError):  # it is sharded, or on a device that DLPack does not know
        return None
    return int(number) if kind in _ON_GPU else None


def on_host(x: Any) -> Any:
    """x, or a copy that NumPy can read."""
    if type(x) is np.ndarray:
        return x
    if hasattr(x, "detach"):  # PyTorch; NumPy has no bfloat16
        tensor = x.detach().cpu().to_dense()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
    return x.get() if hasattr(x, "__cuda_array_interface__") and hasattr(x, "get") else x


def placed_on(xp: Any, x: Any) -> Any:
    """`xp.asarray`, but quicker; and with no transfer for one number that was spread over a shape."""
    if xp is np or not isinstance(x, np.ndarray) or not x.size:
        return xp.asarray(x)
    if not any(x.strides):
        return xp.full(x.shape, x.flat[0])
    upload(there := xp.empty(x.shape, x.dtype), x)
    return there


@contextmanager
def library_of(gpu: int | None) -> Iterator[Any]:
    """NumPy, or CuPy with this GPU as its current one."""
    if gpu is None:
        yield np
        return
    import cupy

    with cupy.cuda.Device(gpu):
        yield cupy


def as_stream(stream: Any) -> Any:
    """CuPy's stream for its own, PyTorch's or cuda-core's, or for a raw handle."""
    import cupy

    handle = getattr(stream, "cuda_stream", stream)  # only recent versions of PyTorch have the stream protocol
    raw = SimpleNamespace(__cuda_stream__=lambda: (0, handle), owner=stream)
    return cupy.cuda.Stream.from_external(raw if isinstance(handle, int) else stream)


def imported(x: Any, gpu: int | None, copy: bool = False) -> Any:
    """x as a contiguous float64 array of CuPy, if it is real and this GPU can share it. Else None."""
    if gpu is None or gpu_of(x) != gpu or "complex" in str(x.dtype):
        return None
    with library_of(gpu) as cupy:
        try:  # DLPack knows nothing of a tensor's pending negation
            shared = cupy.from_dlpack(x.detach().double().resolve_neg() if hasattr(x, "detach") else x)
        except (BufferError, TypeError):  # a layout or a type that the two libraries do not have in common
            return None
        return shared.astype(float, "C", copy=copy)


class Kind(NamedTuple):
    """Where results go back to: a GPU, and the module of the library whose arrays came in."""

    gpu: int
    module: str

    @classmethod
    def of(cls, x: Any) -> Kind | None:
        gpu, libraries = gpu_of(x), (base.__module__.partition(".")[0] for base in type(x).__mro__)
        return None if gpu is None else cls(gpu, next(filter(None, map(_MAKERS.get, libraries)), "cupy"))

    def exported(self, array: Any) -> Any:
        """A copy in memory that no pool recycles, since its last reader may be on a stream that we know nothing of."""
        with library_of(self.gpu) as cupy, cupy.cuda.using_allocator(None):
            own = cupy.array(array, order="C")
            cupy.cuda.get_current_stream().synchronize()
            return own if self.module == "cupy" else importlib.import_module(self.module).from_dlpack(own)
