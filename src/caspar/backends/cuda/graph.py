"""A program as one CUDA graph, with a WHILE or IF node for each repeat: one launch, and no read-back."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.backends.code import Code, Module
from caspar.backends.cuda.blas import Captures
from caspar.backends.cuda.driver import ok, release_with
from caspar.backends.cuda.launch_tree import ConditionalNode, GraphNode, KernelNode, LaunchTree
from caspar.backends.exchange import address_of
from caspar.backends.memory import address
from caspar.ir.program.statements import Routine

if TYPE_CHECKING:
    from caspar.backends.cache import CachedBinary
    from caspar.backends.cuda import Cuda
    from caspar.backends.workspace import Workspace
    from caspar.ir.program.language import Program

#: One graph at a time on each GPU. Several with conditional nodes can end in a launch failure, as with CUDA 13.0.
_turns: dict[int, threading.Lock] = {}


class CudaCode(Code):
    def __init__(self, program: Program, binaries: Sequence[CachedBinary], tree: LaunchTree) -> None:
        super().__init__(program)
        self.binaries, self.tree = binaries, tree


class Kernels(Module):
    code: CudaCode
    device: Cuda

    def __init__(self, code: CudaCode, device: Cuda) -> None:
        super().__init__(code, device)
        modules = [device.load_binary(self, binary) for binary in code.binaries]
        self.functions = [
            ok(device.cu.cuModuleGetFunction(modules[kernel.unit], f"kernel{kernel.number}".encode()))
            for kernel in code.tree.kernels
        ]

    def bind(self, space: Workspace) -> Callable[[], None]:
        return _Graph(self, space).run

    def resources(self, kernel: int) -> tuple[int, int]:
        cu, function = self.device.cu, self.functions[kernel]
        kinds = (
            cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS,
            cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
        )
        registers, local = (ok(cu.cuFuncGetAttribute(kind, function)) for kind in kinds)
        return registers, local


class _Graph:
    def __init__(self, module: Kernels, space: Workspace) -> None:
        self.module, self.device, self.tree = module, module.device, module.code.tree
        cu, context = self.device.cu, self.device.context
        ok(cu.cuCtxSetCurrent(context))
        self.scratch = space.memory.zeros(self.tree.scratch_length(space.size, self.device.block), np.float64)
        self._nodes: dict[int, tuple[Any, np.ndarray, np.ndarray]] = {}
        graph, captures = ok(cu.cuGraphCreate(0)), Captures(self.device.index, space, self.device.tensor_cores)
        try:
            handles = [ok(cu.cuGraphConditionalHandleCreate(graph, context, 0, 0)) for _ in range(self.tree.handles)]
            self._add(graph, self.tree.nodes, handles, space, captures)
            self.graph = ok(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)
            captures.close()
        self.work = captures.scratch
        release_with(self, cu.cuGraphExecDestroy, self.graph)

    def _add(
        self, graph: Any, launches: Sequence[GraphNode], handles: Sequence[Any], space: Workspace, captures: Captures
    ) -> None:
        cu, last = self.device.cu, list[Any]()
        for launch in launches:
            if isinstance(launch, ConditionalNode):
                node, kinds = cu.CUgraphNodeParams(), cu.CUgraphConditionalNodeType
                node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
                node.conditional.type = kinds.CU_GRAPH_COND_TYPE_IF if launch.once else kinds.CU_GRAPH_COND_TYPE_WHILE
                node.conditional.handle, node.conditional.size = handles[launch.handle], 1
                node.conditional.ctx = self.device.context
                add_node = getattr(cu, "cuGraphAddNode_v2", cu.cuGraphAddNode)  # CUDA 13 dropped the suffix
                last = [ok(add_node(graph, last, None, len(last), node))]
                self._add(node.conditional.phGraph_out[0], launch.body, handles, space, captures)
            elif isinstance(launch, Routine):
                self.device.finish()  # set-up may still be filling the arrays
                with self._turn():
                    last = [ok(cu.cuGraphAddChildGraphNode(graph, last, len(last), captures.graph(launch)))]
            else:
                last = [ok(cu.cuGraphAddKernelNode(graph, last, len(last), self._kernel_node(launch, handles, space)))]

    def _kernel_node(self, launch: KernelNode, handles: Sequence[Any], space: Workspace) -> Any:
        """The nodes of one kernel differ only in their handles, and the driver copies what it is given."""
        if launch.kernel not in self._nodes:
            kernel, ticket = self.tree.kernels[launch.kernel], address_of(self.scratch)
            words = [*(address_of(space.arrays[x]) for x in kernel.buffers), *kernel.numbers(space.size)]
            arguments = np.array([*words, ticket + 8, ticket, *launch.handles], np.int64)
            pointers = np.arange(first := address(arguments), first + arguments.nbytes, 8, dtype=np.int64)
            node = self.device.cu.CUDA_KERNEL_NODE_PARAMS()
            node.func, node.kernelParams = self.module.functions[launch.kernel], address(pointers)
            node.gridDimX, node.blockDimX = kernel.shape(space.size, self.device.block)
            node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
            self._nodes[launch.kernel] = node, arguments, pointers
        node, arguments, _ = self._nodes[launch.kernel]
        for k, number in enumerate(launch.handles, len(arguments) - len(launch.handles)):
            arguments[k] = ctypes.c_int64(int(handles[number])).value
        return node

    def _turn(self) -> threading.Lock:
        return _turns.setdefault(self.device.index, threading.Lock())

    def run(self) -> None:
        cu, stream = self.device.cu, self.device.stream
        ok(cu.cuCtxSetCurrent(self.device.context))
        with self._turn():
            ok(cu.cuGraphLaunch(self.graph, stream.ptr))
            ok(cu.cuStreamSynchronize(stream.ptr))
