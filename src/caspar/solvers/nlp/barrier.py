"""The choice of the barrier parameter μ.

Each step chooses its own, by Mehrotra's predictor-corrector (1992). Unless the problem is a convex quadratic programme,
that goes on only while the KKT error keeps falling. Otherwise one barrier problem is solved after another, as by Fiacco
and McCormick, until the error is lower than ever. This safeguard is that of Nocedal, Wächter and Waltz (2009).
"""

from __future__ import annotations

from math import inf

from caspar.ir.program.language import Procedure, Var, clear, lanes, otherwise, serial, when
from caspar.ir.scalar.node import BOOL, Node, Scalar, maximum, minimum, select, sqrt
from caspar.solvers.nlp.iterate import CONE_RELAXATION
from caspar.solvers.nlp.residuals import ROW_FLOOR
from caspar.solvers.nlp.step import NewtonStep

#: Adaptive steps end after so many that have not brought the error below this share of its least.
PATIENCE, PROGRESS = 4, 0.9
#: A barrier problem is solved once its error is within this times μ, which then falls to this share or lower.
SOLVED, DECREASE = 30.0, 0.2
#: The least share of the mean of distance · z that a step aims at: for a convex quadratic programme, and for any other.
CONVEX_CENTRING, CENTRING = 1e-6, 1e-3
#: In the latter, μ stays above this share of the infeasibility, and falls little after a short step. Otherwise the
#: iterate would jam against its bounds.
LAG = 1e-3
#: A predicted step is blocked if it goes this many times as far as the bounds allow.
BLOCKED = 10.0


class BarrierUpdate:
    def __init__(self, newton: NewtonStep) -> None:
        self.newton, self.it, self.residuals = newton, newton.it, newton.residuals
        #: Whether each step chooses its own μ; and whether μ has just changed, so that a new barrier problem begins.
        self.adaptive, self.changed = Var(BOOL), Var(BOOL)
        self._may_adapt, self._least_error, self._stalled, self._previous = Var(BOOL), Var(), Var(), Var()
        self._predicted, self._measure_prediction = Var(), Procedure(self._mean_product_after_step)

    def begin(self, may_adapt: Scalar, adapts: Scalar) -> None:
        """A cone's relaxation follows μ, and the predictor does not see that."""
        self._may_adapt.set(self.it.cones.size.eq(0) & may_adapt)
        self.adaptive.set(self.it.convex | (self._may_adapt & adapts))
        self._least_error.set(inf)
        clear(self._stalled)

    def _least(self) -> Node:
        """Low enough for a success."""
        it, termination = self.it, self.residuals.termination
        by_cost = termination.allowance() / (10 * maximum(self.residuals.bounds, 1))
        by_cones = it.cost_unit * termination.tol * (0.1 * ROW_FLOOR / CONE_RELAXATION)
        return select(it.cones.size > 0, minimum(by_cost, by_cones), by_cost)

    def update(self, stuck: Scalar) -> None:
        """Before a step. `stuck` says that the last one was lost in rounding."""
        it, residuals, mu = self.it, self.residuals, self.it.mu
        error, bounded = maximum(residuals.infeasibility(), residuals.mean_product()), residuals.bounds > 0
        self.changed.set(False)
        self._previous.set(mu)
        with when(self.adaptive & ~it.convex):
            self._stalled.set(select(error < PROGRESS * self._least_error, 0.0, self._stalled + 1))
            self._least_error.set(minimum(self._least_error, error))
            with when(self._stalled >= PATIENCE):
                mu.set(select(bounded, 0.8 * residuals.mean_product(), mu))
                self.adaptive.set(False)
                self.changed.set(True)
        with when(~self.adaptive), serial(0, 16) as turn:
            first = turn.eq(0)
            solved = (first & stuck) | (residuals.barrier_error() <= SOLVED * mu)
            with when(solved & (first | (mu > self._least()))):
                mu.set(self._next())
                self.adaptive.set(self._may_adapt & ~it.restoring & (error < self._least_error) & bounded)
                self.changed.set(True)
                clear(self._stalled)
        mu.set(select(self.adaptive & bounded, residuals.mean_product(), mu))

    def _next(self) -> Node:
        """Superlinear decrease down to `_least`; then further, if large multipliers leave the duality gap too wide."""
        mu, unit, residuals = self.it.mu, self.it.cost_unit, self.residuals
        superlinear = maximum(mu * minimum(DECREASE, sqrt(mu / unit)), self._least())
        shortfall = 0.1 * residuals.termination.allowance() / residuals.duality_gap
        further = mu * maximum(select(shortfall < DECREASE, shortfall, DECREASE), CENTRING)
        return maximum(select(mu > self._least(), superlinear, further), 1e-100 * unit)

    def choose(self) -> None:
        """With the matrix factorised: set the step's target."""
        it, newton, residuals = self.it, self.newton, self.residuals
        with when(self.adaptive & (residuals.bounds > 0)):
            newton.predict()
            self._measure_prediction()
            mean = residuals.mean_product()
            centring = maximum(minimum(self._predicted / mean, 1) ** 3, select(it.convex, CONVEX_CENTRING, CENTRING))
            lag = minimum(LAG * residuals.infeasibility(), maximum(mean, self._previous))
            lag = select(it.convex, 0.0, maximum(lag, self._previous * (1 - it.alpha) ** 2))
            it.mu.set(maximum(maximum(centring * mean, lag), minimum(self._least(), 0.1 * mean)))
            # Where curvature may be negative, a prediction that is mostly blocked tells nothing of the second order.
            newton.set_target(it.mu, it.convex | (maximum(newton.to_boundary_w, newton.to_boundary_z) < BLOCKED))
            self.changed.set(True)
        with otherwise():
            newton.set_target(it.mu)

    def _mean_product_after_step(self) -> None:
        it, newton = self.it, self.newton
        self._predicted.set(0)
        with lanes(it.size) as j:
            w = it.w[j] + it.dw[j] * (1 / maximum(newton.to_boundary_w, 1))
            alpha_z = 1 / maximum(newton.to_boundary_z, 1)
            low, high = (side.distance(w) * (side.z[j] + alpha_z * side.dz[j]) for side in it.sides(j))
            self._predicted.add(low + high)
        self._predicted.set(abs(self._predicted) / self.residuals.bounds)
