"""A batch on a CPU: threads share out the members, and run them on arenas of their own, alone or abreast."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.backends.batch import Arena, Batch, Ports
from caspar.backends.cpu import toolchain
from caspar.backends.workspace import Workspace
from caspar.backends.writer import header
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import INT
from caspar.threads import in_background

if TYPE_CHECKING:
    from caspar.backends.cpu import Cpu

#: A thread takes up to MOST_AT_ONCE members at a time, so that threads do not write to one cache line, but comes back
#: for more at least TURNS times, so that all end together.
MOST_AT_ONCE, TURNS = 16, 64


def is_interleaved(buffer: Buffer, written: Container[Buffer]) -> bool:
    """Whether members abreast each have a copy. So their code does not depend on which parameters vary."""
    return buffer in written or not (buffer.mapped or (buffer.given and buffer.type == INT))


class InterleavedArena(Arena):
    """For members abreast, with all entries in float64. What they only read follows their `own` bytes."""

    def __init__(self, space: Workspace, ports: Ports) -> None:
        own, code = Arena(space, ports, 8).lengths, space.code
        read = {x: len(space.arrays[x]) for x in code.buffers if x not in own and is_interleaved(x, code.written)}
        self.lengths, self.own = own | read, 8 * sum(own.values())
        *starts, self.bytes = accumulate((8 * n for n in self.lengths.values()), initial=0)
        self.starts = dict(zip(self.lengths, starts))

    def views(self, raw: Any) -> dict[Buffer, Any]:
        """Within the arena of one member, or of several."""
        lanes = len(raw) // self.bytes
        return {x: raw[at * lanes :].view(float)[: self.lengths[x] * lanes] for x, at in self.starts.items()}


class ThreadedBatch(Batch):
    def __init__(
        self,
        space: Workspace,
        ports: Ports,
        program: Any,
        frame: Callable[[Mapping[Buffer, np.ndarray]], np.ndarray],
        device: Cpu,
    ) -> None:
        super().__init__(space, ports)
        self._program, self._frame, self._threads, self._lanes = program, frame, device.threads, device.abreast
        self._arena = InterleavedArena(space, ports) if self._lanes > 1 else Arena(space, ports, 64)
        self._library = toolchain.load(toolchain.build(device.compiler, header("cpu", "batch.h")))
        self._library.run_members.argtypes = [ctypes.c_void_p] * 3
        self._first, self._next = space.memory.zeros(self._arena.bytes, np.uint8), space.memory.zeros(1, np.int64)
        self._workers: list[tuple[np.ndarray, np.ndarray]] = []

    def _threads_for(self, count: int) -> int:
        return min(self._threads, -(-count // self._lanes))

    def run(self, count: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        space, arena, ports, lanes, threads = self.space, self._arena, self.ports, self._lanes, self._threads_for(count)
        while len(self._workers) < threads:
            raw = space.memory.zeros(arena.bytes * lanes, np.uint8)
            self._workers.append((raw, self._frame(space.arrays | arena.views(raw))))
        arena.fill(self._first, space)
        self._next[0] = 0
        done = -1 if ports.done is None else arena.starts[ports.done.state] // 8 + ports.done.slot
        grab = min(count // (threads * TURNS) + 1, MOST_AT_ONCE)
        fields = [ctypes.cast(self._program, ctypes.c_void_p).value, self._first.ctypes.data]
        fields += [arena.bytes // 8, arena.own // 8, done, count, grab, self._threads // threads, lanes]
        fields += [len(inputs), len(outputs), self._next.ctypes.data]
        for buffer, rows in zip([*ports.inputs, *dict(ports.outputs)], [*inputs, *outputs]):
            fields += [arena.starts[buffer] // 8, rows.shape[1], rows.ctypes.data]
        batch = np.array(fields, np.int64)

        def work(raw: np.ndarray, frame: np.ndarray) -> None:
            self._library.run_members(batch.ctypes.data, frame.ctypes.data, raw.ctypes.data)

        with ExitStack() as others:
            for worker in self._workers[1:threads]:
                others.enter_context(in_background(partial(work, *worker)))
            work(*self._workers[0])

    def bytes_for(self, count: int) -> int:
        return max(self._threads_for(count) - len(self._workers), 0) * self._arena.bytes * self._lanes

    def begun(self) -> int:
        return int(self._next[0])
