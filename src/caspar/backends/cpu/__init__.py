"""C with threads and SIMD, built by the system's compiler."""

from __future__ import annotations

import copy
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar import system
from caspar.backends import jit
from caspar.backends.cache import build_all
from caspar.backends.cpu import toolchain
from caspar.backends.cpu.libraries import CpuCode, Libraries
from caspar.backends.device import Device

if TYPE_CHECKING:
    from caspar.ir.program.language import Buffer, Program
    from caspar.ir.program.launches import Unit
    from caspar.ir.scalar.node import Node


class Cpu(Device):
    name, cheap_calls, blas = "cpu", True, True
    #: How many members of a batch a thread runs at a time.
    abreast = 1

    def __init__(self, threads: int | None = None, memory_limit: int | None = None) -> None:
        super().__init__(memory_limit)
        self.compiler = toolchain.compiler()
        self.lanes = toolchain.simd_lanes()
        self.threads = threads or system.cores()

    @classmethod
    def from_options(cls, card: int | str, options: Mapping[str, Any]) -> Cpu:
        return cls(options.get("threads"), options.get("memory_limit"))

    @classmethod
    def available(cls, card: int | str = 0) -> bool:
        return bool(toolchain.usable_compiler())

    @classmethod
    def describe(cls) -> dict[str, str]:
        if jit.is_disabled():
            return {cls.name: f"only what is in the cache, as {jit.VARIABLE} is set"}
        command = toolchain.find_compiler()
        if command and shutil.which(command[0]):
            return {cls.name: f"{shlex.join(command)}, {toolchain.simd_lanes()} SIMD lanes"}
        fault = f"{command[0]} cannot be run" if command else "no C compiler was found"
        return {cls.name: f"unavailable: {fault}. {toolchain.ADVICE}"}

    def source(self, program: Program) -> str:
        from caspar.backends.cpu.source import source_of

        return source_of(program)

    def compile(self, program: Program) -> CpuCode:
        with self.compiling(program) as compiled:
            return compiled()

    @contextmanager
    def compiling(self, program: Program) -> Iterator[Callable[[], CpuCode]]:
        """The compiler starts on a procedure as soon as it is staged, and runs while Python goes on with the rest."""
        from caspar.backends.cpu.abreast import AbreastSource
        from caspar.backends.cpu.source import CSource
        from caspar.backends.writer import header
        from caspar.ir.program.launches import routines_of, unit_of, units_of

        @cache
        def written(unit: Unit) -> CSource:
            source = AbreastSource(unit, self.abreast) if self.abreast > 1 else CSource(unit, program.lanes)
            ahead.offer(source.text)
            return source

        def compiled() -> CpuCode:
            sources = {unit: written(unit) for unit in units_of(program)}
            drivers = [header("cpu", "prelude.h") + header("cpu", "blas.h")] if routines_of(program) else []
            binaries = build_all(ahead.build, [*drivers, *(source.text for source in sources.values())])
            return CpuCode(program, binaries, {unit: source.frame for unit, source in sources.items()})

        # Timing changes the kernels once all are known.
        program.on_staged = lambda procedure: program.timings or written(unit_of(procedure))
        with toolchain.HeadStart(self.compiler) as ahead:
            yield compiled

    def load(self, code: CpuCode) -> Libraries:
        return Libraries(code, self)

    def tables(
        self, code: CpuCode, places: Mapping[Buffer, int], size: Callable[[Node], int], end: int
    ) -> dict[str, Any]:
        return code.tables(places, size) | {"bytes": np.array(end, np.int64)}

    def fingerprint(self) -> list[str]:
        return [self.name, *map(str, (self.lanes, self.abreast, self.trips)), toolchain.processor()]

    def for_batches(self, member_bytes: int, small: bool) -> Device:
        if not small:
            return self
        backend = copy.copy(self)
        backend.lanes, backend.teams, backend.abreast, backend.stepwise = 1, 1, self.lanes, True
        return backend

    def built_by(self) -> list[str]:
        return toolchain.identity(self.compiler)
