"""Projected Newton-CG within a trust region (Nocedal and Wright, algorithms 4.1 and 7.2)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from caspar.compiler.codegen.point import Point
from caspar.execution.progress import Progress
from caspar.ir.program.language import Var, break_if, lanes, loop
from caspar.ir.scalar.node import INT, maximum, minimum, select, sqrt
from caspar.ir.stages import factorising
from caspar.model.kinks import Kinks
from caspar.model.traversal import parts_of
from caspar.solvers.common.newton import FEW, TIGHT
from caspar.solvers.common.objective import Objective, as_stage
from caspar.solvers.common.outer_loop import OuterLoop
from caspar.solvers.common.secant import SecantObjective
from caspar.solvers.common.second_order import SecondOrderTest
from caspar.solvers.smooth.descent import Descent
from caspar.solvers.smooth.method import SmoothMethod

LOOSE, MOST_REJECTIONS = 0.1, 40
#: From so many operations in factorisations on, few unknowns take their steps by BFGS.
COSTLY = 100_000


class _NewtonSteps(Descent):
    def __init__(self, check: SecondOrderTest, outer: OuterLoop, options: Mapping[str, Any]) -> None:
        super().__init__(check, outer, options)
        self._radius = Var()

    def reset(self) -> None:
        self._radius.set(0)

    def _first_length(self) -> Var:
        """sᵀDs for the step s that the diagonal gives, or the preconditioner."""
        f, squared = self.f, Var()
        if not f.preconditioner:
            return f.decrements
        f.preconditioner.apply(f.gradient.__getitem__, f.free)
        squared.set(0)
        with lanes(f.n) as j:
            squared.add(f.metric[j] * f.preconditioner.z[j] ** 2)
        squared.set(maximum(squared, f.decrements))
        return squared

    def step(self) -> None:
        f, newton, radius, found, trials = self.f, self.check.newton, self._radius, self.found, Var(INT)
        first = sqrt(self._first_length())
        radius.set(select(radius > 0, radius, first))
        trials.set(0)
        with loop(lambda: trials < MOST_REJECTIONS):
            # Solving more exactly as the gradient shrinks makes convergence superlinear.
            forcing = select(
                (f.n <= FEW) & (not f.preconditioner),
                TIGHT,
                minimum(sqrt(f.scaled_gradient() / self.initial_gradient), LOOSE),
            )
            newton.solve(radius, forcing, 2 * f.n + 20)
            f.attempt(1)
            f.learn()
            gain_ratio = select(newton.predicted_decrease() > 0, f.gain() / newton.predicted_decrease(), 0.0)
            length = minimum(sqrt(newton.squared_length), radius)
            found.set(gain_ratio > 1e-4)
            grown = select(gain_ratio > 0.75, maximum(radius, 3 * length), radius)
            radius.set(select(gain_ratio > 0.25, grown, select(length > 0, length, radius) / 4))
            trials.set(trials + 1)
            break_if(found | self.progress.interrupted())


class TrustRegion(SmoothMethod):
    name, descent, linear_solver, defaults = "trust-region", _NewtonSteps, "cg", (10_000, 1e-8)

    def _objective(self, point: Point, progress: Progress) -> Objective:
        if point.columns > FEW or factorising([cost := as_stage(self._cost)]) < COSTLY:
            return super()._objective(point, progress)
        opaque = any(hasattr(e.attr, "kernel") for e in parts_of(self.problem.rows))  # a user's C may have kinks
        return SecantObjective(point, cost, progress, smooth=not opaque and not Kinks(self.problem).groups)
