"""A program once it is compiled: `Code` is data that can be stored, and a `Module` is that code loaded on a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from caspar.backends.batch import Batch, Ports
    from caspar.backends.device import Device
    from caspar.backends.workspace import Workspace
    from caspar.ir.program.language import Program


class Word(IntEnum):
    """What a table says of an argument of generated code, or of a node of its graph. C and C++ have the same list."""

    NUMBER, ADDRESS, FUNCTION, CALLEE, HANDLE, LAUNCH, ONCE, REPEAT = range(8)


class Code:
    """What the host must know of a program, with none of its statements. Each back end adds what it launches."""

    def __init__(self, program: Program) -> None:
        from caspar.ir.program.launches import kernels_of, routines_of  # which loading has no need of

        kernels = kernels_of(program)
        self.lanes, self.teams = program.lanes, program.teams
        self.buffers, self.state, self.timings = program.buffers, program.state, program.timings
        self.kernel_count, self.routines = len(kernels), routines_of(program)
        self.written = {x for kernel in kernels for x in kernel.written} | {x for r in self.routines for x in r.written}


class StagedCode(Code):
    """Code that keeps its statements, to interpret them or to build them later. It cannot be stored."""

    def __init__(self, program: Program) -> None:
        from caspar.ir.program.launches import units_of

        super().__init__(program)
        self.units = units_of(program)


class Module(ABC):
    def __init__(self, code: Code, device: Device) -> None:
        self.code, self.device = code, device

    @abstractmethod
    def bind(self, space: Workspace) -> Callable[[], None]:
        """A call that runs the program on the workspace's arrays, and returns when it has ended."""

    def bind_batch(self, space: Workspace, ports: Ports) -> Batch:
        """Members start as the workspace stands when they run, but for their inputs."""
        raise NotImplementedError

    def resources(self, kernel: int) -> tuple[int, int] | None:
        """On a GPU, a thread's registers and its bytes of local memory, which is where registers spill.

        Kernels are numbered through all units, in order.
        """
        return None
