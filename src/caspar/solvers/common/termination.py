"""The convergence test that all methods share. Each threshold compares two quantities of the same unit.

A method supplies the measurements. Success needs both
- a small backward error: in each unknown (`stationarity`) and each row (`feasibility`), relative to its terms;
- a small error in the cost: Newton's decrement + |λᵀc| + complementarity, from an exact step.
"""

from __future__ import annotations

from caspar.execution.progress import Progress, Reason
from caspar.ir.program.language import Var, clear
from caspar.ir.scalar.node import Node, Scalar, maximum, minimum, node_of, select

EPS = 2.0**-52
#: A few roundings, relative to the numbers that were rounded.
ROUNDING = 4 * EPS
#: The cost counts as zero once it has shrunk by VANISHED² and the steps by √VANISHED. A solution at the origin needs
#: this test, since rounding error shrinks along with the iterates there.
VANISHED = 1e-20


def ratio(error: Scalar, size: Scalar) -> Node:
    """error / size, with 0 / 0 = 0."""
    return select(node_of(error).eq(0), 0.0, node_of(error) / size)


class Termination:
    def __init__(self, progress: Progress, tol: Var | None = None) -> None:
        self.progress, self.tol = progress, progress.tol if tol is None else tol
        #: The backward errors at the current point, which the method sets.
        self.stationarity, self.feasibility = Var(), Var()
        self.cost, self.extent, self.noise = Var(), Var(), Var()
        self.initial_cost, self.step, self.longest_step = Var(), Var(), Var()

    def begin(self, cost: Scalar) -> None:
        """At the start, or where the function has changed."""
        self.initial_cost.set(cost)
        clear(self.step, self.longest_step, self.feasibility)

    def observe(self, cost: Scalar, extent: Scalar, noise: Scalar) -> None:
        """At each point. `extent` is how much the cost changes as the unknowns move by their own size, to second order;
        `noise` is how far rounding moves it."""
        self.cost.set(cost)
        self.extent.set(extent)
        self.noise.set(noise)

    def stepped(self, length: Scalar) -> None:
        self.step.set(length)
        self.longest_step.set(maximum(self.longest_step, length))

    def change(self) -> Node:
        """|f(x) - f(x₀)|."""
        return abs(self.initial_cost - self.cost)

    def scale(self) -> Node:
        """min(|f|, how much f varies): the cost's error is relative to this, so a constant in f loosens no test."""
        return minimum(abs(self.cost), maximum(self.change(), self.extent))

    def vanished(self, error: Scalar) -> Node:
        """Whether the iterates have converged to the origin, with this error left in the cost."""
        return (VANISHED**2 * self.change() >= error) & (self.step <= VANISHED**0.5 * self.longest_step)

    def allowance(self) -> Node:
        """The greatest error in the cost that a success may have."""
        return maximum(self.tol * self.scale(), self.noise)

    def matters(self, gain: Scalar) -> Node:
        return self.allowance() < gain

    def backward_error(self) -> Node:
        return maximum(self.stationarity, self.feasibility)

    def is_stationary(self) -> Node:
        return (self.backward_error() <= self.tol) & (self.progress.gradient <= self.progress.tol_grad)

    def conclude(self, cost_error: Scalar, exact: Scalar, at_floor: Scalar) -> None:
        """Stop with success if the evidence allows; else leave the solve running.

        `exact` says that `cost_error` rests on the true system, with no damping, solved to a measured residual.
        `at_floor` says that the gradient is rounding error, or has vanished, so that stationarity can improve no more.
        """
        progress = self.progress
        accurate = ((self.allowance() >= cost_error) | self.vanished(cost_error)) & exact
        usable = accurate & (self.feasibility <= self.tol) & (progress.gradient <= progress.tol_grad)
        progress.stop(usable & (self.stationarity <= self.tol), Reason.STATIONARY)
        progress.stop(usable & at_floor, Reason.ROUNDING)
