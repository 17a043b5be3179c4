"""A batch on a CPU: threads share out the members, and run the code of a single solve on arenas of their own."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from caspar.backends.batch import Arena, Batch, Ports
from caspar.backends.cpu import toolchain
from caspar.backends.workspace import Workspace
from caspar.backends.writer import header
from caspar.ir.program.language import Buffer

#: A thread takes up to MOST_AT_ONCE members at a time, so that threads do not write to one cache line, but comes back
#: for more at least TURNS times, so that all end together.
MOST_AT_ONCE, TURNS = 16, 64


class ThreadedBatch(Batch):
    def __init__(
        self,
        space: Workspace,
        ports: Ports,
        program: Any,
        frame: Callable[[Mapping[Buffer, np.ndarray]], np.ndarray],
        compiler: list[str],
        threads: int,
    ) -> None:
        super().__init__(space, ports)
        arena = Arena(space, ports, 64)
        self._arena, self._program, self._frame, self._threads = arena, program, frame, threads
        self._library = toolchain.load(toolchain.build(compiler, header("cpu", "batch.h")))
        self._library.run_members.argtypes = [ctypes.c_void_p] * 3
        self._first, self._next = space.memory.zeros(arena.bytes, np.uint8), space.memory.zeros(1, np.int64)
        self._workers: list[tuple[np.ndarray, np.ndarray]] = []

    def run(self, count: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        space, arena, ports, threads = self.space, self._arena, self.ports, min(self._threads, count)
        while len(self._workers) < threads:
            raw = space.memory.zeros(arena.bytes, np.uint8)
            self._workers.append((raw, self._frame(space.arrays | arena.views(raw))))
        arena.fill(self._first, space)
        self._next[0] = 0
        done = -1 if ports.done is None else arena.starts[ports.done.state] + 8 * ports.done.slot
        grab = min(count // (threads * TURNS) + 1, MOST_AT_ONCE)
        fields = [ctypes.cast(self._program, ctypes.c_void_p).value, self._first.ctypes.data, arena.bytes, done, count]
        fields += [grab, self._threads // threads, len(inputs), len(outputs), self._next.ctypes.data]
        for buffer, rows in zip([*ports.inputs, *dict(ports.outputs)], [*inputs, *outputs]):
            fields += [arena.starts[buffer], 8 * rows.shape[1], rows.ctypes.data]
        batch = np.array(fields, np.int64)

        def work(raw: np.ndarray, frame: np.ndarray) -> None:
            self._library.run_members(batch.ctypes.data, frame.ctypes.data, raw.ctypes.data)

        with ThreadPoolExecutor(threads) as pool:
            for worker in self._workers[1:threads]:
                pool.submit(work, *worker)
            work(*self._workers[0])

    def bytes_for(self, count: int) -> int:
        return max(min(self._threads, count) - len(self._workers), 0) * self._arena.bytes

    def begun(self) -> int:
        return int(self._next[0])
