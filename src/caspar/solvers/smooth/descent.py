"""The main loop of L-BFGS and the trust-region method, and what it measures for the convergence test.

Stationarity is the largest |g|/√D over the root of the cost's scale: for a sum of squares, the cosine between the
residuals and a column of J. The error in the cost is Newton's decrement, from the second-order check.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from caspar.execution.progress import Reason
from caspar.ir.program.language import Var, clear, lanes, loop, otherwise, when
from caspar.ir.scalar.node import BOOL, Node, finite, maximum, minimum, select, sqrt
from caspar.solvers.common.outer_loop import OuterLoop
from caspar.solvers.common.plateau import Plateau
from caspar.solvers.common.ray import Ray
from caspar.solvers.common.second_order import SecondOrderTest
from caspar.solvers.common.termination import ROUNDING, VANISHED, Termination, ratio

#: So many iterations in a row that lower neither the cost, beyond its rounding, nor the gradient stop the solve.
PATIENCE = 8
#: An inconclusive second-order check is repeated once g²/D has shrunk by this.
RECHECK = 1e-4
#: Once the iterations are spent, each of its searches takes at most so many Hessian products.
LAST_PRODUCTS = 300
#: At a singular minimum at the origin, the cost counts as rounding error once it has shrunk by this factor.
VANISHED_COST = 1e-27
#: No success if the cost fell by this many times its initial rounding error, yet rounding now blurs that decrease.
OUT_OF_RANGE = 1e8


class Descent(ABC):
    def __init__(self, check: SecondOrderTest, outer: OuterLoop, options: Mapping[str, Any]) -> None:
        self.f, self.check, self.outer, self.progress = check.f, check, outer, outer.progress
        self.termination = Termination(self.progress, outer.tol)
        #: Whether the trial point is to be accepted.
        self.found, self.initial_gradient = Var(BOOL), Var()
        self._stalled, self._least_cost, self._least_gradient, self._check_below = Var(), Var(), Var(), Var()
        self._steps, self._review_at, self._first_noise = Var(), Var(), Var()
        self._ray, self._plateau, self._peak = Ray(check.newton), Plateau(check), self.f.vector("peak")

    @abstractmethod
    def reset(self) -> None:
        """Discard the history of earlier steps."""

    @abstractmethod
    def step(self) -> None:
        """Look for a lower trial point, and set `found`."""

    def minimise(self) -> None:
        f, progress, outer, found = self.f, self.progress, self.outer, self.found
        with loop(progress.going):
            found.set(outer.fresh())
            with when(found):
                f.attempt(0)
                self.reset()
            with loop(lambda: ~found & progress.running()):
                with when(self._seems_converged()):
                    self._conclude()
                progress.stop(progress.nit >= progress.max_iter, Reason.MAX_ITERATIONS)
                with when(~found & progress.running()):
                    if f.preconditioner:
                        with when(f.preconditioner.review()):
                            self.reset()
                    self.step()
                    self._stalled.set(select(found, self._stalled, PATIENCE))
            with when(progress.running()):
                f.advance()
                self._check_iterate()

    def _observe(self) -> None:
        f, termination = self.f, self.termination
        termination.observe(f.cost, f.extent, f.noise())
        termination.stationarity.set(sqrt(ratio(abs(f.decrement), 2 * termination.scale())))
        self.progress.gradient.set(f.gradient_norm)

    def _negligible(self) -> Node:
        return VANISHED**2 * self.termination.change()

    def _seems_converged(self) -> Node:
        small = self.termination.is_stationary() | (self.f.decrement <= self._negligible())
        return (small & (self.f.decrement < self._check_below)) | (self._stalled >= PATIENCE)

    def _conclude(self) -> None:
        """Run the second-order check: stop, or take the lower point that it finds, or go on iterating."""
        f, check, progress, termination, vanished = self.f, self.check, self.progress, self.termination, Var()
        f.calibrate()
        self._observe()
        with when(self._seems_converged()):
            vanished.set(minimum(ROUNDING * f.extent, VANISHED_COST * termination.change()))
            vanished.set(select((self._stalled >= PATIENCE) & (abs(f.cost) <= vanished), vanished, 0.0))
            negligible = Var()
            negligible.set(select(f.decrement <= self._negligible(), self._negligible(), vanished))
            least_gain = maximum(termination.tol * termination.scale(), negligible)
            clear_of_noise = termination.is_stationary() & (f.noise() <= least_gain) & ~self._out_of_range(f.noise())
            products = select(progress.nit >= progress.max_iter, LAST_PRODUCTS, math.inf)
            check(least_gain, products, needs_noise=~clear_of_noise)
            self.found.set(check.found)
            with when(~self.found):
                progress.stop_if_interrupted()
                termination.noise.set(maximum(check.noise, vanished))
                progress.stop(self._plateau(maximum(termination.allowance(), negligible)), Reason.PLATEAU)
                with when(progress.running()):
                    self.found.set(check.falls_far_away())
            with when(self.found):
                self.reset()
            with otherwise():
                at_floor = (0.5 * f.decrement <= termination.noise) | termination.vanished(f.decrement)
                exact = finite(check.decrement) & ~self._out_of_range(check.noise) & ~self._falls_short(least_gain)
                termination.conclude(check.decrement, exact, at_floor)
                progress.stop(self._stalled >= PATIENCE, Reason.STALLED)
                self._check_below.set(RECHECK * f.decrement)

    def _out_of_range(self, noise: Node | Var) -> Node:
        change = self.termination.change()
        return (change > OUT_OF_RANGE * self._first_noise) & (OUT_OF_RANGE**0.5 * noise > change)

    def _falls_short(self, least_gain: Node) -> Node:
        """Whether Newton's step predicts a gain that only the rounding error gathered on the way could excuse."""
        change = self.termination.change() / OUT_OF_RANGE
        return (change > self._first_noise) & (self.check.decrement > maximum(least_gain, change))

    def _check_iterate(self) -> None:
        f, progress, outer, termination = self.f, self.progress, self.outer, self.termination
        with when(outer.fresh()):
            self._begin()
        with otherwise():
            progress.count_step()
            self._steps.set(self._steps + 1)
            self._measure_step()
        with when(self._steps >= self._review_at):
            f.calibrate()
        self._observe()
        gradient = f.scaled_gradient()
        lower, flatter = f.cost < self._least_cost - f.noise(), gradient < 0.9 * self._least_gradient
        self._stalled.set(select(lower | flatter, 0.0, self._stalled + 1))
        self._least_gradient.set(select(lower | flatter, gradient, self._least_gradient))
        self._least_cost.set(select(lower, f.cost, self._least_cost))
        outer.record(cost=f.cost, optimality=termination.stationarity)
        progress.stop(~finite(f.cost) | ~finite(f.gradient_norm), Reason.NOT_FINITE)
        if f.costly:  # any first decrease would count as running away
            with when(self._steps.eq(1)):
                self._ray.pass_by(f.cost)
        with when((self._steps >= self._review_at) | self._ray.is_due(f.cost)):
            progress.stop(self._ray.falls(f.cost), Reason.UNBOUNDED)
        self._review_at.set(select(self._steps >= self._review_at, 2 * self._steps, self._review_at))
        progress.stop_if_interrupted()

    def _begin(self) -> None:
        f = self.f
        f.begin()
        self.termination.begin(f.cost)
        self.initial_gradient.set(f.scaled_gradient())
        for least in (self._least_cost, self._check_below):
            least.set(math.inf)
        clear(self._steps)
        self._ray.begin(f.cost)
        self._first_noise.set(f.noise())
        self._review_at.set(f.first_review)
        with lanes(f.n) as j:
            self._peak[j] = f.size[j]
        self.outer.begun()

    def _measure_step(self) -> None:
        """Each unknown's move counts against the greatest size that it has had, so that none hides another."""
        f, termination, length = self.f, self.termination, Var()
        length.set(1)
        young = (self._steps < f.first_review) | (self._steps >= self._review_at)
        with when(young | (f.decrement <= VANISHED * termination.change())):  # only then can it matter
            length.set(0)
            with lanes(f.n) as j:
                self._peak[j] = peak = maximum(self._peak[j], f.size[j])
                length.raise_to(select(peak > 0, minimum(abs(f.length * f.step[j]) / peak, 1.0), 0.0))
        termination.stepped(length)
