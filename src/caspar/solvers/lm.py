"""Levenberg-Marquardt, with Nielsen's rule for the damping. Bounds are kept by projection, with an active set."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np

from caspar.backends.base import Backend
from caspar.backends.interpreter import Interpreter
from caspar.graph import walk
from caspar.graph.node import BOOL, Type, finite, maximum, minimum, select
from caspar.linear.choose import flat_system_for, residual_count, system_for
from caspar.linear.system import NO_COLUMN, System
from caspar.model.constraints import Formulation
from caspar.model.symbols import Symbol
from caspar.program.language import Var, loop, when
from caspar.solvers.course import Course
from caspar.solvers.escape import Escape
from caspar.solvers.lagrangian import AugmentedLagrangian
from caspar.solvers.method import Method
from caspar.solvers.penalty import Penalty
from caspar.solvers.probe import Probe
from caspar.solvers.progress import Progress, Reason
from caspar.solvers.stopping import VANISHED, Stopping
from caspar.terms.data import Data
from caspar.terms.lowered import Lowered
from caspar.terms.setup import Binding, Setup
from caspar.terms.squares import LeastSquares

MOST_DAMPING, PROBE_GROWTH = 1e32, 30
#: From this many residuals on, a GPU is quicker.
GPU_RESIDUALS = 50_000
#: Up to this many, a probe for a saddle is interpreted sooner than it is compiled.
INTERPRETED_RESIDUALS = 2000


class LevenbergMarquardt(Method):
    name = "lm"

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.model, self._problem, self._linear_solver = Lowered(problem), problem, options.get("linear_solver", "auto")
        self._cost = self.model.scalar(problem.objective)
        self._penalty = Penalty(self.model, problem) if problem.constraints else None
        self.squares = LeastSquares(self.model, self._cost, self._penalty.terms() if self._penalty else ())

    def prefers_gpu(self) -> bool:
        return residual_count(self.squares) >= GPU_RESIDUALS

    def stage(self, progress: Progress, setup: Setup, backend: Backend, real: Type) -> None:
        self._backend, self._small = backend, residual_count(self.squares) <= INTERPRETED_RESIDUALS
        if self._penalty:
            flat = flat_system_for(self.squares, self._linear_solver, setup)
            course = AugmentedLagrangian(progress, flat.point, self._cost, self._penalty, setup)
            self.system: System = flat
            self._course: Course = course
            self._probe: Probe | None = Probe(course.objective, progress)
        else:
            self.system = system_for(self.squares, self._linear_solver, real, backend.trips, setup)
            self._course, self._probe = Course(progress), None
        self.linear_solver, self.defaults = self.system.name, (10_000, 1e-9) if self.system.direct else (1000, 1e-6)
        self._tests = Stopping(self.system, self._course)
        self._course.run(self._minimise)

    def _minimise(self) -> None:
        course, probe = self._course, self._probe
        levenberg_marquardt(self.system, course, self._tests)
        if probe:  # JᵀJ misses the constraints' curvature, however many steps were taken
            with when(course.ended(Reason.STATIONARY, Reason.ROUNDING, Reason.STALLED)):
                probe.f.attempt(0)
                probe.f.advance()
                probe(maximum(course.tol * self._tests.cost, self._tests.noise()))
                with when(probe.found):
                    course.begin_again()
                with when(course.changed):
                    probe.f.advance()

    def reconsider(self, bound: Binding) -> None:
        space, progress = bound.space, self._course.progress
        if self._probe or space[progress.reason] not in (Reason.STATIONARY, Reason.ROUNDING):
            return
        self._descended |= space[self._tests.longest_step] > 0
        if not self._may_be_saddle(bound):
            return
        with space.memory.active():
            point = {**self._start, **self.fetch(bound)}
        escape, seconds, began = self._escape, space[progress.time_limit] - space[progress.reached], perf_counter()
        lower = escape.lower_than(point, bound.data.values, space[progress.tol], seconds)
        if lower is None and perf_counter() - began >= seconds:  # a search that was cut short proves nothing
            space[progress.reason] = Reason.TIME_LIMIT
        elif lower is not None and space[progress.nit] >= space[progress.max_iter]:
            space[progress.reason] = Reason.MAX_ITERATIONS
        elif lower is not None:
            with space.memory.active():
                self.system.load(bound, lower)
            space[progress.reason], space[self._course.changed] = Reason.RUNNING, True

    def _may_be_saddle(self, bound: Binding) -> bool:
        """Descent ends at a saddle only if it never began, or if it was blind to a direction."""
        space, tests = bound.space, self._tests
        if space[tests.cost] <= VANISHED * space[tests.initial_cost]:
            return False
        if not self._descended:
            return True
        if not space[self.system.blind]:
            return False
        if space[self.system.blind] == NO_COLUMN:  # but a loss that rejects outliers empties columns of its own accord
            return self._small or all(x.op != "robust" for x in walk.nodes(term.cost for term in self.squares.terms))
        with space.memory.active():  # an unknown that a symmetry holds has never moved
            return any((x == self._start[symbol]).any() for symbol, x in self.fetch(bound).items())

    @cached_property
    def _escape(self) -> Escape:
        return Escape(self._problem, Interpreter() if self._small else self._backend)

    def load(self, bound: Binding, start: Mapping[Any, np.ndarray], memory: Mapping[str, np.ndarray]) -> None:
        self._start, self._descended = start, bool(memory.get("descended", False))
        self.system.load(bound, start)
        self._course.load(bound, memory)

    def fetch(self, bound: Binding) -> dict[Symbol, np.ndarray]:
        return self.system.fetch(bound)

    def remember(self, bound: Binding) -> dict[str, np.ndarray]:
        descended = self._descended or bound.space[self._tests.longest_step] > 0
        return self._course.remember(bound) | {"descended": np.array(descended)}

    def constant(self, values: Mapping[Any, np.ndarray]) -> float:
        return 0.0 if self._penalty else float(Data(values).flat(self.squares.constant)[0])


def levenberg_marquardt(system: System, course: Course, tests: Stopping) -> None:
    progress, damping, cost = course.progress, system.damping, tests.cost
    growth, accepted, counted, measured = Var(), Var(BOOL), Var(BOOL), Var(BOOL)

    def begin() -> None:
        damping.set(system.first_damping)
        growth.set(2)
        accepted.set(True)
        counted.set(True)
        tests.last_gradient.set(float("inf"))
        tests.longest_step.set(0)
        system.thorough.set(False)
        measured.set(False)

    def judge_step() -> None:
        # What looks like a solution is probed: with the least damping, then more, until a step gains or promises none.
        flat = tests.at_rounding_floor() | tests.vanished()
        settled = (tests.within_tolerance() | flat) & ~tests.matters(cost - system.trial_cost)
        with when(settled & system.thorough & finite(system.predicted) & ~tests.matters(system.predicted)):
            progress.stop(tests.within_tolerance(), Reason.STATIONARY)
            progress.stop(system.gradient <= tests.tol_grad, Reason.ROUNDING)
            progress.stop(True, Reason.STALLED)
        progress.stop(~settled & (progress.nit >= progress.max_iter), Reason.MAX_ITERATIONS)
        counted.set(progress.running() & ~settled)
        # Within the noise the cost cannot tell a good step from a bad one, but the gradient still can.
        gain, noise = cost - system.trial_cost, tests.noise()
        unresolved = tests.below_noise() & (system.predicted <= noise) & (gain >= -noise)
        accepted.set(counted & ((gain > 0) | unresolved))
        with when(accepted):
            agreement = select(unresolved | ~(system.predicted > 0), 1.0, gain / system.predicted)
            surplus = 2 * agreement - 1
            damping.set(maximum(damping * maximum(1 / 3, 1 - surplus * surplus**2), system.least_damping))
            growth.set(2)
            cost.set(minimum(cost, system.trial_cost))
            tests.longest_step.set(maximum(tests.longest_step, system.step_length))
        with when(counted & ~accepted):
            damping.set(damping * growth)
            growth.set(2 * growth)
        with when(counted):
            tests.last_gradient.set(system.scaled_gradient)
            progress.count_step()
        with when(settled):
            damping.set(select(system.thorough, PROBE_GROWTH * damping, system.least_damping))
        system.thorough.set(settled)

    def judge_point() -> None:
        with when(course.fresh()):
            cost.set(system.cost)
            tests.initial_cost.set(system.cost)
            course.begun()
        progress.gradient.set(system.gradient)
        with when(counted):
            course.record(cost=cost, optimality=tests.optimality(), damping=damping)
        progress.stop(~finite(cost) | ~finite(system.gradient), Reason.NOT_FINITE)
        progress.stop((damping > MOST_DAMPING) | ~finite(system.scaled_gradient), Reason.STALLED)
        progress.stop_if_interrupted()

    with when(course.fresh()):
        begin()
    with loop(progress.going):
        with when(~measured):
            with when(accepted):
                system.move(lambda: ~course.fresh())
            system.reset()
            system.linearize()
            judge_point()
            measured.set(True)
        with when(progress.going()):
            system.try_step(progress.interrupted)
            with when(progress.interrupted()):  # a solve that was cut short proves nothing
                system.thorough.set(False)
            judge_step()
            measured.set(False)
