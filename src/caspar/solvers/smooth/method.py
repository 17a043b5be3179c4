"""What the methods for any smooth objective share: the unknowns, the cost, and the way to take constraints."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from caspar.backends.device import Device
from caspar.compiler.codegen.point import Point
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.design import Table, table_of
from caspar.compiler.structure.squares import rows_of
from caspar.execution.progress import Progress
from caspar.execution.setup import Setup
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import Type
from caspar.ir.stages import Stage, factorising, stages
from caspar.model.constraints import Formulation
from caspar.solvers.common.lagrangian import AugmentedLagrangian
from caspar.solvers.common.method import Method
from caspar.solvers.common.objective import Objective, as_stage
from caspar.solvers.common.outer_loop import OuterLoop
from caspar.solvers.common.penalty import Penalty
from caspar.solvers.common.regression import RegressionObjective
from caspar.solvers.common.second_order import SecondOrderTest
from caspar.solvers.smooth.descent import Descent

#: From this many operations in one evaluation on, a GPU is quicker.
GPU_OPERATIONS = 2_000_000


def operations(targets: list[Stage]) -> int:
    """Roughly how many operations it takes to evaluate some stages."""
    rules = [rule for stage in stages(targets) for rule in stage.rules if not (stage.operation and rule.direction)]
    return sum(rows_of(rule.loops) * len(walk.nodes(rule.values)) for rule in rules) + factorising(targets)


class SmoothMethod(Method):
    descent: type[Descent]

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.problem, self.model, self._options = problem, LoweredProblem(problem), options
        self._cost = self.model.scalar(problem.objective)
        self._penalty = Penalty(self.model, problem) if problem.constraints else None

    def operations(self) -> int:
        return operations([as_stage(self._cost), *([self._penalty.gaps] if self._penalty else [])])

    def _objective(self, point: Point, progress: Progress) -> Objective:
        cost = as_stage(self._cost)
        return (
            RegressionObjective(point, cost, progress, self.table) if self.table else Objective(point, cost, progress)
        )

    @cached_property
    def table(self) -> Table | None:
        """Of data, if the cost is a regression's."""
        variables = self.problem.variables
        if any(x.manifold for x in variables):
            return None
        return table_of(as_stage(self._cost), self.model.unknown, sum(x.size for x in variables))

    def prefers_gpu(self) -> bool:
        return self.operations() >= GPU_OPERATIONS

    def stage(self, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
        point = self.point = Point(self.model, setup)
        if self._penalty:
            lagrangian = AugmentedLagrangian(progress, point, self._cost, self._penalty, setup)
            self._outer: OuterLoop = lagrangian
            check = lagrangian.second_order
        else:
            self._outer = OuterLoop(progress)
            check = SecondOrderTest(self._objective(point, progress), progress)
        self.memory = self._outer.memory
        self._outer.run(self.descent(check, self._outer, self._options).minimise)

    def prepare(self) -> None:
        self._outer.prepare()

    def remember(self) -> None:
        self._outer.remember()
