"""CUDA through NVRTC. A program is one graph, with a WHILE or IF node for each repeat: one launch, and no read-back."""

from __future__ import annotations

import copy
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caspar.arrays import DeviceMemory, Memory, as_stream
from caspar.backends.base import Backend, Executable, Workspace, build_all
from caspar.backends.cuda import driver
from caspar.backends.cuda.batch import OneKernel, threads_for
from caspar.backends.cuda.driver import ok
from caspar.backends.cuda.source import WARP, source_of
from caspar.ir.program.language import Program
from caspar.ir.program.launches import Kernel, Launch, Repeat, Unit, units_of
from caspar.ir.scalar.node import Node

BLOCK = 128
#: One block adds up the partial results of all, so kernels that have an epilogue keep their grid small.
MOST_REDUCING_BLOCKS = 4096
#: One graph at a time on each GPU. Several with conditional nodes can end in a launch failure, as with CUDA 13.0.
_turns: dict[int, threading.Lock] = {}


class Cuda(Backend):
    name, lanes, trips = "cuda", WARP, (2, 16)

    def __init__(
        self,
        device: int | str = 0,
        stream: Any = None,
        block_size: int | None = None,
        max_registers: int | None = None,
        memory_limit: int | None = None,
    ) -> None:
        super().__init__(memory_limit)
        self.cu, self.index = driver.start(), driver.find_device(device)
        driver.check_card(self.index)
        import cupy

        self.device, self.block, self.max_registers = cupy.cuda.Device(self.index), block_size or BLOCK, max_registers
        self.gpu, self._cupy, self._asked_block = self.index, cupy, block_size
        with self.device:
            self.stream = cupy.cuda.Stream(non_blocking=True) if stream is None else as_stream(stream)
        # A thread that has made no call of its own has no current context.
        self.context = ok(self.cu.cuDevicePrimaryCtxRetain(ok(self.cu.cuDeviceGet(self.index))))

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

    def compile(self, program: Program) -> Executable:
        return (OneKernel if self.teams else _Modules)(units_of(program), self)

    def for_batches(self, member_bytes: int, count: int) -> Backend:
        backend, threads = copy.copy(self), self._asked_block or threads_for(member_bytes)
        backend.lanes, backend.teams, backend.stepwise = min(threads, WARP), max(threads // WARP, 1), threads == 1
        return backend

    def build(self, source: str, registers: int | None = None) -> bytes:
        return driver.build(source, f"sm_{self.device.compute_capability}", self.max_registers or registers)

    def load(self, owner: object, binary: bytes) -> Any:
        """A module that is unloaded with its owner."""
        with self.device:
            ok(self.cu.cuCtxSetCurrent(self.context))
            module = ok(self.cu.cuModuleLoadData(binary))
        _release_with(owner, self.cu.cuModuleUnload, module)
        return module


def grid_of(kernel: Kernel, size: Callable[[Node], int], block: int) -> int:
    if kernel.loop is None:
        return 1
    threads = size(kernel.loop.count) * (1 if kernel.loop.lane is None else WARP)
    return min(max(-(-threads // block), 1), MOST_REDUCING_BLOCKS if kernel.epilogue else 2**31 - 1)


def _release_with(owner: object, release: Callable[[Any], Any], handle: Any) -> None:
    process = os.getpid()  # a forked child must leave its parent's handles alone
    weakref.finalize(owner, lambda: os.getpid() == process and release(handle)).atexit = False


class _Modules(Executable):
    def __init__(self, units: list[Unit], backend: Cuda) -> None:
        self.units, self.main, self.backend = units, units[-1], backend
        texts = [source_of(unit.kernels, backend.block) for unit in units]
        self.source, self.functions = "\n".join(texts), {}
        for unit, binary in zip(units, build_all(backend.build, texts)):
            module = backend.load(self, binary)
            for k, kernel in enumerate(unit.kernels):
                self.functions[kernel] = ok(backend.cu.cuModuleGetFunction(module, f"kernel{k}".encode()))

    def bind(self, space: Workspace) -> Callable[[], None]:
        return _Graph(self, space).run

    def resources(self, kernel: Kernel) -> tuple[int, int]:
        cu, function = self.backend.cu, self.functions[kernel]
        kinds = (
            cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS,
            cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
        )
        registers, local = (ok(cu.cuFuncGetAttribute(kind, function)) for kind in kinds)
        return registers, local


class _Graph:
    def __init__(self, module: _Modules, space: Workspace) -> None:
        self.module, self.backend = module, module.backend
        cu = self.cu = module.backend.cu
        ok(cu.cuCtxSetCurrent(self.backend.context))
        self.grids = {kernel: grid_of(kernel, space.size, self.backend.block) for kernel in module.functions}
        widest = max((len(kernel.totals) * grid for kernel, grid in self.grids.items()), default=0)
        self.scratch = space.memory.zeros(widest + 1, np.float64)  # the ticket, then partial results
        graph = self._root = ok(cu.cuGraphCreate(0))
        try:
            self._call(graph, [], module.main, space)
            self.graph = ok(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)
        _release_with(self, cu.cuGraphExecDestroy, self.graph)

    def _call(self, graph: Any, last: list[Any], unit: Unit, space: Workspace) -> list[Any]:
        """Add a unit's nodes after the `last` ones. Each call has signals of its own."""
        handles = {
            part.number: ok(self.cu.cuGraphConditionalHandleCreate(self._root, self.backend.context, 0, 0))
            for part in unit.parts
            if isinstance(part, Repeat)
        }
        return self._add(graph, last, unit.launches, handles, space)

    def _add(
        self, graph: Any, last: list[Any], launches: Sequence[Launch], handles: dict[int, Any], space: Workspace
    ) -> list[Any]:
        cu = self.cu
        for launch in launches:
            if isinstance(launch, Unit):
                last = self._call(graph, last, launch, space)
            elif isinstance(launch, Repeat):
                node, kinds = cu.CUgraphNodeParams(), cu.CUgraphConditionalNodeType
                node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
                node.conditional.type = kinds.CU_GRAPH_COND_TYPE_IF if launch.once else kinds.CU_GRAPH_COND_TYPE_WHILE
                node.conditional.handle, node.conditional.size = handles[launch.number], 1
                node.conditional.ctx = self.backend.context
                add_node = getattr(cu, "cuGraphAddNode_v2", cu.cuGraphAddNode)  # CUDA 13 dropped the suffix
                last = [ok(add_node(graph, last, None, len(last), node))]
                self._add(node.conditional.phGraph_out[0], [], launch.body, handles, space)
            else:
                arguments = np.array(self._arguments(launch, handles, space), np.int64)
                pointers = arguments.ctypes.data + 8 * np.arange(len(arguments), dtype=np.int64)
                node = cu.CUDA_KERNEL_NODE_PARAMS()
                node.func, node.kernelParams = self.module.functions[launch], pointers.ctypes.data
                node.gridDimX, node.blockDimX = self.grids[launch], self.backend.block if launch.loop else 1
                node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
                last = [ok(cu.cuGraphAddKernelNode(graph, last, len(last), node))]
        return last

    def _arguments(self, kernel: Kernel, handles: dict[int, Any], space: Workspace) -> list[int]:
        ticket = space.memory.address(self.scratch)
        return [
            *(space.memory.address(space.arrays[buffer]) for buffer in kernel.buffers),
            *map(space.size, kernel.sizes),
            *(space.size(kernel.loop.count) if kernel.loop else 0, ticket + 8, ticket),
            *(ctypes.c_int64(int(handles[number])).value for number in kernel.signals),
        ]

    def run(self) -> None:
        ok(self.cu.cuCtxSetCurrent(self.backend.context))
        with _turns.setdefault(self.backend.index, threading.Lock()):
            ok(self.cu.cuGraphLaunch(self.graph, self.backend.stream.ptr))
            ok(self.cu.cuStreamSynchronize(self.backend.stream.ptr))
