"""Checks of a point at which J is no evidence of a minimum: for a saddle, and for a plateau."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.backends.device import Device
from caspar.backends.numpy import Interpreter
from caspar.compiler.codegen.point import Point
from caspar.compiler.codegen.prologue import move_inside, stage_prologue
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.nonlinearity import EXPONENTIAL, Nonlinearity
from caspar.compiler.structure.squares import LeastSquares
from caspar.execution.progress import Progress
from caspar.execution.setup import Setup
from caspar.execution.unknowns import EndToEnd, Placements
from caspar.ir.implicit import Solved
from caspar.ir.program.language import (
    Apart,
    Buffer,
    Local,
    Var,
    break_if,
    clear,
    lanes,
    loop,
    parallel,
    serial,
    when,
)
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import BOOL, F64, ONE, TRUE, Node, building, cast, make, maximum, minimum, select, sqrt
from caspar.ir.stages import Stage, rewrite, stages
from caspar.linalg.dense.elimination import solve_by_qr
from caspar.model.constraints import Formulation
from caspar.model.symbols import Symbol
from caspar.solvers.common.objective import Objective
from caspar.solvers.common.second_order import SecondOrderTest
from caspar.solvers.least_squares.systems.costs import SMALL_JACOBIAN

#: The second-order check may take so many Hessian products, and two more for each iteration of the solve.
PRODUCTS = 20
#: A start this stationary is so by symmetry, and as likely a saddle as not. Its check takes all the products it needs.
SYMMETRIC = 1e-15
#: An unknown is suspect if a move by its own size changes the residuals by less than this part of their norm.
INSENSITIVE = 1e-6
#: So many unknowns at most are moved, each as far as should raise the cost by RISE times what can be measured.
MOST_MOVED, RISE = 16, 100
#: No function is saturated at an argument of this size; and a column is then independent if this much is left of it.
UNSATURATED, INDEPENDENT = 2, 1e-8
#: Up to this many residuals, a check is interpreted, until that has taken as many seconds as compiling it would.
INTERPRETED_RESIDUALS, INTERPRETED_SECONDS = 2000, 1.0


class Check(ABC):
    def __init__(self, point: Point) -> None:
        self.point = point
        #: Whether it has left a trial point of lower cost; and else whether the current one lies on a plateau.
        self.improved, self.plateau = Var(BOOL), Var(BOOL)
        #: The caller sets these: the least change of the cost that counts, and how many columns depend on others.
        self.enough, self.dependent = Var(), Var()

    @abstractmethod
    def __call__(self) -> None: ...


class SecondOrderCheck(Check):
    def __init__(self, test: SecondOrderTest, progress: Progress) -> None:
        super().__init__(test.f.point)
        self._f, self._progress, self._search = test.f, progress, test

    @classmethod
    def of(cls, squares: LeastSquares, point: Point, progress: Progress) -> SecondOrderCheck:
        return cls(SecondOrderTest(Objective(point, squares.cost_stage(), progress), progress), progress)

    def __call__(self) -> None:
        self._f.attempt(0)
        self._f.advance()
        symmetric = self._progress.nit.eq(0) & (self._f.decrement <= SYMMETRIC**2 * self._f.cost)
        self._search(self.enough, select(symmetric, np.inf, PRODUCTS + 2 * self._progress.nit))
        self.improved.set(self._search.found)


class PlateauCheck(Check):
    """A column that is zero, or that depends on others, is a plateau if it would not be so but for a saturated
    function. That tells it from an unknown that nothing reads, and from a free gauge. An unknown with any other column
    is moved each way, and the cost must rise. What a robust loss has emptied is left out."""

    def __init__(self, squares: LeastSquares, point: Point, progress: Progress) -> None:
        super().__init__(point)
        self._squares, self._progress, self._apart = squares, progress, Apart()

    def __call__(self) -> None:
        with self._apart():  # it holds the model
            self._search()

    def _search(self) -> None:
        point, least, cost, index, below = self.point, self.enough, Var(), Var(), Var()
        #: For each unknown, how far to move it, or zero.
        distance, tried = Buffer("distance", F64, point.n), Var()
        clear(self.improved, self.plateau, tried)
        self._choose_distances(distance, least, cost)
        if point.columns * self._squares.residual_count <= SMALL_JACOBIAN and not Nonlinearity.of(self._squares).robust:
            with when(self.dependent > 0):
                self.plateau.set(self.plateau | (self._dependent_when_unsaturated() < self.dependent))
        below.set(point.n)
        with loop(lambda: (tried < 2 * MOST_MOVED) & ~self.improved & ~self._progress.interrupted()):
            index.set(-1)
            with lanes(point.n) as j:
                index.raise_to(select((distance[j] > 0) & (below > j), cast(j, F64), -1.0))
            break_if(index < 0)
            second, rise = (tried % 2) > 0, Var()
            side, clipped = Var(), Var(BOOL)
            side.set(select(second, -1.0, 1.0))
            below.set(select(second, index, below))
            self._move(lambda j: select(index.eq(j), side * distance[j], 0.0), clipped)
            rise.set(point.evaluate([self._squares.cost_stage()], trial=True)[0][0] - cost)
            self.improved.set(rise < -least)
            self.plateau.set(self.plateau | ((abs(rise) <= least) & ~clipped))
            tried.set(tried + 1)

    def _choose_distances(self, distance: Buffer, least: Var, cost: Var) -> None:
        point, residuals = self.point, self._squares.residual_stage()
        plain = _changed(residuals, _without_loss)
        variants = point.perturbed([residuals, plain, _changed(plain, _unsaturated)])
        norms = [point.derivatives.vjp(r, lambda _: ONE, squared=True) for r in variants]
        total, weighted, unweighted, unsaturated = point.evaluate([self._squares.cost_stage(), *norms])
        cost.set(total[0])
        with lanes(point.n) as j:
            distance[j] = 0.0
        for segment in (segment for segment in point.segments if not segment.family.manifold):
            with lanes(segment.count) as i:
                (j,), ((below, above),) = segment.columns(i), segment.step_bounds(i)
                fixed, d = below.eq(above), weighted[j]
                suspect = (point.n <= MOST_MOVED) | (d * segment.x[i] ** 2 <= 2 * INSENSITIVE**2 * cost)
                moved = suspect & ~fixed & (d > INSENSITIVE * unweighted[j])
                distance[j] = select(moved, sqrt(2 * RISE * least) / sqrt(d), 0.0)
                self.plateau.raise_to(~fixed & unweighted[j].eq(0) & (unsaturated[j] > 0))

    def _dependent_when_unsaturated(self) -> Var:
        point, count = self.point, Var()
        (r,) = point.perturbed([_changed(self._squares.residual_stage(), _unsaturated)])
        (jacobian,), m, n = point.evaluate([point.derivatives.jacobian(r)]), r.size, point.n
        a = Buffer("columns", F64, m * (n + 1))
        count.set(0)
        with parallel(n, m * n) as j:
            largest = Local(F64)
            with serial(0, m) as i:
                largest.set(maximum(largest, abs(jacobian[i * n + j])))
            with serial(0, m) as i:
                a[j * m + i] = select(largest > 0, jacobian[i * n + j] / largest, 0.0)
            count.add(select(largest > 0, 0.0, -1.0))
        with lanes(m) as i:
            a[n * m + i] = 0.0
        solve_by_qr(a, m, n, Buffer("unused", F64, n), INDEPENDENT**2, count)
        return count

    def _move(self, step: Callable[[Node], Node], clipped: Var) -> None:
        clipped.set(False)
        for segment in self.point.segments:
            with lanes(segment.count) as i:
                segment.set_step(i, steps := [*map(step, segment.columns(i))])
                for x, (below, above) in zip(steps, segment.step_bounds(i) if segment.limits.lower else ()):
                    clipped.raise_to((x < below) | (x > above))
            segment.retract()


def _changed(stage: Stage, change: Callable[[Node], Node]) -> Stage:
    return rewrite([stage], lambda read: read, lambda roots: walk.transform(roots, change))[0]


def _without_loss(x: Node) -> Node:
    """A loss enters the residuals as a frozen weight."""
    return ONE if x.op == "freeze" else x


def _unsaturated(x: Node) -> Node:
    """The operation, with large arguments compressed to where it still has a slope."""
    if x.op not in EXPONENTIAL:
        return x

    def compressed(z: Node) -> Node:
        inside = minimum(maximum(z, -UNSATURATED), UNSATURATED)
        return make("freeze", inside + make("asinh", make("asinh", z - inside))) + make("drift", z)

    return make(x.op, *map(compressed, x.args))


CHECKS: dict[str, Callable[[LeastSquares, Point, Progress], Check]] = {
    "plateau": PlateauCheck,
    "saddle": SecondOrderCheck.of,
}


class SeparateCheck:
    """A check as a program of its own, for a solver that seldom needs it and should not pay for compiling it."""

    @building()
    def __init__(self, doubt: str, problem: Formulation, backend: Device) -> None:
        self._kind, self._problem, self._target, self._spent = CHECKS[doubt], problem, backend, 0.0
        self._model = LoweredProblem(problem)
        self._squares = LeastSquares(self._model, self._model.scalar(problem.objective))
        iterates = any(isinstance(x, Solved) for x in stages([self._squares.cost_stage()]))  # step by step
        self._build(
            Interpreter() if self._squares.residual_count <= INTERPRETED_RESIDUALS and not iterates else backend
        )

    @building()
    def _build(self, backend: Device) -> None:
        self._backend, self._setup = backend, Setup(self._model.lowering.equal_sizes)
        with backend.program() as self._program:
            self._progress, self._point = Progress(), Point(self._model, self._setup)
            self._check = self._kind(self._squares, self._point, self._progress)
            self._progress.resume()
            self._check()
            self._point.accept(self._check.improved.node)
            stage_prologue(self._setup, lambda: TRUE, lambda: move_inside(self._point, Var()))
        self._module = backend.load(backend.compile(self._program))

    def run(
        self, point: Mapping[Any, Any], values: Mapping[Any, Any], evidence: Sequence[float], seconds: float
    ) -> tuple[dict[Symbol, np.ndarray] | None, bool]:
        """`evidence` has `enough`, `dependent` and `nit`. Returns any lower point, and whether this is a plateau."""
        if self._spent > INTERPRETED_SECONDS and self._backend is not self._target and seconds == np.inf:
            self._build(self._target)
        began, on_device, progress = perf_counter(), self._backend.gpu is not None, self._progress
        parameters = {x: values[x] if on_device else on_host(values[x]) for x in self._problem.parameters}
        bound = self._setup.bind(self._module, parameters)
        space, places = bound.space, Placements(EndToEnd(x.x, x.family.symbols) for x in self._point.segments)
        space.state.fill(0)
        space[self._check.enough], space[self._check.dependent], space[progress.nit] = evidence
        space[progress.time_limit], space[progress.room] = seconds, 1  # with room for a trace, it starts its clock
        with space.memory.active():
            places.place(bound, {x: on_host(value) for x, value in point.items()})
            space.run()
            lower = places.fetch(bound, space.memory.read) if space[self._check.improved] else None
        self._spent += perf_counter() - began
        return lower, bool(space[self._check.plateau])
