"""The method's measurements for `Termination`, and its tests for a lack of progress."""

from __future__ import annotations

from math import inf

from caspar.execution.progress import Reason
from caspar.ir.program.language import Var, clear, when
from caspar.ir.scalar.node import BOOL, Node, finite, maximum, minimum, select
from caspar.solvers.common.termination import EPS, ROUNDING, VANISHED, ratio
from caspar.solvers.nlp.line_search import LineSearch

#: After so many stalled iterations, a row's backward error of this share of `tol` is attributed to the data.
DATA_ERROR_AFTER, DATA_ERROR = 4, 1e-3
#: After so many, multipliers of this size in units are found anew.
DRIFTED_AFTER, DRIFTED = 6, 1e4
#: Limits on iterations in a row in which only stationarity is unmet, on stalled ones, and on tiny steps.
SETTLING, STALLED, TINY = 3, 30, 10
#: A cost counts as zero only under steps this short, in units.
SETTLED = 1e-4
#: After a drift along a level direction, rounding error may be at most this share of the cost.
LOST = 1e-6
#: A cost that rises by this share between two points with no slope is rounding error.
JITTER = 0.1
#: It then counts as zero if it is below this share of its unit.
ZERO_COST = 1e-10


class KKTConvergence:
    def __init__(self, line: LineSearch) -> None:
        self.line, self.it, self.newton, self.residuals = line, line.it, line.newton, line.residuals
        self.termination = self.residuals.termination
        #: How far the cost came in the solves that led to a warm start.
        self.earlier_change = Var()
        #: The most that it has differed from the first.
        self._most_change, self._least_errors = Var(), (Var(), Var(), Var())
        self._stalled, self._settling, self._tiny_steps, self._at_floor = Var(), Var(), Var(), Var(BOOL)
        #: The last cost, if it and its slope were within the rounding of their terms; else infinity.
        self._level_cost = Var()

    def begin(self) -> None:
        self.termination.begin(self.it.current.cost)
        self.reset()

    def reset(self) -> None:
        for least in self._least_errors:
            least.set(inf)
        self._level_cost.set(inf)
        clear(self._stalled, self._tiny_steps)

    def observe(self) -> None:
        """The size of the cost. The unknowns' own sizes count only as far as an earlier solve confirms them, since
        they depend on the origin. A cost whose least is zero is measured against what it was."""
        it, residuals, termination = self.it, self.residuals, self.termination
        self._most_change.set(maximum(self._most_change, abs(it.current.cost - termination.initial_cost)))
        extent = minimum(residuals.linear_extent + residuals.quadratic_extent, self.earlier_change)
        extent = maximum(extent, residuals.gross_change)
        rounding = ROUNDING * (residuals.linear_extent + ROUNDING * residuals.quadratic_extent)
        was = select(self._most_change > 0, minimum(self._most_change, it.cost_unit), it.cost_unit)
        zero = (abs(it.current.cost) <= EPS * was) | self._most_change.eq(0)
        settled = it.quadratic | (self.newton.length <= SETTLED)
        floor = select(settled, select(zero, VANISHED**2 * was, EPS * minimum(abs(it.current.cost), was)), 0.0)
        termination.observe(it.current.cost, extent, select(finite(rounding), rounding, 0.0) + floor)

    def is_feasibility_problem(self) -> Node:
        """Any feasible point then solves it, with multipliers of zero."""
        return (self.it.model.constant_cost > 0) & ~self.it.restoring

    def measure(self) -> None:
        residuals, termination = self.residuals, self.termination
        with when(self.is_feasibility_problem()):
            clear(residuals.stationarity, residuals.duality_gap, residuals.gradient_norm)
        termination.stationarity.set(residuals.stationarity)
        termination.feasibility.set(residuals.feasibility)
        termination.progress.gradient.set(residuals.gradient_norm)

    def optimality(self) -> Node:
        termination = self.termination
        return maximum(
            termination.backward_error(), termination.tol * ratio(self.residuals.duality_gap, termination.allowance())
        )

    def count(self) -> None:
        """Before each step. An iteration is stalled if it has not lowered an error that was still too large."""
        residuals, termination, tol = self.residuals, self.termination, self.termination.tol
        errors = residuals.duality_gap, residuals.stationarity, residuals.feasibility
        goals = termination.allowance(), tol, tol
        better = (errors[0] > goals[0]) & (errors[0] < 0.9 * self._least_errors[0])
        for error, goal, least in zip(errors, goals, self._least_errors):
            better |= (least > goal) & (error < 0.9 * least)
            least.set(minimum(least, error))
        self._stalled.set(select(better, 0.0, self._stalled + 1))
        self._tiny_steps.set(select(self.line.tiny, self._tiny_steps + 1, 0.0))
        with when((self._stalled >= DATA_ERROR_AFTER) & (residuals.feasibility <= DATA_ERROR * tol)):
            # Rows that disagree in their last digits have no finite multipliers.
            residuals.data_error.set(DATA_ERROR * tol)
        close = (residuals.duality_gap <= termination.allowance()) & (residuals.feasibility <= tol)
        self._settling.set(select(close, self._settling + 1, 0.0))
        self._at_floor.set(
            (self._settling > SETTLING) & (self.cost_error() <= termination.noise + ROUNDING * termination.scale())
        )

    def cost_error(self) -> Node:
        return self.residuals.duality_gap + abs(self.newton.decrement)

    def is_near(self) -> Node:
        """Whether convergence lacks only the test of Newton's decrement."""
        return (self._settling > 0) & (self.termination.is_stationary() | self._at_floor)

    def _is_lost(self) -> Node:
        """Whether the iterate has drifted so far along a level direction that its cost is rounding error."""
        it = self.it
        return it.quadratic & (
            ROUNDING * self.residuals.gross_change > LOST * maximum(abs(it.current.cost), it.cost_unit)
        )

    def conclude(self, allowed: Node) -> None:
        newton, termination, trivial = self.newton, self.termination, self.is_feasibility_problem()
        termination.stepped(newton.length)
        exact = allowed & ~self.it.restoring & ~self._is_lost() & (trivial | (newton.final & newton.exact))
        termination.conclude(select(trivial, 0.0, self.cost_error()), exact, self._at_floor)
        self._conclude_at_zero(allowed)

    def _conclude_at_zero(self, allowed: Node) -> None:
        """A singular form x·(S x) has no exact step, and near zero its value is the rounding of its terms. That of a
        sum of squares is far more accurate, so the rounding must also be seen."""
        it, residuals, cost = self.it, self.residuals, self.it.current.cost
        rounding = ROUNDING * residuals.quadratic_extent
        level = it.convex & ~it.restoring & self.termination.is_stationary() & ~self._is_lost()
        level &= maximum(maximum(abs(cost), residuals.linear_extent), residuals.duality_gap) <= rounding
        level &= abs(cost) <= ZERO_COST * it.cost_unit
        self.termination.progress.stop(
            allowed & level & (cost - self._level_cost > JITTER * abs(cost)), Reason.ROUNDING
        )
        self._level_cost.set(select(level, cost, inf))

    def has_drifted_multipliers(self) -> Node:
        """Where the active rows are dependent, the multipliers can drift far along a ray. The rounding of x, times
        them, then keeps the errors from falling."""
        residuals = self.residuals
        feasible = ~self.it.convex & ~self.it.restoring & (residuals.feasibility <= DATA_ERROR * self.termination.tol)
        return feasible & (self._stalled >= DRIFTED_AFTER) & (residuals.y_norm > DRIFTED)

    def is_stalled(self) -> Node:
        """Far from a solution, the errors of a nonconvex problem may rise for long."""
        return ((self._stalled >= STALLED) & (self.it.convex | (self._settling > 0))) | (self._tiny_steps > TINY)
