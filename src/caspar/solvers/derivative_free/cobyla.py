"""COBYLA needs no derivatives, and is SciPy's. This program gives it the model's values, and its verdict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from caspar.backends.device import Device
from caspar.compiler.autodiff.scales import tails
from caspar.compiler.codegen.point import Point
from caspar.compiler.problem import LoweredProblem
from caspar.execution.progress import Progress
from caspar.execution.setup import Setup
from caspar.ir.program.language import Buffer, Var, clear, parallel, when
from caspar.ir.program.records import Columns
from caspar.ir.scalar.node import BOOL, F64, Type
from caspar.model.constraints import Formulation
from caspar.solvers.common.method import Method
from caspar.solvers.common.termination import Termination, ratio


class Cobyla(Method):
    """Each run makes the start plus `step` the trial point, and leaves the objective and the gaps there in `values`.

    If the host has set `judging`, it also judges the `gain` that a search around the best point has found.
    """

    name, linear_solver, defaults = "cobyla", "none", (10_000, 1e-8)

    point: Point

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.problem, self.model, self.memory = problem, LoweredProblem(problem), {}
        self._rows = self.model.stage([problem.objective, *(c.gap for c in problem.constraints)])

    def prefers_gpu(self) -> bool:
        return False

    def stage(self, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
        point = self.point = Point(self.model, setup)
        self.step = Buffer("step", F64, point.n)
        #: The start, which is zero on a manifold; and the least and the greatest step.
        self.room = Columns("room", F64, point.n, 3)
        for segment in point.segments:
            with parallel(segment.count) as i:
                segment.set_step(i, [self.step[j] for j in segment.columns(i)])
                for j, ends in zip(segment.columns(i), segment.step_bounds(i)):
                    self.room[j] = [0.0 if segment.family.manifold else segment.x[i], *ends]
            segment.retract()
        self.values, self.tails = point.evaluate([self._rows, tails(self._rows)], trial=True)
        progress.started.set(True)
        termination = self.termination = Termination(progress)
        self.judging, self.gain = Var(BOOL), Var()
        with when(self.judging):
            clear(termination.extent, termination.feasibility)
            termination.stationarity.set(ratio(self.gain, termination.scale()))
            termination.conclude(self.gain, exact=True, at_floor=self.gain <= termination.noise)
            progress.cost.set(termination.cost)
            self.judging.set(False)
