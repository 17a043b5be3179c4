"""The numerical factorisation, a panel at a time: assemble it, update it, and eliminate its pivots."""

from __future__ import annotations

from collections.abc import Callable

from caspar.ir.program.language import Local, barrier, serial, when
from caspar.ir.scalar.node import F64, INT, Node, maximum, minimum, select
from caspar.linalg.sparse.block import Block
from caspar.linalg.sparse.fronts import PANEL, band_offset
from caspar.linalg.sparse.panel import Panel
from caspar.linalg.sparse.tables import Jobs, Tables
from caspar.linalg.sparse.team import each_job, in_registers, is_simd, rows_of, scattered

#: A pivot is raised to GROWTH · c², where c is its column's largest entry, taken between MIN_COLUMN and 1. That bounds
#: the update c² / pivot whatever the row's scale, and disturbs a small row less than a fixed floor, which refinement
#: then fails to undo. A pivot whose whole column is below ZERO belongs to a redundant row, and becomes REPLACEMENT.
ZERO, REPLACEMENT, GROWTH, MIN_COLUMN = 1e-14, 1e-8, 1e-9, 1e-3
#: Loads the matrix, given a row and one of its entries.
Entry = Callable[[Node, Node], Node]


def factorise(
    tables: Tables,
    jobs: Jobs,
    entry: Entry,
    shift: Callable[[Node], Node],
    dense: Block | None,
    stop_if: Callable[[], Node],
) -> None:
    """`shift` is added to the diagonal of a row."""
    with each_job(jobs, stop_if=stop_if) as ((first, last, since, until), lane), serial(first, last) as number:
        panel = _Panel(tables, number, lane)
        with when(since < 0):
            panel.assemble(entry, shift, dense)
        panel.update(maximum(since, 0), minimum(minimum(until, panel.left), panel.front.pivots))
        with when((panel.left <= until) & (panel.left < panel.front.pivots)):
            panel.eliminate()


class _Panel(Panel):
    def __init__(self, tables: Tables, number: Node, lane: Node) -> None:
        front, band = tables.panels[number]
        super().__init__(tables, tables.front(front), band, lane)
        self.tables, self.number = tables, number

    def assemble(self, entry: Entry, shift: Callable[[Node], Node], dense: Block | None) -> None:
        """The matrix's own entries, plus the Schur complements of the children."""
        tables, values, front = self.tables, self.values, self.front
        with rows_of(front, self.lane, self.band) as i:
            for column in self.columns:
                values[column + i.offset] = 0.0
        if dense:
            first = dense.start - front.start
            columns = serial(maximum(self.left, first), minimum(self.last_pivot, first + dense.size))
            with columns as k, rows_of(front, self.lane, self.band) as i, when(dense.has(front.start + i.number)):
                values[front.column(k) + i.offset] = dense.entry(k - first, i.number - first)
        barrier()
        with scattered(self.lane, self.left, self.last_pivot) as k:  # a column has one lane, as entries may repeat
            row, diagonal = front.start + k, front.column(k) + self.rows[0] + k - self.left
            values[diagonal] = first = (values[diagonal] if dense else 0) + shift(row)
            last, total = Local(INT, diagonal), Local(F64, first)
            with serial(*tables.spans.span(2 * row + 1)) as e:
                at = front.column(k) + tables.positions.at(e)
                if tables.mirrored and not dense:  # repeated entries are neighbours, so no load waits for a store
                    total.set(select(at.eq(last), total, 0.0) + entry(row, e))
                    values[at] = total
                    last.set(at)
                else:
                    values[at] += entry(row, e)
        barrier()
        with serial(*tables.update_spans.span(self.number)) as update:
            (self._add_runs if is_simd() else self._add_entries)(*tables.updates[update])
            barrier()

    def _add_runs(self, source: Node, width: Node, column: Node, first: Node, last: Node) -> None:
        """Extend-add by whole registers. The lanes outside a run load what happens to lie beside it, and add zero."""
        tables, values, lane = self.tables, self.values, self.lane
        with serial(first, last) as run:
            there, here, start, stop = tables.moves[run]
            with serial(0, width) as j:
                to = self.front.column(tables.in_parent.at(column + j)) + here + lane
                values[to] += select((start <= lane) & (lane < stop), values[source + PANEL * j + there + lane], 0.0)

    def _add_entries(self, source: Node, width: Node, column: Node, first: Node, last: Node) -> None:
        # Several columns are loaded before any is stored, so that their latencies overlap. The last may be repeated.
        tables, values, group = self.tables, self.values, 4 if in_registers() else PANEL
        with serial(0, (width + group - 1) // group) as turn:
            chosen = [minimum(turn * group + j, width - 1) for j in range(group)]
            targets = [self.front.column(tables.in_parent.at(column + j)) for j in chosen]
            with scattered(self.lane, first + turn * group, last) as row:
                there, here = tables.moves[row]
                sums = [values[to + here] + values[source + PANEL * j + there] for j, to in zip(chosen, targets)]
                for to, value in zip(targets, sums):
                    values[to + here] = value

    def _is_small(self, k: Node, pivot: Node) -> Node:
        return abs(pivot) < GROWTH

    def _replace_pivot(self, k: Node, at: Node) -> None:
        pivot, sign, largest = self.values[at], self.tables.signs.at(self.front.start + k), Local(F64)
        with serial(self.band, self.front.bands) as band:  # a band at a time, so that its loads overlap
            for j in range(PANEL):
                entry = abs(self.values[self.front.column(k) + band_offset(band) + j])
                largest.set(maximum(largest, select(PANEL * band + j > k, entry, 0.0)))
        floor = GROWTH * minimum(maximum(largest, MIN_COLUMN), 1.0) ** 2
        barrier()
        with when(self.lane.eq(0)):
            raised = select(abs(pivot) < floor, sign * floor, pivot)
            self.values[at] = select(abs(pivot) + largest < ZERO, sign * REPLACEMENT, raised)
        barrier()
