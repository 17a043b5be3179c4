"""A batch on a GPU: one kernel, in which a thread, a warp or a block takes one member after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.backends.batch import Arena, Batch, Ports
from caspar.backends.code import Module, StagedCode
from caspar.backends.cuda.batch_source import BatchSource
from caspar.backends.cuda.driver import ok
from caspar.backends.cuda.launch_tree import WARP
from caspar.backends.exchange import address_of
from caspar.backends.workspace import Workspace
from caspar.ir.program.language import Buffer
from caspar.ir.program.launches import Unit

if TYPE_CHECKING:
    from caspar.backends.cuda import Cuda

#: A member of up to the one number of bytes gets a thread, and a larger one gets a warp for each of the other.
THREAD_BYTES, WARP_BYTES, MOST_WARPS = 8 << 10, 256 << 10, 8
#: Threads in a block, where each has a member of its own.
LONE_THREADS = 64
#: Fewer registers let more members share a processor. The fewest are enough for kernels of up to SHORT statements.
FEWEST_REGISTERS, FEW_REGISTERS, SHORT = 64, 128, 1500


def threads_for(member_bytes: int) -> int:
    """By size alone, so that a member's result does not depend on how many others there are."""
    return 1 if member_bytes <= THREAD_BYTES else WARP * min(1 << (member_bytes // WARP_BYTES).bit_length(), MOST_WARPS)


def registers_for(units: Sequence[Unit]) -> int:
    short = all(len(kernel.statements) <= SHORT for unit in units for kernel in unit.kernels)
    return FEWEST_REGISTERS if short else FEW_REGISTERS


def source_for(units: Sequence[Unit], space: Workspace, ports: Ports) -> tuple[Arena, BatchSource]:
    """Mapped buffers take no room in the arena: members write them straight to their rows."""
    arena = Arena(space, replace(ports, outputs=tuple(x for x in ports.outputs if not x[0].mapped)), 16)
    lanes, warps = space.code.lanes, space.code.teams or 1
    return arena, BatchSource(units, arena, space.size, lanes * warps, LONE_THREADS if lanes == 1 else lanes * warps)


class OneKernel(Module):
    """It is built when a batch is bound, since sizes are constants in it."""

    code: StagedCode
    device: Cuda

    def bind(self, space: Workspace) -> Callable[[], None]:
        return lambda: None

    def bind_batch(self, space: Workspace, ports: Ports) -> Batch:
        return _Members(self.code.units, self.device, space, ports)


class _Members(Batch):
    def __init__(self, units: list[Unit], backend: Cuda, space: Workspace, ports: Ports) -> None:
        super().__init__(space, ports)
        self._backend, cu, memory = backend, backend.cu, space.memory
        self._arena, self._code = source_for(units, space, ports)
        alone = backend.lanes == 1
        module = backend.load_binary(self, backend.build(self._code.text, registers_for(units)))
        self._function = ok(cu.cuModuleGetFunction(module, b"members"))
        self._constants = ok(cu.cuModuleGetGlobal(module, b"batch")[:2])
        self._block, self._per_block = self._code.block, self._code.block if alone else 1
        self._each = 0 if alone else self._arena.bytes
        resident = ok(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, self._block, 0))
        affordable = int(memory.free() / 2) // max(self._each, 1)
        self._most_blocks = max(min(resident * backend.device.attributes["MultiProcessorCount"], affordable), 1)
        self._first, self._arenas = memory.zeros(self._arena.bytes, np.uint8), memory.zeros(0, np.uint8)
        # The host reaches these by a stream of their own. Reading mapped memory would hold up every member.
        self._next, self._aside = memory.zeros(1, np.int64), memory.xp.cuda.Stream(non_blocking=True)
        self._flags = {
            x: memory.zeros(1, x.dtype) for x in self._code.frame if x.mapped and x not in self._arena.starts
        }
        backend.finish()

    def _blocks(self, count: int) -> int:
        return min(-(-count // self._per_block), self._most_blocks)

    def bytes_for(self, count: int) -> int:
        return max(self._blocks(count) * self._each - len(self._arenas), 0)

    def run(self, count: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        backend, memory, blocks = self._backend, self.space.memory, self._blocks(count)
        cu, stream = backend.cu, backend.stream.ptr
        with memory.active():
            ok(cu.cuCtxSetCurrent(backend.context))
            if self.bytes_for(count):
                del self._arenas
                memory.trim()
                self._arenas = memory.xp.empty(blocks * self._each, np.uint8)
            self._arena.fill(self._first, self.space)
            self._next.fill(0)
            fields = np.array(self._fields(count, inputs, outputs), np.int64)
            ok(cu.cuMemcpyHtoDAsync(self._constants, fields.ctypes.data, fields.nbytes, stream))
            ok(cu.cuLaunchKernel(self._function, blocks, 1, 1, self._block, 1, 1, 0, stream, 0, 0))
            ok(cu.cuStreamSynchronize(stream))

    def _fields(self, count: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[int]:
        """The structure `batch` of the kernel's source."""
        ports, starts = self.ports, self._arena.starts
        left = dict(zip(dict(ports.outputs), outputs))
        direct = {buffer: left.pop(buffer) for buffer in list(left) if buffer.mapped}
        done = -1 if ports.done is None else starts[ports.done.state] + 8 * ports.done.slot
        fields = [*map(address_of, (self._first, self._arenas, self._next)), count, done, len(inputs), len(left)]
        for rows in direct.values():
            rows.fill(0)
        arrays = self.space.arrays | self._flags | direct
        for buffer in self._code.frame:
            fields += [address_of(arrays[buffer]), arrays[buffer].strides[0] if buffer in direct else 0]
        fields.append(0)
        for buffer, rows in [*zip(ports.inputs, inputs), *left.items()]:
            fields += [starts[buffer], rows.shape[1], rows.shape[1], address_of(rows)]
        return fields

    def begun(self) -> int:
        with self._backend.device:
            return int(self._next.get(self._aside)[0])

    def signal(self, flag: Buffer, value: float) -> None:
        with self._backend.device:
            self._flags[flag].set(np.array([value], flag.dtype), self._aside)
            self._aside.synchronize()
