"""A term's rows in an incremental program. Each is an element of the factor, and keeps its cost and its Jacobian."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import combinations
from operator import or_
from typing import Any, NamedTuple

from caspar.compiler.codegen.rows import Rows, rows_at
from caspar.compiler.structure.blocks import Blocks, BlockTerm, LinearisedRow
from caspar.execution.setup import found_size, named_in
from caspar.execution.steps import CheckIndex
from caspar.ir.program.language import Buffer, Local, Var, current, lane_sum, parallel, serial, teams, when
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F64, FALSE, INT, ZERO, Node, cast, dot, finite, minimum, select
from caspar.ir.stages import row_count
from caspar.linalg.sparse.incremental import fields
from caspar.linalg.sparse.incremental.forest import ElementShape
from caspar.solvers.least_squares.incremental.blocks import KeptBlocks, KeptColumns
from caspar.solvers.least_squares.incremental.layout import TermLayout
from caspar.solvers.least_squares.incremental.sources import Sources, is_in_range
from caspar.solvers.least_squares.systems.system import RowParts, RowSample


class Offsets(NamedTuple):
    """Where a term's elements start, their slots, and their numbers."""

    element: Node
    slot: Node
    numbers: Node


class Sums(NamedTuple):
    """Over the rows. In `limited`, each one's cost has an upper limit."""

    cost: Var
    magnitude: Var
    limited: Var


class KeptRows:
    def __init__(
        self,
        term: BlockTerm,
        start: Offsets,
        blocks: Mapping[Blocks, KeptBlocks],
        sources: Sources,
        columns: KeptColumns,
    ) -> None:
        self.term, self._start, self._sources, self._columns = term, start, sources, columns
        self._blocks = [blocks[slot.family] for slot in term.slots]
        self.shape = ElementShape(term.residual_count, tuple(slot.family.dof for slot in term.slots))
        self.capacity, self.count = found_size(), sources.count(row_count(term.loops))
        #: Whether a row's data or blocks are other than when it was evaluated; its cost; and its magnitude.
        self._stale, self._cost, self._magnitude = (
            Buffer(name, F64, self.capacity) for name in ("stale", "cost", "magnitude")
        )
        self._indices = walk.expand([slot.index for slot in term.slots])
        self._checked = [x for x in walk.nodes(walk.expand(term.original)) if x.op == "checked"]
        unknowns = {x for slot in term.slots for x in (*slot.values, *slot.directions)}
        self._reading = walk.substitute(term.template, dict(zip(term.data, term.columns)))
        self._moving = walk.dependents(walk.nodes(self._reading), unknowns.__contains__)
        term.template = sources.with_counts(term.template)

    @property
    def end(self) -> Offsets:
        each = 1, len(self.shape.dofs), self.shape.numbers
        return Offsets(*(start + n * self.capacity for start, n in zip(self._start, each)))

    def layout(self) -> TermLayout:
        loops = self.term.loops
        checks = [CheckIndex(x, [loop for loop in loops if loop.index in walk.nodes([x])]) for x in self._checked]
        return TermLayout(self.shape, row_count(loops), self.capacity, named_in(self.term.original), checks)

    def _counters(self, row: Node) -> Rows:
        counters = rows_at(self.term.loops, row) if self.term.loops else {}
        return dict(zip(counters, self._sources.with_counts([*counters.values()])))

    def _slot(self, row: Node, k: int) -> Node:
        return self._start.slot + row * len(self._blocks) + k

    def intake(self, wanted: Buffer, rewired: Var, fault: Var) -> None:
        """Find each row's vertices, check its indices, and note whether it is new."""
        sources = self._sources
        with parallel(self.capacity, 1) as row:
            vertices = [Local(INT, -1) for _ in self._blocks]
            with when(row < self.count):
                roots = [
                    sources.has_changed(self._reading, self._moving),
                    *self._indices,
                    *map(is_in_range, self._checked),
                ]
                changed, *found = sources.at(roots, self._counters(row), safe=True)
                for k, (vertex, blocks, index) in enumerate(zip(vertices, self._blocks, found)):
                    vertex.set(blocks.vertex(index))
                    changed |= ~wanted[self._slot(row, k)].eq(vertex)
                with when(reduce(or_, (~x for x in found[len(vertices) :]), FALSE)):
                    fault.raise_to(1)
                with when(changed):
                    self._stale[row] = 1.0
                    self._columns.moves.add(1)
            for k, vertex in enumerate(vertices):
                with when(~wanted[self._slot(row, k)].eq(vertex)):
                    wanted[self._slot(row, k)] = vertex
                    rewired.raise_to(1)

    @contextmanager
    def _in_teams(self, wanted: Buffer, busy: Var) -> Iterator[tuple[Node, Node, list[Node]]]:
        """Yields a lane's own row; the row that it reads, which spare lanes repeat; and that one's vertices."""
        width = current().lanes
        with teams(self.capacity // width, self.capacity, busy) as (team, lane), when(team * width < self.count):
            row = minimum(own := team * width + lane, self.count - 1)
            yield own, row, [wanted[self._slot(row, k)] for k in range(len(self._blocks))]

    def _evaluate(self, row: Node, trial: bool) -> LinearisedRow:
        found = self._sources.at([*self._indices, *self.term.columns], self._counters(row))
        points = zip(self.term.slots, self._blocks, found)
        values = {slot: blocks.entries(blocks.trial if trial else blocks.x, i) for slot, blocks, i in points}
        loader: Any = self._sources
        return LinearisedRow(self.term, values, [cast(x, F64) for x in found[len(self._blocks) :]], F64, loader)

    def _any_moved(self, vertices: Sequence[Node]) -> Node:
        return reduce(or_, (self._columns.moved[vertex] > 0 for vertex in vertices))

    def linearize(self, wanted: Buffer, busy: Var, sums: Sums, most: Var) -> None:
        """A team evaluates all its rows if one is due. The others get the same bits again."""
        factor = self._columns.factor
        with self._in_teams(wanted, busy) as (own, row, vertices):
            due = (own < self.count) & ((self._stale[own] > 0) | self._any_moved(vertices))
            with when(lane_sum(cast(due, F64)) > 0):
                evaluated = self._evaluate(row, trial=False)
                self._cost[own], self._magnitude[own], self._stale[own] = evaluated.cost, evaluated.magnitude, 0.0
                numbers, first = (
                    self._numbers(evaluated, vertices),
                    self._start.numbers // 4 + own * (self.shape.numbers // 4),
                )
                for k in range(0, len(numbers), 4):
                    factor.numbers.set_quad(first + k // 4, numbers[k : k + 4])
                with when(due):
                    factor.outdate(factor.tables.elements[fields.ELEMENT * (self._start.element + own) + fields.HOME])
                    for vertex in vertices:
                        self._columns.summed[vertex] = 0
            with when(own < self.count):
                sums.cost.add(self._cost[own])
                sums.magnitude.add(self._magnitude[own])
                sums.limited.add(minimum(self._cost[own], most))

    def _numbers(self, evaluated: LinearisedRow, vertices: Sequence[Node]) -> list[Node]:
        """As `ElementShape` lists them. Where two slots have one vertex, the first gets the slopes of both."""
        parts = [evaluated.jacobian(slot) for slot in self.term.slots]
        for a, b in combinations(range(len(parts)), 2):
            apart = (self._indices[a] - self._indices[b]).op == "const"
            if self._blocks[a] is self._blocks[b] and not apart:
                same = vertices[a].eq(vertices[b])
                parts[a] = [[select(same, x + y, x) for x, y in zip(*pair)] for pair in zip(parts[a], parts[b])]
                parts[b] = [[select(same, 0.0, y) for y in own] for own in parts[b]]
        rows = [[*(x for part in parts for x in part[k]), r] for k, r in enumerate(evaluated.residuals)]
        columns = list(zip(*rows))
        rows += [[dot(x, columns[-1]) for x in columns], [dot(x, x) for x in columns], evaluated.data_sizes()]
        numbers = [x for own in rows for x in own]
        return numbers + [ZERO] * (self.shape.numbers - len(numbers))

    def add_trial_cost(self, wanted: Buffer, busy: Var, total: Var) -> None:
        with self._in_teams(wanted, busy) as (own, row, vertices):
            cost, moved = Local(F64, self._cost[own]), self._any_moved(vertices)
            with when(lane_sum(cast(moved, F64)) > 0):
                cost.set(select(moved, self._evaluate(row, trial=True).cost, cost))
            with when(own < self.count):
                total.add(cost)

    def sum_over_rows(self, wanted: Buffer, parts: RowParts, levels: Sequence[Var], sums: Sequence[Var]) -> None:
        (height, dofs), width, factor = self.shape, self.shape.width, self._columns.factor
        with parallel(self.capacity) as row, when(row < self.count), serial(0, height) as k:
            first, length = self._start.numbers + row * self.shape.numbers, Local(F64)
            for slot, dof in enumerate(dofs):
                with serial(0, dof) as j:
                    column = wanted[self._slot(row, slot)] + j
                    d, slope = factor.metric[column], factor.numbers[first + k * width + sum(dofs[:slot]) + j]
                    length.set(length + select(finite(d), slope * irregular(column) / d**0.5, 0.0))
            residual, data = (factor.numbers[first + at] for at in (k * width + width - 1, (height + 2) * width + k))
            for total, part in zip(sums, parts(RowSample(residual, abs(length), data), [x.node() for x in levels])):
                total.add(part)
