"""The alternating direction method of multipliers, for f(x) + g(z) with z = a(x).

    x ← one Newton step on f(x) + ρ/2·‖a(x) - z + y/ρ‖²,    z ← prox(a(x) + y/ρ),    y ← y + ρ·(a(x) - z)

y is always a subgradient of g at z. So x is optimal once a(x) = z, and the next Newton step has nothing to gain.
Each group of rows has its own ρ: a common factor with no units, times the cost's scale over the square of its own.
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
from caspar.execution.steps import Put
from caspar.ir.program.language import (
    Buffer,
    Local,
    Procedure,
    Var,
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
from caspar.solvers.admm.homes import FindHomes
from caspar.solvers.admm.proximal import proximal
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

#: ρ is rebalanced every PERIOD iterations, if the residuals' ratio exceeds APART, by at most MOST_CHANGE.
PERIOD, APART, MOST_CHANGE = 10, 3.0, 30.0
#: Over-relaxation, which saves iterations.
RELAXATION = 1.6
FORCING, HALVINGS = 0.03, 30
#: The scales are measured again, and a ray is tried, after so many iterations and whenever their number has grown so.
FIRST_REVIEW, REVIEW_GROWTH = 16, 4


class Admm(Method):
    name, linear_solver, defaults = "admm", "cg", (50_000, 1e-7)

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.problem, self.model, self._split = problem, LoweredProblem(problem), Splitting(problem)
        self._rows = self.model.stage([rows for _, rows in self._split.groups])
        self._smooth, self._weights = self.model.scalar(self._split.smooth), self.model.stage([self._split.weights])
        self._original = self.model.stage(problem.rows)

    def prefers_gpu(self) -> bool:
        return operations([as_stage(self._smooth), self._rows]) >= GPU_OPERATIONS

    def stage(self, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
        split, self._progress = self._split, progress
        point = self.point = self._point = Point(self.model, setup)
        self._m, self._groups = runtime_size(int(split.first[-1])), runtime_size(len(split.kinds))
        self._constraints = runtime_size(split.constraints)
        self._z, self._y, self._target = (Buffer(name, F64, self._m) for name in ("z", "y", "aim"))
        self._rho, self._weight = Buffer("rho", F64, 1), Buffer("weight", F64, self._groups)
        self._kind, self._first, self._home = (Buffer(name, INT, given=True) for name in ("kind", "first", "home"))
        self.memory = {"multipliers": Buffer("multipliers", F64, self._constraints), "duals": self._y, "rho": self._rho}
        plain = point.segments[0]
        norms = [rows if kind == Prox.NORM and not plain.family.manifold else rows.size for kind, rows in split.groups]
        setup.step(FindHomes(self._home, norms, plain.offsets))
        setup.step(Put(self._kind, split.kinds))
        setup.step(Put(self._first, split.first))
        #: Each group's ρ over the common factor; and each row's ρ.
        self._relative_rho, self._penalty = Buffer("stiffness", F64, self._groups), Buffer("penalty", F64, self._m)
        target, penalty, row = Source(self._m), Source(self._m), Loop.over(self._m)
        setup.provide({target: self._target, penalty: self._penalty})
        rho = penalty.read(row.index)
        augmentation = select(rho > 0, 0.5 * rho * (self._rows.read(row.index) - target.read(row.index)) ** 2, 0.0)
        summed = Stage(runtime_size(1), [Rule((row,), (const(0),), (augmentation,))])
        self._f = Objective(point, as_stage(self._smooth + summed.read(0)), progress)
        self._check = SecondOrderTest(self._f, progress, self._whole_cost_falls)
        self._own = with_own_stages(point, setup)
        self._termination, self._scales = Termination(progress), Equilibration(self._f, self._own, self._rows, self._m)
        self._ray, self._plateau = Ray(self._check.newton, self._feasible_trial_cost), Plateau(self._check)
        self._cost, self._violation, self._primal, self._gap, self._noise, self._review_at = (Var() for _ in range(6))
        self._z_norm, self._y_norm, self._dual, self._terms, self._relaxation = (Var() for _ in range(5))
        self._update, self._rescale = Procedure(self._update_rows), Procedure(self._measure_scales)
        self._update_target, self._measure = Procedure(self._set_target), Procedure(self._measure_original)
        self._iterate()

    def prepare(self) -> None:
        (weights,) = self._own.evaluate([self._weights])
        with parallel(self._groups) as k:
            self._weight[k] = 0.0
            with when(k >= self._constraints):
                self._weight[k] = weights[k - self._constraints]
        with lanes(self._m) as i:
            self._y[i], self._z[i] = select(finite(self._y[i]), self._y[i], 0.0), 0.0
        self._rho[0] = select(finite(self._rho[0]), self._rho[0], 1.0)
        self._review_at.set(FIRST_REVIEW)
        self._scales.begin()

    def remember(self) -> None:
        with parallel(self._constraints) as k:
            self.memory["multipliers"][k] = self._multiplier(k)

    def _multiplier(self, k: Node) -> Node:
        return select(self._kind[k] >= Prox.CONE, -1.0, 1.0) * self._y[self._first[k]]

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
                self._set_relative_rho()
            self._relaxation.set(select(progress.started, RELAXATION, 1.0))
            self._update()
            review.set(progress.nit >= self._review_at)
            termination.initial_cost.set(select(progress.started, termination.initial_cost, self._cost))
            self._observe()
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
            progress.record(cost=self._cost, optimality=optimality, violation=self._violation, damping=self._rho[0])
            progress.stop(~finite(self._cost + f.cost + f.gradient_norm), Reason.NOT_FINITE)
            with when(progress.running() & self._seems_converged()):
                self._conclude()
            progress.stop(progress.nit >= progress.max_iter, Reason.MAX_ITERATIONS)
            progress.stop_if_interrupted()
        with when(progress.reason.eq(Reason.STATIONARY) | progress.reason.eq(Reason.ROUNDING)):
            self._set_exact_zeros()

    def _observe(self, calibrated: bool = False) -> None:
        f, termination = self._f, self._termination
        self._update_target()
        if calibrated:
            f.calibrate()
        noise = self._noise + ROUNDING**2 * (f.extent + self._scales.cost)
        termination.observe(self._cost, self._scales.unconstrained_decrease + self._terms, noise)
        termination.stationarity.set(sqrt(ratio(self._residual(), termination.scale())))
        self._progress.gradient.set(f.gradient_norm)

    def _residual(self) -> Node:
        """The greater of the dual and the primal residual, as a cost."""
        return 0.5 * maximum(self._f.decrement, self._rho[0] * self._primal)

    def _at_floor(self) -> Node:
        return self._residual() <= ROUNDING * self._noise + ROUNDING**2 * (self._f.extent + self._scales.cost)

    def _seems_converged(self) -> Node:
        termination = self._termination
        at_floor = self._at_floor() & (termination.feasibility <= termination.tol)
        return (termination.is_stationary() | at_floor) & ~termination.matters(self._gap)

    def _conclude(self) -> None:
        """The error in the cost is the gap between the halves of the split, and what Newton's step could gain."""
        check, progress, termination = self._check, self._progress, self._termination
        check(termination.allowance())
        with when(check.found):
            self._f.advance()
        with otherwise():
            progress.stop_if_interrupted()
            progress.stop(self._plateau(termination.allowance()), Reason.PLATEAU)
            termination.conclude(self._gap + check.decrement, finite(check.decrement), self._at_floor())

    def _whole_cost_falls(self) -> Node:
        """At the trial point, with the constraints weighed by their multipliers."""
        (values,), (now,) = (self._own.evaluate([self._original], trial=trial) for trial in (True, False))
        rise = Var()
        rise.set(values[0] - now[0])
        with parallel(self._constraints) as k:
            rise.add(select(self._multiplier(k).eq(0), 0.0, self._multiplier(k) * (values[1 + k] - now[1 + k])))
        return rise < 0

    def _feasible_trial_cost(self) -> Scalar:
        """The whole cost; or infinity, if the constraints are violated any further."""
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

    def _set_relative_rho(self) -> None:
        """The terms share one scale, as the size of a row that is to become zero says little."""
        cost, squares, count = Var(), Var(), Var()
        clear(squares, count)
        cost.set(self._scales.cost)
        with parallel(self._groups, self._m) as k:
            square, first, last = Local(F64), self._first[k], self._first[k + 1]
            with serial(first, last) as i:
                square.set(maximum(square, self._scales.row[i] ** 2))
            self._relative_rho[k] = square
            cost.raise_to(self._weight[k] * sqrt(square))
            squares.add(select(k >= self._constraints, square, 0.0))
            count.add(select(k >= self._constraints, 1.0, 0.0))
        with parallel(self._groups) as k:
            square_of_scale = select(k >= self._constraints, squares / count, self._relative_rho[k])
            self._relative_rho[k] = select(cost > 0, cost, 1.0) / square_of_scale

    def _newton_step(self) -> None:
        f, newton, length, trials = self._f, self._check.newton, Var(), Var(INT)
        newton.solve(1e3 * sqrt(f.decrements), FORCING, 2 * f.n + 20)
        length.set(1)
        trials.set(0)
        with loop(lambda: trials <= HALVINGS):
            f.attempt(select(trials < HALVINGS, length, 0.0))
            trials.set(select(f.gain() >= 0, HALVINGS, trials) + 1)
            length.set(length / 2)
        self._point.accept(lambda: const(True))

    def _update_rows(self) -> None:
        """z and y; then ρ. A constraint with an infinite limit has neither."""
        z, y, relaxation, scales = self._z, self._y, self._relaxation, self._scales
        (rows,) = self._own.evaluate([self._rows])
        clear(self._primal, self._gap, self._z_norm, self._y_norm, self._dual, self._terms, self._noise)
        with parallel(self._groups, 8 * self._m) as k:
            first, last, kind = self._first[k], self._first[k + 1], self._kind[k]
            unlimited = (kind >= Prox.BELOW) & rows[first].eq(select(kind.eq(Prox.BELOW), -math.inf, math.inf))
            self._relative_rho[k] = relative_rho = select(unlimited, 0.0, self._relative_rho[k])
            rho = self._rho[0] * relative_rho
            with serial(first, last) as i:
                self._target[i] = select(unlimited, 0.0, relaxation * rows[i] + (1 - relaxation) * z[i] + y[i] / rho)
            step = select(unlimited, 0.0, self._weight[k] / rho)
            nearest = proximal(kind, first, last, step, self._target.__getitem__)
            with serial(first, last) as i:
                a, new, old = select(unlimited, 0.0, rows[i]), nearest(i), z[i]
                z[i], y[i] = new, (multiplier := rho * (self._target[i] - new))
                slope = maximum(abs(multiplier), self._weight[k])
                self._primal.add(relative_rho * (a - new) ** 2)
                self._terms.add(slope * abs(a))
                self._gap.add(slope * abs(a - new))
                self._noise.add(
                    slope * (scales.resolution[i] + ROUNDING * (scales.row[i] + ratio(abs(multiplier), rho)))
                )
                self._dual.add(self._rho[0] * rho * (new - old) ** 2)
                self._z_norm.add(relative_rho * maximum(new**2, a**2))
                self._y_norm.add(ratio(multiplier**2, relative_rho))
        self._rebalance()
        self._measure()

    def _set_target(self) -> None:
        """z - y/ρ, to which the next Newton step draws a(x)."""
        with parallel(self._groups, self._m) as k, serial(self._first[k], self._first[k + 1]) as i:
            self._penalty[i] = rho = self._rho[0] * self._relative_rho[k]
            self._target[i] = self._z[i] - ratio(self._y[i], rho)
        self._f.attempt(0)
        self._f.advance()

    def _rebalance(self) -> None:
        """Residual balancing. It happens ever more rarely, so that the method converges."""
        nit = self._progress.nit
        balance = sqrt(sqrt((self._primal / self._z_norm + 1e-300) / (self._dual / self._y_norm + 1e-300)))
        due = (nit > 0) & (nit % (PERIOD * (1 + nit // 200) ** 2)).eq(0) & ((balance > APART) | (balance < 1 / APART))
        change = minimum(maximum(balance, 1 / MOST_CHANGE), MOST_CHANGE)
        self._rho[0] *= select(due & (self._primal + self._dual > 0), change, 1.0)

    def _measure_original(self) -> None:
        (values,) = self._own.evaluate([self._original])
        tol, feasibility = self._progress.tol, self._termination.feasibility
        self._cost.set(values[0])
        self._progress.count(self._progress.nfev)
        clear(self._violation, feasibility)
        with parallel(self._constraints, self._m) as k:
            violation, allowed = self._violation_of(k, values), Local(F64)
            with serial(self._first[k], self._first[k + 1]) as i:
                allowed.set(maximum(allowed, self._scales.tolerance(i, tol)))
            self._violation.raise_to(violation)
            feasibility.raise_to(tol * violation / allowed)

    def _violation_of(self, k: Node, original: Buffer) -> Node:
        return select(self._kind[k].eq(Prox.ZERO), abs(original[1 + k]), original[1 + k])

    def _set_exact_zeros(self) -> None:
        """What a norm has set to zero is exactly zero in the answer."""
        plain = self._point.segments[0]
        with parallel(self._m) as i, when((self._home[i] >= 0) & self._z[i].eq(0)):
            plain.x[self._home[i]] = _within(plain, self._home[i])
        self._measure()
        self._progress.cost.set(self._progress.sign * self._cost)
        self._progress.violation.set(self._violation)


def _within(segment: Any, j: Node) -> Node:
    """Zero, or as near as entry j may come."""
    limits = segment.limits
    zero = minimum(maximum(0.0, limits.lower[j]), limits.upper[j]) if limits.lower else const(0.0)
    return select(limits.fixed[j] > 0, segment.x[j], zero) if limits.fixed else zero
