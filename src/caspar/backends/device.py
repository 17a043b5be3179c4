"""What every back end offers: its capabilities, memory, and the compiling and loading of programs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from caspar.backends.memory import Memory
from caspar.errors import CompileError
from caspar.ir.program.language import Buffer, Program

if TYPE_CHECKING:
    from caspar.backends.code import Code, Module
    from caspar.ir.scalar.node import Node


class Device(ABC):
    #: The target's name, which is also that of its folder.
    name: str
    #: The lanes of a team; and how many teams a program has, if not all of the device's.
    lanes: int
    teams: int | None = None
    #: The threads that share a program's work on a CPU. An export cannot know, and plans for so many.
    threads = 16
    #: The least and the most trips that a team should make over one piece of a long sum.
    trips: tuple[int, int] = (64, 64)
    #: Whether the members of a batch should pause after each step, so that those in lockstep can be replaced.
    stepwise = False
    #: Whether a program may ask for teams of any multiple of 32 lanes, with arrays that a team shares.
    wide_teams = False
    #: Whether a team may wait for another that runs in the same launch.
    waits = False
    #: Whether a call to a procedure costs next to nothing.
    cheap_calls = False
    #: Whether it has a library for large matrices. A program within one kernel cannot call that.
    blas = False
    #: The only methods that it runs, if it does not run all.
    methods: tuple[str, ...] | None = None
    #: The number of the GPU, if it is one whose arrays other libraries can share.
    gpu: int | None = None
    #: The unit in which it hands out memory, in bytes.
    grain = 1
    #: The device that factorises sparse matrices for it, if another does.
    host: Device | None = None

    def __init__(self, memory_limit: int | None = None) -> None:
        self.memory_limit = memory_limit

    @classmethod
    def from_options(cls, card: int | str, options: Mapping[str, Any]) -> Device:
        """From the user's `device` and `options`."""
        return cls(options.get("memory_limit"))

    @classmethod
    def available(cls, card: int | str = 0) -> bool:
        return True

    @classmethod
    def cards(cls) -> list[tuple[str, int]]:
        """The name and the bytes of memory of each GPU."""
        return []

    @classmethod
    def claim(cls, card: int | str) -> int | str:
        """The GPU for this thread, where workers share a machine."""
        return card

    @classmethod
    def describe(cls) -> dict[str, str]:
        """What is found on this machine, or missing, for `caspar info`."""
        return {}

    def admit(self, method: str) -> None:
        """Raise if it does not run this method."""
        if self.methods and method not in self.methods:
            raise CompileError(
                f'target="{self.name}" runs only method="{self.methods[0]}", and this problem takes "{method}". '
                "Use another target"
            )

    def memory(self) -> Memory:
        """A new pool, for one workspace."""
        return Memory(self.memory_limit)

    def program(self) -> Program:
        """An empty one, with this device's capabilities."""
        program = Program(self.lanes, self.teams)
        program.cheap_calls, program.blas = self.cheap_calls, self.blas and not self.teams
        program.waits = self.waits and not self.teams
        return program

    @abstractmethod
    def source(self, program: Program) -> str:
        """The text that `compile` builds."""

    @abstractmethod
    def compile(self, program: Program) -> Code: ...

    def compiling(self, program: Program) -> AbstractContextManager[Callable[[], Code]]:
        """Around the staging of a program, on which a back end may start early. It yields the call that compiles."""
        return nullcontext(partial(self.compile, program))

    @abstractmethod
    def load(self, code: Any) -> Module:
        """Make ready what `compile` returned. It raises `LookupError` if a binary has since gone from the cache."""

    def fingerprint(self) -> list[str] | None:
        """All about the device that can change a program or its binaries. None if its `Code` cannot be stored."""
        return None

    def built_by(self) -> list[str]:
        """The compiler, if stored code can run without it. It is then no part of the fingerprint."""
        return []

    def for_batches(self, member_bytes: int, small: bool) -> Device:
        """The device for a program that each member of a batch runs, in about so much memory of its own.

        A `small` member, with its data, is too small to make good use of a SIMD register by itself.
        """
        return self

    def unattended(self) -> Device:
        """The device for a program that runs with no Python beside it."""
        return self

    def tables(self, code: Any, places: Mapping[Buffer, int], size: Callable[[Node], int], end: int) -> dict[str, Any]:
        """By name, the bytes and arrays by which C++ loads some code. Its buffers lie in one block, before `end`."""
        raise NotImplementedError

    def check(self) -> None:  # noqa: B027
        """Raise if this process cannot run on the device."""

    def await_caller(self) -> None:  # noqa: B027
        """Have what follows wait for the work that the caller has queued on the device."""

    def finish(self) -> None:  # noqa: B027
        """Wait for the work that has been queued on the device."""
