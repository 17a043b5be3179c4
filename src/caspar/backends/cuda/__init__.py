"""CUDA through NVRTC. A program is one graph, with a WHILE node for each repeat: one launch, and no read-back."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from caspar.arrays import DeviceMemory, Memory
from caspar.backends.base import Backend, Executable, Launches, Workspace
from caspar.backends.cuda import driver
from caspar.backends.cuda.driver import ok
from caspar.backends.cuda.source import WARP, signals, source_of
from caspar.program.language import Program
from caspar.program.launches import Kernel, Repeat, kernels, launches_of

BLOCK = 128
#: One block adds up the partial results of all, so kernels that have an epilogue keep their grid small.
MOST_REDUCING_BLOCKS = 4096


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
        import cupy

        self.device, self.block, self.max_registers = cupy.cuda.Device(self.index), block_size or BLOCK, max_registers
        with self.device:
            self.stream = cupy.cuda.Stream(non_blocking=True) if stream is None else _as_stream(cupy, stream)
            self.context = ok(self.cu.cuCtxGetCurrent())

    def memory(self) -> Memory:
        return DeviceMemory(self.index, self.stream, self.memory_limit)

    def check(self) -> None:
        driver.check_process()

    def compile(self, program: Program) -> Executable:
        return _Module(launches_of(program), self)


def _as_stream(cupy: Any, stream: Any) -> Any:
    """From CuPy's, PyTorch's or cuda-core's stream, or from a raw handle."""
    if isinstance(stream, int):
        return cupy.cuda.ExternalStream(stream)
    return cupy.cuda.Stream.from_external(stream)


def _release_with(owner: object, release: Callable[[Any], Any], handle: Any) -> None:
    process = os.getpid()  # a forked child must leave its parent's handles alone
    weakref.finalize(owner, lambda: os.getpid() == process and release(handle)).atexit = False


class _Module(Executable):
    def __init__(self, launches: Launches, backend: Cuda) -> None:
        self.launches, self.backend, cu = launches, backend, backend.cu
        self.source = source_of(list(kernels(launches)), backend.block)
        binary = driver.build(self.source, f"sm_{backend.device.compute_capability}", backend.max_registers)
        with backend.device:
            ok(cu.cuCtxSetCurrent(backend.context))
            module = ok(cu.cuModuleLoadData(binary))
        _release_with(self, cu.cuModuleUnload, module)
        self.functions = {
            kernel: ok(cu.cuModuleGetFunction(module, f"kernel{k}".encode()))
            for k, kernel in enumerate(kernels(launches))
        }

    def bind(self, space: Workspace) -> Callable[[], None]:
        return _Graph(self, space).run


class _Graph:
    def __init__(self, module: _Module, space: Workspace) -> None:
        self.module, self.backend = module, module.backend
        cu = self.cu = module.backend.cu
        ok(cu.cuCtxSetCurrent(self.backend.context))
        self.grids = {kernel: self._grid(kernel, space) for kernel in module.functions}
        widest = max((len(kernel.totals) * grid for kernel, grid in self.grids.items()), default=0)
        self.scratch = space.memory.zeros(widest + 1, np.float64)  # the ticket, then partial results
        graph = ok(cu.cuGraphCreate(0))
        try:
            loops = sorted({number for kernel in module.functions for number in signals(kernel)})
            off_at_launch = (0, cu.CU_GRAPH_COND_ASSIGN_DEFAULT)
            self.signals = {
                k: ok(cu.cuGraphConditionalHandleCreate(graph, self.backend.context, *off_at_launch)) for k in loops
            }
            self._add(graph, module.launches, space)
            self.graph = ok(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)
        _release_with(self, cu.cuGraphExecDestroy, self.graph)

    def _grid(self, kernel: Kernel, space: Workspace) -> int:
        if kernel.loop is None:
            return 1
        threads = space.size(kernel.loop.count) * (1 if kernel.loop.lane is None else WARP)
        return min(max(-(-threads // self.backend.block), 1), MOST_REDUCING_BLOCKS if kernel.epilogue else 2**31 - 1)

    def _add(self, graph: Any, launches: Launches, space: Workspace) -> None:
        cu, last = self.cu, []
        for launch in launches:
            if isinstance(launch, Repeat):
                node = cu.CUgraphNodeParams()
                node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
                node.conditional.type = cu.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
                node.conditional.handle, node.conditional.size = self.signals[launch.number], 1
                node.conditional.ctx = self.backend.context
                add_node = getattr(cu, "cuGraphAddNode_v2", cu.cuGraphAddNode)  # CUDA 13 dropped the suffix
                last = [ok(add_node(graph, last, None, len(last), node))]
                self._add(node.conditional.phGraph_out[0], launch.body, space)
            else:
                arguments = np.array(self._arguments(launch, space), np.int64)
                pointers = arguments.ctypes.data + 8 * np.arange(len(arguments), dtype=np.int64)
                node = cu.CUDA_KERNEL_NODE_PARAMS()
                node.func, node.kernelParams = self.module.functions[launch], pointers.ctypes.data
                node.gridDimX, node.blockDimX = self.grids[launch], self.backend.block if launch.loop else 1
                node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
                last = [ok(cu.cuGraphAddKernelNode(graph, last, len(last), node))]

    def _arguments(self, kernel: Kernel, space: Workspace) -> list[int]:
        ticket = space.memory.address(self.scratch)
        return [
            *(space.memory.address(space.arrays[buffer]) for buffer in kernel.buffers),
            *map(space.size, kernel.sizes),
            *(space.size(kernel.loop.count) if kernel.loop else 0, ticket + 8, ticket),
            *(ctypes.c_int64(int(self.signals[number])).value for number in signals(kernel)),
        ]

    def run(self) -> None:
        ok(self.cu.cuCtxSetCurrent(self.backend.context))
        ok(self.cu.cuGraphLaunch(self.graph, self.backend.stream.ptr))
        ok(self.cu.cuStreamSynchronize(self.backend.stream.ptr))
