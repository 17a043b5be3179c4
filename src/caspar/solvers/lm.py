"""Levenberg-Marquardt, with Nielsen's rule for the damping. Bounds are kept by projection, with an active set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.backends.base import Backend
from caspar.graph.node import BOOL, Type, finite, maximum, minimum, select
from caspar.linear.choose import residual_count, system_for
from caspar.linear.system import System
from caspar.model.constraints import Formulation
from caspar.model.symbols import Symbol
from caspar.program.language import Var, loop, when
from caspar.solvers.method import Method
from caspar.solvers.progress import Progress, Reason
from caspar.solvers.stopping import Stopping
from caspar.terms.data import Data
from caspar.terms.lowered import Lowered
from caspar.terms.setup import Binding, Setup
from caspar.terms.squares import LeastSquares

FIRST_DAMPING, MOST_DAMPING, PROBE_GROWTH = 1e-4, 1e32, 30
#: From this many residuals on, a GPU is quicker.
GPU_RESIDUALS = 50_000


class LevenbergMarquardt(Method):
    name = "lm"

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.model, self._linear_solver = Lowered(problem), options.get("linear_solver", "auto")
        self.squares = LeastSquares(self.model, self.model.scalar(problem.objective))

    def prefers_gpu(self) -> bool:
        return residual_count(self.squares) >= GPU_RESIDUALS

    def stage(self, progress: Progress, setup: Setup, backend: Backend, real: Type) -> None:
        self.system = system_for(self.squares, self._linear_solver, real, backend.trips, setup)
        self.linear_solver, self.defaults = self.system.name, (10_000, 1e-9) if self.system.direct else (1000, 1e-6)
        levenberg_marquardt(self.system, progress, Stopping(self.system, progress))

    def load(self, bound: Binding, start: Mapping[Any, np.ndarray], memory: Mapping[str, np.ndarray]) -> None:
        self.system.load(bound, start)

    def fetch(self, bound: Binding) -> dict[Symbol, np.ndarray]:
        return self.system.fetch(bound)

    def constant(self, values: Mapping[Any, np.ndarray]) -> float:
        return float(Data(values).flat(self.squares.constant)[0])


def levenberg_marquardt(system: System, progress: Progress, tests: Stopping) -> None:
    damping, cost = system.damping, tests.cost
    growth, accepted, counted, measured = Var(), Var(BOOL), Var(BOOL), Var(BOOL)

    def begin() -> None:
        damping.set(FIRST_DAMPING)
        growth.set(2)
        accepted.set(True)
        counted.set(True)
        tests.last_gradient.set(float("inf"))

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
        with when(~progress.started):
            cost.set(system.cost)
            tests.initial_cost.set(system.cost)
            progress.started.set(True)
        progress.gradient.set(system.gradient)
        with when(counted):
            progress.record(cost=cost, optimality=tests.optimality(), damping=damping)
        progress.stop(~finite(cost) | ~finite(system.gradient), Reason.NOT_FINITE)
        progress.stop((damping > MOST_DAMPING) | ~finite(system.scaled_gradient), Reason.STALLED)
        progress.stop_if_interrupted()

    progress.resume()
    with when(~progress.started):
        begin()
    with when(progress.started):  # the host may have cancelled during a pause
        progress.stop_if_interrupted()
    with loop(progress.going):
        with when(~measured):
            with when(accepted):
                system.move(progress.started.node)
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
