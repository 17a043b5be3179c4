"""Entries of (JᵀJ)⁻¹, from a kept factor that is up to date."""

from __future__ import annotations

from caspar.ir.program.language import (
    Buffer,
    Local,
    Procedure,
    Var,
    across,
    barrier,
    clear,
    lane_sum,
    lanes,
    serial,
    teams,
)
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar.node import F64, INT, Node, finite, minimum, select, sqrt
from caspar.ir.stages import runtime_size
from caspar.linalg.sparse.fronts import PANEL, row_offset
from caspar.linalg.sparse.incremental.factor import KeptFactor, KeptFront, entry_at
from caspar.linalg.sparse.incremental.fields import InverseLayout
from caspar.linalg.sparse.substitute import forward
from caspar.linalg.sparse.team import rows_of, scattered


class KeptInverse:
    def __init__(self, factor: KeptFactor, band: int) -> None:
        """`diagonal` finds so many entries of each column, from the diagonal down."""
        self._factor, self.band = factor, max(band, PANEL)
        self._band = runtime_size(self.band)
        self.answers = Buffer("answers", F64, factor.columns * self._band)
        #: For `along_path`, the host writes some fronts and then some columns, and how many there are of each.
        self.question, self.fronts, self.columns = (
            Buffer("question", INT, factor.room + factor.columns, given=True),
            Var(INT),
            Var(INT),
        )
        self._pending, self._sums = (Buffer(name, F64, factor.work.size) for name in ("pending", "sums"))
        self._written = Buffer("written", INT, 1)
        #: The greatest eigenvalue of D (JᵀJ)⁻¹ that the answers have a part in, roughly.
        self.inflation = Var()
        self.along_path, self.diagonal = Procedure(self._along_path), Procedure(self._diagonal)

    def layout(self) -> InverseLayout:
        return InverseLayout(*(getattr(self, name) for name in InverseLayout._fields))

    def _along_path(self) -> None:
        """D^-½ L⁻¹ eⱼ for each column j, one after another. It is zero but in the fronts from j's own to the root.

        The inner products of these are the entries of the inverse.
        """
        factor, work, pending = self._factor, self._factor.work, self._pending
        self._written[0] = 0
        with teams(1, 1) as (_, lane), serial(0, self.columns) as j:
            pending[column := self.question[self.fronts + j]] = 1.0
            weight = self._weight(j, column)
            barrier()
            with serial(0, self.fronts) as k:
                front, written = KeptFront(factor.tables, self.question[k]), self._written[0]
                with scattered(lane, 0, PANEL * front.dense.bands) as i:
                    work[i] = select(i < front.rows, pending[front.column(minimum(i, front.rows - 1))], 0.0)
                barrier()
                with serial(0, front.dense.panels) as panel:
                    forward(factor, work, 0, front.dense, panel, lane)
                with scattered(lane, 0, front.rows) as i:
                    pending[front.column(i)] = select(i < front.pivots, 0.0, work[i])
                    factor.given[front.column(i)] += select(i < front.pivots, weight * work[i], 0.0)
                with across(lane, 0, front.pivots) as i:
                    self.answers[written + i] = work[i] * sqrt(factor.inverses[front.dense.slot + i])
                self._written[0] = written + front.pivots
                barrier()

        self._measure_inflation()

    def _weight(self, j: Node, column: Node) -> Node:
        d = self._factor.metric[column]
        return select(finite(d), irregular(j) * sqrt(d), 0.0)

    def _measure_inflation(self) -> None:
        """xᵀ D x / bᵀ x, where JᵀJ x = b, and b mixes the columns. The factor's step is -x."""
        factor, square, product = self._factor, Var(), Var()
        clear(factor.of_residuals, square, product)
        factor.negligible.set(-1)
        factor.substitute()
        with lanes(factor.columns) as j:
            x = factor.step[j]
            square.add(select(x.eq(0), 0.0, factor.metric[j] * x * x))
            factor.given[j] = 0.0
        with serial(0, self.columns) as j:
            column = self.question[self.fronts + j]
            product.set(product - self._weight(j, column) * factor.step[column])
        self.inflation.set(select(square.eq(0), 0.0, square / abs(product)))

    def _diagonal(self) -> None:
        """The recursion of Takahashi, Fagan and Chin (1973), from the roots down.

        A front's part of the inverse takes the place of its Schur complement, so all are out of date afterwards.
        """
        factor, values = self._factor, self._factor.values
        factor.outdate_all()
        with factor.each_front(backward=True) as (front, lane):
            dense, parent = front.dense, KeptFront(factor.tables, front.parent).dense
            with serial(0, front.border) as i, scattered(lane, 0, i + 1) as j:
                there = entry_at(parent, factor.tables.lists, front.places, i, j)
                values[dense.column(front.pivots + j) + row_offset(front.pivots + i)] = values[there]
            barrier()
            with serial(0, front.pivots) as turn:
                self._invert_column(front, k := front.pivots - 1 - turn, lane)
                d, variance = factor.metric[front.column(k)], values[dense.column(k) + row_offset(k)]
                self.inflation.add(select(lane.eq(0) & finite(d), d * abs(variance), 0.0))
                with scattered(lane, 0, minimum(self._band, front.rows - k)) as i:
                    self.answers[front.column(k) * self._band + i] = values[dense.column(k) + row_offset(k + i)]

    def _invert_column(self, front: KeptFront, k: Node, lane: Node) -> None:
        """With l for column k of L, and Σ for the inverse past it: -Σ l, and on the diagonal 1/pivot + lᵀ Σ l."""
        factor, dense, values, sums, column = (
            self._factor,
            front.dense,
            self._factor.values,
            self._sums,
            self._factor.work,
        )
        inverse, kept = factor.inverses[dense.slot + k], dense.kept_columns(k // PANEL)[0] + PANEL * (k % PANEL)
        with rows_of(dense, lane, k // PANEL) as i:
            inside = (i.number > k) & (i.number < front.rows)
            column[i.number], sums[i.number] = select(inside, factor.factors[kept + i.kept] * inverse, 0.0), 0.0
        barrier()
        with serial(k + 1, front.rows) as j:
            mirrored, own = Local(F64), column[j]
            with rows_of(dense, lane, j // PANEL) as i:
                entry = select((i.number >= j) & (i.number < front.rows), values[dense.column(j) + i.offset], 0.0)
                mirrored.set(mirrored + select(i.number > j, entry * column[i.number], 0.0))
                sums[i.number] += entry * own
            barrier()
            whole = sums[j] + lane_sum(mirrored)
            barrier()
            sums[j] = whole
            barrier()
        quadratic = Local(F64)
        with rows_of(dense, lane, k // PANEL) as i:
            quadratic.set(quadratic + column[i.number] * sums[i.number])
            values[dense.column(k) + i.offset] = -sums[i.number]
        barrier()
        values[dense.column(k) + row_offset(k)] = inverse + lane_sum(quadratic)
        barrier()
