"""Levenberg-Marquardt's loop: linearise, try the damped step, and move the damping by Nielsen's rule."""

from __future__ import annotations

from caspar.graph.node import BOOL, finite, maximum, minimum, select
from caspar.linear.system import System
from caspar.program.language import Var, loop, when
from caspar.solvers.course import Course
from caspar.solvers.progress import Reason
from caspar.solvers.stopping import Stopping

MOST_DAMPING, PROBE_GROWTH = 1e32, 30
#: A step crawls if it gains less than this part of the cost.
CRAWLING = 1e-3
#: It closes in if it gains less than the one, and leaves less than the other of the gradient.
CLOSING, SHRINKING = 1e-2, 0.2


def levenberg_marquardt(system: System, course: Course, tests: Stopping, coarse: Var | None) -> None:
    """`coarse` says that the system lacks digits. The solve then stalls once it crawls, for the host to add some."""
    progress, damping, cost = course.progress, system.damping, tests.cost
    growth, gained, accepted, counted, measured = Var(), Var(), Var(BOOL), Var(BOOL), Var(BOOL)

    def begin() -> None:
        damping.set(system.first_damping)
        growth.set(2)
        accepted.set(True)
        counted.set(True)
        tests.last_gradient.set(float("inf"))
        tests.longest_step.set(0)
        system.thorough.set(False)
        measured.set(False)
        gained.set(1)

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
        gained.set(select(accepted, gain / cost, 1.0))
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
        system.closing_in.set((gained < CLOSING) & (system.scaled_gradient < SHRINKING * tests.last_gradient))
        with when(counted):
            course.record(cost=cost, optimality=tests.optimality(), damping=damping)
        progress.stop(~finite(cost) | ~finite(system.gradient), Reason.NOT_FINITE)
        progress.stop((damping > MOST_DAMPING) | ~finite(system.scaled_gradient), Reason.STALLED)
        progress.stop_if_interrupted()
        if coarse is not None:
            progress.stop(coarse & (gained < CRAWLING) & (progress.nit < progress.max_iter), Reason.STALLED)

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
