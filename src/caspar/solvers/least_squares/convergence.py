"""The evidence that a least-squares solve hands to `Termination`.

Stationarity is the largest cosine between the residuals and a column of J. That alone can hide a long, flat valley, so
the error in the cost is the decrease that the undamped Gauss-Newton step predicts. Where J is singular at a minimum,
that prediction is empty: then no step may gain, from the undamped one down to one that promises nothing.
"""

from __future__ import annotations

import math

from caspar.execution.progress import Reason
from caspar.ir.program.language import Var, clear, when
from caspar.ir.scalar.node import BOOL, Node, Scalar, finite, maximum, minimum, node_of, select, sqrt
from caspar.solvers.common.outer_loop import OuterLoop
from caspar.solvers.common.termination import ROUNDING, Termination, ratio
from caspar.solvers.least_squares.systems.system import System

#: The rounding of the scaled gradient, relative to the residuals' norm.
GRADIENT_ROUNDING = 4 * ROUNDING
#: What an iterative solve leaves of the gradient may be worth this part of the cost, over the unknowns' whole size.
UNSEEN = 1e-2
#: Where it can bound what it leaves of the decrease, that may be this part of the tolerance.
NEGLIGIBLE = 1e-2
#: A step that moves the residuals by at most so many of their roundings, column by column, is itself rounding.
NOISY_STEP = 1e3
#: The cost is flat along a step if it does not change measurably, where so many times that was predicted.
FLAT = 10
#: A singular J is no free gauge if an unknown has grown this much: it has swamped the data that it is added to.
SWAMPING = 1e14
#: A measure that a step leaves more than this of has stopped shrinking.
STAGNANT = 0.9
#: The cost that counts as zero; and the same where it crawls, and has also shrunk as `Termination.vanished` asks.
UNDERFLOW, CRAWLED_TO = 1e-300, 1e-50


class Convergence(Termination):
    def __init__(self, system: System, outer: OuterLoop) -> None:
        super().__init__(outer.progress, outer.tol)
        self.system, self.last_gradient = system, Var()
        #: The least of each among the undamped steps that were refined.
        self._least_predicted, self._least_bias = Var(), Var()
        #: The curvature that J has missed while backtracking; and whether it falls away as the steps shorten.
        self._curvature, self.bends = Var(), Var(BOOL)
        #: Whether the undamped step was exact; and whether it promised more than rounding could hide.
        self.exact, self.promised_more = Var(BOOL), Var(BOOL)
        #: Whether it left nothing of the gradient, and no direction to the damping.
        self.clear_cut = Var(BOOL)
        #: How many columns it found to depend on others.
        self.dependent = Var()

    def begin(self) -> None:  # type: ignore[override]
        super().begin(self.system.cost)
        self.cost.set(self.system.cost)
        for least in (self.last_gradient, self._least_predicted, self._least_bias):
            least.set(math.inf)
        clear(self.promised_more, self.dependent)

    def observe(self) -> None:  # type: ignore[override]
        """Rounding e in the residuals makes the exact step predict at most ½‖e‖², however large they are."""
        system = self.system
        super().observe(self.cost, system.extent, 2 * ROUNDING**2 * (system.magnitude + system.extent))
        self.stationarity.set(ratio(system.scaled_gradient, self._residual_norm()))
        self.progress.gradient.set(system.gradient)
        x_norm = sqrt(maximum(system.extent, 2 * self.change()))
        # Until the cost has fallen, the unknowns' size says nothing of how far the solution is.
        sized = (self.change() > UNSEEN * abs(self.cost)) | system.recedes
        system.accuracy.set(select(sized, UNSEEN * abs(self.cost) / x_norm, 0.0))
        system.negligible.set(NEGLIGIBLE * self.tol * self.scale())
        system.rounding.set(GRADIENT_ROUNDING * self._residual_norm())

    def _residual_norm(self) -> Node:
        return sqrt(2 * abs(self.cost))

    def vanished(self, error: Scalar) -> Node:
        """A solution at the origin has no rounding to come down to. Gauss-Newton is quick enough to reach underflow,
        unless J is singular there and it crawls."""
        left = maximum(abs(self.cost), abs(node_of(error)))
        crawls = self.system.scaled_gradient >= STAGNANT * self.last_gradient
        return (left <= UNDERFLOW) | (crawls & (left <= CRAWLED_TO) & super().vanished(left))

    # These steer.

    def resolution(self) -> Node:
        """A bound on how far rounding moves the cost, so on the least gain that can be measured."""
        return ROUNDING * (abs(self.cost) + self._residual_norm() * sqrt(self.system.magnitude + self.extent))

    def measurable(self) -> Node:
        """The least gain that both matters and can be measured."""
        return maximum(self.tol * self.scale(), self.resolution())

    def gain(self) -> Node:
        return self.cost - self.system.trial_cost

    def _below_resolution(self) -> Node:
        """Whether no single unknown could lower the cost measurably."""
        return 0.5 * self.system.scaled_gradient**2 <= self.resolution()

    def at_floor(self) -> Node:
        stagnant = self.system.scaled_gradient >= STAGNANT * self.last_gradient
        return (self._below_resolution() & stagnant) | self.vanished(self.cost)

    def is_near(self) -> Node:
        return self.is_stationary() | self.at_floor()

    def is_zero(self) -> Node:
        """An exact fit needs no more evidence, as no cost is negative."""
        return (abs(self.cost) <= self.noise) | self.vanished(self.cost)

    def is_unresolved(self) -> Node:
        """Whether the cost cannot tell this step from a bad one. The gradient still can."""
        resolution = self.resolution()
        return self._below_resolution() & (self.system.predicted <= resolution) & (self.gain() >= -resolution)

    def is_worthwhile(self) -> Node:
        """The resolution is only a bound, so a gain below it counts too if a tight solve has predicted it."""
        gain, predicted = self.gain(), self.system.predicted
        foreseen = self.system.tight & (abs(gain - predicted) < predicted / 2) & (gain > self.tol * self.scale())
        return ((gain > self.measurable()) | foreseen) & ~self.is_zero()

    def is_damped_out(self) -> Node:
        """Whether the damping outweighs the curvature along the step."""
        return self.system.damping_term > self.system.most_damped * self.system.predicted

    def missed_curvature(self) -> Node:
        """Along the step and relative to D: what the cost has beyond that of JᵀJ."""
        return 2 * (self.system.predicted - self.gain()) / self._scaled_square()

    def needs_refinement(self) -> Node:
        """Whether to take an undamped step that was no proof, and solve again from its end."""
        predicted = self.system.predicted
        return (predicted <= self.measurable()) & (~self.exact | (predicted < STAGNANT * self._least_predicted))

    def refined(self) -> Node:
        """Note such a step. Returns whether refinement still makes progress."""
        system = self.system
        progressed = (system.predicted < STAGNANT * self._least_predicted) | (system.bias < STAGNANT * self._least_bias)
        for least, value in ((self._least_predicted, system.predicted), (self._least_bias, system.bias)):
            least.set(minimum(least, value))
        return progressed

    # These judge.

    def _is_exact(self) -> Node:
        """Whether the step solves the undamped equations. Along a direction of curvature σ² below the damping, the
        gradient σ·r stays whole in their residual, while the prediction shows nothing of the gain ½r²."""
        system = self.system
        rounding = system.rounding**2
        curved = self._is_curved()
        noise = curved & (self._scaled_square() <= NOISY_STEP**2 * self.noise)
        small = curved & (system.bias <= system.accuracy**2) & (system.singular_bias <= rounding)
        small &= system.recedes  # it then always has directions that are nearly flat
        return ~system.unfinished & (noise | small | (system.bias <= rounding))

    def _is_curved(self) -> Node:
        """Whether the curvature along the step outweighs the damping."""
        return self.system.damping_term <= 2 / 3 * self.system.predicted

    def _scaled_square(self) -> Node:
        """δᵀ D δ."""
        return self.system.damping_term / self.system.damping

    def judge_undamped_step(self) -> None:
        self.dependent.set(self.system.dependent)
        singular = (self.dependent > 0) | self.system.degenerate | self.system.singular_block
        self.progress.stop(singular & (self.system.growth > SWAMPING) & ~self.is_zero(), Reason.PLATEAU)
        predicted = abs(self.system.predicted)
        clear(self._curvature, self.bends)
        self.exact.set(self._is_exact() | self.is_zero())
        unbiased = self._is_curved() & (self.system.bias <= self.system.rounding**2)
        self.clear_cut.set(unbiased & self.dependent.eq(0) & ~self.is_zero())
        self.promised_more.set(~(predicted <= self.measurable()) & ~self.is_zero())
        self.conclude(select(self.is_zero(), abs(self.cost), predicted), self.exact, self.at_floor())

    def judge_backtracking(self, saturates: bool) -> None:
        system = self.system
        done = finite(system.predicted) & (system.predicted <= self.measurable())
        self._compare_curvature()
        if saturates:
            level, flat = self.gain() >= -self.measurable(), system.predicted > FLAT * self.measurable()
            self.progress.stop((flat | self.bends) & level & self.promised_more, Reason.PLATEAU)
            done &= level | ~self.promised_more
        with when(done):
            self.conclude(minimum(self.gain(), system.predicted), self.exact | self.promised_more, self.at_floor())
            self.progress.stop(True, Reason.STALLED)

    def _compare_curvature(self) -> None:
        """At a minimum, ever shorter steps show the same curvature that J misses. On a plateau the cost is flat; and
        if that is a curved valley, straight steps leave it only to fourth order, so their curvature falls away."""
        with when(~(abs(missed := self.system.predicted - self.gain()) <= 2 * self.resolution())):
            curvature = abs(missed) / self._scaled_square()
            self.bends.set(FLAT * curvature < self._curvature)
            self._curvature.set(curvature)
