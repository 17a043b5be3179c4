"""What Levenberg-Marquardt asks of a problem's linear algebra."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, NamedTuple

from caspar.compiler.codegen.point import Point
from caspar.compiler.structure.nonlinearity import Nonlinearity
from caspar.execution.progress import Progress
from caspar.execution.unknowns import InRecords
from caspar.ir.program.language import Var, clear, size_apart
from caspar.ir.program.records import Columns
from caspar.ir.scalar.node import BOOL, F64, ONE, Node, Type, cast, const, finite, make, maximum, select, sqrt, total

if TYPE_CHECKING:
    from caspar.solvers.least_squares.systems.explicit_choice import Crawl

#: A column of J has collapsed if one step leaves less than this of its norm.
COLLAPSED = 0.3
#: An unknown has leapt if one step makes it so many times as large as ever.
LEAP = 1e4
#: A pivot of at most so many times its damping may be nothing else.
SINGULAR = 100
GOLDEN = (5**0.5 - 1) / 2


class Column(NamedTuple):
    """An unknown, and its column of J. The column is taken times `scale`, so that its squares stay in range."""

    gradient: Node
    squared_norm: Node
    #: Whether it is in the active set: fixed, or at a bound that the gradient pushes against.
    active: Node
    #: The size of the numbers that the unknown changes.
    size: Node
    scale: Node = ONE


class RowSample(NamedTuple):
    residual: Node
    #: The length of its row of J D^-½, as estimated by an irregular move.
    length: Node
    #: The size of its summands that no unknown affects.
    data: Node


#: What a residual adds to each of some sums, given numbers that all rows share.
RowParts = Callable[[RowSample, Sequence[Node]], list[Node]]
#: What a formula adds to each of the totals, given those sums over the residuals that it stands for.
FormulaParts = Callable[[Sequence[Node]], list[Node]]


class System(ABC):
    """Holds the current point x, and stages the step δ that minimises ‖r + J δ‖² + damping · δᵀ D δ.

    D is the diagonal of JᵀJ (Marquardt's scaling), so no step depends on the units of an unknown.
    """

    name: str
    #: Whether steps come from a factorisation, so that a tight tolerance costs few more iterations.
    direct: bool
    #: Below this, rounding decides the step.
    least_damping: float
    first_damping = 1e-4
    #: The least factor on the damping after a step; and the first `caution`.
    shrinking, first_caution = 1 / 3, 0.0
    #: Whether there are few unknowns, and the damping may change after `linearize`.
    dense = False
    #: Whether steps may come from the JᵀJ of an earlier point.
    keeps_curvature = False
    #: Digits are lacking if the least damping accounts for this part of the prediction, step after step.
    most_damped = 0.99
    #: The precision of the curvature; and, if that is float32, whether it lacks the digits for some block.
    real: Type = F64
    coarse: Var
    #: Where the host and an outer loop find the unknowns: in one vector, or else in records.
    point: Point | None = None
    records: Sequence[InRecords] = ()
    #: What tells the host that another program would be quicker.
    crawl: Crawl | None = None
    #: How many more products conjugate gradients may take, before a factorisation would have been quicker.
    budget: Var | None = None

    def __init__(self, nonlinearity: Nonlinearity, unknowns: Node) -> None:
        self.nonlinearity, self.unknowns = nonlinearity, cast(unknowns, F64)
        #: Those of `nonlinearity`, for code that is not to depend on them.
        self.recedes, self.robust = (size_apart(const(int(x))) > 0 for x in (nonlinearity.recedes, nonlinearity.robust))
        self._measurements: list[Var] = []
        new = self.measurement
        # The solver sets these.
        self.damping = Var()
        #: Whether success is to rest on the step.
        self.tight = Var(BOOL)
        #: For a tight iterative solve: the residual to reach, that of rounding, and a factor on its limit of steps.
        self.accuracy, self.rounding, self.effort = Var(), Var(), Var()
        #: An error in its predicted decrease that cannot matter.
        self.negligible = Var()
        #: Whether steps are small, good and shrinking fast: the curvature is then much as it was.
        self.closing_in = Var(BOOL)
        #: The last step's gain over its prediction; or 0, if no step has led to this point.
        self.gain_ratio = Var()
        #: Whether the point is the start; and whether `move` is to undo the last move.
        self.at_start, self.undo = Var(BOOL), Var(BOOL)
        #: A move by an unknown's own size counts in D for at least this part of the residuals' squared norm.
        self.caution = Var()
        #: How far, in the metric D, to move an unknown that the step would leave where it is.
        self.perturbation = Var()
        # `linearize` measures these.
        #: The cost, and the gradient's largest entry: plain, and over its column's norm.
        self.cost, self.gradient, self.scaled_gradient = new(), new(), new()
        #: The squared size of the numbers whose differences the residuals are; and xᵀ D x.
        self.magnitude, self.extent = new(), new()
        #: The greatest size of a free unknown.
        self.largest = new()
        #: Whether a column is zero, or an unknown rests on a bound with no gradient. JᵀJ then misses a direction.
        self.degenerate = new(BOOL)
        #: Whether a column has changed its scale, so that the point must be measured again.
        self.rescaled = new(BOOL)
        #: If the model saturates: whether the last step overshot; the most that a column's norm has fallen, and that
        #: an unknown has grown, as factors; and 1 / min ‖J_j‖·|x_j|.
        self.overshot, self.fading, self.growth, self.insensitivity = new(BOOL), new(), new(), new()
        # `try_step` measures these.
        #: The decrease that the linear model promises, the cost at the trial point, and the step's largest entry.
        self.predicted, self.trial_cost, self.step_length = new(), new(), new()
        #: damping · δᵀ D δ.
        self.damping_term = new()
        #: What the damping leaves of JᵀJ δ = -g, squared and in the metric D⁻¹; and its part from singular factors.
        self.bias, self.singular_bias = new(), new()
        #: Whether an iterative solve has ended short of its goal.
        self.unfinished = Var(BOOL)
        #: How many columns QR has found to depend on others; and whether the factor of some block is singular.
        self.dependent, self.singular_block = new(), new(BOOL)
        #: Whether those columns may only seem to, as J is ill-conditioned without them.
        self.uncertain_rank = new(BOOL)

    @property
    def undamped(self) -> float:
        """The damping of a step on which success rests."""
        return self.least_damping

    def measurement(self, type: Type = F64) -> Var:
        """A variable that is cleared before each `linearize`."""
        self._measurements.append(variable := Var(type))
        return variable

    def reset(self) -> None:
        clear(*self._measurements)

    def watch_for_crawl(self, progress: Progress) -> None:  # noqa: B027
        """Set `crawl`, if there is a factorisation to change over to."""

    def forget(self) -> None:  # noqa: B027
        """Drop what an earlier solve has left."""

    @abstractmethod
    def linearize(self) -> None:
        """Measure the current point, and prepare to solve with the current damping."""

    @abstractmethod
    def try_step(self, interrupted: Callable[[], Node]) -> None:
        """Find the step, and measure the trial point. A long solve ends early once `interrupted` holds."""

    @abstractmethod
    def move(self, stepped: Callable[[], Node]) -> None:
        """Make the trial point the current one; or, if not `stepped`, the one that was put there from outside."""

    @abstractmethod
    def sum_over_rows(self, parts: RowParts, levels: Sequence[Node], of_formula: FormulaParts) -> list[Node]:
        """Add up some parts over each formula's rows, then over the formulas. It may spoil the last `try_step`."""

    def is_singular(self) -> Node | None:
        """After `try_step`: whether a pivot may be owed to the damping, if the system can tell."""
        return None

    # The rest is called from inside a parallel loop, for one block of unknowns.

    def measure_columns(self, columns: Sequence[Column], on_manifold: bool) -> None:
        gradients, norms = (
            [select(c.active, 0.0, abs(c.gradient)) for c in columns],
            [sqrt(c.squared_norm) for c in columns],
        )
        # A norm that is out of range must not pass for a small gradient.
        scaled = (select(g.eq(0), 0.0, select(finite(norm), g / norm, norm)) for g, norm in zip(gradients, norms))
        self.gradient.raise_to(reduce(maximum, (g / c.scale for g, c in zip(gradients, columns))))
        self.scaled_gradient.raise_to(reduce(maximum, scaled))
        self.extent.add(total(select(c.active, 0.0, norm * c.size / c.scale) ** 2 for norm, c in zip(norms, columns)))
        self.largest.raise_to(reduce(maximum, (select(c.active, 0.0, c.size) for c in columns)))
        if self.nonlinearity.any:
            weakly_active = [] if on_manifold else [c.active & c.gradient.eq(0) for c in columns]
            self.degenerate.raise_to(reduce(or_, [*(c.squared_norm.eq(0) for c in columns), *weakly_active]))

    def watch_columns(self, count: Node, i: Node, columns: Sequence[Column]) -> list[Node]:
        """Look for signs of a plateau, in block i of `count`. Returns the greatest size that each unknown has had."""
        sizes = []
        for c in columns:
            history = Columns("history", F64, count, 4)
            last_norm, greatest, size, first = (select(self.at_start, 0.0, x) for x in history[i])
            norm = select(finite(c.squared_norm), sqrt(c.squared_norm) / c.scale, last_norm)
            self.overshot.raise_to((norm < COLLAPSED * last_norm) | ((c.size > LEAP * size) & (size > 0)))
            self.fading.raise_to(select(norm > 0, greatest / norm, 0.0))
            self.insensitivity.raise_to(select(c.active & (norm > 0), 0.0, 1 / (norm * c.size)))
            self.growth.raise_to(select(first > 0, c.size / first, 0.0))
            sizes.append(maximum(size, c.size))
            history[i] = [norm, maximum(norm, greatest), sizes[-1], select(first > 0, first, c.size)]
        return sizes

    def perturbed(self, j: Node, step: Node, unit: Node) -> Node:
        """Entry j of a step, or an irregular one in place of none. `unit` is D^-½, or zero in the active set."""
        if not self.nonlinearity.any:
            return step
        turns, size = GOLDEN * cast(j + 1, F64) ** 2, self.perturbation * unit
        return select(abs(step) < 1e-8 * size, size * (2 * (turns - make("floor", turns)) - 1), step)

    def measure_step(self, step: Sequence[Node], scaled_square: Node, damping: Node, singular: Node) -> None:
        """`scaled_square` is δᵀ D δ; `singular` says that the block's factor may owe a pivot to the damping."""
        self.step_length.raise_to(reduce(maximum, map(abs, step)))
        self.damping_term.add(damping * scaled_square)
        self.bias.add(damping**2 * scaled_square)
        if self.nonlinearity.saturates and not self.direct:
            self.singular_block.raise_to(singular)
        self.singular_bias.add(select(singular, damping**2 * scaled_square, 0.0))
