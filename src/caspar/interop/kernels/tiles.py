"""Tiles: arrays that belong to a block of threads, each of which keeps some of the entries.

Arithmetic is lazy within a statement, so that it makes one loop. A tile whose entries are read by other threads than
their own also has a copy in shared memory. Where a block is one thread, as on a CPU, a tile is a plain local array.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.values import Unsupported, is_sequence, number, pick, whole
from caspar.interop.kernels.vectors import broadcast, entries_of
from caspar.ir.program.language import serial, sharing, tentatively, when
from caspar.ir.scalar.integers import flatten, unflatten
from caspar.ir.scalar.node import DTYPES, TRUE, Node, Type, const, leaf, select

Shape = tuple[int, ...]
Index = tuple[Node, ...]
#: An entry from its index; and from its place among the thread's own, if the thread that asks is its keeper.
Entry = Callable[[Index, Node | None], Node]
#: So many threads side by side read whole lines of memory.
SIDE_BY_SIDE = 16
#: A thread's columns come in runs of up to so many, which it reads from shared memory at once.
RUN = 4


@dataclass(frozen=True)
class TileKind:
    shape: Shape
    type: Type


class Layout:
    """The threads form a grid that repeats over the tile, whose last axis gives the columns and the others the rows."""

    def __init__(self, thread: Thread, shape: Shape) -> None:
        self.shape, rows, columns, width = shape, math.prod(shape[:-1]), shape[-1], thread.width

        def share(across: int) -> tuple[int, int]:
            return -(-rows // (width // across)), -(-columns // across)

        # The least padding; then long lines; then a square share, which has the most products for each load.
        across = min(
            (n for n in range(1, width + 1) if not width % n),
            key=lambda n: (math.prod(share(n)), -min(n, SIDE_BY_SIDE), sum(share(n)), -n),
        )
        self.rows, self.columns = share(across)
        self._steps, self._ends = (width // across, across), (rows, columns)
        self._first = thread.lane // across, thread.lane % across

    def line(self, axis: int, k: Node) -> tuple[Node, Node]:
        """The number of the thread's row or column k, and whether the tile has it."""
        count, run = ((self.rows, 1), (self.columns, math.gcd(self.columns, RUN)))[axis]
        line = (self._first[axis] + k // run * self._steps[axis]) * run + k % run if self._steps[axis] > 1 else k
        return line, TRUE if count * self._steps[axis] == self._ends[axis] else line < self._ends[axis]

    @contextmanager
    def own(self) -> Iterator[tuple[Index, Node]]:
        """A loop over the thread's entries. It yields each one's index and place."""
        with serial(0, self.rows) as i, serial(0, self.columns) as j:
            (row, has_row), (column, has_column) = self.line(0, i), self.line(1, j)
            with when(has_row & has_column):
                yield (*unflatten(row, self.shape[:-1]), column), i * self.columns + j


class Tile:
    def __init__(self, thread: Thread, shape: Shape, entry: Entry) -> None:
        self.thread, self.shape, self.entry = thread, shape, entry

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.thread, self.shape)

    @cached_property
    def kind(self) -> TileKind:
        with tentatively():
            unknown = leaf(const(0).type)
            return TileKind(self.shape, self.entry((unknown,) * len(self.shape), unknown).type)

    def kept(self) -> Tile:
        """As a value that no later statement changes."""
        stored = Stored(self.thread, self.kind, self.thread.key(), is_variable=False)
        stored.set(self)
        return stored

    def transposed(self) -> Tile:
        return Tile(self.thread, self.shape[::-1], lambda index, _: self.entry(index[::-1], None))

    def subscript(self, key: tuple[Any, ...], known: Callable[[Node, Node], bool]) -> Any:
        """By whole numbers, constant slices and None. `known(index, length)` says whether one is surely in range."""
        if (given := sum(x is not None for x in key)) > len(self.shape) or any(x is ... for x in key):
            raise Unsupported(f"This index does not fit a tile of shape {self.shape}")
        shape, lengths, axes = list[int](), iter(self.shape), list[Any]()
        for item in (*key, *[slice(None)] * (len(self.shape) - given)):
            if item is None:
                shape.append(1)
            elif isinstance(item, slice):
                axes.append((len(shape), chosen := range(next(lengths))[item]))
                shape.append(len(chosen))
            else:
                axes.append(self._checked(whole(item, "An index"), next(lengths), known))
        if not all(shape):
            raise Unsupported("A tile cannot be empty")

        def entry(index: Index, _: Node | None) -> Node:
            return self.entry(
                tuple(x if isinstance(x, Node) else x[1].start + x[1].step * index[x[0]] for x in axes), None
            )

        return Tile(self.thread, tuple(shape), entry) if shape else entry((), None)

    def _checked(self, index: Node, length: int, known: Callable[[Node, Node], bool]) -> Node:
        if known(index, const(length)):
            return index
        index = select(index < 0, index + length, index)
        inside = (index >= 0) & (index < length)
        self.thread.fail(~inside, IndexError, f"An index is out of range for a tile of shape {self.shape}")
        return select(inside, index, 0)


class Stored(Tile):
    """Whether it needs a shared copy is a guess, which is put right for the next attempt."""

    def __init__(self, thread: Thread, kind: TileKind, key: Any, is_variable: bool = True) -> None:
        super().__init__(thread, kind.shape, self._load)
        self.kind, self._key, self._is_variable, dtype = kind, ("shared", key), is_variable, DTYPES[kind.type]
        self.own = thread.array(kind.type, self.layout.rows * self.layout.columns, dtype)
        shared = self._key in thread.guesses
        self._shared = thread.array(kind.type, math.prod(kind.shape), dtype, shared=True) if shared else None

    def _load(self, index: Index, place: Node | None) -> Node:
        if place is not None:
            return self.own[place]
        if self.thread.width > 1:
            self.thread.guesses[self._key] = True
        return (self._shared or self.own)[flatten(index, self.shape) if self._shared or self.thread.width == 1 else 0]

    def kept(self) -> Tile:
        return super().kept() if self._is_variable else self

    def set(self, value: Tile | Node) -> None:
        if value is not self:
            with self.layout.own() as (index, place):
                self.own[place] = value.entry(index, place) if isinstance(value, Tile) else value
            self.publish()

    def publish(self) -> None:
        """After its own entries have been written."""
        if self._shared:
            with sharing(), self.layout.own() as (index, place):
                self._shared[flatten(index, self.shape)] = self.own[place]


def as_tile(thread: Thread, x: Any) -> Any:
    """A vector as a tile. A tile or a number stays."""
    if isinstance(x, Tile) or not (entries := entries_of(thread, x)).ndim:
        return x
    return Tile(
        thread, entries.shape, lambda index, _: number(pick(flatten(index, entries.shape), tuple(entries.flat)))
    )


def entrywise(thread: Thread, function: Callable[..., Any], *args: Any) -> Tile:
    operands = [as_tile(thread, x) for x in args]
    shape = broadcast(*(x.shape for x in operands if isinstance(x, Tile)))

    def entry(index: Index, place: Node | None) -> Node:
        def of(x: Any) -> Any:
            if not isinstance(x, Tile):
                return x
            own = tuple(const(0) if n == 1 else i for n, i in zip(x.shape, index[len(shape) - len(x.shape) :]))
            return x.entry(own, place if x.shape == shape else None)

        return number(function(*map(of, operands)))

    return Tile(thread, shape, entry)


def kept(x: Any) -> Any:
    return x.kept() if isinstance(x, Tile) else type(x)(map(kept, x)) if is_sequence(x) else x
