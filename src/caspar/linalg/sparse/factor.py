"""The numerical factorisation, a panel at a time: assemble it, update it with the pivots before it, eliminate its own.

Only the lower triangle of a front means anything. What lands above the diagonal is never read into it.
"""

from __future__ import annotations

from collections.abc import Callable

from caspar.ir.program.language import Local, barrier, serial, when
from caspar.ir.scalar.node import F64, Node, maximum, minimum, select
from caspar.linalg.sparse.fronts import PANEL
from caspar.linalg.sparse.tables import Jobs, Tables, band_offset, row_offset
from caspar.linalg.sparse.team import each_job, in_registers, rows_of, scattered

#: A pivot is raised to GROWTH · c², where c is its column's largest entry, taken between MIN_COLUMN and 1. That bounds
#: the update c² / pivot whatever the row's scale, and disturbs a small row less than a fixed floor, which refinement
#: then fails to undo. A pivot whose whole column is below ZERO belongs to a redundant row, and becomes REPLACEMENT.
ZERO, REPLACEMENT, GROWTH, MIN_COLUMN = 1e-14, 1e-8, 1e-9, 1e-3
#: Loads the matrix, given a row and one of its entries.
Entry = Callable[[Node, Node], Node]


def factorise(tables: Tables, jobs: Jobs, entry: Entry, shift: Callable[[Node], Node]) -> None:
    """`shift` is added to the diagonal of a row."""
    with each_job(jobs) as ((first, last, since, until), lane), serial(first, last) as number:
        panel = _Panel(tables, number, lane)
        with when(since < 0):
            panel.assemble(entry, shift)
        panel.update(maximum(since, 0), minimum(minimum(until, panel.left), panel.front.pivots))
        with when((panel.left <= until) & (panel.left < panel.front.pivots)):
            with serial(panel.left, panel.last_pivot) as k:
                panel.eliminate(k)
            panel.keep()


class _Panel:
    def __init__(self, tables: Tables, number: Node, lane: Node) -> None:
        self.tables, self.values, self.number, self.lane = tables, tables.values, number, lane
        front, self.band = tables.panels[number]
        self.front, self.left = tables.front(front), PANEL * self.band
        self.last_pivot = minimum(self.left + PANEL, self.front.pivots)
        self.columns = [self.front.column(self.left + j) for j in range(PANEL)]
        #: The offsets of the rows that match those columns.
        self.rows = [band_offset(self.band) + j for j in range(PANEL)]

    def assemble(self, entry: Entry, shift: Callable[[Node], Node]) -> None:
        """The matrix's own entries, plus the Schur complements of the children."""
        tables, values, front = self.tables, self.values, self.front
        with rows_of(front, self.lane, self.band) as i:
            for column in self.columns:
                values[column + i.offset] = 0.0
        barrier()
        with scattered(self.lane, self.left, self.last_pivot) as k:  # a column has one lane, as entries may repeat
            row = front.start + k
            values[front.column(k) + self.rows[0] + k - self.left] = shift(row)
            with serial(*tables.spans.span(2 * row + 1)) as e:
                values[front.column(k) + tables.positions.at(e)] += entry(row, e)
        barrier()
        with serial(*tables.update_spans.span(self.number)) as update:
            self._extend_add(*tables.updates[update])
            barrier()

    def _extend_add(self, source: Node, width: Node, first: Node, last: Node) -> None:
        # Several columns are loaded before any is stored, so that their latencies overlap. The last may be repeated.
        tables, values, group = self.tables, self.values, 4 if in_registers() else PANEL
        with serial(0, (width + group - 1) // group) as turn:
            chosen = [minimum(turn * group + j, width - 1) for j in range(group)]
            targets = [self.front.column(tables.in_parent.at(first + j)) for j in chosen]
            with scattered(self.lane, first + turn * group, last) as row:
                there, here = tables.moves[row]
                sums = [values[to + here] + values[source + PANEL * j + there] for j, to in zip(chosen, targets)]
                for to, value in zip(targets, sums):
                    values[to + here] = value

    def update(self, start: Node, stop: Node) -> None:
        """Subtract the outer products of some earlier columns. Each lane keeps a row of the panel in registers."""
        values, front = self.values, self.front
        with when(start < stop):
            with rows_of(front, self.lane, self.band) as i:
                row = [Local(F64, values[column + i.offset]) for column in self.columns]
                with serial(start, stop) as k:
                    multiplier = values[front.column(k) + i.offset] * self.tables.inverses[front.slot + k]
                    for j, entry in zip(self.rows, row):
                        entry.set(entry - multiplier * values[front.column(k) + j])
                for column, entry in zip(self.columns, row):
                    values[column + i.offset] = entry
            barrier()

    def eliminate(self, k: Node) -> None:
        values, front, own = self.values, self.front, self.front.column(k)
        pivot = own + self.rows[0] + k - self.left
        with when(abs(values[pivot]) < GROWTH):
            self._replace_pivot(k, pivot)
        inverse = 1 / values[pivot]
        self.tables.inverses[front.slot + k] = inverse
        pivot_row = [select(self.left + j > k, values[own + self.rows[j]], 0.0) for j in range(1, PANEL)]
        with rows_of(front, self.lane, self.band) as i:
            multiplier = select(i.number > k, values[own + i.offset] * inverse, 0.0)
            row = [values[column + i.offset] - multiplier * entry for column, entry in zip(self.columns[1:], pivot_row)]
            for column, entry in zip(self.columns[1:], row):
                values[column + i.offset] = entry
        barrier()

    def keep(self) -> None:
        with rows_of(self.front, self.lane, self.band) as i:
            row = [self.values[column + i.offset] for column in self.columns]
            for column, entry in zip(self.front.kept_columns(self.band), row):
                self.tables.factors[column + i.kept] = entry

    def _replace_pivot(self, k: Node, at: Node) -> None:
        pivot, sign, largest = self.values[at], self.tables.signs.at(self.front.start + k), Local(F64)
        with serial(k + 1, PANEL * self.front.bands) as i:
            largest.set(maximum(largest, abs(self.values[self.front.column(k) + row_offset(i)])))
        floor = GROWTH * minimum(maximum(largest, MIN_COLUMN), 1.0) ** 2
        barrier()
        with when(self.lane.eq(0)):
            raised = select(abs(pivot) < floor, sign * floor, pivot)
            self.values[at] = select(abs(pivot) + largest < ZERO, sign * REPLACEMENT, raised)
        barrier()
