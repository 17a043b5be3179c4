"""A launch's arguments: their form, on which a translation depends, and their numbers and arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, combinations, repeat
from typing import Any

import numpy as np

from caspar.arrays import gpu_of, on_host, unwrapped
from caspar.backends.exchange import address_of, library_of
from caspar.errors import ModelError
from caspar.interop.kernels.values import type_of
from caspar.ir.scalar.node import BOOL, F32, INT, REAL
from caspar.model.volume import Volume

#: An axis but the first that is no longer than this is a constant of the code.
SHORT = 16


class Given:
    """An array, on the host or on a GPU, that shares the caller's memory, if `writable`."""

    def __init__(self, value: Any, name: str) -> None:
        self.name, self.gpu = name, gpu_of(value)
        with library_of(self.gpu) as xp:
            if (shared := _shared(value, xp)) is None:
                self.gpu = None
            self.writable = isinstance(value, xp.ndarray) or (shared is not None and hasattr(value, "detach"))
            value = unwrapped(value, repr(name)) if shared is None else shared
        self.array, self.shape, self.dtype = value, value.shape, value.dtype
        self.writable &= self.gpu is not None or value.flags.writeable
        if type_of(self.dtype) is None:
            raise ModelError(
                f"{name!r} holds {self.dtype}; a kernel takes floats of up to 64 bits, integers, booleans and structs"
            )
        #: What its buffer holds. Generated code has no float16, and converts the bits.
        self.stored = np.dtype(np.uint16) if self.dtype == np.float16 else self.dtype
        self.form = self.dtype, tuple(n if k and n <= SHORT else None for k, n in enumerate(self.shape))
        self.identity = self.gpu, address_of(value), self.shape, value.strides, self.dtype


def _shared(value: Any, xp: Any) -> Any:
    """A tensor or an array on a GPU, as an array of `xp` over the same memory, if there can be one."""
    try:
        if hasattr(value, "detach"):
            return None if value.is_neg() else xp.from_dlpack(value.detach())  # DLPack drops a pending negation
        return None if xp is np else xp.asarray(value)
    except (BufferError, RuntimeError, TypeError):
        return None


class Arguments:
    def __init__(self, function: Any, values: Sequence[Any]) -> None:
        self.arrays: list[Given] = []
        self.numbers: list[Any] = []
        names = chain(function.__code__.co_varnames[: function.__code__.co_argcount], repeat("an argument"))
        self.trees = tuple(self._tree(value, name) for value, name in zip(values, names))
        self.form = self.trees, tuple(x.form for x in self.arrays)
        self.gpu = next((x.gpu for x in self.arrays if x.gpu is not None), None)

    def _tree(self, value: Any, name: str) -> tuple[Any, ...]:
        if isinstance(value, np.timedelta64):  # to NumPy, a kind of integer
            raise ModelError(f"{name!r} is a duration. Divide by a unit, as in `dt / numpy.timedelta64(1, 's')`")
        if isinstance(value, bool | int | float | np.bool_ | np.integer | np.floating):
            kind = BOOL if isinstance(value, bool | np.bool_) else INT if isinstance(value, int | np.integer) else REAL
            if kind == INT and not -(2**63) <= value < 2**63:
                raise ModelError(f"{name!r} is {value}, which does not fit in 64 bits")
            self.numbers.append(value)
            return "number", F32 if isinstance(value, np.float16 | np.float32) else kind
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = (field.name for field in dataclasses.fields(value))
            return "record", type(value), tuple((x, self._tree(getattr(value, x), f"{name}.{x}")) for x in fields)
        if isinstance(value, tuple):
            return "tuple", tuple(self._tree(item, name) for item in value)
        if value is None or isinstance(value, str | Volume) or callable(value):
            return "constant", value
        if isinstance(value, np.ndarray | np.void) and value.dtype.names:  # each field is an array of its own
            return "struct", value.ndim, tuple((x, self._tree(value[x], f"{name}.{x}")) for x in value.dtype.names)
        given = Given(value, name)
        if not given.shape:
            return self._tree(given.array.item(), name)
        number = next((k for k, x in enumerate(self.arrays) if x.identity == given.identity), len(self.arrays))
        self.arrays += [given] * (number == len(self.arrays))
        return "array", number, name

    @contextmanager
    def placed(self, gpu: int | None, written: Sequence[bool]) -> Iterator[list[Any]]:
        """The arrays, flat, on the target. Those that had to be copied are copied back."""
        changed = [x for x, is_written in zip(self.arrays, written) if is_written]
        for x in changed:
            if not x.writable:
                raise ModelError(f"The kernel writes to {x.name!r}, which must be an array that can change")
        for a, b in combinations(self.arrays, 2):
            if a.gpu == b.gpu and (a in changed or b in changed):
                with library_of(a.gpu) as xp:
                    if xp.may_share_memory(a.array, b.array) and xp.shares_memory(a.array, b.array):
                        raise ModelError(
                            f"{a.name!r} and {b.name!r} overlap, and the kernel writes to one. Pass a copy"
                        )
        with library_of(gpu) as xp:
            own = [xp.ascontiguousarray(x.array if x.gpu == gpu else xp.asarray(on_host(x.array))) for x in self.arrays]
            flat = (array.reshape(-1) if array.size else xp.zeros(1, array.dtype) for array in own)
            yield [array.view(x.stored) for x, array in zip(self.arrays, flat)]
        for x, array in zip(self.arrays, own):
            if x in changed and array is not x.array:
                with library_of(x.gpu) as xp:
                    x.array[...] = array if x.gpu == gpu else xp.asarray(on_host(array))
