"""A program as one shared library for each unit."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.backends.code import Code, Module, Word
from caspar.backends.cpu import blas, toolchain
from caspar.backends.memory import address
from caspar.ir.program.language import Buffer

if TYPE_CHECKING:
    from caspar.backends.batch import Batch, Ports
    from caspar.backends.cache import CachedBinary
    from caspar.backends.cpu import Cpu
    from caspar.backends.workspace import Workspace
    from caspar.ir.program.language import Program
    from caspar.ir.program.launches import Unit
    from caspar.ir.scalar.node import Node


class CpuCode(Code):
    """All frames form one table of words, in which each follows the address of its function.

    The routines' frames come first, and so does the one binary that they share.
    """

    def __init__(self, program: Program, binaries: Sequence[CachedBinary], units: dict[Unit, list[Any]]) -> None:
        super().__init__(program)
        frames: dict[Any, list[Any]] = {routine: blas.frame(routine) for routine in self.routines} | units
        self.binaries = binaries
        self.arguments = [x for x in dict.fromkeys(chain(*frames.values())) if x not in frames]
        #: Where each unit starts in the table; and what each word is, among the units and then the arguments.
        self.starts = np.array([*accumulate((1 + len(frame) for frame in frames.values()), initial=0)][:-1])
        number = {x: k for k, x in enumerate([*frames, *self.arguments])}
        self.words = np.array([word for frame in frames.values() for word in (0, *map(number.__getitem__, frame))])

    def tables(self, places: Mapping[Buffer, int], size: Callable[[Node], int]) -> dict[str, Any]:
        """Each word as (kind, value); and each function as its binary, with its name."""
        known = [(Word.CALLEE, start) for start in self.starts]
        known += [
            (Word.ADDRESS, places[x]) if isinstance(x, Buffer) else (Word.NUMBER, size(x)) for x in self.arguments
        ]
        words = np.array(known, np.int64)[self.words]
        words[self.starts] = [(Word.FUNCTION, k) for k in range(len(self.starts))]
        units = range(bool(self.routines), len(self.binaries))
        names = [*(f"run_{routine.name}" for routine in self.routines), *["unit"] * len(units)]
        tables = {f"binary {k}": binary.content() for k, binary in enumerate(self.binaries)}
        if self.routines:
            path, symbols = blas.location()
            tables |= {"blas": path.encode(errors="surrogateescape"), "blas functions": " ".join(symbols).encode()}
        owners = np.array([*[0] * len(self.routines), *units], np.int64)
        return tables | {"words": words, "function owners": owners, "function names": " ".join(names).encode()}


class Libraries(Module):
    code: CpuCode
    device: Cpu

    def __init__(self, code: CpuCode, device: Cpu) -> None:
        super().__init__(code, device)
        self._libraries = [toolchain.load(binary) for binary in code.binaries]
        self._libraries[-1].run.argtypes = [ctypes.c_void_p, ctypes.c_int]
        functions = [blas.function(self._libraries[0], routine) for routine in code.routines]
        functions += [library.unit for library in self._libraries[bool(code.routines) :]]
        self._functions = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]

    def frame(self, space: Workspace, arrays: Mapping[Buffer, np.ndarray]) -> np.ndarray:
        """The last unit's frame, as a view of the table that holds those of its callees."""
        code, table = self.code, np.empty(len(self.code.words), np.int64)
        arguments = [address(arrays[x]) if isinstance(x, Buffer) else space.size(x) for x in code.arguments]
        table[:] = np.array([*(address(table) + 8 * code.starts).tolist(), *arguments], np.int64)[code.words]
        table[code.starts] = self._functions
        return table[code.starts[-1] + 1 :]

    def bind(self, space: Workspace) -> Callable[[], None]:
        frame = self.frame(space, space.arrays)
        run = partial(self._libraries[-1].run, ctypes.c_void_p(address(frame)), ctypes.c_int(self.device.threads))
        vars(run)["keep"] = frame, self
        return run

    def bind_batch(self, space: Workspace, ports: Ports) -> Batch:
        from caspar.backends.cpu.batch import ThreadedBatch

        return ThreadedBatch(space, ports, self._libraries[-1].run, partial(self.frame, space), self.device)
