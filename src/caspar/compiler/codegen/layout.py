"""Gather, don't scatter: a term's rows are sorted once for each block they touch, and each block adds up its own.

Blocks with few rows get a lane each (`Sliced`). Blocks with many get teams, one for each chunk of rows (`Chunked`).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from caspar.compiler.structure.blocks import Blocks, BlockTerm, Slot
from caspar.execution.setup import Setup, found_size, named_in
from caspar.execution.sorting import Chunks, CopyColumns, Gather, Slices, SortRows
from caspar.ir.program.language import (
    Buffer,
    Local,
    across,
    add_each,
    current,
    lane_sum,
    parallel,
    serial,
    team_count,
    teams,
    when,
)
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F32, F64, INT, Node, Type, cast, maximum, minimum, total
from caspar.ir.stages import Input, row_count

#: Teams of this many lanes are a GPU's.
WIDE = 32


class Visit:
    """The rows of a term in the order of one slot's blocks, with a copy of all that they load by row."""

    def __init__(self, slot: Slot) -> None:
        self.slot, self.term = slot, slot.term
        self.gather = Gather(slot.term.loops, slot.index, slot.family.count)
        self.others = {other: Buffer("block", INT, given=True) for other in self.term.slots if other is not slot}
        self.columns = [Buffer("column", _exact_type(x), given=True) for x in self.term.columns]


def _exact_type(column: Node) -> Type:
    """Data that came in float32 lose nothing by staying so."""
    given = column.value.array if column.op == "read" and isinstance(column.value, Input) else None
    return F32 if getattr(given, "narrow", False) else F64


@dataclass(frozen=True, eq=False)
class VisitedRow:
    """One row of a visit, as the code of block `own` sees it."""

    visit: Visit
    own: Node
    at: Node
    #: The row's other blocks, if they have been loaded ahead.
    others: Mapping[Slot, Node] | None = None

    def block(self, slot: Slot) -> Node:
        if slot is self.visit.slot:
            return self.own
        return self.others[slot] if self.others else self.visit.others[slot][self.at]

    @cached_property
    def data(self) -> list[Node]:
        return [cast(column[self.at], F64) for column in self.visit.columns]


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
    def tables(self) -> Slices | Chunks:
        """How set-up is to fill the layout's tables."""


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
                add_each(sums, row(VisitedRow(visit, own, (first + k) * self.lanes + lane)))
        return [x.node() for x in sums]

    def tables(self) -> Slices:
        return Slices(self.family.count, self.lanes, {x.gather: (self.first[x], self.degree[x]) for x in self.visits})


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
                with self._rows_of(visit, own, chunk, lane) as place:
                    add_each(sums, row(place))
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
                        add_each([sums[k] for k in group], loaded)
            return sums

        if self.lanes < WIDE:
            with parallel(self.family.count) as own:
                finish(own, [x.node() for x in add_chunks(own, serial)])
        else:  # chunks are short and many, and one thread would wait for each in turn
            with teams(self.family.count, self.family.count) as (own, lane):
                totals = [lane_sum(x) for x in add_chunks(own, partial(across, lane))]
                with when(lane.eq(0)):
                    finish(own, totals)

    @contextmanager
    def _rows_of(self, visit: Visit, own: Node, chunk: Node, lane: Node) -> Iterator[VisitedRow]:
        """A GPU loads the indices a trip ahead. Otherwise it would wait for them, and then again for their blocks."""
        start, stop = self.start[visit][chunk], self.start[visit][chunk + 1]
        tables = visit.others if self.lanes >= WIDE else {}
        ahead = {slot: Local(INT, table[minimum(start + lane, stop - 1)]) for slot, table in tables.items()}
        with across(lane, start, stop) as at:
            others = {slot: x.node() for slot, x in ahead.items()}
            for slot, x in ahead.items():
                x.set(tables[slot][minimum(at + self.lanes, stop - 1)])
            yield VisitedRow(visit, own, at, others)

    def tables(self) -> Chunks:
        tables = {x.gather: (self.count[x], self.owner[x], self.start[x], self.first[x]) for x in self.visits}
        return Chunks(self.lanes, self.trips, tables)


def lay_out(layouts: Sequence[Layout], setup: Setup) -> None:
    """Have set-up sort the rows, and copy their indices and data into each visit's order."""
    visits = {visit.slot: visit for layout in layouts for visit in layout.visits}
    for term in dict.fromkeys(slot.term for slot in visits):
        setup.check_indices(walk.expand(term.original), term.loops)
    setup.step(SortRows([x.tables() for x in layouts]), named_in(slot.index for slot in visits), structural=True)
    for visit in visits.values():
        visit.gather.others = {visits[slot].gather: buffer for slot, buffer in visit.others.items()}
        needs = named_in(visit.term.columns)
        setup.step(CopyColumns(visit.gather, visit.term.columns, visit.columns, kept=bool(needs)), needs)
