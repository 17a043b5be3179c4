"""What every back end offers: its capabilities, memory, and the compiling and loading of programs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from caspar.arrays import Memory

if TYPE_CHECKING:
    from caspar.backends.code import Code, Module
    from caspar.ir.program.language import Program


class Device(ABC):
    #: The target's name, which is also that of its folder.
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
    #: The device that factorises sparse matrices for it, if another does.
    host: Device | None = None

    def __init__(self, memory_limit: int | None = None) -> None:
        self.memory_limit = memory_limit

    def memory(self) -> Memory:
        """A new pool, for one workspace."""
        return Memory(self.memory_limit)

    @abstractmethod
    def source(self, program: Program) -> str:
        """The text that `compile` builds."""

    @abstractmethod
    def compile(self, program: Program) -> Code: ...

    @abstractmethod
    def load(self, code: Any) -> Module:
        """Make ready what `compile` returned. It raises `LookupError` if a binary has since gone from the cache."""

    def fingerprint(self) -> list[str] | None:
        """All about the device that can change a program or its binaries. None if its `Code` cannot be stored."""
        return None

    def for_batches(self, member_bytes: int, count: int) -> Device:
        """The device for a program that each of `count` members runs, in about so much memory of its own."""
        return self

    def check(self) -> None:  # noqa: B027
        """Raise if this process cannot run on the device."""

    def await_caller(self) -> None:  # noqa: B027
        """Have what follows wait for the work that the caller has queued on the device."""

    def finish(self) -> None:  # noqa: B027
        """Wait for the work that has been queued on the device."""
