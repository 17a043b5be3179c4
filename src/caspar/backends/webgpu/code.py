"""A program as shaders and a flat list of dispatches. WebGPU has no loops or branches between dispatches.

So the program counter is in the device's memory. Dispatches come in *blocks*: some parallel loops, and then the uniform
code that sets the counter. A dispatch does nothing unless the counter is at its block. The host can therefore submit
the path that it expects, many iterations ahead, and a wrong guess costs only time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from caspar.backends.code import Code
from caspar.ir.program.language import Buffer

if TYPE_CHECKING:
    from caspar.ir.program.language import Program
    from caspar.ir.scalar.node import Node

#: The threads of a workgroup, unless it is one team; and the most threads in a dispatch, which then stride.
GROUP, MOST_THREADS = 128, 1 << 18
#: The bytes of local arrays that every adapter gives a thread. More go to buffers, of up to so many bytes together.
PRIVATE_BYTES, SPILLED_BYTES = 1 << 13, 1 << 25
#: So many trips of an inner loop are submitted at a time.
TRIPS = 13


class Shader(NamedTuple):
    """Its text lacks the prelude, and the functions through which it reaches its buffers: see `layout`."""

    text: str
    #: Each buffer, with which of "load", "store", "load4", "store4" and "swap" it uses.
    buffers: dict[Buffer, set[str]]
    sizes: list[Node]
    #: The items of the loop that it runs or adds up, if there is one, and how many of them a workgroup takes.
    items: Node | None
    items_in_group: int
    threads: int
    #: Whether it has a workgroup for those items. Otherwise one workgroup does.
    parallel: bool
    most_threads: int


class Block(NamedTuple):
    shaders: list[int]
    #: The block that follows if the last shader signals, and if it does not. The one after the last is the end.
    taken: int
    passed: int
    #: Whether it goes back to the start of a loop that is in no other.
    outermost: bool = False


class Control(NamedTuple):
    """What the host and the shaders share beside the program's own buffers."""

    counter: Buffer
    #: The host's time at the latest read-back; and whether a driver has cut a thread's loops short.
    clock: Buffer
    fault: Buffer
    #: What each workgroup has added up.
    partial: Buffer


class ShaderCode(Code):
    def __init__(self, program: Program, control: Control, shaders: list[Shader], blocks: list[Block]) -> None:
        super().__init__(program)
        self.control, self.shaders, self.blocks = control, shaders, blocks
        self.written |= {control.counter, control.fault, control.partial}


def expected_path(blocks: Sequence[Block], at: int, reached: Collection[int]) -> Iterator[int]:
    """The blocks that may run from one on. A branch or a loop is left out until the program has `reached` it."""
    trips = dict[int, int]()
    while at < len(blocks):
        yield at
        block = blocks[at]
        if block.taken > at:
            at = block.taken if block.taken in reached else block.passed
        else:
            trips[at] = (trips.get(at, 0) + 1) % TRIPS
            at = block.taken if block.outermost or trips[at] else block.passed
