"""What all the functions of one translation share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from caspar.interop.kernels.values import Unsupported, is_number, whole
from caspar.ir.program.language import Buffer, Local, barrier, local_array, when
from caspar.ir.scalar.node import DTYPES, F64, INT, Node, Type, const, is_number as is_constant, select

#: The most bytes of local arrays and tiles: for a thread, and for a block on a GPU.
LOCAL_BYTES, SHARED_BYTES = 1 << 18, 48 << 10


@dataclass
class Thread:
    #: What `tid` returns. A function of a model has none.
    index: Any
    #: What each attempt at the translation guesses: the kind of each `Cell`, and what is shared.
    guesses: dict[Any, Any]
    #: The lengths of the arrays' axes in the launch at hand.
    lengths: Mapping[Node, int] = field(default_factory=dict)
    #: Under `launch_tiled`: how many threads share an index, and which one this is.
    tiled: bool = False
    width: int = 1
    lane: Node = field(default_factory=lambda: const(0))
    loops: bool = False
    #: How many statements so far have written to an array.
    writes: int = 0
    #: The number of the thread's first error, from one on. That in a tile is apart, as it must not part the block.
    fault: Local = field(default_factory=lambda: Local(INT))
    tile_fault: Local = field(default_factory=lambda: Local(INT))
    errors: list[tuple[type[Exception], str, str, int]] = field(default_factory=list)
    #: How to read each constant from outside again, and what it was; and the lengths that have become constants.
    constants: list[tuple[Callable[[], Any], Any]] = field(default_factory=list)
    fixed_lengths: dict[Node, int] = field(default_factory=dict)
    #: The model's arrays that it reads, such as the tables of a volume.
    tables: dict[Any, Buffer] = field(default_factory=dict)
    log: Any = None
    #: For the index of each open loop, what it stays below.
    limits: dict[Node, Node] = field(default_factory=dict)
    calls: list[Any] = field(default_factory=list)
    #: The file and line that are being translated; and those of each loop, by its index or its flag.
    place: tuple[str, int] = ("", 0)
    places: dict[Any, tuple[str, int]] = field(default_factory=dict)
    #: By the flag of each loop that may end anywhere, the variable that says how it was left.
    modes: dict[Local, Local] = field(default_factory=dict)
    _made: Counter[Any] = field(default_factory=Counter)
    _bytes: Counter[bool] = field(default_factory=Counter)

    def fail(self, condition: Node, kind: type[Exception], text: str, in_tile: bool = False) -> None:
        if not is_constant(condition, 0):
            fault = self.tile_fault if in_tile else self.fault
            self.errors.append((kind, text, *self.place))
            fault.set(select(condition & (before := fault.node()).eq(0), len(self.errors), before))

    def refuse_in_model(self, what: str) -> None:
        if self.index is None:
            raise Unsupported(f"{what} has no derivative, so a function of a model cannot have it")

    def length(self, x: Any, what: str) -> int:
        """A whole number that must be known now. If it is the length of an array, the translation holds for that."""
        if is_number(x) and (node := whole(x, what)).op == "const":
            return node.value
        if not isinstance(x, Node) or x not in self.lengths:
            raise Unsupported(f"{what} must be a constant, or the length of an array")
        return self.fixed_lengths.setdefault(x, self.lengths[x])

    def key(self) -> Any:
        """A new one, which is the same in each attempt."""
        self._made[site := (*self.calls, self.place)] += 1
        return site, self._made[site]

    def array(self, type: Type, size: int, dtype: Any, shared: bool = False) -> Buffer:
        self._bytes[shared] += size * np.dtype(dtype).itemsize
        if self._bytes[shared] > (most := SHARED_BYTES if shared else LOCAL_BYTES):
            whose = "that a block's threads share" if shared else "and local arrays of a thread"
            raise Unsupported(f"The tiles {whose} may take {most:,} bytes in all. Make them smaller, or fewer")
        return local_array(type, max(size, 1), dtype, shared)

    def table(self, array: Any) -> Buffer:
        if array not in self.tables:
            self.tables[array] = Buffer("table", F64)
        return self.tables[array]

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around stores to an argument, so that the threads of a block all see the same before and after."""
        self.refuse_in_model("Writing to an argument")
        self.writes += 1
        if self.width > 1:
            barrier()
        yield
        if self.width > 1:
            barrier()

    @contextmanager
    def once(self) -> Iterator[None]:
        """The same, for what is done once for each index."""
        with self.writing(), when(self.lane.eq(0)):
            yield

    def from_first(self, value: Node) -> Node:
        """The value that the block's first thread has."""
        if self.width == 1:
            return value
        place = self.array(value.type, 1, DTYPES[value.type], shared=True)
        with self.once():
            place[0] = value
        return place[0]
