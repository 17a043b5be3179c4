"""The alternating direction method of multipliers, for f(x) + g(z) with z = a(x).

    x ← one Newton step on f(x) + ρ/2·‖a(x) - z + y/ρ‖²,    z ← prox(a(x) + y/ρ),    y ← y + ρ·(a(x) - z)

y is always a subgradient of g at z. So x is optimal once a(x) = z, and the next Newton step has nothing to gain.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from caspar.backends.device import Device
from caspar.compiler.codegen.point import Point
from caspar.compiler.problem import LoweredProblem
from caspar.execution.progress import Progress, Reason
from caspar.execution.setup import Setup
from caspar.ir.program.language import (
    Buffer,
    Local,
    Procedure,
    Var,
    break_if,
    clear,
    lanes,
    loop,
    otherwise,
    parallel,
    serial,
    when,
)
from caspar.ir.scalar.node import BOOL, F64, INT, Node, Scalar, Type, const, finite, maximum, minimum, select, sqrt
from caspar.ir.stages import Loop, Rule, Source, Stage, runtime_size
from caspar.model.constraints import Formulation
from caspar.solvers.admm.given import GivenTerms
from caspar.solvers.admm.groups import Groups
from caspar.solvers.admm.homes import FindHomes
from caspar.solvers.admm.proximal import proximal
from caspar.solvers.admm.restarts import Restarts
from caspar.solvers.admm.splitting import Prox, Splitting
from caspar.solvers.common.equilibration import Equilibration
from caspar.solvers.common.lagrangian import with_own_stages
from caspar.solvers.common.method import Method
from caspar.solvers.common.objective import Objective, as_stage
from caspar.solvers.common.plateau import Plateau
from caspar.solvers.common.ray import Ray
from caspar.solvers.common.second_order import SecondOrderTest
from caspar.solvers.common.termination import ROUNDING, Termination, ratio
from caspar.solvers.smooth.method import GPU_OPERATIONS, operations

#: Conjugate gradients shrink the gradient by FORCING. Newton steps are repeated until it has truly shrunk by ENOUGH.
FORCING, ENOUGH, MOST_STEPS, HALVINGS = 0.2, 0.3, 20, 30
#: Past this factor of ρ, the rows would drown the rest of the gradient, so it must shrink further.
STIFF = 10.0
#: The share of its ρ that a row keeps in the second-order check if g is smooth there, lest ρ hide a saddle.
SOFTENING = 1e-3
#: The scales are measured again, and a ray is tried, after so many iterations and whenever their number has grown so.
FIRST_REVIEW, REVIEW_GROWTH = 16, 4


class Admm(Method):
    name, linear_solver, defaults = "admm", "cg", (50_000, 1e-7)

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.problem, self.model, self._split = problem, LoweredProblem(problem), Splitting(problem)
        self._rows = self.model.stage([rows for _, rows in self._split.groups])
        self._smooth, self._weights = self.model.scalar(self._split.smooth), self.model.stage([self._split.weights])
        self._original = self.model.stage(self._split.original)

    def prefers_gpu(self) -> bool:
        return operations([as_stage(self._smooth), self._rows]) >= GPU_OPERATIONS

    def stage(self, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
        split, self._progress = self._split, progress
        point = self.point = self._point = Point(self.model, setup)
        groups = self._groups = Groups(split, setup)
        self._m, self._constraints, self._home = groups.m, groups.constraints, Buffer("home", INT, given=True)
        self._z, self._y, self._target = (Buffer(name, F64, self._m) for name in ("z", "y", "aim"))
        #: prox's argument and its result; each row's ρ; and 1 for the rows whose ρ is softened.
        self._v, self._nearest = Buffer("v", F64, self._m), Buffer("nearest", F64, self._m)
        self._penalty, self._soft = Buffer("penalty", F64, self._m), Buffer("soft", F64, self._m)
        multipliers = Buffer("multipliers", F64, self._constraints)
        self.memory = {"multipliers": multipliers, "duals": Buffer("duals", F64, self._m), "rho": Buffer("rho", F64, 1)}
        plain = point.segments[0]
        exact = () if plain.family.manifold else (Prox.NORM, Prox.GIVEN)
        picked = [rows if kind in exact else rows.size for kind, rows in split.groups]
        setup.step(FindHomes(self._home, picked, plain.offsets, split.points.size))
        target, penalty, row = Source(self._m), Source(self._m), Loop.over(self._m)
        setup.provide({target: self._target, penalty: self._penalty})
        rho = penalty.read(row.index)
        augmentation = select(rho > 0, 0.5 * rho * (self._rows.read(row.index) - target.read(row.index)) ** 2, 0.0)
        summed = Stage(runtime_size(1), [Rule((row,), (const(0),), (augmentation,))])
        self._f = Objective(point, as_stage(self._smooth + summed.read(0)), progress)
        self._check = SecondOrderTest(self._f, progress, None if split.given else self._whole_cost_falls)
        self._own = with_own_stages(point, setup)
        self._given = GivenTerms(split, self._own, groups, self._v, self._nearest) if split.given else None
        self._restarts = Restarts(groups, self._z, self._y, progress)
        self._termination, self._scales = Termination(progress), Equilibration(self._f, self._own, self._rows, self._m)
        self._ray, self._plateau = Ray(self._check.newton, self._feasible_trial_cost), Plateau(self._check)
        self._cost, self._violation, self._primal, self._gap, self._noise, self._review_at = (Var() for _ in range(6))
        #: Whether a weight is negative; and how far a(x) is from z in the given terms, as a backward error.
        self._negative, self._apart, self._terms, self._softened = Var(), Var(), Var(), Var(BOOL)
        self._update, self._rescale = Procedure(self._update_rows), Procedure(self._measure_scales)
        self._update_target, self._measure = Procedure(self._set_target), Procedure(self._measure_original)
        self._iterate()

    def prepare(self) -> None:
        groups, (weights,) = self._groups, self._own.evaluate([self._weights])
        multipliers, duals, factor = self.memory.values()
        clear(self._negative, self._softened)
        with parallel(groups.count) as k:
            groups.weight[k] = 0.0
            with when(k >= self._constraints):
                weight = weights[k - self._constraints]
                groups.weight[k] = select(weight >= 0, weight, 0.0)
                self._negative.raise_to(~(weight >= 0))
        with lanes(self._m) as i:
            self._y[i], self._z[i] = select(finite(duals[i]), duals[i], 0.0), 0.0
        with parallel(self._constraints) as k, when(finite(multipliers[k])):  # an export can set them
            self._y[groups.first[k]] = self._sign(k) * multipliers[k]
        groups.factor[0] = select(finite(factor[0]), factor[0], 1.0)
        self._restarts.begin()
        self._review_at.set(FIRST_REVIEW)
        self._scales.begin()

    def remember(self) -> None:
        with parallel(self._constraints) as k:
            self.memory["multipliers"][k] = self._multiplier(k)
        with lanes(self._m) as i:
            self.memory["duals"][i] = self._y[i]
        self.memory["rho"][0] = self._groups.factor[0]

    def _multiplier(self, k: Node) -> Node:
        return self._sign(k) * self._y[self._groups.first[k]]

    def _sign(self, k: Node) -> Node:
        return select(self._groups.kind[k] >= Prox.CONE, -1.0, 1.0)

    def _iterate(self) -> None:
        f, progress, termination, review = self._f, self._progress, self._termination, Var(BOOL)
        progress.resume()
        with when(progress.started):
            progress.stop_if_interrupted()
        with loop(progress.going):
            with when(progress.started):
                self._newton_step()
                progress.count_step()
            with otherwise():
                self._rescale()
                Procedure(lambda: self._groups.set_stiffness(self._own, self._rows, f.curvature, self._scales))()
            self._update()
            review.set(progress.nit >= self._review_at)
            termination.initial_cost.set(select(progress.started, termination.initial_cost, self._cost))
            f.keeps_curvature.set(~self._restarts.due)
            self._observe()
            f.keeps_curvature.set(False)
            with when(~progress.started):
                self._ray.begin(self._cost)
            with when((termination.feasibility <= termination.tol) & (review | self._ray.is_due(self._cost))):
                progress.stop(self._ray.falls(self._cost), Reason.UNBOUNDED)
            with when(review | self._seems_converged()):
                self._rescale()
                self._measure()
                self._observe(calibrated=True)
                self._review_at.set(select(review, REVIEW_GROWTH * self._review_at, self._review_at))
            progress.started.set(True)
            optimality = maximum(termination.stationarity, ratio(self._gap, termination.scale()))
            damping = self._groups.factor[0]
            progress.record(cost=self._cost, optimality=optimality, violation=self._violation, damping=damping)
            progress.stop(self._negative > 0, Reason.NEGATIVE_WEIGHT)
            progress.stop(~finite(self._cost + f.cost + f.gradient_norm), Reason.NOT_FINITE)
            with when(progress.running() & self._seems_converged()):
                self._conclude()
            progress.stop(progress.nit >= progress.max_iter, Reason.MAX_ITERATIONS)
            progress.stop_if_interrupted()
        with when(progress.succeeded()):
            self._set_exact_entries()

    def _observe(self, calibrated: bool = False) -> None:
        f, termination = self._f, self._termination
        self._update_target()
        if calibrated:
            f.calibrate()
        noise = self._noise + ROUNDING**2 * (f.extent + self._scales.cost)
        termination.observe(self._cost, self._scales.unconstrained_decrease + self._terms, noise)
        dual = 0.5 * self._groups.factor[0] * f.decrement  # a high ρ must not hide the gradient
        termination.stationarity.set(sqrt(ratio(maximum(self._residual(), dual), termination.scale())))
        self._progress.gradient.set(f.gradient_norm)

    def _residual(self) -> Node:
        """The greater of the dual and the primal residual, as a cost."""
        return 0.5 * maximum(self._f.decrement, self._groups.factor[0] * self._primal)

    def _at_floor(self) -> Node:
        return self._residual() <= ROUNDING * self._noise + ROUNDING**2 * (self._f.extent + self._scales.cost)

    def _seems_converged(self) -> Node:
        termination = self._termination
        at_floor = self._at_floor() & (termination.feasibility <= termination.tol)
        return (termination.is_stationary() | at_floor) & ~termination.matters(self._gap)

    def _conclude(self) -> None:
        """The error in the cost is the gap between the halves of the split, and what Newton's step could gain."""
        check, progress, termination = self._check, self._progress, self._termination
        at_floor = Var(BOOL)
        at_floor.set(self._at_floor())
        self._soften()
        check(termination.allowance())
        self._softened.set(False)
        with when(check.found):
            self._f.advance()
            self._update()
        with otherwise():
            progress.stop_if_interrupted()
            if given := self._given:
                Procedure(lambda: given.test(termination.allowance, self._scales.row))()
                progress.stop(given.wrong > 0, Reason.WRONG_PROX)
            progress.stop(self._plateau(termination.allowance()), Reason.PLATEAU)
            termination.conclude(self._gap + check.decrement, finite(check.decrement), at_floor)
        with when(progress.running()):
            self._update_target()

    def _soften(self) -> None:
        """g is linear along a row that is off its kink, and along those of a constraint that is not active."""
        groups = self._groups
        with groups.each_row() as (k, i):
            first, last = groups.span(k)
            linear = (self._y[i].eq(0) & (k < self._constraints)) | (last - first).eq(1)
            self._soft[i] = select(linear & ~self._z[first].eq(0), 1.0, 0.0)
        if self._given:
            self._given.find_smooth_rows(self._soft, self._scales.row)
        self._softened.set(True)
        self._update_target()

    def _whole_cost_falls(self) -> Node:
        """At the trial point, with the constraints weighed by their multipliers."""
        (values,), (now,) = (self._own.evaluate([self._original], trial=trial) for trial in (True, False))
        rise = Var()
        rise.set(values[0] - now[0])
        with parallel(self._constraints) as k:
            rise.add(select(self._multiplier(k).eq(0), 0.0, self._multiplier(k) * (values[1 + k] - now[1 + k])))
        return rise < 0

    def _feasible_trial_cost(self) -> Scalar:
        """The whole cost; or infinity, if the constraints are violated any further, or a given term might be."""
        if self._given:
            return math.inf
        (values,), violation = self._own.evaluate([self._original], trial=True), Var()
        violation.set(0)
        with parallel(self._constraints) as k:
            violation.raise_to(self._violation_of(k, values))
        return select(violation <= self._violation, values[0], math.inf)

    def _measure_scales(self) -> None:
        with lanes(self._m) as i:
            self._penalty[i] = 0.0
        self._f.attempt(0)
        self._f.advance()
        self._f.calibrate()
        self._scales.measure()

    def _newton_step(self) -> None:
        """One step is enough unless its quadratic model is poor. y would diverge if it were updated after that."""
        f, newton, steps, stiffened = self._f, self._check.newton, Var(INT), Var(BOOL)
        goal, forcing, left = Var(), Var(), Var()
        goal.set(ENOUGH**2 * f.decrements)
        forcing.set(FORCING * minimum(1, STIFF / self._groups.factor[0]))
        clear(steps)
        with loop():
            newton.solve(1e3 * sqrt(f.decrements), forcing, 2 * f.n + 20)
            self._search_line()
            steps.set(steps + 1)
            clear(left, stiffened)
            with when(newton.on_boundary & (newton.curvature < 0) & f.length.eq(1) & steps.eq(1)):
                Procedure(lambda: self._convexify(stiffened))()
            with when(stiffened):
                self._update_target()
            with otherwise():
                with lanes(f.n) as j:
                    g, step = f.trial_gradient[j], f.clipped(j, f.length * f.step[j])
                    left.add(-g * (f.clipped(j, step - g / f.metric[j]) - step))
                break_if(~(left > goal) | ~(f.gain() > 0) | (steps >= MOST_STEPS) | self._progress.interrupted())
                f.advance()
        self._point.accept(lambda: const(True))

    def _search_line(self) -> None:
        f, length, trials = self._f, Var(), Var(INT)
        length.set(1)
        trials.set(0)
        with loop(lambda: trials <= HALVINGS):
            f.attempt(select(trials < HALVINGS, length, 0.0))
            trials.set(select(f.gain() >= 0, HALVINGS, trials) + 1)
            length.set(length / 2)

    def _convexify(self, raised: Var) -> None:
        """A step of negative curvature could run off without limit, unless ρ makes up for it."""
        (now,), (after,) = (self._own.evaluate([self._rows], trial=trial) for trial in (False, True))
        by_rho = Var()
        clear(by_rho)
        with lanes(self._m) as i:
            by_rho.add(select(self._penalty[i] > 0, self._penalty[i] * (after[i] - now[i]) ** 2, 0.0))
        raised.set(self._restarts.raise_rho(1 - self._check.newton.curvature / by_rho))

    def _update_rows(self) -> None:
        """z and y; then ρ. A constraint with an infinite limit has none of them."""
        groups, v, (rows,) = self._groups, self._v, self._own.evaluate([self._rows])
        self._restarts.decide(rows)
        with groups.each() as k:
            head = rows[groups.span(k)[0]]
            unlimited = groups.is_kind(k, Prox.BELOW) & head.eq(-math.inf)
            unlimited |= groups.is_kind(k, Prox.CONE, Prox.L1_CONE) & head.eq(math.inf)
            groups.stiffness[k] = select(unlimited, 0.0, groups.stiffness[k])
            with groups.rows(k) as i:
                v[i] = select(unlimited, 0.0, self._restarts.next_point(k, i, rows[i]))
            nearest = proximal(groups, k, ratio(groups.weight[k], groups.rho(k)), v)
            with groups.rows(k) as i:
                self._nearest[i] = nearest(i)
        if self._given:
            self._given.update()
        self._update_duals(rows)
        self._restarts.advance()
        self._measure()

    def _update_duals(self, rows: Buffer) -> None:
        groups, scales, tol = self._groups, self._scales, self._progress.tol
        clear(self._primal, self._gap, self._terms, self._noise, self._apart)
        with groups.each_row() as (k, i):
            a, z, v = select(groups.stiffness[k].eq(0), 0.0, rows[i]), self._nearest[i], self._v[i]
            self._z[i], self._y[i] = z, (y := groups.rho(k) * (v - z))
            slope = maximum(abs(y), groups.slope(k))
            self._primal.add(groups.stiffness[k] * (a - z) ** 2)
            self._terms.add(slope * abs(a))
            self._gap.add(slope * abs(a - z))
            self._noise.add(slope * (scales.resolution[i] + ROUNDING * (scales.row[i] + abs(v - z))))
            if self._given:
                apart = tol * abs(a - z) / scales.tolerance(i, tol)
                self._apart.raise_to(select(groups.is_kind(k, Prox.GIVEN), apart, 0.0))

    def _set_target(self) -> None:
        """z - y/ρ, to which the next Newton step draws a(x)."""
        with self._groups.each_row() as (k, i):
            share = select(self._softened & (self._soft[i] > 0), SOFTENING, 1.0)
            self._penalty[i] = rho = share * self._groups.rho(k)
            self._target[i] = self._z[i] - ratio(self._y[i], rho)
        self._f.attempt(0)
        self._f.advance()

    def _measure_original(self) -> None:
        (values,) = self._own.evaluate([self._original])
        tol, feasibility = self._progress.tol, self._termination.feasibility
        self._cost.set(values[0] + (self._given.cost if self._given else 0.0))
        self._progress.count(self._progress.nfev)
        clear(self._violation, feasibility)
        with parallel(self._constraints, self._m) as k:
            violation, allowed = self._violation_of(k, values), Local(F64)
            with serial(self._groups.first[k], self._groups.first[k + 1]) as i:
                allowed.set(maximum(allowed, self._scales.tolerance(i, tol)))
            self._violation.raise_to(violation)
            feasibility.raise_to(tol * violation / allowed)
        feasibility.set(maximum(feasibility, self._apart))

    def _violation_of(self, k: Node, original: Buffer) -> Node:
        return select(self._groups.kind[k].eq(Prox.ZERO), abs(original[1 + k]), original[1 + k])

    def _set_exact_entries(self) -> None:
        """What a norm has set to zero is exactly zero in the answer, and what a given operator has set is its z."""
        plain, own = self._point.segments[0], self._m - runtime_size(self._split.points.size)
        with parallel(self._m) as i, when((self._home[i] >= 0) & (i >= own)):
            plain.x[self._home[i]] = _within(plain, self._home[i], self._z[i])
        with parallel(self._m) as i, when((self._home[i] >= 0) & self._z[i].eq(0) & (i < own)):
            plain.x[self._home[i]] = _within(plain, self._home[i], const(0.0))
        self._measure()
        self._progress.cost.set(self._progress.sign * self._cost)
        self._progress.violation.set(self._violation)


def _within(segment: Any, j: Node, value: Node) -> Node:
    """The value, or as near as entry j may come."""
    limits = segment.limits
    value = minimum(maximum(value, limits.lower[j]), limits.upper[j]) if limits.lower else value
    return select(limits.fixed[j] > 0, segment.x[j], value) if limits.fixed else value
