"""The inverse of a dense Hessian, from a sample of a cost's rows. It steers steps, and no verdict rests on it.

It is formed only once slow progress has cost about as much as forming it does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from caspar.compiler.codegen.passes import large_matrices
from caspar.compiler.codegen.point import Point
from caspar.compiler.codegen.rows import count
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
from caspar.ir.scalar.node import BOOL, F64, ONE, Node, finite, maximum, select, sqrt
from caspar.ir.stages import Stage, stages
from caspar.linalg.dense import estimate
from caspar.linalg.dense.cholesky import potrf, potri
from caspar.linalg.dense.products import each_entry
from caspar.solvers.common.lagrangian import with_own_stages

if TYPE_CHECKING:
    from caspar.solvers.common.regression import RegressionObjective

#: Rows of the sample for each column of the data, in the order of preference. With k, a step leaves 1/√k of the error.
ROWS_PER_COLUMN = (12, 6, 3)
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


class Hessian(NamedTuple):
    stage: Stage
    #: In gradients.
    price: float

    @staticmethod
    def of(point: Point, cost: Stage) -> Hessian | None:
        """Of a cost that reads a large matrix, if it is affordable."""
        _, rows, columns = max(large_matrices([cost]), key=lambda matrix: count(matrix[1:]))
        entries, derivatives, n = count([rows, columns]), point.derivatives, point.columns
        room = max(entries, AFFORDABLE)
        for size in [k * count([columns]) for k in ROWS_PER_COLUMN] if n * n <= room else ():
            part = sampled(cost, rows, size) if size < (rows.index.value or math.inf) else None
            hessian = derivatives.jacobian(derivatives.vjp(part or cost, lambda _: ONE))
            work = sum(count(rule.loops) * len(rule.values) for x in stages([hessian]) for rule in x.rules)
            price = (work / 2 + n**3) / (PER_ENTRY * entries)
            if max(estimate(x.size) for x in stages([hessian])) <= room and price <= MOST_PRICE:
                return Hessian(hessian, price)
        return None


class Preconditioner:
    def __init__(self, objective: RegressionObjective, hessian: Hessian) -> None:
        self._f, self._hessian, n = objective, hessian, objective.n
        self.ready, self._inverse = Var(BOOL), Matrix.by_rows(Buffer("inverse", F64, n * n), n, n)
        #: After `apply`: z = M⁻¹r, and r·z.
        self.z, self.rz = objective.vector("preconditioned"), Var()
        self._r, self._unit = objective.vector("unpreconditioned"), objective.vector("unit")
        # The work and Σ g²/D where the window began; the work that slow windows took, and how much of it is borne.
        self._work, self._decrements, self._wasted, self._patience = Var(), Var(), Var(), Var()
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
        (entries,) = with_own_stages(f.point, f.point.stages.setup).evaluate([self._hessian.stage])
        hessian, factor = Matrix.by_rows(entries, n, n), Matrix.by_columns(Buffer("factor", F64, n * n), n, n)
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
