"""Levenberg-Marquardt on an `IncrementalSystem`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from caspar.backends.device import Device
from caspar.compiler.structure.blocks import blocks_by_rows
from caspar.compiler.structure.squares import NotLeastSquares
from caspar.errors import NotIncremental
from caspar.execution.progress import Progress
from caspar.execution.setup import Setup
from caspar.execution.unknowns import Leading, Placements
from caspar.ir.program.language import Buffer, Var, when
from caspar.ir.scalar.node import F64, Node, Type
from caspar.ir.stages import Precomputed
from caspar.model.constraints import Formulation
from caspar.model.losses import graduated_in, with_whole_rows
from caspar.model.proximal import proximal_terms
from caspar.solvers.common.outer_loop import OuterLoop
from caspar.solvers.least_squares.convergence import Convergence
from caspar.solvers.least_squares.incremental.layout import Task
from caspar.solvers.least_squares.incremental.system import IncrementalSystem
from caspar.solvers.least_squares.method import LevenbergMarquardt

#: The most terms, and the most blocks that their rows read in all, as each has code of its own.
MOST_TERMS, MOST_SLOTS = 48, 256


class IncrementalLm(LevenbergMarquardt):
    system: IncrementalSystem
    graduates = False

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        if problem.constraints:
            raise NotIncremental("it has constraints other than `lower`, `upper` and `fixed`")
        if problem.growing and graduated_in(problem.rows, problem.variables):
            raise NotIncremental("a Graduated loss changes every row as it narrows")
        if proximal_terms(problem.formulas):
            raise NotIncremental("it is no sum of squares")
        try:
            super().__init__(problem.with_objective(with_whole_rows(problem.objective)), options)
        except NotLeastSquares:
            raise NotIncremental("it is no sum of squares") from None
        if (found := blocks_by_rows(self.squares)) is None:
            raise NotIncremental("a residual has a long sum or product, or an iteration, of the unknowns")
        if len(found.terms) > MOST_TERMS or sum(len(term.slots) for term in found.terms) > MOST_SLOTS:
            raise NotIncremental("its rows are of too many kinds, or read too many unknowns")
        self.structure = found

    def prefers_gpu(self) -> bool:
        """A change reaches few fronts, and each waits for the one before."""
        return False

    def stage(self, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
        self._setup, self.point, self._mixed, self._enough = setup, None, False, Var()
        self.system = system = IncrementalSystem(self.squares, self.structure, progress)
        self._outer, self.memory = OuterLoop(progress), {name: Buffer(name, F64, 1) for name in ("descended", "cost")}
        self.linear_solver, self.defaults = system.name, (10_000, 1e-9)
        constant = self.squares.constant
        self._constant = system.sources.load(Precomputed(constant.size, constant).read(0)) if constant.rules else 0.0
        system.stage_other_tasks()
        if self.problem.growing:  # or else another program solves, and this is for its covariances and marginals
            with when(system.task.eq(Task.SOLVE)):
                self._outer.run(self._minimise)
        self.kept = system.layout()

    def prepare(self) -> None:
        self._outer.progress.offset.set(self._constant)

    def remember(self) -> None:
        progress = self._outer.progress
        self.memory["cost"][0] = progress.sign * progress.cost - progress.offset

    def _was_descended(self, tests: Convergence) -> Node:
        """An earlier descent says nothing of rows that have since added to the cost."""
        same = tests.initial_cost <= self.memory["cost"][0] + tests.measurable()
        return super()._was_descended(tests) & same

    @cached_property
    def placements(self) -> Placements:
        return Placements(Leading(blocks.x, family.symbols) for family, blocks in self.system.blocks.items())
