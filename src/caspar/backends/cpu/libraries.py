"""A program as one shared library for each unit."""

from __future__ import annotations

from itertools import chain
import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from caspar.backends.code import Code, Module
from caspar.backends.cpu import toolchain
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import Node

if TYPE_CHECKING:
    from caspar.backends.batch import Batch, Ports
    from caspar.backends.cache import CachedBinary
    from caspar.backends.cpu import Cpu
    from caspar.backends.workspace import Workspace
    from caspar.ir.program.language import Program

#: What a unit takes from outside: a buffer's address, a size, or the address of the unit that has this number.
Frame = list[Buffer | Node | int]


class CpuCode(Code):
    def __init__(self, program: Program, binaries: Sequence[CachedBinary], frames: Sequence[Frame]) -> None:
        super().__init__(program)
        self.binaries, self.frames = binaries, frames


class Libraries(Module):
    code: CpuCode
    device: Cpu

    def __init__(self, code: CpuCode, device: Cpu) -> None:
        super().__init__(code, device)
        self._libraries = [toolchain.load(binary) for binary in code.binaries]
        self._libraries[-1].run.argtypes = [ctypes.c_void_p, ctypes.c_int]
        self._functions = [ctypes.cast(library.unit, ctypes.c_void_p).value for library in self._libraries]
        self._arguments = [x for x in set(chain(*code.frames)) if not isinstance(x, int)]

    def frames(self, space: Workspace, arrays: Mapping[Buffer, np.ndarray]) -> list[np.ndarray]:
        """For each unit, the address of its function and then its frame. Later ones point to earlier ones."""
        numbers: dict[Buffer | Node | int, int] = {
            x: arrays[x].ctypes.data if isinstance(x, Buffer) else space.size(x) for x in self._arguments
        }
        filled = []
        for k, (frame, function) in enumerate(zip(self.code.frames, self._functions)):
            filled.append(np.array([function, *map(numbers.__getitem__, frame)], np.int64))
            numbers[k] = filled[k].ctypes.data
        return filled

    def bind(self, space: Workspace) -> Callable[[], None]:
        frames = self.frames(space, space.arrays)
        main = frames[-1][1:].ctypes.data
        return lambda keep=frames: self._libraries[-1].run(main, self.device.threads)  # type: ignore[misc]

    def bind_batch(self, space: Workspace, ports: Ports) -> Batch:
        from caspar.backends.cpu.batch import ThreadedBatch

        frames, device = partial(self.frames, space), self.device
        return ThreadedBatch(space, ports, self._libraries[-1].run, frames, device.compiler, device.threads)
