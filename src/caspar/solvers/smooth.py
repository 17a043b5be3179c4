"""What the methods for any smooth objective share: the unknowns, the cost, and the way to take constraints."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from caspar.backends.base import Backend
from caspar.graph import walk
from caspar.graph.node import Type
from caspar.linear.choose import ASSUMED_ROWS
from caspar.model.constraints import Formulation
from caspar.solvers.course import Course
from caspar.solvers.descent import Descent
from caspar.solvers.lagrangian import AugmentedLagrangian
from caspar.solvers.method import Method
from caspar.solvers.objective import Objective, as_stage
from caspar.solvers.penalty import Penalty
from caspar.solvers.probe import Probe
from caspar.solvers.progress import Progress
from caspar.terms.lowered import Lowered
from caspar.terms.point import Point
from caspar.terms.setup import Setup
from caspar.terms.stage import Stage, stages

#: From this many operations in one evaluation on, a GPU is quicker.
GPU_OPERATIONS = 2_000_000


def operations(targets: list[Stage]) -> int:
    """Roughly how many operations it takes to evaluate some stages."""
    return sum(
        math.prod(loop.index.value or ASSUMED_ROWS for loop in rule.loops) * len(walk.nodes(rule.values))
        for stage in stages(targets)
        for rule in stage.rules
    )


class SmoothMethod(Method):
    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.problem, self.model, self._options = problem, Lowered(problem), options
        self._cost = self.model.scalar(problem.objective)
        self._penalty = Penalty(self.model, problem) if problem.constraints else None

    @abstractmethod
    def descent(self, probe: Probe, course: Course, options: Mapping[str, Any]) -> Descent: ...

    def operations(self) -> int:
        return operations([as_stage(self._cost), *([self._penalty.gaps] if self._penalty else [])])

    def prefers_gpu(self) -> bool:
        return self.operations() >= GPU_OPERATIONS

    def stage(self, progress: Progress, setup: Setup, backend: Backend, real: Type) -> None:
        point = self.point = Point(self.model, setup)
        if self._penalty:
            lagrangian = AugmentedLagrangian(progress, point, self._cost, self._penalty, setup)
            self._course: Course = lagrangian
            probe = lagrangian.probe
        else:
            self._course, probe = Course(progress), Probe(Objective(point, as_stage(self._cost), progress), progress)
        self.memory = self._course.memory
        self._course.run(self.descent(probe, self._course, self._options).minimise)

    def prepare(self) -> None:
        self._course.prepare()

    def remember(self) -> None:
        self._course.remember()
