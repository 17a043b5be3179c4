"""What every back end offers, and the workspace in which one of its programs runs."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from caspar.arrays import Memory
from caspar.backends.batch import Batch, Ports
from caspar.ir.program.language import Buffer, Program, Var
from caspar.ir.program.launches import Kernel, Unit
from caspar.ir.scalar.node import Node

T = TypeVar("T")


class Backend(ABC):
    name: str
    #: The lanes of a team; and how many teams a program has, if not all of the device's.
    lanes: int
    teams: int | None = None
    #: The least and the most trips that a team should make over one piece of a long sum.
    trips: tuple[int, int] = (64, 64)
    #: Whether the members of a batch should pause after each step, so that those in lockstep can be replaced.
    stepwise = False
    #: The number of the GPU, if it is one.
    gpu: int | None = None
    #: The back end that factorises sparse matrices for it, if another does.
    host: Backend | None = None

    def __init__(self, memory_limit: int | None = None) -> None:
        self.memory_limit = memory_limit

    def memory(self) -> Memory:
        return Memory(self.memory_limit)

    def check(self) -> None:  # noqa: B027
        """Raise if this process cannot run on the back end."""

    def await_caller(self) -> None:  # noqa: B027
        """Have what follows wait for the work that the caller has queued on the device."""

    def finish(self) -> None:  # noqa: B027
        """Wait for the work that this back end has queued on the device."""

    @abstractmethod
    def compile(self, program: Program) -> Executable: ...

    def for_batches(self, member_bytes: int, count: int) -> Backend:
        """The back end for a program that each of `count` members runs, in about so much memory of its own."""
        return self


def build_all(build: Callable[[str], T], sources: Sequence[str]) -> list[T]:
    """Compile the units of a program side by side, the longest first."""
    with ThreadPoolExecutor(min(len(sources), os.cpu_count() or 1)) as pool:
        futures = {text: pool.submit(build, text) for text in sorted(set(sources), key=len, reverse=True)}
    return [futures[text].result() for text in sources]


class Executable(ABC):
    units: list[Unit]
    source = ""

    @abstractmethod
    def bind(self, space: Workspace) -> Callable[[], None]:
        """A call that runs the program on the workspace's arrays, and returns when it has ended."""

    def resources(self, kernel: Kernel) -> tuple[int, int] | None:
        """On a GPU, a thread's registers and its bytes of local memory, which is where registers spill."""
        return None

    def bind_batch(self, space: Workspace, ports: Ports) -> Batch:
        """Members start as the workspace stands when they run, but for their inputs."""
        raise NotImplementedError


@contextmanager
def _serving(serve: Callable[[], None]) -> Iterator[None]:
    def work() -> None:
        while not done.is_set():
            serve()
            os.sched_yield()

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(work)
        try:
            yield
        finally:
            done.set()
    served.result()


class Workspace:
    """The arrays of one program. `size` gives the value of a node that is made of sizes."""

    def __init__(self, program: Program, memory: Memory, size: Callable[[Node], int]) -> None:
        self.program, self.memory, self.size = program, memory, cache(size)
        self.arrays: dict[Buffer, Any] = {}
        self._state = np.zeros(program.state.size.value)
        #: How often `run` has launched the program, and how long it has waited for it.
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

    def fill(self, buffer: Buffer, parts: Sequence[Any]) -> None:
        """Copy some arrays into a buffer, one after another."""
        if buffer not in self.arrays:
            self.arrays[buffer] = self.memory.zeros(sum(part.size for part in parts), buffer.dtype)
        array, start = self.arrays[buffer], 0
        for part in parts:
            self.memory.write(array[start : (start := start + part.size)], part.reshape(-1))

    def get(self, buffer: Buffer) -> np.ndarray:
        return self.memory.read(self.arrays[buffer])

    def copy(self, buffer: Buffer) -> Any:
        return self.memory.copy(self.arrays[buffer])

    def variables(self) -> np.ndarray:
        """The host's copy, by slot."""
        return self._state

    def __getitem__(self, variable: Var) -> float:
        return float(self._state[variable.slot])

    def __setitem__(self, variable: Var, value: float) -> None:
        self._state[variable.slot] = value

    def link(self, executable: Executable) -> None:
        """Allocate what has not been filled, and tie the program to the arrays."""
        self.allocate()
        self._run = executable.bind(self)

    def allocate(self) -> None:
        self.memory.trim()
        sizes = {buffer: self.size(buffer.size) for buffer in self.program.buffers if buffer not in self.arrays}
        self.memory.expect(sum(n * np.dtype(x.dtype).itemsize for x, n in sizes.items() if not x.mapped))
        self.arrays |= {x: self.memory.mapped(sizes.pop(x), x.dtype) for x in list(sizes) if x.mapped}
        self.arrays |= zip(sizes, self.memory.all_zeros([(size, x.dtype) for x, size in sizes.items()]))

    def release(self) -> None:
        """Give back all memory now. The workspace cannot run again."""
        self.arrays.clear()
        self._run = None
        self.memory.trim()

    def store_variables(self) -> None:
        self.memory.write(self.arrays[self.program.state], self._state)

    def run(self) -> None:
        assert self._run is not None
        with self.memory.active():
            self.store_variables()
            if timings := self.program.timings:
                self.arrays[timings][:1] = 0
            began = perf_counter()
            with _serving(self.server) if self.server else nullcontext():
                self._run()
            self.runs, self.seconds = self.runs + 1, self.seconds + perf_counter() - began
            self._state = self.get(self.program.state)

    def run_from(self, variables: np.ndarray) -> np.ndarray:
        """`run` with nothing but the essentials, for memory on the host. Returns the variables."""
        state = self.arrays[self.program.state]
        state[...] = variables
        self._run()  # type: ignore[misc]
        self._state = state.copy()
        return self._state
