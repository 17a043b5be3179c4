"""What Levenberg-Marquardt asks of a problem's linear algebra."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce

from caspar.graph.node import BOOL, Node, dot, finite, maximum, minimum, select, sqrt
from caspar.program.language import Var

NO_SLOPE, NO_COLUMN = 1, 2


class System(ABC):
    """Holds the current point x, and stages the step δ that minimises ‖r + J δ‖² + damping · δᵀ D δ.

    D is the diagonal of JᵀJ, so no step depends on the units of an unknown.
    """

    name: str
    #: Whether steps are exact, so that a tight tolerance costs few more iterations.
    direct: bool
    #: Below this, rounding decides the step.
    least_damping: float
    first_damping = 1e-4

    def __init__(self) -> None:
        self.damping = Var()
        #: Set by the solver once it is near the end: an iterative solve must then be accurate.
        self.thorough = Var(BOOL)
        #: Set by the solver while steps are small, good and shrinking fast: the curvature is then much as it was.
        self.closing_in = Var(BOOL)
        # What `linearize` measures: the cost; the gradient's largest entry, plain and over its column's norm; and the
        # squared size of the numbers from which the residuals are computed.
        self.cost, self.gradient, self.scaled_gradient, self.magnitude = Var(), Var(), Var(), Var()
        #: NO_COLUMN or NO_SLOPE if some unknown has none, and else zero.
        self.blind = Var()
        # What `try_step` measures: the decrease that the linear model promises, the cost there, and the largest entry.
        self.predicted, self.trial_cost, self.step_length = Var(), Var(), Var()

    def reset(self) -> None:
        """Clear the measurements, before `linearize`."""
        at_point = (self.cost, self.gradient, self.scaled_gradient, self.magnitude, self.blind)
        for measurement in (*at_point, self.predicted, self.trial_cost, self.step_length):
            measurement.set(0)

    def forget(self) -> None:  # noqa: B027
        """Drop what an earlier solve has left."""

    @abstractmethod
    def linearize(self) -> None:
        """Measure the current point, and prepare to solve with the current damping."""

    @abstractmethod
    def try_step(self, interrupted: Callable[[], Node]) -> None:
        """Find the step, and measure where it leads. A long solve ends early once `interrupted` holds."""

    @abstractmethod
    def move(self, stepped: Callable[[], Node]) -> None:
        """Make the step's end the current point; or, if not `stepped`, the point that the host has loaded."""

    def measure_gradient(
        self, gradient: Sequence[Node], diagonal: Sequence[Node], held: Sequence[Node], scales: Sequence[Node]
    ) -> None:
        """From inside a parallel loop: take in one block's part of the gradient and of D."""
        free = [select(h, 0.0, abs(g)) for g, h in zip(gradient, held)]
        plain = scaled = free[0] * 0
        for g, d in zip(free, diagonal):
            # A column that overflows must not pass for a small gradient, nor one that underflows for none.
            plain, scaled = (
                maximum(plain, g),
                maximum(scaled, select(finite(d) | g.eq(0), select(d > 0, g / sqrt(d), g), d)),
            )
        self.gradient.raise_to(plain)
        self.scaled_gradient.raise_to(scaled)
        no_column, no_slope = (reduce(minimum, map(abs, entries)).eq(0) for entries in (diagonal, gradient))
        self.blind.raise_to(select(no_column, NO_COLUMN, select(no_slope, NO_SLOPE, 0)))
        self.magnitude.add(dot([select(h, 0.0, d) for d, h in zip(diagonal, held)], [x * x for x in scales]))

    def measure_step(self, step: Sequence[Node]) -> None:
        longest = abs(step[0])
        for delta in step[1:]:
            longest = maximum(longest, abs(delta))
        self.step_length.raise_to(longest)
