"""A workspace's memory on a GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from caspar.backends.cuda.transfers import download, upload
from caspar.backends.memory import Memory, pieces
from caspar.errors import OutOfMemory

#: The unit in which the pool hands out memory.
GRAIN = 512


class DeviceMemory(Memory):
    """Arrays on one GPU, from pools of their own: they are freed with the solver, and their size is the true peak.

    Temporaries have a pool apart, since an array that is cut from a block would keep all of it.
    """

    def __init__(self, device: int, stream: Any, limit: int | None = None) -> None:
        import cupy

        super().__init__(limit)
        self.xp, self.device, self.stream = cupy, cupy.cuda.Device(device), stream
        self._lasting, self._temporary = cupy.cuda.MemoryPool(), cupy.cuda.MemoryPool()
        self.place = f"GPU {device}"

    def used(self) -> int:
        return self._lasting.used_bytes() + self._temporary.used_bytes()

    def _held(self) -> int:
        return self._lasting.total_bytes() + self._temporary.total_bytes()

    def capacity(self) -> int:
        return self.device.mem_info[0] + self._held()

    def _copied(self, field: int, array: Any) -> None:
        self.transfers[field] += 1
        self.transfers[field + 1] += array.nbytes

    def _allocate(self, pool: Any, size: int) -> Any:
        self._count(self.used() + size)
        block = pool.malloc(size)
        self.peak = max(self.peak, self._held())
        return block

    def _empty(self, count: int, dtype: Any) -> Any:
        return self.xp.ndarray(count, dtype, self._allocate(self._lasting, max(count, 1) * np.dtype(dtype).itemsize))

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with self.device, self.stream, self.xp.cuda.using_allocator(partial(self._allocate, self._temporary)):
                yield
        except self.xp.cuda.memory.OutOfMemoryError as error:
            raise OutOfMemory(f"The GPU is out of memory: {error}") from None

    def zeros(self, count: int, dtype: Any) -> Any:
        array = self._empty(count, dtype)
        array.data.memset_async(0, array.nbytes)
        return array

    def all_zeros(self, arrays: Sequence[tuple[int, Any]]) -> list[Any]:
        """Cut from one block, since each allocation takes as long as a few kernels."""
        sizes = [-(-count * np.dtype(dtype).itemsize // GRAIN) * GRAIN for count, dtype in arrays]
        block, starts = self.zeros(sum(sizes) + 1, np.uint8).data, accumulate(sizes, initial=0)
        return [self.xp.ndarray(count, dtype, block + start) for (count, dtype), start in zip(arrays, starts)]

    def mapped(self, count: int, dtype: Any) -> np.ndarray:
        array = np.frombuffer(self.xp.cuda.alloc_pinned_memory(count * np.dtype(dtype).itemsize), dtype, count)
        array[:] = 0
        return array

    def adopt(self, values: Any, dtype: Any) -> Any:
        array = self._empty(len(values), dtype)
        if len(values):
            self.write(array, values)
        return array

    def gather(self, array: Any, values: Any, rows: Any) -> None:
        if isinstance(values, np.ndarray):
            return super().gather(array, values, rows)
        values.astype(array.dtype, copy=False).take(rows, out=array)

    def lasting(self, array: Any) -> Any:
        return array if isinstance(array, np.ndarray) else self.adopt(array, array.dtype)

    def write(self, array: Any, values: Any) -> None:
        if isinstance(values, np.ndarray) and values.size and not any(values.strides):
            array.fill(values.flat[0])
        elif isinstance(values, np.ndarray):
            self._copied(0, array)
            upload(array, values)
        else:
            array[...] = values

    def read(self, array: Any, rows: Any = None) -> np.ndarray:
        here = np.empty(array.shape if rows is None else (len(rows), *array.shape[1:]), array.dtype)
        self._copied(2, here)
        if rows is None:
            return download(here, array)
        for span in pieces(len(rows), self.xp):
            download(here[span], array[rows[span]])
        return here

    def copy(self, array: Any, rows: Any = None) -> Any:
        with self.xp.cuda.using_allocator(self.xp.get_default_memory_pool().malloc):
            return array.copy() if rows is None else array[rows]

    def free(self) -> float:
        return min(self.capacity(), math.inf if self.limit is None else self.limit) - self.used()

    def trim(self) -> None:
        self._lasting.free_all_blocks()
        self._temporary.free_all_blocks()
