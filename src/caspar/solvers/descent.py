"""The loop and the stopping tests around any way of stepping downhill. No test depends on units.

Optimality is the largest |g|/√D, over the root of the cost's scale: for a sum of squares, the cosine that `stopping`
tests. Every success is also probed.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

from caspar.graph.node import BOOL, Node, finite, maximum, minimum, select, sqrt
from caspar.program.language import Var, loop, when
from caspar.solvers.course import Course
from caspar.solvers.probe import Probe
from caspar.solvers.progress import UNBOUNDED, Reason
from caspar.solvers.termination import VANISHED

#: So many iterations in a row that lower neither the cost, beyond its rounding, nor the gradient are the end.
PATIENCE = 8
SPENT = 1e-9


class Descent(ABC):
    def __init__(self, probe: Probe, course: Course) -> None:
        self.f, self.probe, self.course, self.progress = probe.f, probe, course, course.progress
        #: Whether the trial point is to be accepted.
        self.found = Var(BOOL)
        self.initial_cost, self.initial_gradient, self._least_cost, self._least_gradient = Var(), Var(), Var(), Var()
        self._idle, self._longest_step, self._lowest, self._farthest = Var(), Var(), Var(), Var()

    @abstractmethod
    def forget(self) -> None:
        """Drop what earlier steps have taught."""

    @abstractmethod
    def step(self) -> None:
        """Look for a lower trial point, and set `found`."""

    def minimise(self) -> None:
        f, progress, course, found = self.f, self.progress, self.course, self.found
        with loop(progress.going):
            found.set(course.fresh())
            with when(found):
                f.attempt(0)
                self.forget()
            with when(~found & ~self._settled() & (progress.nit < progress.max_iter)):
                self.step()
                with when(~found):
                    self._idle.set(PATIENCE)
            with when(~found & self._settled()):
                self._conclude()
            progress.stop(~course.fresh() & (progress.nit >= progress.max_iter), Reason.MAX_ITERATIONS)
            with when(progress.running()):
                f.advance()
                self._judge_point()

    def _scale(self) -> Node:
        """The cost; but a constant in it must not loosen the tests, so no more than the unknowns account for."""
        f = self.f
        return minimum(abs(f.cost), maximum(self.initial_cost - f.cost, f.extent))

    def optimality(self) -> Node:
        return select(self.f.decrement.eq(0), 0.0, self.f.scaled_gradient() / sqrt(2 * self._scale()))

    def _within_tolerance(self) -> Node:
        return (self.optimality() <= self.course.tol) & (self.f.steepest <= self.progress.tol_grad)

    def _vanished(self) -> Node:
        small_step = self.f.step_length <= VANISHED**0.5 * self._longest_step
        return (self.f.scaled_gradient() <= VANISHED * self.initial_gradient) & small_step

    def _settled(self) -> Node:
        return self._within_tolerance() | self._vanished() | (self._idle >= PATIENCE)

    def _conclude(self) -> None:
        f, progress = self.f, self.progress
        negligible = select(self._vanished(), (VANISHED * self.initial_gradient) ** 2, 0.0)
        self.probe(maximum(self.course.tol * self._scale(), negligible))
        self.found.set(self.probe.found)
        self.forget()
        with when(~self.found):
            progress.stop_if_interrupted()  # a search that was cut short proves nothing
            # A singular cost that is zero at the origin ends in noise of its own size, which nothing else measures.
            spent = (f.scaled_gradient() <= SPENT * self.initial_gradient) & (
                abs(f.cost) <= SPENT**3 * self.initial_cost
            )
            at_floor = (0.5 * f.decrement <= f.noise()) | self._vanished() | spent
            progress.stop(self._within_tolerance(), Reason.STATIONARY)
            progress.stop(at_floor & (f.steepest <= progress.tol_grad), Reason.ROUNDING)
            progress.stop(True, Reason.STALLED)

    def _judge_point(self) -> None:
        f, progress, course, gradient = self.f, self.progress, self.course, self.f.scaled_gradient()
        with when(~progress.started):  # a start that is far out is no sign of divergence
            self._lowest.set(-UNBOUNDED * maximum(maximum(abs(f.cost), f.decrement), 1.0))
            self._farthest.set(UNBOUNDED * maximum(f.largest, 1.0))
        with when(~course.fresh()):
            progress.count_step()
        with when(course.fresh()):
            self.initial_cost.set(f.cost)
            self.initial_gradient.set(gradient)
            self._least_cost.set(math.inf)
            self._longest_step.set(0)
            course.begun()
        lower, flatter = f.cost < self._least_cost - f.noise(), gradient < 0.9 * self._least_gradient
        self._idle.set(select(lower | flatter, 0.0, self._idle + 1))
        self._least_gradient.set(select(lower | flatter, gradient, self._least_gradient))
        self._least_cost.set(select(lower, f.cost, self._least_cost))
        self._longest_step.set(maximum(self._longest_step, f.step_length))
        progress.gradient.set(f.steepest)
        course.record(cost=f.cost, optimality=self.optimality())
        progress.stop(~finite(f.cost) | ~finite(f.steepest), Reason.NOT_FINITE)
        progress.stop((f.cost < self._lowest) | (f.largest > self._farthest), Reason.UNBOUNDED)
        progress.stop_if_interrupted()
