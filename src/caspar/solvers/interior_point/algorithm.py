"""The main loop: a barrier parameter that only falls, Newton steps, and restoration when the line search is stuck."""

from __future__ import annotations

from caspar.graph.node import BOOL, Node, finite, maximum, minimum, select, sqrt
from caspar.program.language import Var, loop, parallel, serial, when
from caspar.solvers.interior_point.iterate import EPS, Iterate, Values
from caspar.solvers.interior_point.line_search import LineSearch
from caspar.solvers.interior_point.newton import FIRST_SHIFT, MOST_SHIFT, RESTORATION_WEIGHT, Newton
from caspar.solvers.interior_point.start import FIRST_MULTIPLIER, GRADIENT, start
from caspar.solvers.progress import FAR, UNBOUNDED, Progress, Reason

#: Restoration begins after this many steps in a row shorter than SHORT_STEP, and ends at RESTORED times the first ‖c‖.
SHORT_STEPS, SHORT_STEP, RESTORED, FIRST_DAMPING = 5, 1e-2, 0.1, 100.0
#: Whatever the scaling, no success has a constraint off by more than this, or 100 · tol, beyond rounding.
FEASIBLE = 1e-6
#: Within tolerance, the Newton step must be this small too, unless that has gone on for PATIENCE iterations.
SETTLED, PATIENCE = 1e-4, 8
#: A saddle is left by a step of this relative length. A point that comes back after KICKS of them is none.
KICK, KICKS = 0.05, 2
#: An objective whose slope and curvature have both shrunk below this is scaled up again, at most RESCALES times.
FADED, RESCALES = 1e-3, 3
#: Multipliers past this, at an infeasible point, say that no step meets the rows.
EXPLODED = 1e8


class InteriorPointLoop:
    def __init__(self, it: Iterate, newton: Newton, progress: Progress) -> None:
        self.it, self.newton, self.progress, self.warm, self.given = it, newton, progress, Var(BOOL), Values()
        self.line = LineSearch(it, newton, progress.tol)
        #: `error` leaves out complementarity. `near` says that every test but the last few is passed.
        self.error, self.optimality, self.near, self.near_steps = Var(), Var(), Var(BOOL), Var()
        self.kicking, self.kicks, self.kicked_cost = self.line.forced, Var(), Var()
        self.short_steps, self.saved_mu, self.entry_theta, self.rescales = Var(), Var(), Var(), Var()
        self.restarting, self.restarted, self.first_reach = Var(BOOL), Var(BOOL), Var()

    def stage(self) -> None:
        it, progress, measured = self.it, self.progress, Var(BOOL)
        progress.resume()
        with when(progress.started):  # the host may have cancelled during a pause
            progress.stop_if_interrupted()
        with loop(progress.going):
            with when(~progress.started | self.restarting):
                start(it, self.newton, self.warm, self.given)
                with when(self.restarting):
                    it.model.accept()
                self.line.begin()
                self.first_reach.set(select(progress.started, self.first_reach, it.reach))
                self.restarting.set(False)
                progress.started.set(True)
            with when(~measured):
                self.measure()
                measured.set(True)
            with when(progress.going()):
                self.lower_barrier()
                self.find_step()
                self.judge()
                with when(progress.running()):
                    self.line.search()
                    self.answer_failure()
                    self.switch_mode()
                    progress.count_step()
                measured.set(False)

    def cost_unit(self) -> Node:
        """Complementarity must also be small against the cost as written."""
        return minimum(self.it.cost_scale * maximum(abs(self.it.here.cost), 1), 1)

    def measure(self) -> None:
        it, model, progress, here = self.it, self.it.model, self.progress, self.it.here
        model.differentiate()
        with when(it.restoring), parallel(model.constraints) as i:
            it.y[i] = RESTORATION_WEIGHT * it.c[i] / here.theta
        it.measure()
        with when((it.cost_scale > 1) & (it.slope > 100 * GRADIENT) & finite(it.slope)):  # the start was only flat
            it.rescaling.set(maximum(1 / it.cost_scale, GRADIENT / it.slope))
            self.newton.last_shift.set(self.newton.last_shift * it.rescaling)
            it.rescale()
        dual = maximum(it.dual - 10 * EPS * self.newton.curvature * it.reach, 0) / it.dual_unit()
        self.error.set(select(it.restoring, it.dual / RESTORATION_WEIGHT, maximum(dual, here.worst)))
        unit = select(it.restoring, RESTORATION_WEIGHT, self.cost_unit())
        barrier = maximum(it.complementarity(0.0), select(it.restoring, 0.0, it.widening))
        self.optimality.set(maximum(self.error, barrier / unit))
        progress.gradient.set(it.dual / it.cost_scale)
        first = progress.nit.eq(0)  # the point that the host holds is still the one that it gave
        progress.record(
            cost=select(first, self.given.cost, here.cost),
            violation=select(first, self.given.violation, here.violation),
            optimality=self.optimality,
            damping=self.newton.shift,
        )
        progress.stop(~it.is_finite(), Reason.NOT_FINITE)
        fallen = (here.cost < -UNBOUNDED) | ((self.line.stride > 4) & (it.reach > 1e3 * FAR) & (model.m > 0))
        feasible = here.worst <= FEASIBLE * maximum(it.reach, 1)
        progress.stop((fallen & feasible) | (it.reach > UNBOUNDED), Reason.UNBOUNDED)
        progress.stop_if_interrupted()

    def lower_barrier(self) -> None:
        it, mu = self.it, self.it.mu
        least = self.progress.tol * self.cost_unit() / 100
        with serial(0, 16):
            solved = self.line.tiny | (maximum(self.error, it.complementarity(mu)) <= 10 * mu)
            with when((mu > least) & solved):
                mu.set(maximum(least, minimum(0.2 * mu, mu * sqrt(mu))))
                self.line.tiny.set(False)
                self.line.funnel.set(select(it.restoring, self.line.funnel, self.line.widest))
        it.follow_barrier()

    def find_step(self) -> None:
        it, newton, progress, here, first_shift = self.it, self.newton, self.progress, self.it.here, Var()
        feasible = (here.worst_unscaled <= maximum(FEASIBLE, 100 * progress.tol)) | (
            here.worst <= 500 * EPS * maximum(it.reach, 1)
        )
        within = (self.optimality <= progress.tol) & (progress.gradient <= progress.tol_grad)
        self.near.set(~it.restoring & feasible & within)
        newton.assemble()
        size = maximum(it.slope, newton.curvature)
        with when(self.near & (size > 0) & (size < FADED) & (self.rescales < RESCALES) & (it.cost_scale < 1e20)):
            it.rescaling.set(1 / maximum(it.slope, newton.curvature))
            it.mu.set(minimum(it.mu * it.rescaling, 0.1))
            self.rescales.set(self.rescales + 1)
            self.near.set(False)
            it.rescale()
            newton.assemble()
        first_shift.set(select(self.near, FIRST_SHIFT * it.dual_unit(), newton.usual_shift()))
        newton.solve(first_shift)
        newton.describe()

    def judge(self) -> None:
        """Stop, or decide to step off a saddle of the cost or of the violation."""
        it, newton, progress, here, length = self.it, self.newton, self.progress, self.it.here, Var()
        self.near_steps.set(select(self.near, self.near_steps + 1, 0.0))
        stuck = it.restoring & (self.optimality <= 1e-6) & (here.theta > 1e-6)
        saddle = self.near & (newton.shift > 1.01 * FIRST_SHIFT * it.dual_unit())
        level = select(it.restoring, here.theta, here.cost)
        with when(saddle | stuck):
            progressed = level < self.kicked_cost - 1e-6 * abs(self.kicked_cost)
            self.kicks.set(select(progressed, 1.0, self.kicks + 1))
            self.kicked_cost.set(level)
        self.kicking.set((saddle & (self.kicks <= KICKS)) | (stuck & (self.kicks <= 1)))
        # The size of Newton's step does not depend on units, as the gradient's does.
        small = abs(newton.decrement) <= 100 * progress.tol * maximum(abs(it.cost_scale * here.cost), self.cost_unit())
        settled = small & ((newton.length <= maximum(SETTLED, sqrt(progress.tol))) | (self.near_steps >= PATIENCE))
        moved = (progress.nit > 0) | self.given.cost.eq(here.cost) & it.bounds.eq(0)
        progress.stop(self.near & settled & moved & ~self.kicking, Reason.STATIONARY)
        progress.stop(stuck & ~self.kicking, Reason.INFEASIBLE)
        progress.stop(newton.shift > MOST_SHIFT, Reason.NOT_FINITE)
        progress.stop(progress.nit >= progress.max_iter, Reason.MAX_ITERATIONS)
        with when(self.kicking & progress.running()):
            length.set(KICK * maximum(it.reach, 1) * select(self.kicks > 1, -1.0, 1.0))
            newton.follow_least_curvature(length)
            it.mu.set(maximum(it.mu, 1e-4))
            newton.describe()

    def answer_failure(self) -> None:
        """Where no step was found and restoration cannot help: stop with the reason, or start afresh."""
        it, progress, here, damping = self.it, self.progress, self.it.here, self.newton.damping
        failed = (~self.line.accepted | (damping > MOST_SHIFT)) & (it.restoring | (here.theta <= progress.tol))
        progress.stop(failed & self.near, Reason.STATIONARY)
        progress.stop(failed & it.restoring & (self.optimality <= 1e-3) & (here.theta > 1e-6), Reason.INFEASIBLE)
        # A warm start that is too far off jams against its bounds, and so can restoration. Then start afresh, once.
        jammed = (failed & (here.theta > 1e-6)) | (self.warm & (failed | (it.alpha < SHORT_STEP**2)))
        self.restarting.set(jammed & ~self.restarted)
        self.restarted.set(self.restarted | self.restarting)
        self.warm.set(self.warm & ~self.restarting)
        progress.stop(failed & ~self.restarting, Reason.STALLED)

    def switch_mode(self) -> None:
        """Enter or leave restoration, which minimises ‖c‖ with the same matrix and line search."""
        it, model, progress, here, damping = self.it, self.it.model, self.progress, self.it.here, self.newton.damping
        entering, leaving = Var(BOOL), Var(BOOL)
        change = select(it.alpha.eq(self.line.longest), 0.25, minimum(2 * self.line.longest / it.alpha, 1e3))
        damping.set(select(it.restoring, damping * change, 0.0))
        self.short_steps.set(select(~it.restoring & (it.alpha < SHORT_STEP), self.short_steps + 1, 0.0))
        crawling = (self.short_steps >= SHORT_STEPS) & (here.theta > 1e-6)
        crawling |= (it.most_y > EXPLODED) & (here.theta > 1e-3)
        # Stuck far out, still falling, and feasible to all its digits.
        far = (it.reach > FAR * maximum(self.first_reach, 1)) & (here.cost < -abs(self.given.cost))
        progress.stop((crawling | ~self.line.accepted) & far & (here.worst <= 1e-10 * it.reach), Reason.UNBOUNDED)
        leaving.set(it.restoring & (here.theta <= maximum(RESTORED * self.entry_theta, progress.tol)))
        entering.set(~it.restoring & (~self.line.accepted | crawling) & progress.running())
        with when(entering):
            self.saved_mu.set(it.mu)
            self.entry_theta.set(here.theta)
            damping.set(FIRST_DAMPING)
            it.mu.set(maximum(it.mu, here.worst))
        with when(leaving):
            it.mu.set(self.saved_mu)
        with when(entering | leaving):
            it.restoring.set(entering)
            with parallel(it.size) as j:
                for z in (it.z_lower, it.z_upper):
                    z[j] = select(z[j] > RESTORATION_WEIGHT, select(entering, RESTORATION_WEIGHT, 1.0), z[j])
                with when(j >= model.n):
                    it.y[j - model.n] = FIRST_MULTIPLIER * it.z_upper[j]
