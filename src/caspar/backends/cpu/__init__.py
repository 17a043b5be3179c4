"""C with threads and SIMD, built by the system's compiler."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

import numpy as np

from caspar.backends.base import Backend, Executable, Workspace
from caspar.backends.cpu import toolchain
from caspar.backends.cpu.source import Source
from caspar.program.language import Program
from caspar.program.launches import launches_of


class Cpu(Backend):
    name = "cpu"

    def __init__(self, threads: int | None = None, memory_limit: int | None = None) -> None:
        super().__init__(memory_limit)
        self.compiler = toolchain.compiler()
        self.lanes = toolchain.simd_lanes()
        self.threads = threads or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())

    def compile(self, program: Program) -> Executable:
        return _Library(Source(program, launches_of(program)), self)


class _Library(Executable):
    def __init__(self, code: Source, backend: Cpu) -> None:
        self.code, self.source, self.threads = code, code.text, backend.threads
        self.library = toolchain.load(backend.compiler, code.text)
        self.library.run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]

    def bind(self, space: Workspace) -> Callable[[], None]:
        addresses = np.array([space.memory.address(space.arrays[buffer]) for buffer in space.program.buffers], np.uintp)
        sizes = np.array([space.size(size) for size in self.code.sizes], np.int64)
        return lambda: self.library.run(addresses.ctypes.data, sizes.ctypes.data, self.threads)
