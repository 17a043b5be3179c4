"""Feasibility restoration: minimise ρ‖c‖ plus a barrier by Levenberg-Marquardt, until the line search can go on.

It shares the matrix and the line search with the main iteration. With y = ρ c / ‖c‖ as the multipliers, an elastic row
δc = ‖c‖ / ρ makes the KKT system that of this problem (compare Wächter and Biegler, 2006, section 3.3).
"""

from __future__ import annotations

from caspar.ir.program.language import Var, clear, lanes
from caspar.ir.scalar.node import BOOL, Node, maximum, minimum, select
from caspar.solvers.nlp.line_search import LineSearch
from caspar.solvers.nlp.step import MOST_REGULARISATION

#: ρ, in the cost's unit; the first damping; and the share of the violation at which restoration ends.
WEIGHT, FIRST_DAMPING, RESTORED = 1e3, 100.0, 0.1
#: It begins after SHORT_STEPS steps whose lengths add up to less than SHORT, or once ‖y‖ exceeds DIVERGED.
SHORT_STEPS, SHORT, DIVERGED = 5, 0.05, 1e8
#: A restoration step is slow if it changes the violation by less than SLOW of it. At most SLOW_STEPS may be.
SLOW, SLOW_STEPS = 1e-3, 30
#: A backward error above UNBALANCED rules out stationarity, until CUT_STEPS slow steps have had to backtrack.
UNBALANCED, CUT_STEPS = 0.1, 6


class Restoration:
    def __init__(self, line: LineSearch) -> None:
        self.line, self.it, self.newton, self.residuals = line, line.it, line.newton, line.residuals
        self.damping, self._saved_mu, self._was_convex, self._entry_theta = Var(), Var(), Var(BOOL), Var()
        self._short_steps, self._short_lengths, self._last_theta = Var(), Var(), Var()
        self._gain, self._slow_steps, self._cut_steps = Var(), Var(), Var()

    def begin(self) -> None:
        clear(self._short_steps, self._short_lengths, self._slow_steps, self.newton.damping, self.newton.elasticity)

    def cost(self) -> Node:
        return self.line.penalty * self.it.current.theta

    def _dual_residual(self) -> Node:
        """The scaled dual residual; but at least 1 while its backward error is large."""
        unbalanced = (self.residuals.stationarity > UNBALANCED) & (self._cut_steps < CUT_STEPS)
        return maximum(self.residuals.dual / WEIGHT, select(unbalanced, 1.0, 0.0))

    def update(self) -> None:
        """After each step, of either kind."""
        it, line = self.it, self.line
        short = ~it.restoring & (self._short_lengths + it.alpha < SHORT)
        self._short_steps.set(select(short, self._short_steps + 1, 0.0))
        self._short_lengths.set(select(self._short_steps > 0, self._short_lengths + it.alpha, 0.0))
        cut = (it.alpha < line.longest) & (self._gain < SLOW)
        self._cut_steps.set(select(it.restoring, self._cut_steps + cut, 0.0))
        change = select(it.alpha.eq(line.longest), 0.25, minimum(2 * line.longest / it.alpha, 1e3))
        self.damping.set(select(it.restoring, self.damping * change, self.damping))

    def is_due(self) -> Node:
        """Whether the main iteration cannot meet the rows. A convex one's multipliers may grow to a certificate."""
        it, y_norm = self.it, self.residuals.y_norm
        short = (self._short_steps >= SHORT_STEPS) & (it.current.theta > 1e-6)
        return select(it.convex, y_norm > DIVERGED**2, short | ((y_norm > DIVERGED) & (it.current.theta > 1e-3)))

    def enter(self) -> None:
        it = self.it
        self._saved_mu.set(it.mu)
        self._was_convex.set(it.convex)
        self._entry_theta.set(it.current.theta)
        self.damping.set(FIRST_DAMPING)
        it.mu.set(it.cost_unit * maximum(minimum(it.mu / it.cost_unit, 100 * it.current.theta), self.residuals.primal))
        it.restoring.set(True)
        it.convex.set(False)

    def prepare(self) -> None:
        """At each point, before it is measured."""
        it, model, theta = self.it, self.it.model, self.it.current.theta
        self._gain.set(abs(self._last_theta / theta - 1))
        self._last_theta.set(theta)
        self._slow_steps.set(self._slow_steps + ((self._gain < SLOW) & (self.residuals.dual > 1e-2 * WEIGHT)))
        self.line.penalty.set(WEIGHT * it.cost_unit)
        self.newton.elasticity.set(theta / WEIGHT)
        with lanes(model.constraints) as i:
            it.y[i] = select(theta > 0, self.line.penalty * it.c[i] / (theta * it.unit[model.n + i] ** 2), 0.0)

    def wants_hessian(self) -> Node:
        """Gauss-Newton is better far away, but only the constraints' Hessian finds and proves a least violation."""
        return (self._gain < SLOW) & (self._dual_residual() <= 1e-2)

    def is_stationary(self) -> Node:
        return (self.residuals.duality_gap <= 1e-3 * self.cost()) & (self._dual_residual() <= 1e-6)

    def is_stuck(self) -> Node:
        return self.it.restoring & (self.damping > MOST_REGULARISATION)

    def is_slow(self) -> Node:
        return self.it.restoring & (self._slow_steps > SLOW_STEPS)

    def is_done(self) -> Node:
        return self.it.current.theta <= RESTORED * self._entry_theta

    def leave(self) -> None:
        it = self.it
        it.mu.set(self._saved_mu)
        it.convex.set(self._was_convex)
        clear(it.restoring, self.newton.damping, self.newton.elasticity)

    def reset_multipliers(self) -> None:
        """On the way in or out, as they are then those of another problem; and once they have drifted."""
        it, model = self.it, self.it.model
        with lanes(it.size) as j:
            unit = it.cost_unit / it.unit[j]
            for z in (it.z_lower, it.z_upper):
                z[j] = select(z[j] > WEIGHT * unit, select(it.restoring, WEIGHT, 1.0) * unit, z[j])
        with lanes(model.m) as i:
            it.y[i] = 0.01 * it.z_upper[model.n + i]
        clear(self._short_steps, self._short_lengths)
