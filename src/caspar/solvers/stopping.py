"""When a least-squares solve has converged. No test depends on the units of the cost or of an unknown.

Optimality is the largest cosine between the residual vector and a column of J. A small cosine alone can hide a long,
flat valley, so success also needs a nearly undamped step that gains nothing.
"""

from __future__ import annotations

from caspar.graph.node import Arithmetic, Node, maximum, select, sqrt
from caspar.linear.system import System
from caspar.program.language import Var
from caspar.solvers.course import Course

#: A few roundings, relative to the numbers that were rounded.
ROUNDING = 4 * 2.0**-52
#: Residuals that have shrunk by this much, under steps that have shrunk by its root, are zero. It takes such a test
#: where the solution is at the origin, as there is then no rounding to come down to.
VANISHED = 1e-20


class Stopping:
    def __init__(self, system: System, course: Course) -> None:
        self.system, self.tol, self.tol_grad = system, course.tol, course.progress.tol_grad
        self.cost, self.initial_cost, self.longest_step, self.last_gradient = Var(), Var(), Var(), Var()

    def optimality(self) -> Node:
        gradient = self.system.scaled_gradient.node()
        return select(gradient.eq(0), 0.0, gradient / sqrt(2 * abs(self.cost)))

    def noise(self) -> Node:
        """How far rounding can move the cost."""
        return ROUNDING * (abs(self.cost) + sqrt(2 * abs(self.cost)) * sqrt(self.system.magnitude))

    def within_tolerance(self) -> Node:
        return (self.optimality() <= self.tol) & (self.system.gradient <= self.tol_grad)

    def below_noise(self) -> Node:
        """Whether no single unknown could lower the cost by more than rounding moves it."""
        return 0.5 * self.system.scaled_gradient**2 <= self.noise()

    def at_rounding_floor(self) -> Node:
        """Below the noise, with a gradient that has stopped shrinking."""
        return self.below_noise() & (self.system.scaled_gradient >= 0.9 * self.last_gradient)

    def vanished(self) -> Node:
        small_step = self.system.step_length <= VANISHED**0.5 * self.longest_step
        return (abs(self.cost) <= VANISHED**2 * self.initial_cost) & small_step

    def matters(self, gain: Arithmetic) -> Node:
        return gain > maximum(self.tol * abs(self.cost), self.noise())
