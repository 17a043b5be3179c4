"""C with threads and SIMD, built by the system's compiler."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import partial

import numpy as np

from caspar.backends.base import Backend, Executable, Workspace, build_all
from caspar.backends.cpu import toolchain
from caspar.backends.cpu.source import Source
from caspar.graph.node import Node
from caspar.program.language import Buffer, Program
from caspar.program.launches import Unit, units_of


class Cpu(Backend):
    name = "cpu"

    def __init__(self, threads: int | None = None, memory_limit: int | None = None) -> None:
        super().__init__(memory_limit)
        self.compiler = toolchain.compiler()
        self.lanes = toolchain.simd_lanes()
        self.threads = threads or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())

    def compile(self, program: Program) -> Executable:
        return _Libraries(units_of(program), self)


class _Libraries(Executable):
    def __init__(self, units: list[Unit], backend: Cpu) -> None:
        self.threads, self.codes = backend.threads, {unit: Source(unit, backend.lanes) for unit in units}
        texts = [code.text for code in self.codes.values()]
        self.source, self.libraries = "\n".join(texts), build_all(partial(toolchain.load, backend.compiler), texts)
        self.libraries[-1].run.argtypes = [ctypes.c_void_p, ctypes.c_int]

    def bind(self, space: Workspace) -> Callable[[], None]:
        callees: dict[Unit, np.ndarray] = {}

        def number(thing: Buffer | Node | Unit) -> int:
            if isinstance(thing, Buffer):
                return space.memory.address(space.arrays[thing])
            return callees[thing].ctypes.data if isinstance(thing, Unit) else space.size(thing)

        for (unit, code), library in zip(self.codes.items(), self.libraries):
            function = ctypes.cast(library.unit, ctypes.c_void_p).value
            callees[unit] = np.array([function, *map(number, code.frame)], np.int64)
        return lambda: self.libraries[-1].run(callees[unit][1:].ctypes.data, self.threads)
