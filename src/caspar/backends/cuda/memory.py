"""A workspace's memory on a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np

from caspar.backends.cuda.transfers import download, upload
from caspar.backends.memory import Memory, pieces
from caspar.errors import OutOfMemory

#: The unit in which the pool hands out memory.
GRAIN = 512


class DeviceMemory(Memory):
    """Arrays on one GPU, from a pool of their own: it is freed with the solver, and its size is the true peak."""

    def __init__(self, device: int, stream: Any, limit: int | None = None) -> None:
        import cupy

        super().__init__(limit)
        self.xp, self.device, self.stream = cupy, cupy.cuda.Device(device), stream
        self._pool, self.place = cupy.cuda.MemoryPool(), f"GPU {device}"

    def used(self) -> int:
        return self._pool.used_bytes()

    def capacity(self) -> int:
        return self.device.mem_info[0] + self._pool.total_bytes()

    def _copied(self, field: int, array: Any) -> None:
        self.transfers[field] += 1
        self.transfers[field + 1] += array.nbytes

    def _allocate(self, size: int) -> Any:
        self._count(self._pool.used_bytes() + size)
        block = self._pool.malloc(size)
        self.peak = max(self.peak, self._pool.total_bytes())
        return block

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with self.device, self.stream, self.xp.cuda.using_allocator(self._allocate):
                yield
        except self.xp.cuda.memory.OutOfMemoryError as error:
            raise OutOfMemory(f"The GPU is out of memory: {error}") from None

    def zeros(self, count: int, dtype: Any) -> Any:
        return self.xp.zeros(max(count, 1), dtype)[:count]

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
        if not len(values):
            return self.zeros(0, dtype)
        if not isinstance(values, np.ndarray):
            return self.xp.ascontiguousarray(values, dtype)
        self.write(array := self.xp.empty(len(values), dtype), values)
        return array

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
        unused = self.device.mem_info[0] + self._pool.free_bytes()
        return unused if self.limit is None else min(unused, self.limit - self._pool.used_bytes())

    def trim(self) -> None:
        self._pool.free_all_blocks()
