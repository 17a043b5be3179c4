"""Gather, don't scatter: a term's rows are sorted once for each block they touch, and each block adds up its own.

Blocks with few rows get a lane each (`Sliced`). Blocks with many get teams, one for each chunk of rows (`Chunked`).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from caspar.arrays import gpu_of, on_host
from caspar.backends.memory import pieces
from caspar.compiler.structure.blocks import Blocks, BlockTerm, Slot
from caspar.execution.setup import SMALL, Binding, Setup, found_size, named_in
from caspar.ir.program.language import (
    Buffer,
    Local,
    across,
    current,
    lane_sum,
    parallel,
    serial,
    team_count,
    teams,
    when,
)
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F32, F64, INT, Node, Type, maximum, total
from caspar.ir.stages import row_count

#: The most chunks of one block, since a single team adds them up.
MOST_CHUNKS = 4096
#: Teams of this many lanes are a GPU's.
WIDE = 32
#: About as many teams as keep a large GPU busy.
ENOUGH_TEAMS = 8192
#: For each row sorted on a GPU, as measured: tables that stay are cut from the blocks that held the keys.
GAP_BYTES = 5


class Visit:
    """The rows of a term in the order of one slot's blocks, with a copy of all that they load by row."""

    def __init__(self, slot: Slot) -> None:
        self.slot, self.term = slot, slot.term
        self.others = {other: Buffer("block", INT, given=True) for other in self.term.slots if other is not slot}
        self.columns = [Buffer("column", F64, given=True) for _ in self.term.columns]


@dataclass(frozen=True, eq=False)
class VisitedRow:
    """One row of a visit, as the code of block `own` sees it."""

    visit: Visit
    own: Node
    at: Node

    def block(self, slot: Slot) -> Node:
        return self.own if slot is self.visit.slot else self.visit.others[slot][self.at]

    @cached_property
    def data(self) -> list[Node]:
        return [column[self.at] for column in self.visit.columns]


#: Given a block, loads what its rows share, and returns what one row adds to the block's sums.
Summand = Callable[[Node], Callable[[VisitedRow], Sequence[Node]]]
Finish = Callable[[Node, list[Node]], None]


class Layout(ABC):
    def __init__(self, family: Blocks, terms: Sequence[BlockTerm]) -> None:
        self.family, self.lanes = family, current().lanes
        self.visits = [Visit(slot) for term in terms for slot in term.slots if slot.family is family]

    @property
    def capacity(self) -> Node:
        """How many blocks may be loaded, idle lanes' included."""
        return self.family.count

    @abstractmethod
    def sum(
        self, types: Sequence[Type], summand: Summand, finish: Finish | None, visits: Sequence[Visit] | None = None
    ) -> None:
        """For each block, add up one number of each type over its rows, and pass the sums to `finish`."""

    @abstractmethod
    def arrange(self, bound: Binding, blocks: dict[Slot, Any]) -> dict[Visit, Any]:
        """Fill the layout's tables, given each row's block in each slot. Returns the row for each place of a visit."""

    def _sorted(self, visit: Visit, blocks: Mapping[Slot, Any], xp: Any) -> tuple[Any, Any]:
        """The rows by block, and within a block by their first other block; and how many each block has."""
        key = blocks[visit.slot].astype(np.int64)
        degree = xp.zeros(self.family.blocks, np.int32)
        xp.add.at(degree, blocks[visit.slot], np.int32(1))  # CuPy's bincount would take gigabytes for as many bins
        for other in list(visit.others)[:1]:
            key *= other.family.blocks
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


class Sliced(Layout):
    """The blocks are renumbered, most rows first, and a team takes a slice of them with their rows interleaved."""

    def __init__(self, family: Blocks, terms: Sequence[BlockTerm]) -> None:
        super().__init__(family, terms)
        self.first = {visit: Buffer("first", INT, given=True) for visit in self.visits}
        self.degree = {visit: Buffer("degree", INT, given=True) for visit in self.visits}

    @property
    def capacity(self) -> Node:
        return team_count(self.family.count) * self.lanes

    def sum(
        self, types: Sequence[Type], summand: Summand, finish: Finish | None, visits: Sequence[Visit] | None = None
    ) -> None:
        visits = self.visits if visits is None else visits
        rows = total(row_count(visit.term.loops) for visit in visits) + self.family.count
        with teams(team_count(self.family.count), rows) as (team, lane):
            own = team * self.lanes + lane
            sums = self.over_rows(own, types, summand(own), visits)
            if finish:
                with when(own < self.family.count):
                    finish(own, sums)

    def over_rows(
        self, own: Node, types: Sequence[Type], row: Callable[[VisitedRow], Sequence[Node]], visits: Sequence[Visit]
    ) -> list[Node]:
        """Sums over the rows of a block. `finish` may call this to go over them a second time."""
        team, lane, sums = own // self.lanes, own % self.lanes, [Local(type) for type in types]
        for visit in visits:
            first, degree = self.first[visit][team], self.degree[visit][own]
            with serial(0, self.first[visit][team + 1] - first) as k, when(k < degree):
                _accumulate(sums, row(VisitedRow(visit, own, (first + k) * self.lanes + lane)))
        return [x.node() for x in sums]

    def arrange(self, bound: Binding, blocks: dict[Slot, Any]) -> dict[Visit, Any]:
        xp, n, lanes = bound.data.xp, self.family.blocks, self.lanes
        groups = {visit: self._sorted(visit, blocks, xp) for visit in self.visits}
        # Blocks with the same first two neighbours go side by side, so that a team's gathers hit the same lines.
        main = max(self.visits, key=lambda visit: len(groups[visit][0]))
        key, (rows, degree) = -sum(degree.astype(np.int64) for _, degree in groups.values()), groups[main]
        for other in list(main.others)[: min(len(rows), 1)]:
            if other.family is not self.family and other.family.blocks**2 * len(rows) < 2**62:
                for k in (0, 1):
                    neighbour = blocks[other][rows[xp.minimum(_starts(degree, xp)[:-1] + k, len(rows) - 1)]]
                    key = key * other.family.blocks + neighbour
        order = _argsort(key, xp)
        number = xp.empty_like(order)
        number[order] = xp.arange(n, dtype=np.int32)
        bound.notes[self.family] = number
        tables = {}
        for visit in self.visits:
            rows, degree = groups.pop(visit)
            padded = xp.zeros(-(-n // lanes) * lanes, np.int32)
            padded[:n] = degree[order]
            first = _starts(padded.reshape(-1, lanes).max(axis=1), xp)
            # Row k of block b goes to lane b of trip k of its slice.
            base = (first[number // lanes] - _starts(degree, xp)[:-1]) * lanes + number % lanes
            table = tables[visit] = xp.zeros(int(first[-1]) * lanes, np.int32)
            for span in pieces(len(rows), xp):
                own = blocks[visit.slot].take(rows[span])
                table[base.take(own) + xp.arange(lanes * span.start, lanes * span.stop, lanes)] = rows[span]
            bound.space.put(self.first[visit], first)
            bound.space.put(self.degree[visit], padded)
        for visit in self.visits:
            blocks[visit.slot] = number.take(blocks[visit.slot])
        return tables


class Chunked(Layout):
    """A team adds up one chunk of one block's rows; then each block adds up its chunks, in float64."""

    def __init__(self, family: Blocks, terms: Sequence[BlockTerm], trips: tuple[int, int]) -> None:
        super().__init__(family, terms)
        self.trips = trips
        self.count = {visit: found_size() for visit in self.visits}
        self.owner, self.start, self.first = (
            {visit: Buffer(name, INT, given=True) for visit in self.visits} for name in ("owner", "start", "first")
        )
        self.partial = {(visit, type): Buffer("partial", type) for visit in self.visits for type in (F32, F64)}

    def sum(
        self, types: Sequence[Type], summand: Summand, finish: Finish | None, visits: Sequence[Visit] | None = None
    ) -> None:
        visits = self.visits if visits is None else visits
        groups = {type: [k for k, other in enumerate(types) if other == type] for type in types}
        for visit in visits:
            with teams(self.count[visit], row_count(visit.term.loops)) as (chunk, lane):
                own = self.owner[visit][chunk]
                row, sums = summand(own), [Local(type) for type in types]
                with across(lane, self.start[visit][chunk], self.start[visit][chunk + 1]) as at:
                    _accumulate(sums, row(VisitedRow(visit, own, at)))
                for type, group in groups.items():
                    parts = self.partial[visit, type]
                    parts.size = maximum(parts.size, self.count[visit] * len(group))
                    parts.set_lane_sums(chunk * len(group), [sums[k].node() for k in group])
        if finish is None:
            return

        def add_chunks(own: Node, each: Callable[[Node, Node], AbstractContextManager[Node]]) -> list[Local]:
            sums = [Local(F64) for _ in types]
            for visit in visits:
                with each(self.first[visit][own], self.first[visit][own + 1]) as chunk:
                    for type, group in groups.items():
                        loaded = [self.partial[visit, type][chunk * len(group) + k] for k in range(len(group))]
                        _accumulate([sums[k] for k in group], loaded)
            return sums

        if self.lanes < WIDE:
            with parallel(self.family.count) as own:
                finish(own, [x.node() for x in add_chunks(own, serial)])
        else:  # chunks are short and many, and one thread would wait for each in turn
            with teams(self.family.count, self.family.count) as (own, lane):
                totals = [lane_sum(x) for x in add_chunks(own, partial(across, lane))]
                with when(lane.eq(0)):
                    finish(own, totals)

    def arrange(self, bound: Binding, blocks: dict[Slot, Any]) -> dict[Visit, Any]:
        xp, tables = bound.data.xp, {}
        for visit in self.visits:
            tables[visit], degree = self._sorted(visit, blocks, xp)
            rows, degree = len(tables[visit]), on_host(degree)
            longest = self.lanes * int(np.clip(rows // (self.lanes * ENOUGH_TEAMS), *self.trips))
            chunks = np.minimum(-(-degree // longest), MOST_CHUNKS)
            first, owner = _starts(chunks, np), np.repeat(np.arange(len(degree)), chunks)
            trips = -(-degree[owner] // self.lanes)  # a block's chunks share its trips evenly
            within = (np.arange(len(owner)) - first[owner]) * trips // chunks[owner] * self.lanes
            bound.set_size(self.count[visit], len(owner))
            bound.space.put(self.owner[visit], owner)
            bound.space.put(self.first[visit], first)
            bound.space.put(self.start[visit], np.append(_starts(degree, np)[owner] + within, rows))
        return tables


def _accumulate(sums: Sequence[Local], values: Sequence[Node]) -> None:
    for x, value in zip(sums, values, strict=True):
        x.set(x + value)


def lay_out(layouts: Sequence[Layout], setup: Setup) -> None:
    """Have set-up sort the rows, and copy their indices and data into each visit's order."""
    visits = [visit for layout in layouts for visit in layout.visits]
    terms = list(dict.fromkeys(visit.term for visit in visits))
    changing = {term: named_in(term.columns) for term in terms}

    def in_order(bound: Binding, visit: Visit, roots: Sequence[Node], rows: Any, dtype: Any) -> list[Any]:
        results = [bound.data.xp.empty(len(rows), dtype) for _ in roots]
        for span in pieces(len(rows), bound.data.xp):
            some = rows[span].astype(np.int64)
            for result, values in zip(results, bound.data.at_rows(roots, visit.term.loops, some)):
                result[span] = values
        return results

    def sort(bound: Binding) -> None:
        counts = {term: bound.data.rows(term.loops) for term in terms}
        large = (rows := sum(counts[visit.term] for visit in visits)) > SMALL
        bound.space.memory.foresee_gaps(GAP_BYTES * rows * large)
        given_there = any(gpu_of(value) is not None for value in bound.data.values.values())
        xp = bound.data.xp = bound.space.memory.xp if large or given_there else np
        blocks = {}
        for visit in visits:
            every = xp.arange(counts[visit.term], dtype=np.int32)
            (blocks[visit.slot],) = in_order(bound, visit, [visit.slot.index], every, np.int32)
        bound.data.forget()
        for layout in sorted(layouts, key=lambda layout: isinstance(layout, Chunked)):  # renumbering comes first
            bound.notes |= layout.arrange(bound, blocks)
            bound.space.memory.trim()
        for visit in visits:
            for other, buffer in visit.others.items():
                bound.space.put(buffer, blocks[other].take(bound.notes[visit]))

    def copy_data(bound: Binding, visit: Visit) -> None:
        bound.space.memory.trim()
        rows = bound.notes[visit] if changing[visit.term] else bound.notes.pop(visit)
        for buffer, column in zip(visit.columns, in_order(bound, visit, visit.term.columns, rows, np.float64)):
            bound.space.put(buffer, column)

    for term in terms:
        setup.check_indices(walk.expand(term.original), term.loops)
    setup.step(sort, named_in(visit.slot.index for visit in visits), structural=True)
    for visit in visits:
        setup.step(partial(copy_data, visit=visit), changing[visit.term])
