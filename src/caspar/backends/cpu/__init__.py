"""C with threads and SIMD, built by the system's compiler."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from caspar.backends.base import Backend, Executable, Workspace, build_all
from caspar.backends.batch import Arena, Batch, Ports
from caspar.backends.cpu import toolchain
from caspar.backends.cpu.batch import ThreadedBatch
from caspar.backends.cpu.source import CSource
from caspar.ir.program.language import Buffer, Program
from caspar.ir.program.launches import Unit, units_of
from caspar.ir.scalar.node import Node


class Cpu(Backend):
    name = "cpu"

    def __init__(self, threads: int | None = None, memory_limit: int | None = None) -> None:
        super().__init__(memory_limit)
        self.compiler = toolchain.compiler()
        self.lanes = toolchain.simd_lanes()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.threads = threads or cores or 1

    def compile(self, program: Program) -> Executable:
        return _Libraries(units_of(program), self)


class _Libraries(Executable):
    def __init__(self, units: list[Unit], backend: Cpu) -> None:
        self.units, self.backend, self.codes = units, backend, [CSource(unit, backend.lanes) for unit in units]
        texts = [code.text for code in self.codes]
        self.source, self.libraries = "\n".join(texts), build_all(partial(toolchain.load, backend.compiler), texts)
        self.libraries[-1].run.argtypes = [ctypes.c_void_p, ctypes.c_int]

    def frames(self, space: Workspace, arrays: Mapping[Buffer, np.ndarray]) -> list[np.ndarray]:
        """For each unit, the address of its function and then its frame. Later ones point to earlier ones."""
        callees: dict[Unit, np.ndarray] = {}

        def number(thing: Buffer | Node | Unit) -> int:
            if isinstance(thing, Buffer):
                return arrays[thing].ctypes.data
            return callees[thing].ctypes.data if isinstance(thing, Unit) else space.size(thing)

        for unit, code, library in zip(self.units, self.codes, self.libraries):
            function = ctypes.cast(library.unit, ctypes.c_void_p).value
            callees[unit] = np.array([function, *map(number, code.frame)], np.int64)
        return list(callees.values())

    def bind(self, space: Workspace) -> Callable[[], None]:
        frames = self.frames(space, space.arrays)
        main = frames[-1][1:].ctypes.data
        return lambda keep=frames: self.libraries[-1].run(main, self.backend.threads)  # type: ignore[misc]

    def bind_batch(self, space: Workspace, ports: Ports) -> Batch:
        arena, backend = Arena(self.units, space, ports, 64), self.backend
        frames = partial(self.frames, space)
        return ThreadedBatch(space, ports, arena, self.libraries[-1].run, frames, backend.compiler, backend.threads)
