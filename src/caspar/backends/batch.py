"""One program run for many members. Each has its own copy of what the program writes, and shares the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from caspar.ir.program.language import Buffer, Var

if TYPE_CHECKING:
    from caspar.backends.workspace import Workspace


@dataclass(frozen=True)
class Ports:
    """What differs between members. All of these buffers hold float64."""

    inputs: tuple[Buffer, ...]
    #: Each with the number of its first entries that a member leaves behind.
    outputs: tuple[tuple[Buffer, int], ...]
    #: A member runs again and again until this is not zero. Without it, a member runs once.
    done: Var | None = None


class Arena:
    """A member's own buffers, end to end. A mapped one is only as long as what is kept of it."""

    def __init__(self, space: Workspace, ports: Ports, alignment: int) -> None:
        kept = dict(ports.outputs)
        own = {space.code.state, *ports.inputs, *kept} | space.code.written
        lengths = {x: kept.get(x, 0) if x.mapped else len(space.arrays[x]) for x in space.code.buffers if x in own}
        self.lengths = dict(sorted(lengths.items(), key=lambda item: item[1]))
        sizes = (-(-n * np.dtype(x.dtype).itemsize // alignment) * alignment for x, n in self.lengths.items())
        *starts, self.bytes = accumulate(sizes, initial=0)
        #: In bytes, the shortest buffer first.
        self.starts = dict(zip(self.lengths, starts))
        #: How many of the first bytes a member may change.
        self.own = self.bytes

    def views(self, raw: Any) -> dict[Buffer, Any]:
        """The buffers within an array of bytes."""
        return {x: raw[start:].view(x.dtype)[: self.lengths[x]] for x, start in self.starts.items()}

    def fill(self, raw: Any, space: Workspace) -> None:
        """Put in what every member starts with."""
        for buffer, view in self.views(raw).items():
            if not buffer.mapped:
                view[...] = space.arrays[buffer]


class Batch(ABC):
    def __init__(self, space: Workspace, ports: Ports) -> None:
        self.space, self.ports = space, ports

    @abstractmethod
    def run(self, count: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Each array belongs to a port, lies on the target, is contiguous, and has a row for each member."""

    def bytes_for(self, count: int) -> int:
        """How much more memory it will take to run so many members, beside their inputs and outputs."""
        return 0

    @abstractmethod
    def begun(self) -> int:
        """From another thread: about how many members of the running call have been taken up."""

    def signal(self, flag: Buffer, value: float) -> None:
        """From any thread: set a mapped buffer of one entry, which the members only read."""
        self.space.arrays[flag][0] = value
