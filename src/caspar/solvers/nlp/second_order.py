"""Second-order checks of a stationary point: steps that leave a saddle, and steps that leave a plateau."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from caspar.ir.program.language import Local, Procedure, Var, break_if, clear, lanes, loop, parallel, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, Node, make, maximum, minimum, select
from caspar.solvers.common.termination import ROUNDING
from caspar.solvers.nlp.step import NewtonStep

#: A saddle is left by a step of so many units. If the iterates return from SIDES such steps, it is no saddle.
CURVATURE_STEP, SIDES, INVERSE_ITERATIONS = 0.05, 2, 8
#: An unknown is on a plateau if it has kept less than this share of its effect on the cost.
FADED = 1e-10
#: It diverges if it has moved FAR units, and as far again would change the cost by less than FLAT of it.
FAR, FLAT = 1e3, 1e-5
#: The way back to the start is halved so many times from each end.
HALVINGS = 20
#: Newton's steps shrink no faster than by SLOWLY near an inflection. Trials past it begin at BEYOND units, and grow so.
SLOWLY, BEYOND, FURTHER = 0.3, 1e-3, 4.0
#: The longest and the shortest trial along slight negative curvature, in units.
SLIGHT = 16.0, 1e-3


class NegativeCurvature:
    """Where a stationary point has the wrong inertia, step where the curvature along the constraints is least."""

    def __init__(self, newton: NewtonStep) -> None:
        self.newton, self.it, self.model = newton, newton.it, newton.model
        #: Whether the step is now one of these.
        self.taken = Var(BOOL)
        self._visits, self._level, self._follow = Var(), Var(), Procedure(self._inverse_iteration)
        #: In units, and its largest entry.
        self._direction, self._largest = Vector.new("curved", self.it.size), Var()

    def is_exhausted(self) -> Node:
        """The wrong inertia is then attributed to rounding, or to multipliers that are not unique."""
        return self._visits > SIDES

    def consider(self) -> None:
        it, newton = self.it, self.newton
        self.taken.set(newton.final & (newton.regularisation > 0) & ~it.convex & ~self.is_exhausted())
        with when(self.taken):
            level = select(it.restoring, it.current.theta, it.current.cost)
            self._visits.set(select(level < self._level - 1e-6 * abs(self._level), 1.0, self._visits + 1))
            self._level.set(level)
            self.taken.set(~self.is_exhausted())
        with when(self.taken):
            self._follow()

    def point_along_slight(self) -> None:
        """Set dw along the least curvature, by factors that were shifted so as to let some pass. Its length is 1."""
        self._least_curved(self.newton.kkt.estimate)
        self.it.dw.assign(self._direction * self.it.unit * Vector(self.it.size, lambda _: 1 / self._largest))

    def _least_curved(self, solve: Callable[[], None]) -> None:
        it, model, kkt, trips = self.it, self.model, self.newton.kkt, Var()
        v, largest = self._direction, self._largest
        v.assign(Vector(it.size, lambda j: select(j < model.steps, make("sin", 1.0 + j), 0.0)))
        clear(trips)
        largest.set(1)
        with loop(lambda: trips < INVERSE_ITERATIONS):
            with lanes(it.size) as j:
                kkt.set_rhs(j, select(j < model.steps, v[j] / largest * it.cost_unit / it.unit[j], 0.0))
            solve()
            largest.set(1e-300)
            with lanes(it.size) as j:
                v[j] = entry = select(j < model.n, kkt.solution(j) / it.unit[j], 0.0)
                largest.raise_to(select(j < model.steps, abs(entry), 0.0))
            trips.set(trips + 1)

    def _inverse_iteration(self) -> None:
        it, v, largest, growth = self.it, self._direction, self._largest, Var()
        self._least_curved(lambda: self.newton.kkt.solve(1e-6, 1.0))
        growth.set(largest * self.newton.regularisation)  # δw / (λ + δw), which is above one if λ is negative
        self.taken.set(growth > 1)
        self._visits.set(select(self.taken, self._visits, SIDES + 1))
        with when(self.taken):
            it.dw.assign(
                v * it.unit * Vector(it.size, lambda _: select(self._visits > 1, -1.0, 1.0) * CURVATURE_STEP / largest)
            )
            it.dy.assign(0.0)
            it.mu.set(maximum(it.mu, 1e-4 * it.cost_unit))
            self.newton.measure()


class PlateauSearch:
    """Where the cost has saturated in an unknown, as exp(-x) does, derivatives cannot tell a minimum. So the cost
    itself is evaluated at points on the way back to the start; and, as they cannot for x³ either, further on. So it
    is along negative curvature that was slight enough to pass for rounding error."""

    def __init__(self, newton: NewtonStep, saddle: NegativeCurvature, slacks: Node) -> None:
        self.newton, self.residuals, self.it, self.model = newton, newton.residuals, newton.it, newton.model
        self._saddle, self._slacks = saddle, slacks
        #: To be set: the length of the step before the last one.
        self.earlier_length = Var()
        #: Whether the trial point is lower, and as feasible.
        self.found = Var(BOOL)
        #: Whether an unknown has run far along a plateau, toward a level that the cost only approaches.
        self.is_far_out = Var(BOOL)
        self._start, self._first_response = (Vector.new(name, self.model.n) for name in ("start", "response"))
        self.search = Procedure(self._search)

    def _response(self, j: Node) -> Node:
        return abs(self.residuals.gradient[j]) + self.residuals.diagonal[j] * self.it.initial_unit[j]

    def begin(self) -> None:
        self._first_response.assign(Vector(self.model.n, self._response))
        self._start.assign(Vector(self.model.n, self.it.x0.__getitem__))

    def _diverges(self, j: Node) -> Node:
        """Unless an equation has taken it there, or it is a kink's slack that the cost does not read."""
        it, model, residuals = self.it, self.model, self.residuals
        distance, gradient, first = abs(it.w[j] - self._start[j]), abs(residuals.gradient[j]), abs(self._start[j])
        held = residuals.terms[j] - gradient + it.z_lower[j] + it.z_upper[j]
        slope = maximum(abs(residuals.lagrangian[j] - it.z_lower[j] + it.z_upper[j]), gradient - held)
        far = distance > FAR * minimum(it.initial_unit[j], select(first > 0, first, inf))
        change = (residuals.terms[j] + residuals.diagonal[j] * distance) * distance
        flat = change <= FLAT * residuals.termination.scale()
        runs = (gradient > 0) & (slope > maximum(0.1 * gradient, residuals.diagonal[j] * distance / FAR))
        tied, counts = Local(BOOL, False), Local(BOOL, (j < it.cones.column) | (j >= it.cones.column + self._slacks))
        with model.jacobian_columns.entries(j, model.jacobian) as (i, _):
            counts.set(counts | i.eq(model.m))
            with when(i < model.constraints):
                tied.set(tied | ~it.free(model.n + i))
        return far & flat & ~tied & counts & (runs | self._has_faded(j))

    def _has_faded(self, j: Node) -> Node:
        return self._response(j) < FADED * self._first_response[j]

    def _search(self) -> None:
        it, model, suspects, trials, share = self.it, self.model, Var(), Var(), Var()
        clear(suspects, trials)
        with parallel(model.plain, model.jacobian_count) as j:
            suspects.raise_to(select(self._diverges(j), 2.0, select(self._has_faded(j), 1.0, 0.0)))
        self.is_far_out.set(suspects > 1)
        length = self.newton.length
        with when((length > 0) & (length >= SLOWLY * self.earlier_length)):
            with lanes(it.size) as j:  # what has converged stays
                it.dw[j] = select(abs(it.dw[j]) >= BEYOND * length * it.unit[j], it.dw[j], 0.0)
            it.alpha.set(BEYOND / length)
            with loop(lambda: it.alpha * length <= 2):
                self._try()
                break_if(self.found)
                it.alpha.set(FURTHER * it.alpha)
        with when((suspects > 0) & ~self.found):
            it.dw.assign(0.0)
            with lanes(model.plain) as j:
                it.dw[j] = select(self._has_faded(j), self._start[j] - it.w[j], 0.0)
            share.set(0.5)
            with loop(lambda: trials < 2 * HALVINGS):
                it.alpha.set(select((trials % 2).eq(0), share, 1 - share))
                self._try()
                break_if(self.found)
                share.set(select((trials % 2).eq(0), share, share / 2))
                trials.set(trials + 1)
        with when((self.newton.tolerance > 0) & ~it.convex & ~self.found & model.progress.succeeded()):
            self._saddle.point_along_slight()
            it.alpha.set(SLIGHT[0])
            with loop(lambda: it.alpha >= SLIGHT[1]):
                self._try()
                break_if(self.found)
                it.alpha.set(it.alpha / FURTHER)

    def _try(self) -> None:
        it, residuals = self.it, self.residuals
        it.try_step()
        lower = residuals.termination.matters(it.current.cost - it.trial.cost - residuals.cost_rounding())
        self.found.set(lower & ((it.trial.violation <= 2 * it.current.violation) | (it.trial.theta <= ROUNDING)))
