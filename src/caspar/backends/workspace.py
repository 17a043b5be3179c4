"""The arrays on which a program runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from itertools import accumulate
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar import system
from caspar.arrays import MARGIN
from caspar.threads import in_background

if TYPE_CHECKING:
    from caspar.backends.code import Code, Module
    from caspar.backends.memory import Memory
    from caspar.ir.program.language import Buffer, Var
    from caspar.ir.scalar.node import Node


def _serve_during(run: Callable[[], None], serve: Callable[[], None]) -> None:
    def work() -> None:
        while not done.is_set():
            serve()
            system.yield_thread()

    done = threading.Event()
    with in_background(work, cancel=done.set):
        run()
        done.set()


class Workspace:
    """The arrays of one program. `size` gives the value of a node that is made of sizes."""

    def __init__(self, code: Code, memory: Memory, size: Callable[[Node], int]) -> None:
        self.code, self.memory, self.size = code, memory, size
        self.arrays: dict[Buffer, Any] = {}
        #: The program's variables by slot, or on a GPU the host's copy of them. `slots` is quicker for one at a time.
        self.state = np.zeros(code.state.size.value)
        self.slots: Any = self.state.data
        #: For a profile: how often `run` has launched the program, and how long it has waited for it.
        self.runs, self.seconds = 0, 0.0
        #: Called again and again while the program runs, if it has requests for the host.
        self.server: Callable[[], None] | None = None
        self._run: Callable[[], None] | None = None

    def put(self, buffer: Buffer, values: Any) -> None:
        """Fill a buffer. Its address never changes."""
        if buffer in self.arrays:
            self.memory.write(self.arrays[buffer], values.reshape(-1))
        else:
            self.arrays[buffer] = self.memory.adopt(values.reshape(-1), buffer.dtype)

    def gather(self, buffer: Buffer, values: Any, rows: Any) -> None:
        """`put` the values of some rows."""
        if buffer not in self.arrays:
            self.arrays[buffer] = self.memory.zeros(len(rows), buffer.dtype)
        if len(rows):
            self.memory.gather(self.arrays[buffer], values, rows)

    def fill(self, buffer: Buffer, parts: Sequence[Any]) -> list[Any]:
        """Copy some arrays into a buffer, one after another. Returns the view that holds each."""
        if buffer not in self.arrays:
            self.arrays[buffer] = self.memory.zeros(sum(part.size for part in parts), buffer.dtype)
        views, start = [], 0
        for part in parts:
            views.append(self.arrays[buffer][start : (start := start + part.size)])
            self.memory.write(views[-1], part.reshape(-1))
        return views

    def adjoin(self, buffers: Sequence[Buffer]) -> tuple[Any, list[int]]:
        """Allocate buffers of float64 as aligned parts of one array. Returns it, with where each starts and its end."""
        sizes = [self.size(buffer.size) for buffer in buffers]
        starts = list(accumulate((size + -size % (MARGIN // 8) for size in sizes), initial=0))
        self.memory.expect(8 * starts[-1])
        block = self.memory.zeros(starts[-1], np.float64)
        self.arrays |= {x: block[start : start + size] for x, start, size in zip(buffers, starts, sizes)}
        return block, starts

    def get(self, buffer: Buffer) -> np.ndarray:
        return self.memory.read(self.arrays[buffer])

    def copy(self, buffer: Buffer) -> Any:
        return self.memory.copy(self.arrays[buffer])

    def __getitem__(self, variable: Var) -> float:
        return self.slots[variable.slot]

    def __setitem__(self, variable: Var, value: float) -> None:
        self.slots[variable.slot] = value

    def link(self, module: Module) -> None:
        """Allocate what has not been filled, and tie the program to the arrays."""
        self.allocate()
        self._run = module.bind(self)
        if isinstance(state := self.arrays[self.code.state], np.ndarray):
            self.state, self.slots = state, state.data

    def allocate(self) -> None:
        self.memory.trim()
        sizes = {buffer: self.size(buffer.size) for buffer in self.code.buffers if buffer not in self.arrays}
        self.memory.expect(sum(n * np.dtype(x.dtype).itemsize for x, n in sizes.items() if not x.mapped))
        self.arrays |= {x: self.memory.mapped(sizes.pop(x), x.dtype) for x in list(sizes) if x.mapped}
        self.arrays |= zip(sizes, self.memory.all_zeros([(size, x.dtype) for x, size in sizes.items()]))

    def release(self) -> None:
        """Give back all memory now. The workspace cannot run again."""
        self.arrays.clear()
        self._run = None
        self.memory.release()

    def store_variables(self) -> None:
        self.memory.write(self.arrays[self.code.state], self.state)

    def run(self) -> None:
        assert self._run is not None
        memory, state = self.memory, self.arrays[self.code.state]
        if state is self.state and not (self.code.timings or self.server):  # nothing to copy, to time or to serve
            return self._run()
        with memory.active():
            if state is not self.state:
                memory.write(state, self.state)
            if timings := self.code.timings:
                self.arrays[timings][:1] = 0
            began = perf_counter()
            if self.server:
                _serve_during(self._run, self.server)
            else:
                self._run()
            self.runs, self.seconds = self.runs + 1, self.seconds + perf_counter() - began
            if state is not self.state:
                self.state[...] = memory.read(state)
