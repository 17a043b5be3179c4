"""Least squares by Levenberg-Marquardt. Bounds are kept by projection, and other constraints by penalties."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from time import perf_counter
from typing import Any

from caspar.arrays import on_host
from caspar.backends.base import Backend
from caspar.backends.interpreter import Interpreter
from caspar.graph import walk
from caspar.graph.node import BOOL, F64, Type, maximum
from caspar.linear.choose import flat_system_for, residual_count, system_for
from caspar.linear.flat import Flat
from caspar.linear.schur import Schur
from caspar.linear.system import NO_COLUMN, System
from caspar.model.constraints import Formulation
from caspar.model.symbols import Symbol
from caspar.program.language import Buffer, Var, when
from caspar.solvers.course import Course
from caspar.solvers.escape import Escape
from caspar.solvers.lagrangian import AugmentedLagrangian, with_own_stages
from caspar.solvers.lm.algorithm import levenberg_marquardt
from caspar.solvers.method import Method
from caspar.solvers.objective import Objective, as_stage
from caspar.solvers.penalty import Penalty
from caspar.solvers.probe import Probe
from caspar.solvers.progress import Progress, Reason, Role
from caspar.solvers.stopping import VANISHED, Stopping
from caspar.terms.lowered import Lowered
from caspar.terms.setup import Binding, Setup
from caspar.terms.squares import LeastSquares
from caspar.terms.stage import Precomputed

#: From this many residuals on, a GPU is quicker.
GPU_RESIDUALS = 50_000
#: Up to this many, a probe for a saddle is interpreted sooner than it is compiled.
INTERPRETED_RESIDUALS = 2000


class LevenbergMarquardt(Method):
    name = "lm"

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.model, self.problem, self._linear_solver = Lowered(problem), problem, options.get("linear_solver", "auto")
        self._cost = self.model.scalar(problem.objective)
        self._penalty = Penalty(self.model, problem) if problem.constraints else None
        self.squares = LeastSquares(self.model, self._cost, self._penalty.terms() if self._penalty else ())

    def prefers_gpu(self) -> bool:
        return residual_count(self.squares) >= GPU_RESIDUALS

    def stage(self, progress: Progress, setup: Setup, backend: Backend, real: Type) -> None:
        self._backend, self._setup = backend, setup
        self._small = residual_count(self.squares) <= INTERPRETED_RESIDUALS
        if self._penalty or progress.role is Role.MEMBER:
            self.system: System = flat_system_for(self.squares, self._linear_solver, setup)
        else:
            self.system = system_for(self.squares, self._linear_solver, real, backend.trips, setup)
        self.point = point = self.system.point if isinstance(self.system, Flat) else None
        self.mixed = isinstance(self.system, Schur) and real != F64
        self._probe = None
        if point and self._penalty:
            course = AugmentedLagrangian(progress, point, self._cost, self._penalty, setup)
            self._course: Course = course
            self._probe = Probe(course.objective, progress)
        else:
            self._course = Course(progress)
            if point and progress.role is not Role.ATTENDED:
                self._probe = Probe(Objective(with_own_stages(point, setup), as_stage(self._cost)), progress)
        self.memory = self._course.memory | {"descended": Buffer("descended", F64, 1)}
        self.linear_solver, self.defaults = self.system.name, (10_000, 1e-9) if self.system.direct else (1000, 1e-6)
        self._tests, self._descended, self._suspect = Stopping(self.system, self._course), Var(BOOL), Var(BOOL)
        self._course.run(self._minimise)

    def prepare(self) -> None:
        self._course.prepare()
        self.system.forget()
        if not self._penalty:
            constant = Precomputed(self.squares.constant.size, self.squares.constant)
            self._course.progress.offset.set(self._setup.load(constant.read(0)))

    def remember(self) -> None:
        self._course.remember()

    def _minimise(self) -> None:
        course, probe, tests, descended = self._course, self._probe, self._tests, self.memory["descended"]
        attended = self.mixed and course.progress.role is Role.ATTENDED
        coarse = self.system.coarse if attended and isinstance(self.system, Schur) else None
        levenberg_marquardt(self.system, course, tests, coarse)
        descended[0] = (descended[0] > 0) | (tests.longest_step > 0)
        self._descended.set(descended[0])
        if self._penalty:  # JᵀJ misses the constraints' curvature, however many steps were taken
            self._suspect.set(course.ended(Reason.STATIONARY, Reason.ROUNDING, Reason.STALLED))
        else:  # descent ends at a saddle only if it never began, or if it was blind to a direction
            converged = course.ended(Reason.STATIONARY, Reason.ROUNDING) & (tests.cost > VANISHED * tests.initial_cost)
            self._suspect.set(converged & (~self._descended | (self.system.blind > 0)))
        if probe:
            with when(self._suspect):
                probe.f.attempt(0)
                probe.f.advance()
                probe(maximum(course.tol * tests.cost, tests.noise()))
                with when(probe.found):
                    course.begin_again()
                with when(course.changed):
                    probe.f.advance()

    def in_doubt(self, bound: Binding) -> bool:
        return not self._probe and bool(bound.space[self._suspect])

    def reconsider(self, bound: Binding, start: Mapping[Any, Any]) -> None:
        space, progress = bound.space, self._course.progress
        if not self.in_doubt(bound):
            return
        with space.memory.active():
            start = self.model.bounds.inside(start, bound.data.values)
            point = start | self.fetch(bound, space.memory.read)
            if space[self._descended] and not self._was_blind(bound, start, point):
                return
        escape, seconds, began = self._escape, space[progress.time_limit] - space[progress.reached], perf_counter()
        lower = escape.lower_than(point, bound.data.values, space[progress.tol], seconds)
        if lower is None and perf_counter() - began >= seconds:  # a search that was cut short proves nothing
            space[progress.reason] = Reason.TIME_LIMIT
        elif lower is not None and space[progress.nit] >= space[progress.max_iter]:
            space[progress.reason] = Reason.MAX_ITERATIONS
        elif lower is not None:
            with space.memory.active():
                self.load(bound, lower)
            space[progress.reason], space[self._course.changed] = Reason.RUNNING, True

    def _was_blind(self, bound: Binding, start: Mapping[Any, Any], point: Mapping[Any, Any]) -> bool:
        """A loss that rejects outliers empties columns by itself; an unknown that a symmetry holds stays put."""
        if bound.space[self.system.blind] == NO_COLUMN:
            return self._small or all(x.op != "robust" for x in walk.nodes(term.cost for term in self.squares.terms))
        return any((on_host(x) == on_host(start[symbol])).any() for symbol, x in point.items())

    @cached_property
    def _escape(self) -> Escape:
        return Escape(self.problem, Interpreter() if self._small else self._backend)

    def load(self, bound: Binding, start: Mapping[Any, Any]) -> None:
        if isinstance(self.system, Schur) and any(x.fixed is not None for x in self.model.bounds.written):
            self.model.bounds.inside(start, bound.data.values)  # only to check: the first move goes inside
        self.place(bound, start)

    def place(self, bound: Binding, start: Mapping[Any, Any]) -> None:
        (self.system.load if isinstance(self.system, Schur) else super().place)(bound, start)

    def fetch(self, bound: Binding, read: Callable[..., Any]) -> dict[Symbol, Any]:
        return self.system.fetch(bound, read) if isinstance(self.system, Schur) else super().fetch(bound, read)
