"""The alternating direction method of multipliers, for f(x) + g(z) with z = a(x).

    x ← one Newton step on f(x) + ρ/2·‖a(x) - z + y/ρ‖²,    z ← prox(a(x) + y/ρ),    y ← y + ρ·(a(x) - z)

y is always a subgradient of g at z. So x is optimal once a(x) = z, and the next Newton step has nothing to gain.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.backends.base import Backend
from caspar.graph.node import BOOL, F64, INT, Node, Type, const, finite, maximum, minimum, select, sqrt
from caspar.model.constraints import Formulation, picked_entries
from caspar.program.language import Buffer, Procedure, Var, lanes, loop, parallel, serial, when
from caspar.solvers.admm.proximal import proximal
from caspar.solvers.admm.splitting import Kind, Splitting
from caspar.solvers.lagrangian import with_own_stages
from caspar.solvers.method import Method
from caspar.solvers.objective import Objective, as_stage
from caspar.solvers.probe import Probe
from caspar.solvers.progress import UNBOUNDED, Progress, Reason
from caspar.solvers.smooth import GPU_OPERATIONS, operations
from caspar.terms.lowered import Lowered
from caspar.terms.point import Point
from caspar.terms.setup import Binding, Setup
from caspar.terms.stage import Loop, Rule, Source, Stage, runtime_size

#: ρ is rebalanced every so many iterations, if the residuals are further apart than this, and by no more than that.
PERIOD, APART, MOST_CHANGE = 10, 3.0, 30.0
#: Steps of z go this far past a(x), which takes fewer iterations.
RELAXATION = 1.6
FORCING, HALVINGS = 0.03, 30


class Admm(Method):
    name, linear_solver, defaults = "admm", "cg", (50_000, 1e-7)

    def __init__(self, problem: Formulation, options: Mapping[str, Any]) -> None:
        self.problem, self.model, self._split = problem, Lowered(problem), Splitting(problem)
        self._rows = self.model.stage([rows for _, rows in self._split.groups])
        self._smooth, self._weights = self.model.scalar(self._split.smooth), self.model.stage([self._split.weights])
        self._truth = self.model.stage([problem.objective, *(c.gap for c in problem.constraints)])

    def prefers_gpu(self) -> bool:
        return operations([as_stage(self._smooth), self._rows]) >= GPU_OPERATIONS

    def stage(self, progress: Progress, setup: Setup, backend: Backend, real: Type) -> None:
        split, self._progress = self._split, progress
        point = self.point = self._point = Point(self.model, setup)
        self._m, self._groups, self._constraints = map(
            runtime_size, (int(split.first[-1]), len(split.kinds), split.constraints)
        )
        self._z, self._y, self._aim = (Buffer(name, F64, self._m) for name in ("z", "y", "aim"))
        self._rho, self._weight = Buffer("rho", F64, 1), Buffer("weight", F64, self._groups)
        self._kind, self._first, self._home = (Buffer(name, INT, given=True) for name in ("kind", "first", "home"))
        self.memory = {"multipliers": Buffer("multipliers", F64, self._constraints), "duals": self._y, "rho": self._rho}
        setup.step(self._arrange)
        aim, rho, row = Source(self._m), Source(runtime_size(1)), Loop.over(self._m)
        setup.provide({aim: self._aim, rho: self._rho})
        pull = 0.5 * rho.read(0) * (self._rows.read(row.index) - aim.read(row.index)) ** 2
        self._f = Objective(
            point, as_stage(self._smooth + Stage(runtime_size(1), [Rule((row,), (const(0),), (pull,))]).read(0))
        )
        self._probe, self._own = Probe(self._f, progress), with_own_stages(point, setup)
        self._cost, self._violation, self._primal, self._gap, self._first_cost = (Var() for _ in range(5))
        self._size, self._force, self._moved, self._relaxation = (Var() for _ in range(4))
        self._update = Procedure(self._update_rows)
        self._iterate()

    def _arrange(self, bound: Binding) -> None:
        """`home` is the unknown that a row merely is, if a norm can set it to zero exactly. Else -1."""
        plain, homes = self._point.segments[0], [np.zeros(0, int)]
        for kind, rows in self._split.groups:
            picked = picked_entries(rows) if kind == Kind.NORM and not plain.family.manifold else None
            homes.append(
                plain.offsets[picked[0]] + picked[1].ravel()
                if picked and picked[0] in plain.offsets
                else np.full(rows.size, -1)
            )
        for buffer, table in (
            (self._kind, self._split.kinds),
            (self._first, self._split.first),
            (self._home, np.concatenate(homes)),
        ):
            bound.space.put(buffer, table)

    def prepare(self) -> None:
        (weights,) = self._own.evaluate([self._weights])
        with parallel(self._groups) as k:
            self._weight[k] = 0.0
            with when(k >= self._constraints):
                self._weight[k] = weights[k - self._constraints]
        with lanes(self._m) as i:
            self._y[i], self._z[i] = select(finite(self._y[i]), self._y[i], 0.0), 0.0
        self._rho[0] = select(finite(self._rho[0]), self._rho[0], 1.0)

    def remember(self) -> None:
        with parallel(self._constraints) as k:
            self.memory["multipliers"][k] = select(self._kind[k] >= Kind.CONE, -1.0, 1.0) * self._y[self._first[k]]

    def _iterate(self) -> None:
        f, progress, settled = self._f, self._progress, Var(BOOL)
        progress.resume()
        with when(progress.started):
            progress.stop_if_interrupted()
        with loop(progress.going):
            with when(progress.started):
                self._newton_step()
                progress.count_step()
            self._relaxation.set(select(progress.started, RELAXATION, 1.0))
            self._update()
            f.attempt(0)
            f.advance()
            self._first_cost.set(select(progress.started, self._first_cost, self._cost))
            progress.started.set(True)
            scale = maximum(
                minimum(abs(self._cost), maximum(self._first_cost - self._cost, f.extent)),
                1e-12 * abs(self._first_cost),
            )
            dual, primal = (
                select(x > 0, sqrt(x / (2 * scale)), 0.0) for x in (f.decrement.node(), self._rho[0] * self._primal)
            )
            optimality = maximum(maximum(dual, primal), select(self._gap > 0, self._gap / scale, 0.0))
            progress.gradient.set(f.steepest)
            progress.record(cost=self._cost, optimality=optimality, violation=self._violation, damping=self._rho[0])
            progress.stop(~finite(self._cost + f.cost + f.steepest), Reason.NOT_FINITE)
            progress.stop((self._cost < -UNBOUNDED) | (f.largest > UNBOUNDED), Reason.UNBOUNDED)
            feasible = self._violation <= progress.tol * maximum(f.largest, 1)
            settled.set(
                (optimality <= progress.tol) & feasible & (f.steepest <= progress.tol_grad) & progress.running()
            )
            with when(settled):
                self._probe(maximum(sqrt(progress.tol), 1e-6) * scale)
                progress.stop(~self._probe.found, Reason.STATIONARY)
                with when(self._probe.found):
                    f.advance()
            progress.stop(progress.nit >= progress.max_iter, Reason.MAX_ITERATIONS)
            progress.stop_if_interrupted()
        with when(progress.reason.eq(Reason.STATIONARY)):
            self._snap()

    def _newton_step(self) -> None:
        f, newton, length, trials = self._f, self._probe.newton, Var(), Var(INT)
        newton.solve(1e3 * sqrt(f.decrements), FORCING, 2 * f.n + 20)
        length.set(1)
        trials.set(0)
        with loop(lambda: trials <= HALVINGS):
            f.attempt(select(trials < HALVINGS, length, 0.0))
            trials.set(select(f.gain() >= 0, HALVINGS, trials) + 1)
            length.set(length / 2)
        self._point.accept(lambda: const(True))

    def _update_rows(self) -> None:
        """z and y; then ρ, and what the next Newton step aims at."""
        z, y, relaxation = self._z, self._y, self._relaxation
        (a,) = self._own.evaluate([self._rows])
        for measurement in (self._primal, self._gap, self._size, self._force, self._moved):
            measurement.set(0)
        with parallel(self._groups, 8 * self._m) as k:
            first, last, rho = self._first[k], self._first[k + 1], self._rho[0]
            with serial(first, last) as i:
                self._aim[i] = relaxation * a[i] + (1 - relaxation) * z[i] + y[i] / rho
            nearest = proximal(self._kind[k], first, last, self._weight[k] / rho, self._aim.__getitem__)
            with serial(first, last) as i:
                new, old = nearest(i), z[i]
                z[i], y[i] = new, (force := rho * (self._aim[i] - new))
                self._primal.add((a[i] - new) ** 2)
                self._gap.add(maximum(abs(force), self._weight[k]) * abs(a[i] - new))
                self._moved.add((rho * (new - old)) ** 2)
                self._size.add(maximum(new**2, a[i] ** 2))
                self._force.add(force**2)
        self._rebalance()
        with lanes(self._m) as i:
            self._aim[i] = z[i] - y[i] / self._rho[0]
        self._measure()

    def _rebalance(self) -> None:
        """Ever more rarely, so that it converges; by the ratio of the two relative residuals."""
        nit = self._progress.nit
        ratio = sqrt(sqrt((self._primal / self._size + 1e-300) / (self._moved / self._force + 1e-300)))
        due = (nit > 0) & (nit % (PERIOD * (1 + nit // 200) ** 2)).eq(0) & ((ratio > APART) | (ratio < 1 / APART))
        change = minimum(maximum(ratio, 1 / MOST_CHANGE), MOST_CHANGE)
        self._rho[0] *= select(due & (self._primal + self._moved > 0), change, 1.0)

    def _measure(self) -> None:
        (values,) = self._own.evaluate([self._truth])
        self._cost.set(values[0])
        self._violation.set(0)
        with parallel(self._constraints) as k:
            self._violation.raise_to(select(self._kind[k].eq(Kind.ZERO), abs(values[1 + k]), values[1 + k]))

    def _snap(self) -> None:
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
