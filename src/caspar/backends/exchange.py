"""Arrays of other libraries that lie on a GPU, in and out through DLPack. Inside, they are the GPU back end's own.

That back end is imported only when such an array turns up.
"""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from caspar.arrays import gpu_of
from caspar.backends.choose import gpu_type

#: The module whose `from_dlpack` makes each library's arrays.
_MAKERS = {"torch": "torch", "jax": "jax.numpy", "jaxlib": "jax.numpy"}


@cache
def _gpu_arrays() -> Any:
    return importlib.import_module(f"caspar.backends.{gpu_type().name}.arrays")


def library_of(gpu: int | None) -> AbstractContextManager[Any]:
    """NumPy, or the library for this GPU, which is then the current one."""
    return nullcontext(np) if gpu is None else _gpu_arrays().library_of(gpu)


def on_stream(stream: Any) -> AbstractContextManager[Any]:
    """The scope in which the GPU's library works on another's stream."""
    return _gpu_arrays().as_stream(stream)


def placed_on(xp: Any, x: Any) -> Any:
    """`xp.asarray`, but quicker."""
    return xp.asarray(x) if xp is np or not isinstance(x, np.ndarray) or not x.size else _gpu_arrays().uploaded(x)


def address_of(x: Any) -> int:
    return x.ctypes.data if isinstance(x, np.ndarray) else _gpu_arrays().address_of(x)


def imported(x: Any, gpu: int | None, copy: bool = False) -> Any:
    """x as a contiguous float64 array on this GPU, if it is real and the GPU can share it. Else None."""
    if gpu is None or gpu_of(x) != gpu or "complex" in str(x.dtype):
        return None
    with library_of(gpu) as xp:
        try:  # DLPack knows nothing of a tensor's pending negation
            shared = xp.from_dlpack(x.detach().double().resolve_neg() if hasattr(x, "detach") else x)
        except (BufferError, TypeError):  # a layout or a type that the two libraries do not have in common
            return None
        return shared.astype(float, "C", copy=copy)


class Kind(NamedTuple):
    """Where results go back to: a GPU, and the module of the library whose arrays came in, unless it is our own."""

    gpu: int
    module: str | None

    @classmethod
    def of(cls, x: Any) -> Kind | None:
        gpu, libraries = gpu_of(x), (base.__module__.partition(".")[0] for base in type(x).__mro__)
        return None if gpu is None else cls(gpu, next(filter(None, map(_MAKERS.get, libraries)), None))

    def exported(self, array: Any) -> Any:
        with library_of(self.gpu):
            own = _gpu_arrays().unpooled_copy(array)
            return own if self.module is None else importlib.import_module(self.module).from_dlpack(own)
