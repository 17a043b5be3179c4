"""Where the unknowns lie in a program's buffers. `place` loads a start, and `fetch` reads the last accepted point.

`read` is `Memory.read` or `Memory.copy`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from caspar.arrays import on_host
from caspar.backends.exchange import placed_on
from caspar.backends.memory import pieces
from caspar.copies import gathered, whole_rows
from caspar.execution.binding import Binding
from caspar.execution.packing import FlatArrays, FlatLayout, split
from caspar.ir.program.language import Buffer
from caspar.ir.program.records import Field
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Stored
from caspar.threads import on_all_cores


class EndToEnd:
    """Some symbols end to end."""

    def __init__(self, buffer: Buffer, symbols: Sequence[Stored]) -> None:
        self.buffer, self.symbols = buffer, symbols
        ends = [0, *accumulate(math.prod(x.shape) for x in symbols)]
        self.spans = [(x, slice(start, stop), x.shape) for x, start, stop in zip(symbols, ends, ends[1:])]

    def place(self, bound: Binding, start: Mapping[Any, Any]) -> None:
        array, write = bound.space.arrays[self.buffer], bound.space.memory.write
        for x, span, _ in self.spans:
            write(array[span], start[x].reshape(-1))

    def fetch(self, bound: Binding, read: Callable[..., Any]) -> dict[Any, Any]:
        flat, values = read(bound.space.arrays[self.buffer]), {}
        for x, span, shape in self.spans:
            values[x] = flat[span].reshape(shape)
        return values


class Leading(NamedTuple):
    """Some symbols end to end, at the start of a buffer with room for more. The binding's data has their shapes."""

    buffer: Buffer
    symbols: Sequence[Stored]

    def place(self, bound: Binding, start: Mapping[Any, Any]) -> None:
        array, end = bound.space.arrays[self.buffer], 0
        for x in self.symbols:
            bound.space.memory.write(array[end : (end := end + start[x].size)], start[x].reshape(-1))

    def fetch(self, bound: Binding, read: Callable[..., Any]) -> dict[Any, Any]:
        array, end, values = bound.space.arrays[self.buffer], 0, {}
        for x in self.symbols:
            like = bound.data.values[x]
            values[x] = read(array[end : (end := end + like.size)]).reshape(like.shape)
        return values


class Strip(NamedTuple):
    """Of some symbols end to end, the entries from `start` to `stop`. Each block of a family has `width` of them."""

    symbols: Sequence[Any]
    start: int
    stop: int
    width: int


def blocks_in(strips: Sequence[Strip], arrays: Mapping[Any, Any]) -> Any:
    """A row for each block, given an array for each symbol."""
    tables = []
    for symbols, start, stop, width in strips:
        parts = [arrays[x].reshape(-1) for x in symbols]
        flat = np.concatenate([*map(on_host, parts)]) if parts[1:] else parts[0]
        tables.append(flat[start:stop].reshape((stop - start) // width, -1))
    return np.hstack([*map(on_host, tables)]) if tables[1:] else tables[0]


class InRecords(NamedTuple):
    """The blocks of a family, each in one field of a record. Set-up may have renumbered them."""

    field: Field
    strips: Sequence[Strip]
    family: Node

    @property
    def buffer(self) -> Buffer:
        return self.field.buffer

    @property
    def symbols(self) -> Sequence[Stored]:
        return list(dict.fromkeys(x for strip in self.strips for x in strip.symbols))

    def columns(self, records: Any) -> Any:
        """Those of the field, in an array of records."""
        return records.reshape(-1, self.field.stride)[:, self.field.offset : self.field.offset + self.field.width]

    def place(self, bound: Binding, start: Mapping[Any, Any]) -> None:
        memory, stored = bound.space.memory, bound.space.arrays[self.buffer]
        xp, rows, blocks = memory.xp, bound.renumberings.get(self.family), blocks_in(self.strips, start)
        if bound.data.xp is np and isinstance(blocks, np.ndarray):  # set-up is the host's, so this is too
            table = stored if memory.place == "host" else np.zeros(len(stored))
            to, given = self.columns(table), whole_rows(np.ascontiguousarray(blocks, float))

            def scatter(span: slice) -> None:
                whole_rows(to)[span if rows is None else rows[span]] = given[span]

            on_all_cores(scatter, len(given), given.nbytes)
            return None if table is stored else memory.write(stored, table)
        for span in pieces(len(blocks), xp):
            self.columns(stored)[span if rows is None else xp.asarray(rows[span])] = placed_on(xp, blocks[span])

    def blocks(self, bound: Binding, read: Callable[..., Any]) -> Any:
        stored, rows = bound.space.arrays[self.buffer], bound.renumberings.get(self.family)
        if rows is not None and bound.data.xp is bound.space.memory.xp:
            return read(self.columns(stored), rows)
        blocks = self.columns(read(stored))
        if rows is None:
            return blocks[: bound.data.size(self.family)]
        return gathered(blocks, rows) if isinstance(blocks, np.ndarray) else blocks[rows]


def _assembled(families: Sequence[InRecords], bound: Binding, read: Callable[..., Any]) -> dict[Any, Any]:
    """The symbols whose entries are shared out among some families."""
    parts: dict[tuple[Stored, ...], dict[int, Any]] = {}
    for family in families:
        blocks, end = family.blocks(bound, read), 0
        for symbols, start, _, width in family.strips:
            parts.setdefault(tuple(symbols), {})[start] = blocks[:, end : (end := end + width)].reshape(-1)
    point: dict[Any, Any] = {}
    for symbols, own in parts.items():
        point |= split(np.concatenate([own[k] for k in sorted(own)]) if len(own) > 1 else own[0], symbols)
    return point


class Placements(list[EndToEnd | Leading | InRecords]):
    """Of all unknowns. Symbols that nothing reads may be in none."""

    def place(self, bound: Binding, start: Mapping[Any, Any]) -> None:
        for part in self:
            part.place(bound, start)

    def fetch(self, bound: Binding, read: Callable[..., Any]) -> dict[Any, Any]:
        point = _assembled([part for part in self if isinstance(part, InRecords)], bound, read)
        for part in self:
            point |= {} if isinstance(part, InRecords) else part.fetch(bound, read)
        return point


class Adjoin(NamedTuple):
    """A step of set-up. What one solve hands to the next gets two arrays, one for the point and one for the memory."""

    placements: Placements
    memory: Mapping[str, Buffer]

    def __call__(self, bound: Binding) -> None:
        space, parts = bound.space, [part for part in self.placements if isinstance(part, EndToEnd)]
        if len(parts) == len(self.placements):
            block, starts = space.adjoin([part.buffer for part in parts])
            places = [start + span.start for part, start in zip(parts, starts) for _, span, _ in part.spans]
            shapes = {x: x.shape for part in parts for x in part.symbols}
            bound.point = FlatArrays(block, FlatLayout(shapes, [*places, starts[-1]]))
        block, starts = space.adjoin(list(self.memory.values()))
        bound.memory = FlatArrays(
            block, FlatLayout({name: space.arrays[x].shape for name, x in self.memory.items()}, starts)
        )
