"""The inverse of a dense Hessian, from a sample of a cost's rows. It steers steps, and shows if columns are independent.

It is formed only once slow progress has cost about as much as forming it does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from caspar.compiler.codegen.point import Point
from caspar.compiler.codegen.rows import count
from caspar.compiler.structure.design import Table
from caspar.compiler.structure.sampling import sampled
from caspar.ir.program.language import (
    Buffer,
    Local,
    Procedure,
    Var,
    across,
    clear,
    lane_sum,
    lanes,
    loop,
    teams,
    when,
)
from caspar.ir.program.matrices import Matrix
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar.node import BOOL, F64, INT, ONE, Node, finite, maximum, select, sqrt
from caspar.ir.stages import Source, Stage, stages
from caspar.linalg.dense import estimate
from caspar.linalg.dense.cholesky import potrf, potri
from caspar.linalg.dense.products import each_entry
from caspar.solvers.common.lagrangian import with_own_stages
from caspar.solvers.common.newton import FEW

if TYPE_CHECKING:
    from caspar.solvers.common.regression import RegressionObjective

#: Rows of the sample for each column of the data, in the order of preference. With k, a step leaves 1/√k of the error.
ROWS_PER_COLUMN, MOST_ROWS_PER_COLUMN = (12, 6, 3), 400
#: No matrix may be larger than both the data and this.
AFFORDABLE = 4_000_000
#: Multiplications of a matrix product in the time that a gradient takes for an entry of the data.
PER_ENTRY = 12
#: The Hessian may cost so many gradients.
MOST_PRICE = 300
#: Progress is slow if so many gradients shrink Σ g²/D by less than this.
WINDOW, QUICK = 5, 2e-3
#: The least shift, relative to the diagonal; and how often it may be raised.
LEAST_SHIFT, MOST_TRIES = 1e-10, 5
#: The sample has missed a direction if the true curvature there is so many times its own.
MISSED = 4.0
#: A Hessian that costs no more gradients than this is the quickest way to show that no direction is flat.
CHEAP = 4


class Hessian(NamedTuple):
    """The sample's gradient, and that stage's Jacobian. With few columns it has none, which would be long code."""

    gradient: Stage
    jacobian: Stage | None
    #: In gradients of the whole cost.
    price: float

    @staticmethod
    def of(point: Point, cost: Stage, table: Table) -> Hessian | None:
        """If it is affordable. The sample is larger than it need be where that costs less than a gradient."""
        derivatives, n, m, room = point.derivatives, point.columns, count([table.rows]), max(table.entries, AFFORDABLE)
        cheap = min(MOST_ROWS_PER_COLUMN * table.columns, PER_ENTRY * m // (2 * n + 100))
        for size in [max(k * table.columns, cheap) for k in ROWS_PER_COLUMN] if n * n <= room else ():
            part = sampled(cost, table.rows, size) if size < (table.rows.index.value or math.inf) else None
            gradient = derivatives.vjp(part or cost, lambda _: ONE)
            if table.written_out:
                return Hessian(gradient, None, n * (size / m if part else 1))
            needed = stages([jacobian := derivatives.jacobian(gradient)])
            work = sum(count(rule.loops) * len(rule.values) for x in needed for rule in x.rules)
            price = (work / 2 + n**3) / (PER_ENTRY * table.entries)
            if max(estimate(x.size) for x in needed) <= room and price <= MOST_PRICE:
                return Hessian(gradient, jacobian, price)
        return None

    def evaluate(self, point: Point) -> Matrix:
        """Into buffers that nothing else uses."""
        point, n = with_own_stages(point, point.stages.setup), point.n
        if self.jacobian:
            return Matrix.by_rows(point.evaluate([self.jacobian])[0], n, n)
        matrix, i, v = Matrix.by_rows(Buffer("hessian", F64, n * n), n, n), Var(INT), Source(n)
        clear(i)
        with loop(lambda: i < n):
            stage = point.derivatives.jvp(self.gradient, v.read)
            (product,) = point.evaluate([stage], {v: lambda j: select(j.eq(i), ONE, 0.0)})
            with lanes(n) as j:
                matrix[i, j] = product[j]
            i.set(i + 1)
        return matrix


class Preconditioner:
    def __init__(self, objective: RegressionObjective, hessian: Hessian) -> None:
        self._f, self._hessian, n = objective, hessian, objective.n
        self.ready, self._inverse = Var(BOOL), Matrix.by_rows(Buffer("inverse", F64, n * n), n, n)
        #: After `apply`: z = M⁻¹r, and r·z.
        self.z, self.rz = objective.vector("preconditioned"), Var()
        self._r, self._unit = objective.vector("unpreconditioned"), objective.vector("unit")
        # The work and Σ g²/D where the window began; the work that slow windows took, and how much of it is borne.
        self._work, self._decrements, self._wasted, self._patience = Var(), Var(), Var(), Var()
        # At least 1/λ, for the sample's least curvature λ relative to its diagonal.
        self._flatness = Var()
        self._form, self._multiply = Procedure(self._factorise), Procedure(self._product)

    def begin(self) -> None:
        clear(self.ready, self._wasted)
        self._patience.set(self._hessian.price / 2)
        self._open_window()

    def _open_window(self) -> None:
        self._work.set(self._f.work)
        self._decrements.set(self._f.decrements)

    def review(self) -> Var:
        """After a step. Returns whether it has been formed anew."""
        f, due = self._f, Var(BOOL)
        due.set(False)
        with when(f.work - self._work >= WINDOW):
            spent = f.work - self._work
            slow = f.decrements > (QUICK * ONE) ** (spent / WINDOW) * self._decrements
            self._wasted.set(self._wasted + select(slow, spent, 0.0))
            due.set(slow & (self._wasted >= self._patience))
            with when(due):
                self._form()
                self._wasted.set(0)
                self._patience.set(2 * maximum(self._patience, self._hessian.price + WINDOW))
            self._open_window()
        return due

    def is_well_conditioned(self) -> Node:
        """Whether the sample has curvature in every direction, far above the shift. More rows only add to that."""
        if self._hessian.price <= CHEAP:
            with when(~self.ready & (self._f.n > FEW)):
                self._form()
        return self.ready & (self._flatness < 0.1 / LEAST_SHIFT)

    def apply(self, r: Callable[[Node], Node], free: Buffer) -> None:
        """To the entries for which `free`, which is 1/D, is not zero. Until it is ready, it is that diagonal."""
        f, z = self._f, self.z
        with lanes(f.n) as j:
            self._r[j] = entry = select(free[j] > 0, r(j), 0.0)
            z[j] = free[j] * entry
        with when(self.ready):
            self._multiply()
        clear(self.rz)
        with lanes(f.n) as j:
            z[j] = entry = select(free[j] > 0, z[j], 0.0)
            self.rz.add(entry * self._r[j])

    def _product(self) -> None:
        n, unit = self._f.n, self._unit
        with teams(n, n * n) as (i, lane):
            total = Local(F64)
            with across(lane, 0, n) as j:
                total.set(total + self._inverse[i, j] * (unit[j] * self._r[j]))
            product = unit[i] * lane_sum(total)
            with when(lane.eq(0)):
                self.z[i] = product

    def _factorise(self) -> None:
        """With a unit diagonal, and a shift that is raised until the true curvature bears the result out."""
        f, n, unit, shift, tries = self._f, self._f.n, self._unit, Var(), Var()
        f.sweep_here()
        hessian, factor = self._hessian.evaluate(f.point), Matrix.by_columns(Buffer("factor", F64, n * n), n, n)
        with lanes(n) as j:  # a rare column may be missing from the sample
            own = hessian[j, j]
            unit[j] = 1 / sqrt(select(finite(own) & (MISSED * own > f.metric[j]), own, f.metric[j]))
        shift.set(LEAST_SHIFT)
        clear(tries, self.ready)
        with loop(lambda: ~self.ready & (tries < MOST_TRIES)):
            with each_entry(factor) as (i, j):
                coupled = select(f.is_free(i) & f.is_free(j), hessian[j, i] * unit[i] * unit[j], 0.0)
                factor[i, j] = select(i.eq(j), 1 + shift, coupled)
            failed = potrf(factor)
            shift.set(select(failed, 10 * sqrt(shift), shift))
            with when(~failed):
                potri(factor, self._inverse.T)
                self._probe(shift)
            tries.set(tries + 1)
        self._flatness.set(select(tries > 1, math.inf, 0.0))
        with lanes(n) as j:  # the inverse's trace, if the diagonal is the sample's own
            self._flatness.add(select(MISSED * hessian[j, j] > f.metric[j], self._inverse[j, j], math.inf))

    def _probe(self, shift: Var) -> None:
        """The response to a random force lies along the directions that the sample takes for the flattest."""
        f, unit, own, true, length = self._f, self._unit, Var(), Var(), Var()
        with lanes(f.n) as j:
            self._r[j] = select(f.is_free(j), irregular(j) / unit[j], 0.0)
        self._multiply()
        with lanes(f.n) as j:
            f.direction[j] = self.z[j]
        f.multiply()
        clear(own, true, length)
        with lanes(f.n) as j:
            own.add(self.z[j] * self._r[j])
            true.add(self.z[j] * f.product[j])
            length.add((self.z[j] / unit[j]) ** 2)
        self.ready.set(finite(own) & (true <= MISSED * own))
        shift.set(maximum(10 * shift, true / length / 2))
