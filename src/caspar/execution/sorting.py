"""The steps that sort a term's rows by the blocks that they read. `compiler.codegen.layout` loops over the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from caspar.arrays import gpu_of, on_host
from caspar.backends.memory import pieces
from caspar.execution.binding import Binding
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Loop

#: Below this many numbers, sorting on the host is quicker than launching the kernels that would sort on a GPU.
SMALL = 1_000_000
#: The most chunks of one block, since a single team adds them up.
MOST_CHUNKS = 4096
#: About as many teams as keep a large GPU busy.
ENOUGH_TEAMS = 8192


@dataclass(eq=False)
class Gather:
    """Each row of the loops reads block `index` of a family, which is known by its count."""

    loops: Sequence[Loop]
    index: Node
    family: Node
    #: The term's other gathers, each with a buffer for its blocks in this one's order.
    others: dict[Gather, Buffer] = field(default_factory=dict)
    #: Whether a later step needs the order of its rows.
    kept: bool = False


#: An array for each gather.
ByGather = dict[Gather, Any]


class Groups(NamedTuple):
    """The rows by block, how many each block has, and where its rows start."""

    rows: Any
    degree: Any
    starts: Any


class Slices(NamedTuple):
    """Renumbers the blocks, most rows first, and interleaves the rows of each `lanes` of them (sliced ELLPACK)."""

    family: Node
    lanes: int
    #: The buffers for where each slice starts, and for how many rows each block has.
    tables: Mapping[Gather, tuple[Buffer, Buffer]]

    def arrange(self, bound: Binding, blocks: ByGather) -> ByGather:
        """Fill the tables, given each row's blocks. Returns the row for each place."""
        xp, n, lanes = bound.data.xp, bound.data.size(self.family), self.lanes
        groups = {gather: _by_block(bound, gather, blocks) for gather in self.tables}
        order = self._most_rows_first(bound, groups, blocks)
        number = xp.empty_like(order)
        number[order] = xp.arange(n, dtype=np.int32)
        bound.renumberings[self.family] = bound.space.memory.lasting(number)
        orders = {}
        for gather, buffers in self.tables.items():
            rows, degree, starts = groups.pop(gather)
            padded = xp.zeros(-(-n // lanes) * lanes, np.int32)
            padded[:n] = degree.take(order)
            longest = padded[::lanes] if len(self.tables) == 1 else padded.reshape(-1, lanes).max(axis=1)
            first = _starts(longest, xp)
            # Row k of block b goes to lane b of trip k of its slice.
            team = number // lanes
            base = (first.take(team) - starts[:-1] - team) * lanes + number
            table = orders[gather] = xp.zeros(int(first[-1]) * lanes, np.int32)
            for span in pieces(len(rows), xp):
                places = base.take(blocks[gather].take(rows[span]))
                places += xp.arange(lanes * span.start, lanes * span.stop, lanes)
                table[places] = rows[span]
            bound.space.put(buffers[0], first)
            bound.space.put(buffers[1], padded)
        for gather in self.tables:
            blocks[gather] = number.take(blocks[gather])
        return orders

    def _most_rows_first(self, bound: Binding, groups: Mapping[Gather, Groups], blocks: ByGather) -> Any:
        """Blocks with the same first two neighbours go side by side, so that a team's gathers hit the same lines."""
        xp, main = bound.data.xp, max(groups, key=lambda gather: len(groups[gather].rows))
        degree, (rows, _, starts) = reduce(add, (x.degree for x in groups.values())), groups[main]
        most = int(degree.max()) if len(degree) else 0
        key, limit = (most - degree).astype(np.int64), most + 1
        for other in list(main.others)[: min(len(rows), 1)]:
            if other.family is not self.family and (count := bound.data.size(other.family)) ** 2 * limit < 2**62:
                for k in (0, 1):
                    key *= count
                    key += blocks[other].take(rows.take(xp.minimum(starts[:-1] + k, len(rows) - 1)))
                limit *= count**2
        return stable_order(key, limit, xp)


class Chunks(NamedTuple):
    """Cuts each block's rows into chunks, over which a team makes a number of trips within `trips`."""

    lanes: int
    trips: tuple[int, int]
    #: The number of chunks; and the buffers for each one's block, each one's first row, and each block's first chunk.
    tables: Mapping[Gather, tuple[Node, Buffer, Buffer, Buffer]]

    def arrange(self, bound: Binding, blocks: ByGather) -> ByGather:
        orders = {}
        for gather, (count, owners, starts, firsts) in self.tables.items():
            groups = _by_block(bound, gather, blocks)
            orders[gather], rows, degree = groups.rows, len(groups.rows), on_host(groups.degree)
            longest = self.lanes * int(np.clip(rows // (self.lanes * ENOUGH_TEAMS), *self.trips))
            chunks = np.minimum(-(-degree // longest), MOST_CHUNKS)
            first, owner = _starts(chunks, np), np.repeat(np.arange(len(degree)), chunks)
            trips = -(-degree[owner] // self.lanes)  # a block's chunks share its trips evenly
            within = (np.arange(len(owner)) - first[owner]) * trips // chunks[owner] * self.lanes
            bound.set_size(count, len(owner))
            bound.space.put(owners, owner)
            bound.space.put(firsts, first)
            bound.space.put(starts, np.append(_starts(degree, np)[owner] + within, rows))
        return orders


class SortRows(NamedTuple):
    layouts: Sequence[Slices | Chunks]

    def __call__(self, bound: Binding) -> None:
        data, memory, gathers = bound.data, bound.space.memory, [x for layout in self.layouts for x in layout.tables]
        large = sum(data.rows(gather.loops) for gather in gathers) > SMALL
        data.xp = memory.xp if large or any(gpu_of(value) is not None for value in data.values.values()) else np
        blocks = {x: data.xp.ascontiguousarray(data.column(x.index, x.loops, np.int32), np.int32) for x in gathers}
        data.forget()
        for layout in sorted(self.layouts, key=lambda layout: isinstance(layout, Chunks)):  # renumbering comes first
            bound.row_orders |= {x: memory.lasting(rows) for x, rows in layout.arrange(bound, blocks).items()}
            memory.trim()
        for gather in gathers:
            for other, buffer in gather.others.items():
                bound.space.gather(buffer, blocks[other], bound.row_orders[gather])
        blocks.clear()
        memory.trim()


class CopyColumns(NamedTuple):
    """Copy what the rows load into the order of one gather. If parameters can change it, that order is `kept`."""

    gather: Gather
    columns: Sequence[Node]
    buffers: Sequence[Buffer]
    kept: bool

    def __call__(self, bound: Binding) -> None:
        orders = bound.row_orders
        rows = orders[self.gather] if self.kept or self.gather.kept else orders.pop(self.gather)
        for buffer, column in zip(self.buffers, self.columns):
            bound.space.gather(buffer, bound.data.column(column, self.gather.loops, np.float64), rows)


def _by_block(bound: Binding, gather: Gather, blocks: ByGather) -> Groups:
    """Within a block, the rows go by their first other block."""
    xp, key, limit = bound.data.xp, blocks[gather].astype(np.int64), bound.data.size(gather.family)
    if xp is np:
        degree = np.bincount(key, minlength=limit)
    else:  # there bincount would take gigabytes for as many bins
        xp.add.at(degree := xp.zeros(limit, np.int32), blocks[gather], np.int32(1))
    for other in list(gather.others)[:1]:
        key *= (count := bound.data.size(other.family))
        key += blocks[other]
        limit *= count
    return Groups(stable_order(key, limit, xp), degree, _starts(degree, xp))


def stable_order(key: Any, limit: int, xp: Any) -> Any:
    """`argsort`, for keys from 0 to below `limit`, which it overwrites. Where they fit, the places ride in the keys'
    low bits, since a plain sort is many times quicker."""
    bits, places = len(key).bit_length(), xp.arange(len(key), dtype=np.int32)
    if xp is np and (key[:-1] <= key[1:]).all():  # as files often have them
        return places
    if limit << bits > 2**63:
        return xp.argsort(key, kind="stable").astype(np.int32)
    key <<= bits
    key |= places
    key.sort()
    places[:] = key  # the low 32 bits
    places &= (1 << bits) - 1
    return places


def _starts(counts: Any, xp: Any) -> Any:
    starts = xp.zeros(len(counts) + 1, np.int64)
    xp.cumsum(counts, dtype=np.int64, out=starts[1:])
    return starts
