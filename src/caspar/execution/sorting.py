"""The steps that sort a term's rows by the blocks that they read. `compiler.codegen.layout` loops over the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
#: For each row sorted on a GPU, as measured: tables that stay are cut from the blocks that held the keys.
GAP_BYTES = 5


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
        # Blocks with the same first two neighbours go side by side, so that a team's gathers hit the same lines.
        main = max(groups, key=lambda gather: len(groups[gather][0]))
        key, (rows, degree) = -sum(degree.astype(np.int64) for _, degree in groups.values()), groups[main]
        for other in list(main.others)[: min(len(rows), 1)]:
            if other.family is not self.family and (count := bound.data.size(other.family)) ** 2 * len(rows) < 2**62:
                for k in (0, 1):
                    neighbour = blocks[other][rows[xp.minimum(_starts(degree, xp)[:-1] + k, len(rows) - 1)]]
                    key = key * count + neighbour
        order = _argsort(key, xp)
        number = bound.renumberings[self.family] = xp.empty_like(order)
        number[order] = xp.arange(n, dtype=np.int32)
        orders = {}
        for gather, buffers in self.tables.items():
            rows, degree = groups.pop(gather)
            padded = xp.zeros(-(-n // lanes) * lanes, np.int32)
            padded[:n] = degree[order]
            first = _starts(padded.reshape(-1, lanes).max(axis=1), xp)
            # Row k of block b goes to lane b of trip k of its slice.
            base = (first[number // lanes] - _starts(degree, xp)[:-1]) * lanes + number % lanes
            table = orders[gather] = xp.zeros(int(first[-1]) * lanes, np.int32)
            for span in pieces(len(rows), xp):
                own = blocks[gather].take(rows[span])
                table[base.take(own) + xp.arange(lanes * span.start, lanes * span.stop, lanes)] = rows[span]
            bound.space.put(buffers[0], first)
            bound.space.put(buffers[1], padded)
        for gather in self.tables:
            blocks[gather] = number.take(blocks[gather])
        return orders


class Chunks(NamedTuple):
    """Cuts each block's rows into chunks, over which a team makes a number of trips within `trips`."""

    lanes: int
    trips: tuple[int, int]
    #: The number of chunks; and the buffers for each one's block, each one's first row, and each block's first chunk.
    tables: Mapping[Gather, tuple[Node, Buffer, Buffer, Buffer]]

    def arrange(self, bound: Binding, blocks: ByGather) -> ByGather:
        orders = {}
        for gather, (count, owners, starts, firsts) in self.tables.items():
            orders[gather], degree = _by_block(bound, gather, blocks)
            rows, degree = len(orders[gather]), on_host(degree)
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
        counts = {gather: bound.data.rows(gather.loops) for layout in self.layouts for gather in layout.tables}
        large = (rows := sum(counts.values())) > SMALL
        bound.space.memory.foresee_gaps(GAP_BYTES * rows * large)
        given_there = any(gpu_of(value) is not None for value in bound.data.values.values())
        xp = bound.data.xp = bound.space.memory.xp if large or given_there else np
        blocks = {}
        for gather, count in counts.items():
            (blocks[gather],) = _at_rows(
                bound, [gather.index], gather.loops, xp.arange(count, dtype=np.int32), np.int32
            )
        bound.data.forget()
        for layout in sorted(self.layouts, key=lambda layout: isinstance(layout, Chunks)):  # renumbering comes first
            bound.row_orders |= layout.arrange(bound, blocks)
            bound.space.memory.trim()
        for gather in counts:
            for other, buffer in gather.others.items():
                bound.space.put(buffer, blocks[other].take(bound.row_orders[gather]))


class CopyColumns(NamedTuple):
    """Copy what the rows load into the order of one gather. If parameters can change it, that order is `kept`."""

    gather: Gather
    columns: Sequence[Node]
    buffers: Sequence[Buffer]
    kept: bool

    def __call__(self, bound: Binding) -> None:
        bound.space.memory.trim()
        orders = bound.row_orders
        rows = orders[self.gather] if self.kept or self.gather.kept else orders.pop(self.gather)
        for buffer, column in zip(self.buffers, _at_rows(bound, self.columns, self.gather.loops, rows, np.float64)):
            bound.space.put(buffer, column)


def _at_rows(bound: Binding, roots: Sequence[Node], loops: Sequence[Loop], rows: Any, dtype: Any) -> list[Any]:
    """`Data.at_rows`, in pieces that keep the temporaries small."""
    results = [bound.data.xp.empty(len(rows), dtype) for _ in roots]
    for span in pieces(len(rows), bound.data.xp):
        for result, values in zip(results, bound.data.at_rows(roots, loops, rows[span].astype(np.int64))):
            result[span] = values
    return results


def _by_block(bound: Binding, gather: Gather, blocks: ByGather) -> tuple[Any, Any]:
    """The rows by block, and within a block by their first other block; and how many each block has."""
    xp, key = bound.data.xp, blocks[gather].astype(np.int64)
    degree = xp.zeros(bound.data.size(gather.family), np.int32)
    xp.add.at(degree, blocks[gather], np.int32(1))  # on a GPU, bincount would take gigabytes for as many bins
    for other in list(gather.others)[:1]:
        key *= bound.data.size(other.family)
        key += blocks[other]
    return _argsort(key, xp), degree


def _argsort(key: Any, xp: Any) -> Any:
    """Stable. Where they fit, the places ride in the keys' low bits, since a plain sort is many times quicker."""
    bits = len(key).bit_length()
    if not len(key) or max(-int(key.min()), int(key.max())).bit_length() + bits > 62:
        return xp.argsort(key, kind="stable").astype(np.int32)
    key <<= bits
    key |= xp.arange(len(key), dtype=np.int32)
    key.sort()
    key &= (1 << bits) - 1
    return key.astype(np.int32)


def _starts(counts: Any, xp: Any) -> Any:
    return xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(counts)])
