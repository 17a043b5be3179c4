"""The numerical factorisation, a panel at a time: assemble it, update it with the pivots before it, eliminate its own.

Only the lower triangle of a front means anything. What lands above the diagonal is never read into it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

from caspar.ir.program.language import Local, barrier, current, otherwise, serial, when
from caspar.ir.scalar.node import F64, FALSE, Node, maximum, minimum, select
from caspar.linalg.dense.tiles import accumulate
from caspar.linalg.sparse.block import Block
from caspar.linalg.sparse.fronts import PANEL
from caspar.linalg.sparse.tables import Jobs, Row, Tables, band_offset, row_offset
from caspar.linalg.sparse.team import each_job, in_registers, is_simd, rows_of, scattered

#: A pivot is raised to GROWTH · c², where c is its column's largest entry, taken between MIN_COLUMN and 1. That bounds
#: the update c² / pivot whatever the row's scale, and disturbs a small row less than a fixed floor, which refinement
#: then fails to undo. A pivot whose whole column is below ZERO belongs to a redundant row, and becomes REPLACEMENT.
ZERO, REPLACEMENT, GROWTH, MIN_COLUMN = 1e-14, 1e-8, 1e-9, 1e-3
#: A register tile spans so many bands; and by a register's lanes so many columns, for 24 sums in 32 or 12 in 16.
TILE_BANDS, TILE_COLUMNS = 3, {8: 8, 4: 2}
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


def _reduced(row: list[Node], block: list[list[Node]], inverses: list[Node]) -> list[Node]:
    """A panel's row of L·D, given the rows of the diagonal block above it. The next of those is its own last one."""
    for k, inverse in enumerate(inverses):
        multiplier = row[k] * inverse
        for j in range(k + 1, len(row)):
            row[j] -= multiplier * (block[j] if j < len(block) else row)[k]
    return row


class _Panel:
    def __init__(self, tables: Tables, number: Node, lane: Node) -> None:
        self.tables, self.values, self.number, self.lane = tables, tables.values, number, lane
        front, self.band = tables.panels[number]
        self.front, self.left = tables.front(front), PANEL * self.band
        self.last_pivot = minimum(self.left + PANEL, self.front.pivots)
        self.columns = [self.front.column(self.left + j) for j in range(PANEL)]
        #: The offsets of the rows that match those columns.
        self.rows = [band_offset(self.band) + j for j in range(PANEL)]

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
            values[diagonal] = (values[diagonal] if dense else 0) + shift(row)
            with serial(*tables.spans.span(2 * row + 1)) as e:
                values[front.column(k) + tables.positions.at(e)] += entry(row, e)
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

    def update(self, start: Node, stop: Node) -> None:
        """Subtract the outer products of some earlier columns, from `start`, which is the first of a panel."""
        front, band, lanes = self.front, self.band, current().lanes
        with when(start < stop):
            if is_simd():
                height, width = TILE_BANDS, TILE_COLUMNS[lanes]
                tiles, parts = (front.bands - band) // height, range(0, PANEL, lanes)
                with serial(0, tiles) as turn, serial(0, PANEL // width) as group:
                    rows = [Row(band + turn * height + b, part + self.lane) for b in range(height) for part in parts]
                    self._update_tile(rows, [group * width + j for j in range(width)], start, stop)
                band += tiles * height
            with rows_of(front, self.lane, band) as i:
                self._update_tile([i], range(PANEL), start, stop)
            barrier()

    def _update_tile(self, rows: list[Row], columns: Sequence[Node | int], start: Node, stop: Node) -> None:
        values, front = self.values, self.front
        places = [[front.column(self.left + j) + i.offset for i in rows] for j in columns]
        sums = [[Local(F64, values[at]) for at in column] for column in places]
        with serial(start // PANEL, (stop + PANEL - 1) // PANEL) as panel:
            kept = front.kept_columns(panel)[0] + PANEL * PANEL * self.band
            accumulate(
                sums,
                0,
                minimum(stop - PANEL * panel, PANEL),
                lambda k: [-self.tables.factors[kept + PANEL * k + j] for j in columns],
                lambda k: [values[front.column(PANEL * panel + k) + i.offset] for i in rows],
            )
        for at, entry in zip(chain(*places), chain(*sums)):
            values[at] = entry

    def eliminate(self) -> None:
        """A CPU factorises the diagonal block, and passes once over the rows below; unless a pivot is too small."""
        if not is_simd():
            return self._eliminate_one_by_one()
        block, inverses, small = list[list[Node]](), list[Node](), FALSE
        for k, offset in enumerate(self.rows):
            row = _reduced([self.values[column + offset] for column in self.columns[: k + 1]], block, inverses)
            block.append(row)
            inverses.append(select(self._is_pivot(k), 1 / row[k], 0.0))
            small |= self._is_pivot(k) & (abs(row[k]) < GROWTH)
        with when(small):
            self._eliminate_one_by_one()
        with otherwise():
            for k, inverse in enumerate(inverses):
                self.tables.inverses[self.front.slot + self.left + k] = inverse
            self._keep(inverses, lambda row: _reduced(row, block, inverses))

    def _is_pivot(self, k: int) -> Node:
        return self.left + k < self.front.pivots

    def _eliminate_one_by_one(self) -> None:
        with serial(self.left, self.last_pivot) as k:
            self._eliminate_pivot(k)
        self._keep([self.tables.inverses[self.front.slot + self.left + k] for k in range(PANEL)], list)

    def _eliminate_pivot(self, k: Node) -> None:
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

    def _keep(self, inverses: list[Node], finished: Callable[[list[Node]], list[Node]]) -> None:
        """Copy out L·D, and leave L in its place."""
        scales = [select(self._is_pivot(k), inverse, 1.0) for k, inverse in enumerate(inverses)]
        with rows_of(self.front, self.lane, self.band) as i:
            row = finished([self.values[column + i.offset] for column in self.columns])
            for column, kept, entry, scale in zip(self.columns, self.front.kept_columns(self.band), row, scales):
                self.tables.factors[kept + i.kept], self.values[column + i.offset] = entry, entry * scale
        barrier()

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
