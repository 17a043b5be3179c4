"""The staged part: factorise the fronts that are out of date, and substitute back as far as the step matters.

Each front has r as one more row, so that eliminating it is the forward substitution too. One team does it all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from caspar.execution.setup import found_size
from caspar.ir.program.language import (
    Buffer,
    Local,
    Procedure,
    Var,
    across,
    barrier,
    current,
    lane_sum,
    lanes,
    serial,
    teams,
    when,
)  # fmt: skip
from caspar.ir.scalar.node import BOOL, F64, INT, ZERO, Node, dot, finite, maximum, minimum, select, total
from caspar.linalg.dense.tiles import accumulate
from caspar.linalg.sparse.fronts import PANEL, row_offset
from caspar.linalg.sparse.incremental import fields
from caspar.linalg.sparse.incremental.fields import FactorLayout, ForestTables
from caspar.linalg.sparse.panel import Panel
from caspar.linalg.sparse.tables import Front
from caspar.linalg.sparse.team import in_registers, rows_of, scattered

#: A pivot is at least this part of its column's entry of D. Up to here, a damping acts only through that.
LEAST_DAMPING = 1e-14
#: The unknowns of the newest rows matter most. From their panel on, only this part as much is negligible.
NEWEST = 1e-3


class KeptFront:
    """A front's record and list."""

    def __init__(self, tables: ForestTables[Buffer], number: Node) -> None:
        self.number, self._lists = number, tables.lists
        own = [tables.fronts[fields.RECORD * number + k] for k in range(fields.RECORD)]
        self.rows, self.parent, self.born = own[fields.ROWS], own[fields.PARENT], own[fields.BORN]
        self.pivots, self.border = own[fields.PIVOTS], self.rows - own[fields.PIVOTS]
        base, kept, bands, slot = (own[k] for k in (fields.BASE, fields.KEPT, fields.BANDS, fields.INVERSES))
        self.dense = Front(base, kept, bands, slot, ZERO, self.pivots, self.border, ZERO, ZERO)
        self._list, self.places = own[fields.LIST], own[fields.LIST] + self.rows
        self.children = self.places + 2 * (self.border + 1)
        self.elements = self.children + own[fields.CHILDREN]
        self.end = self.elements + own[fields.ELEMENTS]

    def column(self, row: Node) -> Node:
        """The column of J that a row stands for."""
        return self._lists[self._list + row]


class KeptFactor:
    """The step δ that minimises ‖r + J δ‖² + damping · δᵀ D δ. A column whose entry of D is infinite does not move."""

    def __init__(self, widest: int) -> None:
        """No element has more columns than the `widest`."""
        self.tables = ForestTables(*(Buffer(name, INT, given=True) for name in ForestTables._fields))
        #: Set-up finds the room for columns, for fronts, and for their numbers.
        self.columns, self.room, self.storage = (found_size() for _ in range(3))
        #: The host writes how many fronts are in use, and how many panels of pivots they have.
        self.counters = Buffer("counters", INT, 2, given=True)
        self._live, self.panels = self.counters[fields.LIVE], self.counters[fields.PANELS]
        self.values = self.factors = self.inverses = Buffer("fronts", F64, self.storage)
        self.numbers = Buffer("elements", F64, found_size())
        self.metric, self.step = (Buffer(name, F64, self.columns) for name in ("metric", "step"))
        #: For each front, the update that made it if it has been factorised since, and is not out of date.
        self.seen = Buffer("seen", INT, self.room)
        #: For each front's subtree: the greatest gain of a panel, and whether a pivot was raised.
        self._peak, self._raised, self._visited = (
            Buffer(name, F64, self.room) for name in ("peak", "raised", "visited")
        )
        #: The damping that the fronts have.
        self._damped = Buffer("damped", F64, 1)
        self.work, self._by_pivot = (Buffer(name, F64, self.columns + 2 * PANEL) for name in ("work", "by_pivot"))
        self._product = Buffer("product", F64, _padded(widest) ** 2)
        #: The caller sets these. A panel stays put if that loses no more than half of what is `negligible`.
        self.damping, self.negligible = Var(), Var()
        #: 1 to substitute for the residuals. Or else 0, and `given` holds L⁻¹ times another vector, and not zeros.
        self.of_residuals, self.given = Var(), Buffer("given", F64, self.columns)
        #: Whether any pivot was raised.
        self.singular = Var(BOOL)
        self.factorise, self.substitute = Procedure(self._factorise), Procedure(self._substitute)

    def layout(self) -> FactorLayout:
        return FactorLayout(*(getattr(self, name) for name in FactorLayout._fields))

    def outdate(self, front: Node) -> None:
        self.seen[front] = 0

    def outdate_all(self) -> None:
        self._damped[0] = math.nan

    @contextmanager
    def each_front(self, backward: bool = False) -> Iterator[tuple[KeptFront, Node]]:
        """Yields the front and the lane."""
        with teams(1, 1) as (_, lane), serial(0, self._live) as k:
            yield KeptFront(self.tables, self.tables.sequence[self._live - 1 - k if backward else k]), lane

    def _factorise(self) -> None:
        everything = Var(BOOL)
        everything.set(~self._damped[0].eq(self.damping))
        self._damped[0] = self.damping
        self.singular.set(False)
        with self.each_front() as (front, lane):
            with when(everything | ~self.seen[front.number].eq(front.born)):
                self._assemble(front, lane)
                with serial(0, front.dense.bands) as band:
                    panel = _KeptPanel(self, front, band, lane)
                    panel.update(band * 0, minimum(panel.left, front.pivots))
                    with when(panel.left < front.pivots):
                        panel.eliminate()
                self._note_gains(front, lane)
                self.seen[front.number] = front.born
                self.outdate(front.parent)
                barrier()
            with when(front.parent.eq(0)):
                self.singular.raise_to(self._raised[front.number])

    def _assemble(self, front: KeptFront, lane: Node) -> None:
        values, dense, lists = self.values, front.dense, self.tables.lists
        with serial(0, dense.bands * (dense.bands + 1) // 2) as tile:
            for start in range(0, PANEL * PANEL, current().lanes):
                values[dense.base + PANEL * PANEL * tile + start + lane] = 0.0
        with rows_of(dense, lane) as i:
            self.inverses[dense.slot + i.number] = 0.0
        self._peak[front.number] = self._raised[front.number] = 0.0
        barrier()
        with serial(front.elements, front.end) as k:
            before = lists[maximum(k - 1, front.elements)]
            joined = (k > front.elements) & (self.tables.elements[fields.ELEMENT * before + fields.JOINS] > 0)
            self._add_element(front, lists[k], joined, lane)
        with serial(front.children, front.elements) as k:
            child = KeptFront(self.tables, lists[k])
            first = child.dense.column(child.pivots)

            def row(i: Node) -> Callable[[Node], Node]:
                start = first + row_offset(child.pivots + i)
                return lambda j: values[start + PANEL * j]

            self._extend_add(front, lists, child.places, child.border + 1, row, lane)
            for figure in (self._peak, self._raised):
                figure[front.number] = maximum(figure[front.number], figure[child.number])
        with scattered(lane, 0, front.pivots) as k:
            d, at = self.metric[front.column(k)], dense.column(k) + row_offset(k)
            values[at] = select(finite(d), values[at] + (self.damping - LEAST_DAMPING) * d, math.inf)
            self._by_pivot[k] = self.damping * d
        barrier()

    def _add_element(self, front: KeptFront, element: Node, joined: Node, lane: Node) -> None:
        """[J r]ᵀ[J r], in tiles that may reach past its edges. Elements that are `joined` are added up first."""
        height, width, numbers, places, joins = (
            self.tables.elements[fields.ELEMENT * element + k]
            for k in (fields.HEIGHT, fields.WIDTH, fields.NUMBERS, fields.PLACES, fields.JOINS)
        )
        stride, product, span = _padded(width), self._product, current().lanes
        with (
            serial(0, (width + PANEL - 1) // PANEL) as band,
            serial(0, (PANEL * (band + 1) + span - 1) // span) as trip,
        ):
            rows, j = [PANEL * band + k for k in range(PANEL)], trip * span + lane
            sums = [[Local(F64, select(joined, product[i * stride + j], 0.0))] for i in rows]
            accumulate(
                sums,
                0,
                height,
                lambda k: [self.numbers[numbers + k * width + i] for i in rows],
                lambda k: [self.numbers[numbers + k * width + j]],
            )
            for i, (x,) in zip(rows, sums):  # what is not finite belongs to a column that does not move
                product[i * stride + j] = select(finite(x), x, 0.0)
        barrier()
        with when(joins.eq(0)):
            self._extend_add(
                front, self.tables.places, places, width, lambda i: lambda j: product[i * stride + j], lane
            )

    def _extend_add(
        self,
        front: KeptFront,
        table: Buffer,
        places: Node,
        size: Node,
        row: Callable[[Node], Callable[[Node], Node]],
        lane: Node,
    ) -> None:
        """Add a lower triangle. Its rows may be in another order than the front's, if only that was ordered anew."""
        with serial(0, size) as i:
            entry = row(i)
            with scattered(lane, 0, i + 1) as j:
                at, value = entry_at(front.dense, table, places, i, j), entry(j)
                # Where an element has a vertex twice, the second has zeros, and two lanes must not write one entry.
                with when(in_registers() or ~value.eq(0)):
                    self.values[at] += value
            barrier()

    def _note_gains(self, front: KeptFront, lane: Node) -> None:
        dense, last = front.dense, PANEL * PANEL * (front.rows // PANEL) + front.rows % PANEL
        with serial(0, dense.panels) as panel:
            gains = [
                select(PANEL * panel + k < front.pivots, self.factors[column + last] ** 2, 0.0)
                * self.inverses[dense.slot + PANEL * panel + k]
                for k, column in enumerate(dense.kept_columns(panel))
            ]
            self._peak[front.number] = maximum(self._peak[front.number], total(gains))

    def _substitute(self) -> None:
        """From the roots down. A subtree is left alone if its border has not moved, and it has no gain of its own."""
        with lanes(self.columns) as j:
            self.step[j] = 0.0
        self._visited[0] = 1.0
        (latest := Var(INT)).set(KeptFront(self.tables, self.tables.sequence[maximum(self._live - 1, 0)]).born)
        with self.each_front(backward=True) as (front, lane):
            self._visited[front.number] = 0.0
            with when(self._visited[front.parent] > 0):
                moved, newest = Local(F64), Local(INT, PANEL * front.dense.panels)
                with serial(0, select(front.born.eq(latest), front.pivots, 0)) as k:
                    changed = self.tables.vertices[fields.VERTEX * front.column(k) + fields.CHANGED]
                    newest.set(select(changed.eq(latest), minimum(newest, k), newest))
                with scattered(lane, 0, PANEL * front.dense.bands) as i:
                    inside = (i >= front.pivots) & (i < front.rows)
                    known = select(inside, self.step[front.column(select(inside, i, 0))], 0.0)
                    self.work[i] = select(i.eq(front.rows), self.of_residuals, known)
                    self._by_pivot[i] = select(
                        i < front.pivots, self.given[front.column(minimum(i, front.pivots - 1))], 0.0
                    )
                barrier()
                with across(lane, front.pivots, front.rows) as i:
                    moved.set(moved + abs(self.work[i]))
                negligible = select(front.born.eq(latest), NEWEST, 1.0) * self.negligible
                with when(~lane_sum(moved).eq(0) | ~(self._peak[front.number] <= negligible)):
                    self._visited[front.number] = 1.0
                    with serial(0, front.dense.panels) as panel:
                        self._backward(front.dense, front.dense.panels - 1 - panel, newest.node(), lane)
                    with scattered(lane, 0, front.pivots) as i:
                        self.step[front.column(i)] = self.work[i]
            barrier()

    def _backward(self, front: Front, panel: Node, newest: Node, lane: Node) -> None:
        """The cost is ½ Σ s² / pivot, over the rows s of D Lᵀ (δ, 1). Solving for a panel makes its own zero."""
        columns, start, work = front.kept_columns(panel), PANEL * panel, self.work
        known, negligible = [Local(F64) for _ in columns], select(start + PANEL > newest, NEWEST, 1.0) * self.negligible
        with rows_of(front, lane, panel + 1, backward=True) as i:
            x = work[i.number]
            for column, part in zip(columns[::-1], known[::-1]):
                part.set(part + self.factors[column + i.kept] * x)
        below = [[self.factors[x + PANEL * start + j] for j in range(k + 1, PANEL)] for k, x in enumerate(columns)]
        entries, inverses = (
            [work[start + k] for k in range(PANEL)],
            [self.inverses[front.slot + start + k] for k in range(PANEL)],
        )
        sums = [
            lane_sum(part) + dot(below[k], entries[k + 1 :]) + self._by_pivot[start + k] for k, part in enumerate(known)
        ]
        sums = [select(inverse.eq(0), 0.0, x) for x, inverse in zip(sums, inverses)]
        with when(~(total(x * x * inverse for x, inverse in zip(sums, inverses)) <= negligible)):
            steps = list[Node]()
            for k in reversed(range(PANEL)):
                steps.insert(0, select(inverses[k].eq(0), 0.0, -inverses[k] * (sums[k] + dot(below[k], steps))))
            barrier()  # every lane has read what it now overwrites
            for k, step in enumerate(steps):
                work[start + k] = entries[k] + step
        barrier()


def entry_at(front: Front, table: Buffer, places: Node, i: Node, j: Node) -> Node:
    """Where a front's lower triangle has the entry between two places."""
    (row_i, column_i), (row_j, column_j) = ((table[places + 2 * k], table[places + 2 * k + 1]) for k in (i, j))
    return front.base + maximum(row_i, row_j) + minimum(column_i, column_j)


def _padded(width: Any) -> Any:
    unit = max(current().lanes, PANEL)
    return (width + unit - 1) // unit * unit


class _KeptPanel(Panel):
    def __init__(self, factor: KeptFactor, front: KeptFront, band: Node, lane: Node) -> None:
        super().__init__(factor, front.dense, band, lane)
        self._floors, self._raised, self._number = factor._by_pivot, factor._raised, front.number

    def _is_small(self, k: Node, pivot: Node) -> Node:
        return pivot < self._floors[k]

    def _replace_pivot(self, k: Node, at: Node) -> None:
        """One that rounding has made negative shows how large the rounding is. A lesser one would magnify that."""
        pivot = Local(F64, maximum(self._floors[k], -self.values[at]))
        barrier()
        self.values[at], self._raised[self._number] = pivot, 1.0
        barrier()
