"""CUDA through NVRTC, with arrays of CuPy. A solve is one graph, and a batch is one kernel."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.backends.cache import CachedBinary, build_all
from caspar.backends.code import Module, StagedCode
from caspar.backends.cuda import driver
from caspar.backends.cuda.driver import ok, release_with
from caspar.backends.cuda.graph import CudaCode, Kernels
from caspar.backends.cuda.launch_tree import BLOCK, WARP
from caspar.backends.cuda.memory import GRAIN, DeviceMemory
from caspar.backends.device import Device
from caspar.backends.memory import Memory
from caspar.errors import CasparError, DeviceError, warn

if TYPE_CHECKING:
    from caspar.ir.program.language import Buffer, Program
    from caspar.ir.scalar.node import Node


class Cuda(Device):
    name, lanes, trips, grain, blas, wide_teams, waits = "cuda", WARP, (2, 16), GRAIN, True, True, True

    def __init__(
        self,
        device: int | str = 0,
        stream: Any = None,
        block_size: int | None = None,
        max_registers: int | None = None,
        memory_limit: int | None = None,
        tensor_cores: bool | None = None,
    ) -> None:
        super().__init__(memory_limit)
        #: Whether products in float32 may round their factors to TF32.
        self.tensor_cores = tensor_cores is None or bool(tensor_cores)
        self.cu, self.index = driver.start(), driver.find_device(device)
        driver.check_card(self.index)
        import cupy

        from caspar.backends.cuda.arrays import as_stream

        self.device, self.block, self.max_registers = cupy.cuda.Device(self.index), block_size or BLOCK, max_registers
        self.gpu, self._cupy, self._asked_block = self.index, cupy, block_size
        with self.device:
            self.stream = cupy.cuda.Stream(non_blocking=True) if stream is None else as_stream(stream)
        # A thread that has made no call of its own has no current context.
        self.context = ok(self.cu.cuDevicePrimaryCtxRetain(ok(self.cu.cuDeviceGet(self.index))))

    @classmethod
    def from_options(cls, card: int | str, options: Mapping[str, Any]) -> Cuda:
        names = "stream", "block_size", "max_registers", "memory_limit", "use_tensor_cores"
        return cls(card, *map(options.get, names))

    @classmethod
    def available(cls, card: int | str = 0) -> bool:
        """A GPU that is there and cannot be used is worth a warning."""
        try:
            driver.start()
        except DeviceError:
            return False
        index = driver.find_device(card)
        try:
            driver.check_card(index)
        except DeviceError as error:
            warn(f"The GPU is left unused. {error}")
            return False
        return True

    @classmethod
    def cards(cls) -> list[tuple[str, int]]:
        cu = driver.start()
        return [(name, ok(cu.cuDeviceTotalMem(ok(cu.cuDeviceGet(k))))) for k, name in enumerate(driver.device_names())]

    @classmethod
    def claim(cls, card: int | str) -> int | str:
        from caspar.backends.cuda.claims import claimed_gpu

        return claimed_gpu(card)

    @classmethod
    def describe(cls) -> dict[str, str]:
        def found(look: Callable[[], str]) -> str:
            try:
                return look()
            except CasparError as error:
                return f"unavailable: {error}"

        def checked(index: int, name: str) -> str:
            driver.check_card(index)
            return name

        def cards() -> str:
            return ", ".join(f"{k}: {found(partial(checked, k, x))}" for k, x in enumerate(driver.device_names()))

        return {
            cls.name: found(cards),
            "driver": found(driver.version),
            "nvrtc": found(lambda: ".".join(map(str, driver.nvrtc_version()))),
        }

    def memory(self) -> Memory:
        return DeviceMemory(self.index, self.stream, self.memory_limit)

    def check(self) -> None:
        driver.check_process()

    def await_caller(self) -> None:
        with self.device:
            if (current := self._cupy.cuda.get_current_stream()).ptr != self.stream.ptr:
                self.stream.wait_event(current.record())

    def finish(self) -> None:
        self.stream.synchronize()

    def source(self, program: Program) -> str:
        from caspar.backends.cuda.source import sources_of

        return "\n".join(sources_of(program, self.block))

    def compile(self, program: Program) -> CudaCode | StagedCode:
        from caspar.backends.cuda.source import launch_tree, sources_of
        from caspar.ir.program.launches import units_of

        if self.teams:
            return StagedCode(program)
        binaries = build_all(self.build, sources_of(program, self.block))
        return CudaCode(program, binaries, launch_tree(units_of(program)))

    def load(self, code: CudaCode | StagedCode) -> Module:
        if isinstance(code, CudaCode):
            return Kernels(code, self)
        from caspar.backends.cuda.batch import OneKernel

        return OneKernel(code, self)

    def fingerprint(self) -> list[str] | None:
        if self.teams or self.host:
            return None
        built_by = driver.nvrtc_version(), self.device.compute_capability, self.block, self.max_registers
        return [self.name, *map(str, (self.lanes, self.trips, self.stepwise, self.blas, *built_by))]

    def for_batches(self, member_bytes: int, small: bool) -> Device:
        from caspar.backends.cuda.batch import threads_for

        backend, threads = copy.copy(self), self._asked_block or threads_for(member_bytes)
        backend.lanes, backend.teams, backend.stepwise = min(threads, WARP), max(threads // WARP, 1), threads == 1
        return backend

    def unattended(self) -> Device:
        backend = copy.copy(self)
        backend.blas, backend.host = False, None
        return backend

    def tables(
        self, code: CudaCode, places: Mapping[Buffer, int], size: Callable[[Node], int], end: int
    ) -> dict[str, Any]:
        tree = code.tree
        steps, words = tree.flattened(places, size, self.block, end)
        numbers = {"steps": steps, "words": words, "handles": tree.handles, "gpu": self.index}
        numbers |= {"kernels": [(kernel.unit, kernel.number) for kernel in tree.kernels]}
        numbers["bytes"] = end + 8 * tree.scratch_length(size, self.block)
        binaries = {f"binary {k}": binary.content() for k, binary in enumerate(code.binaries)}
        return binaries | {name: np.array(values, np.int64) for name, values in numbers.items()}

    def build(self, source: str, registers: int | None = None) -> CachedBinary:
        return driver.build(source, f"sm_{self.device.compute_capability}", self.max_registers or registers)

    def load_binary(self, owner: object, binary: CachedBinary) -> Any:
        """A module that is unloaded with its owner."""
        content = binary.content()
        with self.device:
            ok(self.cu.cuCtxSetCurrent(self.context))
            module = ok(self.cu.cuModuleLoadData(content))
        release_with(owner, self.cu.cuModuleUnload, module)
        return module
