"""A funnel line search (Gould and Toint, 2010; Kiessling, Leyffer and Vanaret, 2024).

The funnel is one number, the greatest violation allowed. A step that meets the switching condition must pass Armijo's
test on the barrier objective and stay within the funnel; any other must come a little inside it, and narrows it.
A convex quadratic programme needs no search.
"""

from __future__ import annotations

from caspar.ir.program.language import Var, break_if, clear, loop, otherwise, when
from caspar.ir.scalar.node import BOOL, Node, finite, maximum, minimum, select
from caspar.solvers.common.termination import EPS
from caspar.solvers.nlp.iterate import PointValues
from caspar.solvers.nlp.step import NewtonStep

#: The funnel at first, over the violation; the same for a cautious start; and the share that a narrowing keeps.
FUNNEL, CAUTIOUS_FUNNEL, FUNNEL_KEEP = 1e4, 10.0, 0.5
#: A step that does not lower the barrier objective may not raise the violation by more than this factor.
VIOLATION_GROWTH = 2.0
#: No step may raise the barrier objective by this much more than it could be expected to change.
MERIT_GROWTH = 1e6


class LineSearch:
    def __init__(self, newton: NewtonStep) -> None:
        self.it, self.newton, self.residuals = newton.it, newton, newton.residuals
        self.cautious, self._funnel, self._first_theta = Var(BOOL), Var(), Var()
        #: Restoration minimises this times the violation, plus the barrier.
        self.penalty = Var()
        #: The first length that was tried.
        self.longest = Var()
        #: A step that is lost in rounding is taken as it is, and so is one that is `forced`.
        self.tiny, self.forced, self.accepted, self._switched = (Var(BOOL) for _ in range(4))

    def begin(self) -> None:
        self._first_theta.set(maximum(self.it.current.theta, 1))
        self.widen()

    def widen(self) -> None:
        self._funnel.set(select(self.cautious, CAUTIOUS_FUNNEL, FUNNEL) * self._first_theta)

    def _merit(self, values: PointValues) -> Node:
        it = self.it
        return select(it.restoring, self.penalty * values.theta, values.cost) + it.mu * values.barrier

    def _is_acceptable(self) -> Node:
        it, current, trial, alpha, slope = self.it, self.it.current, self.it.trial, self.it.alpha, self.newton.slope
        rise, barrier = self._merit(trial) - self._merit(current), it.mu * abs(current.barrier)
        noise = select(it.restoring, 10 * EPS * self.penalty * current.theta, self.residuals.cost_rounding())
        armijo = rise <= noise + 10 * EPS * barrier + select(it.restoring, 0.1, 1e-8) * alpha * slope
        self._switched.set(it.restoring | (-alpha * slope > 0.999 * it.cost_unit * current.theta**2))
        inside = trial.theta <= 0.9999 * self._funnel
        inside &= (rise < 0) | (trial.theta <= VIOLATION_GROWTH * maximum(current.theta, 1))
        good = select(self._switched, armijo & (it.restoring | (trial.theta <= self._funnel)), inside)
        # Far from feasible, a step that lowers the violation by half the prediction is accepted at any cost.
        nearer = (trial.theta <= (1 - alpha / 2) * current.theta) & (current.theta > 1e-4 * self._first_theta)
        blows_up = rise > MERIT_GROWTH * (alpha * abs(slope) + it.cost_unit * (1 + current.theta))
        return (good | (nearer & ~it.restoring)) & ~blows_up

    def _fraction_to_boundary(self) -> Node:
        it = self.it
        fall = it.mu / select(it.convex, self.residuals.mean_product(), it.cost_unit)
        return minimum(maximum(1 - fall, 0.99), select(it.convex, 1 - 1e-4, 1 - 1e-8))

    def search(self) -> None:
        """Halve the step, from just short of the nearest bound, until it is accepted; then take it."""
        it, newton, trial, alpha, residuals = self.it, self.newton, self.it.trial, self.it.alpha, self.residuals
        tau = select(residuals.bounds > 0, self._fraction_to_boundary(), 1.0)
        self.longest.set(1 / maximum(newton.to_boundary_w / tau, 1))
        it.alpha_z.set(select(self.forced, 0.0, 1 / maximum(newton.to_boundary_z / tau, 1)))
        alpha.set(self.longest)
        self.tiny.set(newton.resolved <= 0)
        with loop():
            it.try_step()
            good = self._is_acceptable() | self.tiny | self.forced | it.convex
            self.accepted.set(good & finite(trial.cost + trial.theta))
            shortest = select(residuals.feasibility > residuals.termination.tol, 1e-8, 1e-14)
            break_if(self.accepted | ~(alpha / 2 >= shortest))
            alpha.set(alpha / 2)
        with when(self.accepted):
            narrowed = FUNNEL_KEEP * self._funnel + (1 - FUNNEL_KEEP) * trial.theta
            self._funnel.set(select(self._switched, self._funnel, narrowed))
            it.alpha_y.set(select(it.restoring, 1.0, select(it.convex, it.alpha_z, alpha)))
            it.accept()
            it.model.accept()
        with otherwise():
            clear(alpha)
            it.try_step()  # the model works at the trial point
