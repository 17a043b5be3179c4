"""An objective that reads a large matrix of data, so that what counts is the number of passes over that."""

from __future__ import annotations

from caspar.compiler.autodiff.convexity import wrong_signs
from caspar.compiler.codegen.point import Point
from caspar.compiler.structure.design import Table
from caspar.execution.progress import Progress
from caspar.ir.program.language import Procedure, Var, current, lanes, when
from caspar.ir.scalar.node import BOOL, FALSE, TRUE, Node, minimum
from caspar.ir.stages import Stage
from caspar.solvers.common.objective import Objective
from caspar.solvers.common.preconditioner import Hessian, Preconditioner

#: D is kept until the cost has changed by this share of itself.
CHANGED = 0.75


class RegressionObjective(Objective):
    """It sweeps for D only where the cost has changed much, and before `calibrate`."""

    first_review = 16

    def __init__(self, point: Point, cost: Stage, progress: Progress, table: Table) -> None:
        super().__init__(point, cost, progress)
        self._wrong_signs = wrong_signs(point.derivatives, self.moved)
        self._swept_at, self._convex = Var(), Var(BOOL)
        self._plain_advance, self._plain_calibrate = self.advance, self.calibrate
        self.advance, self.calibrate = Procedure(self._move), Procedure(self._sweep_and_calibrate)
        if current().blas and (hessian := Hessian.of(point, self.moved, table)):
            self.preconditioner = Preconditioner(self, hessian)

    def begin(self) -> None:
        if not self._wrong_signs:  # sums of convex terms have a D that is good enough to steer by
            self.calibrate()
        if self.preconditioner:
            self.preconditioner.begin()

    def is_above_tangent(self) -> Node:
        if not self._wrong_signs:
            return FALSE
        (count,) = self.point.evaluate([self._wrong_signs])
        self._convex.set(count[0].eq(0))
        return self._convex.node()

    def may_hide_a_valley(self) -> Node:
        """Unless the sample shows that it is not."""
        return ~self.preconditioner.is_well_conditioned() if self.preconditioner else TRUE

    def _move(self) -> None:
        before, now = self._swept_at, self.trial_cost
        self.keeps_curvature.set(~self.length.eq(0) & (abs(now - before) <= CHANGED * minimum(abs(now), abs(before))))
        with when(self.length.eq(0)), lanes(self.n) as j:
            self._measured[j] = 0.0
        self._plain_advance()
        with when(~self.keeps_curvature):
            before.set(now)

    def sweep_here(self) -> None:
        with when(self.keeps_curvature):
            self._stay()
            self.keeps_curvature.set(False)
            self._plain_advance()
            self._swept_at.set(self.cost)

    def _sweep_and_calibrate(self) -> None:
        self.sweep_here()
        self._plain_calibrate()
