"""A workspace's memory on an adapter. Set-up works with NumPy, so each buffer has an array on the host as well.

Once a program is bound, the adapter has the true values, and `read` and `write` move the part that they are asked for.
The pages of an array that is never moved are never touched, and so take no memory on the host.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.backends.memory import Memory, address

if TYPE_CHECKING:
    from caspar.backends.webgpu.machine import Machine
    from caspar.ir.program.language import Buffer


class MirroredMemory(Memory):
    place = "WebGPU adapter"

    def __init__(self, limit: int | None = None) -> None:
        super().__init__(limit)
        self._allocated: dict[int, np.ndarray] = {}
        #: The ids of the arrays that set-up has not filled.
        self.blank: set[int] = set()
        self._machine: Machine | None = None
        self._mirrors: dict[Buffer, tuple[int, np.ndarray]] = {}

    def zeros(self, count: int, dtype: Any) -> Any:
        self._count(self.peak + count * np.dtype(dtype).itemsize)
        array = np.zeros(count, dtype)
        self._allocated[id(array)] = array
        return array

    def all_zeros(self, arrays: Sequence[tuple[int, Any]]) -> list[Any]:
        made = super().all_zeros(arrays)
        self.blank.update(map(id, made))
        return made

    def owns(self, array: np.ndarray) -> bool:
        """Otherwise it is the caller's, who reads it directly."""
        return id(array) in self._allocated or id(array.base) in self._allocated

    def attach(self, machine: Machine, mirrors: dict[Buffer, np.ndarray]) -> None:
        self._machine, self._mirrors = machine, {x: (address(array), array) for x, array in mirrors.items()}

    def _overlaps(self, view: np.ndarray) -> Iterator[tuple[Buffer, int, np.ndarray]]:
        """Each buffer that a view reaches into, with the first of those entries and all of them."""
        low = view.__array_interface__["data"][0]
        high = low + view.itemsize + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides))
        for buffer, (start, array) in self._mirrors.items():
            if view.size and start < high and low < start + array.nbytes:
                first = max(low - start, 0) // array.itemsize
                yield buffer, first, array[first : (high - start) // array.itemsize]

    def _refresh(self, view: np.ndarray) -> None:
        if self._machine:
            parts = [part for part in self._overlaps(view) if part[0] in self._machine.layout.code.written]
            self._machine.download(parts)

    def write(self, array: Any, values: Any) -> None:
        if not array.flags.c_contiguous:
            self._refresh(array)
        array[...] = values
        if self._machine:
            self._machine.upload(self._overlaps(array))

    def read(self, array: Any, rows: Any = None) -> np.ndarray:
        self._refresh(array)
        return super().read(array, rows)

    def release(self) -> None:
        self._machine, self._mirrors, self._allocated = None, {}, {}
