"""Least squares by Levenberg-Marquardt. Bounds are kept by projection, and other constraints by penalties."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from caspar.backends.device import Device
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.squares import LeastSquares
from caspar.execution.progress import Progress, Reason, Role
from caspar.execution.setup import Setup
from caspar.execution.unknowns import Placements
from caspar.ir.program.language import Buffer, Var, when
from caspar.ir.scalar.node import BOOL, F64, FALSE, Node, Type, minimum, sqrt
from caspar.ir.stages import Precomputed
from caspar.model.constraints import Formulation
from caspar.model.losses import graduated_in
from caspar.solvers.common.lagrangian import AugmentedLagrangian, with_own_stages
from caspar.solvers.common.method import Method
from caspar.solvers.common.outer_loop import OuterLoop
from caspar.solvers.common.penalty import Penalty
from caspar.solvers.least_squares.algorithm import PERTURBATION, Iteration
from caspar.solvers.least_squares.checks import (
    CHECKS,
    INSENSITIVE,
    INTERPRETED_RESIDUALS,
    SYMMETRIC,
    Check,
    SecondOrderCheck,
)
from caspar.solvers.least_squares.convergence import Convergence
from caspar.solvers.least_squares.graduation import Graduation
from caspar.solvers.least_squares.review import Review
from caspar.solvers.least_squares.surrogate import Surrogate
from caspar.solvers.least_squares.systems.choose import affords_qr, system_for
from caspar.solvers.least_squares.systems.direct import Cholesky

#: From this many residuals on, a GPU is quicker.
GPU_RESIDUALS = 50_000
#: Descent that gains this part of the cost always counts.
SLIGHT = 1e-6


class LevenbergMarquardt(Method):
    name, graduates = "lm", True

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.model, self.problem = LoweredProblem(problem), problem
        self._linear_solver = options.get("linear_solver", "auto").replace("riccati", "auto")
        self._explicit = options.get("explicit_schur")
        self._threshold = options.get("sparsity_threshold")
        self._inverts = options.get("inverse")
        graduated = self.graduates and graduated_in([problem.objective], problem.variables)
        self._surrogate = Surrogate(self.model, problem.objective) if graduated else None
        self._cost = self.model.scalar((self._surrogate or problem).objective)
        self._penalty = Penalty(self.model, problem) if problem.constraints else None
        self.squares = LeastSquares(self.model, self._cost, self._penalty.terms() if self._penalty else ())
        self.squares.graduated = bool(graduated)

    def prefers_gpu(self) -> bool:
        return self.squares.residual_count >= GPU_RESIDUALS

    def stage(self, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
        self._setup = setup
        self.squares.needs_point |= self.squares.graduated or progress.role is not Role.ATTENDED
        self.system = system_for(
            self.squares,
            self._linear_solver,
            real,
            backend.trips,
            setup,
            progress.role,
            self._explicit,
            self._threshold,
        )
        self.point = point = self.system.point
        self._mixed = self.system.real != F64
        self.dtype, self.fallbacks = "float32" if self._mixed else "float64", {}
        if self._linear_solver == "auto" and self.system.name != "qr" and affords_qr(self.squares):
            self.fallbacks[Reason.ILL_CONDITIONED] = {"linear_solver": "qr"}
        if self._mixed:
            self.fallbacks = {Reason.STALLED: {}, Reason.ILL_CONDITIONED: {}}
        if progress.role is Role.ATTENDED and not self._penalty:
            self.system.watch_for_crawl(progress)
        if self.system.crawl or self.system.budget is not None:
            self.fallbacks[Reason.CRAWLING] = {"explicit_schur": True}
        self._outer = OuterLoop(progress)
        if point and self._penalty:
            self._outer = AugmentedLagrangian(progress, point, self._cost, self._penalty, setup)
        if point and self._surrogate:
            self._outer = Graduation(progress, self.system, self._surrogate, self.squares.cost_stage(), setup)
        self.memory = self._outer.memory | {"descended": Buffer("descended", F64, 1)}
        self.linear_solver, self.defaults = self.system.name, (10_000, 1e-9) if self.system.direct else (1000, 1e-6)
        #: The least change of the cost that counts.
        self._enough = Var()
        if self._inverts and isinstance(self.system, Cholesky):
            self.memory["inverse"] = Buffer("inverse", F64, self.system.n * self.system.n)
        self._outer.run(self._minimise)

    def prepare(self) -> None:
        self._outer.prepare()
        self.system.forget()
        if not self._penalty:
            constant = Precomputed(self.squares.constant.size, self.squares.constant)
            self._outer.progress.offset.set(self._setup.load(constant.read(0)))

    def remember(self) -> None:
        self._outer.remember()
        if self._inverts and isinstance(self.system, Cholesky):
            self.system.invert(self.memory["inverse"])

    def _minimise(self) -> None:
        outer, system, progress = self._outer, self.system, self._outer.progress
        attended = progress.role is Role.ATTENDED
        coarse = system.coarse if attended and self._mixed else None
        iteration = Iteration(system, outer, coarse, bool(self._penalty))
        iteration.run()
        tests, descended = iteration.tests, self.memory["descended"]
        with when(~progress.running() | attended):  # a member pauses after a step that may yet be taken back
            descended[0] = self._has_descended(tests)
        self._enough.set(tests.measurable())
        self._dependent, regular = tests.dependent, Var(BOOL)
        regular.set(~system.degenerate & ~(tests.promised_more & system.direct) & (tests.stationarity > SYMMETRIC))
        if isinstance(outer, AugmentedLagrangian):  # JᵀJ misses the constraints' curvature, whatever steps were taken
            stopped = outer.ended(Reason.STATIONARY, Reason.ROUNDING, Reason.STALLED)
            self._check(SecondOrderCheck(outer.second_order, progress), stopped)
            return
        left = dict[str, Var]()
        for doubt, due in self._doubts(tests).items():
            if self.point and not attended:
                self._check(CHECKS[doubt](self.squares, with_own_stages(self.point, self._setup), progress), due())
            else:
                left[doubt] = Var(BOOL)
                left[doubt].set(due())
        if left or not self.point:
            model = self.problem, self.model.bounds, progress, self.placements, not self.point
            evidence = left, self._enough, tests.dependent, regular
            self.review = Review(*model, *evidence, iteration.aside, outer.changed, descended, system.crawl)

    def _has_descended(self, tests: Convergence) -> Node:
        """Whether descent has led to the point, in this solve or in the one that it goes on from.

        A slight gain does not count: the first step has then broken a symmetry by less than rounding hides.
        """
        slight = minimum(10 / PERTURBATION**2 * self.system.unknowns * tests.resolution(), SLIGHT * abs(tests.cost))
        return self._was_descended(tests) | ((tests.longest_step > 0) & (tests.change() > slight))

    def _was_descended(self, tests: Convergence) -> Node:
        return self.memory["descended"][0] > 0

    def _doubts(self, tests: Convergence) -> dict[str, Callable[[], Node]]:
        """The checks that this model can need, and when. Most solves need neither."""
        system, ended, doubts = self.system, self._outer.ended, dict[str, Callable[[], Node]]()

        def plateau() -> Node:
            insensitive = INSENSITIVE * sqrt(2 * abs(tests.cost)) * system.insensitivity > 1
            stopped = ended(Reason.STATIONARY, Reason.ROUNDING, Reason.STALLED, Reason.ILL_CONDITIONED)
            return (
                stopped & ~tests.is_zero() & (insensitive | (INSENSITIVE * system.fading > 1) | (tests.dependent > 0))
            )

        def saddle() -> Node:
            """Descent ends on one only if it never began, or where JᵀJ misses a direction."""
            # Among many rows, a robust loss always empties some columns.
            outliers = system.nonlinearity.robust and self.squares.residual_count > INTERPRETED_RESIDUALS
            singular = (FALSE if outliers else system.degenerate) | (tests.promised_more & system.direct)
            unmoved = ~(self.memory["descended"][0] > 0)
            stopped = ended(Reason.STATIONARY, Reason.ROUNDING) & (unmoved | singular)
            return (stopped | (ended(Reason.STALLED) & unmoved & (not self._mixed))) & ~tests.is_zero()

        if system.nonlinearity.saturates:
            doubts["plateau"] = plateau
        if system.nonlinearity.any:
            doubts["saddle"] = saddle
        return doubts

    def _check(self, check: Check, due: Node) -> None:
        outer, progress = self._outer, self._outer.progress
        with when(due):
            check.enough.set(self._enough)
            check.dependent.set(self._dependent)
            check()
            with when(check.plateau):
                progress.reason.set(Reason.PLATEAU)
            with when(check.improved | progress.interrupted()):  # a search that was cut short proves nothing
                outer.begin_again()
                progress.stop_if_interrupted()
                check.point.accept(progress.running)

    @cached_property
    def placements(self) -> Placements:
        return super().placements if self.point else Placements(self.system.records)
