"""The numerical factorisation, a panel at a time: assemble it, update it with the pivots before it, eliminate its own.

Only the lower triangle of a front means anything. What lands above the diagonal is never read into it.
"""

from __future__ import annotations

from collections.abc import Callable

from caspar.graph.node import F64, Node, maximum, minimum, select
from caspar.linear.sparse.fronts import PANEL
from caspar.linear.sparse.tables import Tables
from caspar.linear.sparse.team import Jobs, aligned, in_registers, scattered
from caspar.program.language import Local, barrier, serial, when

#: A pivot below ZERO becomes REPLACEMENT. One below GROWTH times its column's largest entry (or 1) is raised to that.
ZERO, REPLACEMENT, GROWTH = 1e-14, 1e-8, 1e-9
#: Loads the matrix, given a row and one of its entries.
Entry = Callable[[Node, Node], Node]


def factorise(tables: Tables, jobs: Jobs, entry: Entry) -> None:
    with jobs.each() as ((first, last, since, until), lane), serial(first, last) as number:
        panel = _Panel(tables, number, lane)
        with when(since < 0):
            panel.assemble(entry)
        panel.update(maximum(since, 0), minimum(minimum(until, panel.left), panel.front.pivots))
        with when(panel.left <= until), serial(panel.left, panel.last_pivot) as k:
            panel.eliminate(k)


class _Panel:
    def __init__(self, tables: Tables, number: Node, lane: Node) -> None:
        self.tables, self.values, self.number, self.lane = tables, tables.values, number, lane
        front, self.left = tables.panels[number]
        self.front = tables.front(front)
        self.last_pivot = minimum(self.left + PANEL, self.front.pivots)
        self.columns = [self.front.column(self.left) + j * self.front.height for j in range(PANEL)]

    def assemble(self, entry: Entry) -> None:
        """The matrix's own entries, plus the Schur complements of the children."""
        tables, values, front = self.tables, self.values, self.front
        with aligned(self.lane, self.left, front.height) as i:
            for column in self.columns:
                values[column + i] = 0.0
        barrier()
        with scattered(self.lane, self.left, self.last_pivot) as k:  # a column has one lane, as entries may repeat
            row = front.start + k
            with serial(*tables.spans.span(2 * row + 1)) as e:
                values[front.column(k) + tables.positions.at(e)] += entry(row, e)
        barrier()
        with serial(*tables.update_spans.span(self.number)) as update:
            self._extend_add(*tables.updates[update])
            barrier()

    def _extend_add(self, corner: Node, height: Node, width: Node, rows: Node, where: Node) -> None:
        # Several columns are loaded before any is stored, so that their latencies overlap. The last may be repeated.
        values, in_parent, group = self.values, self.tables.in_parent, 2 if in_registers() else PANEL
        with serial(0, (width + group - 1) // group) as turn:
            chosen = [minimum(turn * group + j, width - 1) for j in range(group)]
            targets = [self.front.column(in_parent.at(where + j)) for j in chosen]
            with scattered(self.lane, turn * group, rows) as i:
                row = in_parent.at(where + i)
                sums = [values[to + row] + values[corner + j * height + i] for j, to in zip(chosen, targets)]
                for to, value in zip(targets, sums):
                    values[to + row] = value

    def update(self, start: Node, stop: Node) -> None:
        """Subtract the outer products of some earlier columns. Each lane keeps a row of the panel in registers."""
        values, front = self.values, self.front
        with when(start < stop):
            with aligned(self.lane, self.left, front.height) as i:
                row = [Local(F64, values[column + i]) for column in self.columns]
                with serial(start, stop) as k:
                    multiplier = values[front.column(k) + i] * self.tables.inverses[front.slot + k]
                    for j, entry in enumerate(row):
                        entry.set(entry - multiplier * values[front.column(k) + self.left + j])
                for column, entry in zip(self.columns, row):
                    values[column + i] = entry
            barrier()

    def eliminate(self, k: Node) -> None:
        values, front, own = self.values, self.front, self.front.column(k)
        with when(abs(values[own + k]) < GROWTH):
            self._replace_pivot(k)
        inverse = 1 / values[own + k]
        self.tables.inverses[front.slot + k] = inverse
        shares = [select(self.left + j > k, values[own + self.left + j], 0.0) for j in range(1, PANEL)]
        with aligned(self.lane, self.left, front.height) as i:
            multiplier = select(i > k, values[own + i] * inverse, 0.0)
            row = [values[column + i] - multiplier * share for column, share in zip(self.columns[1:], shares)]
            for column, entry in zip(self.columns[1:], row):
                values[column + i] = entry
        barrier()

    def _replace_pivot(self, k: Node) -> None:
        own, largest = self.front.column(k), Local(F64)
        with serial(k + 1, self.front.height) as i:
            largest.set(maximum(largest, abs(self.values[own + i])))
        pivot, sign = self.values[own + k], self.tables.signs.at(self.front.start + k)
        floor = GROWTH * minimum(largest, 1.0)
        barrier()
        with when(self.lane.eq(0)):
            raised = select(abs(pivot) < floor, sign * floor, pivot)
            self.values[own + k] = select(abs(pivot) < ZERO, sign * REPLACEMENT, raised)
        barrier()
