"""Memory that is counted, so that a solve can report its peak. A device with memory of its own has a subclass."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar
from weakref import WeakSet

import numpy as np

from caspar import system
from caspar.arrays import MARGIN, has_margins
from caspar.copies import gathered
from caspar.errors import OutOfMemory

#: Small host arrays are cut from slabs of this many bytes, since a program has hundreds of them.
SLAB = 1 << 15
#: The machine is asked for its free memory only before so many bytes, as asking takes longer than a small solve.
ASKED_ABOVE = 1 << 26
#: Rows to work on at a time. On the host, temporaries then stay in the cache; on a GPU, they stay a small part.
HOST_ROWS, DEVICE_ROWS = 1 << 16, 1 << 22


class _Anywhere:
    """`nullcontext`, with built-in functions for methods: a small solve enters it several times."""

    __enter__: Any = staticmethod(tuple)
    __exit__: Any = staticmethod("".format)


_ANYWHERE, _view_of = _Anywhere(), (ctypes.c_char * 0).from_buffer


def address(array: Any) -> int:
    """Of a contiguous array. `ctypes.data` takes several times as long, and set-up asks hundreds of times."""
    try:
        return ctypes.addressof(_view_of(array))
    except TypeError:  # it is read-only
        return array.ctypes.data


def pieces(count: int, xp: Any) -> Iterator[slice]:
    length = HOST_ROWS if xp is np else DEVICE_ROWS
    return (slice(start, min(start + length, count)) for start in range(0, count, length))


class Memory:
    """Arrays on the host. `xp` is the array library that works on them."""

    xp: Any = np

    #: Where it lies, and all that are in use.
    place = "host"
    live: ClassVar[WeakSet[Memory]] = WeakSet()

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.peak = limit, 0
        #: The number of copies to a GPU and their bytes, and the same from it.
        self.transfers = [0, 0, 0, 0]
        #: For each type, what is left of its latest slab.
        self._slabs: dict[Any, np.ndarray] = {}
        self.live.add(self)

    def _count(self, total: int) -> None:
        if self.limit is not None and total > self.limit:
            raise OutOfMemory(f"The problem needs at least {total:,} bytes, and memory_limit is {self.limit:,}")
        if total > self.peak:
            self.peak = total

    def used(self) -> int:
        return self.peak

    def capacity(self) -> int:
        """How much the machine could give this memory, with what it already has."""
        return system.memory_bytes()

    def expect(self, more: int) -> None:
        """Refuse at once what will not fit."""
        total = self.used() + more
        if self.limit is not None and total > self.limit:
            raise OutOfMemory(f"The problem needs {total:,} bytes, and memory_limit is {self.limit:,}")
        if more > ASKED_ABOVE and total > (capacity := self.capacity()):
            raise OutOfMemory(f"The problem needs {total:,} bytes, and the {self.place} has {capacity:,} for it")

    def active(self) -> AbstractContextManager[None]:
        """The scope in which `xp` allocates from this memory."""
        return _ANYWHERE

    def zeros(self, count: int, dtype: Any) -> Any:
        slab = self._slabs.get(dtype)
        width = (np.dtype(dtype) if slab is None else slab).itemsize
        self._count(self.peak + (size := count * width))
        length = size + -size % MARGIN + MARGIN
        if slab is None or length > slab.nbytes:
            slab = np.zeros((max(length, SLAB) + 2 * MARGIN) // width, dtype)
            slab = slab[(MARGIN + -address(slab) % MARGIN) // width :]
        if length <= SLAB:  # a view of a large array would keep it alive
            self._slabs[dtype] = slab[length // width :]
        return slab[:count]

    def all_zeros(self, arrays: Sequence[tuple[int, Any]]) -> list[Any]:
        """One for each count and type."""
        return [self.zeros(*array) for array in arrays]

    def mapped(self, count: int, dtype: Any) -> np.ndarray:
        """A host array that a running program can read and write."""
        return self.zeros(count, dtype)

    def adopt(self, values: Any, dtype: Any) -> Any:
        """An array of this memory with the given flat values."""
        array = self.zeros(len(values), dtype)
        self.write(array, values)
        return array

    def gather(self, array: Any, values: Any, rows: Any) -> None:
        """`write` the values of some rows, which are in range."""
        if self.place == "host":
            gathered(values, rows, array)
        else:
            self.write(array, gathered(values, rows, np.empty(len(rows), array.dtype)))

    def lasting(self, array: Any) -> Any:
        """An array that set-up has computed, for keeping after the temporaries have been given back."""
        return array

    def share(self, values: np.ndarray, dtype: Any) -> Any:
        """As `adopt`, for values that nobody will change. They count, but stay where they lie if they can."""
        if self.xp is not np or values.dtype != dtype or not has_margins(values):
            return self.adopt(values, dtype)
        self._count(self.peak + values.nbytes)
        return values

    def write(self, array: Any, values: Any) -> None:
        array[...] = values

    def read(self, array: Any, rows: Any = None) -> np.ndarray:
        """A copy on the host, of all of it or of some rows."""
        return array.copy() if rows is None else gathered(array, rows)

    def copy(self, array: Any, rows: Any = None) -> Any:
        """As `read`, but it stays on the device, and outside the memory that is counted."""
        return self.read(array, rows)

    def free(self) -> float:
        """How many more bytes may be allocated."""
        return math.inf if self.limit is None else self.limit - self.peak

    def trim(self) -> None:
        """Give back what temporaries have left behind."""

    def release(self) -> None:
        """Give back everything, as no array of it is left."""
        self.trim()


class Tally(Memory):
    """Counts what a set-up would allocate, and allocates nothing. A GPU hands out whole `grain`s."""

    def __init__(self, grain: int) -> None:
        self.limit, self.peak, self._grain = None, 0, grain

    def expect(self, more: int) -> None:
        pass

    def zeros(self, count: int, dtype: Any) -> Any:
        self.peak += -(-count * np.dtype(dtype).itemsize // self._grain) * self._grain
        return np.broadcast_to(np.zeros((), dtype), count)

    def share(self, values: np.ndarray, dtype: Any) -> Any:
        return self.adopt(values, dtype)

    def mapped(self, count: int, dtype: Any) -> np.ndarray:
        return self.zeros(count if self._grain == 1 else 0, dtype)

    def write(self, array: Any, values: Any) -> None:
        pass

    def gather(self, array: Any, values: Any, rows: Any) -> None:
        pass
