"""Checks of a point at which J is no evidence of a minimum: for a saddle, and for a plateau."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.backends.base import Backend
from caspar.backends.interpreter import Interpreter
from caspar.graph import walk
from caspar.graph.node import (
    BOOL,
    F64,
    FALSE,
    ONE,
    TRUE,
    Node,
    Scalar,
    building,
    cast,
    make,
    maximum,
    minimum,
    select,
    sqrt,
)
from caspar.linear.choose import residual_count
from caspar.linear.flat import cost_stage, residual_stage
from caspar.model.constraints import Formulation
from caspar.model.symbols import Symbol
from caspar.program.language import Buffer, Program, Var, break_if, clear, lanes, loop, when
from caspar.solvers.objective import Objective
from caspar.solvers.probe import Probe
from caspar.solvers.progress import Progress
from caspar.terms.intake import move_inside, take_in
from caspar.terms.lowered import Lowered
from caspar.terms.nonlinearity import EXPONENTIAL
from caspar.terms.packing import split
from caspar.terms.point import Point
from caspar.terms.setup import Setup
from caspar.terms.squares import LeastSquares
from caspar.terms.stage import Stage, rewrite

#: The second-order check may take so many Hessian products, and two more for each iteration of the solve.
PRODUCTS = 20
#: An unknown is suspect if a move by its own size changes the residuals by less than this part of their norm.
INSENSITIVE = 1e-6
#: So many unknowns at most are moved, each as far as should raise the cost by RISE times what can be measured.
MOST_MOVED, RISE = 16, 100
#: Up to this many residuals, a check is interpreted, until that has taken as many seconds as compiling it would.
INTERPRETED_RESIDUALS, INTERPRETED_SECONDS = 2000, 1.0


class Check(ABC):
    def __init__(self) -> None:
        #: Whether it has moved the point to a lower cost; and else whether the point lies on a plateau.
        self.improved, self.plateau = Var(BOOL), Var(BOOL)

    @abstractmethod
    def __call__(self, enough: Scalar) -> None:
        """Stage the check. A change of the cost counts if it is above `enough`."""


class SecondOrderCheck(Check):
    def __init__(self, objective: Objective, progress: Progress) -> None:
        super().__init__()
        self._f, self._progress, self._search = objective, progress, Probe(objective, progress)

    @classmethod
    def of(cls, squares: LeastSquares, point: Point, progress: Progress) -> SecondOrderCheck:
        return cls(Objective(point, cost_stage(squares)), progress)

    def __call__(self, enough: Scalar) -> None:
        self._f.attempt(0)
        self._f.advance()
        self._search(enough)
        self.improved.set(self._search.found)
        with when(self.improved):
            self._f.advance()


class PlateauCheck(Check):
    """A zero column is a plateau if it would not be zero but for a saturated function. An unknown with any other
    column is moved each way, and the cost must rise. Columns that a robust loss has emptied are left out."""

    def __init__(self, squares: LeastSquares, point: Point, progress: Progress) -> None:
        super().__init__()
        self._squares, self._point, self._progress = squares, point, progress

    def __call__(self, enough: Scalar) -> None:
        point, least, cost, index, below = self._point, Var(), Var(), Var(), Var()
        #: For each unknown, how far to move it, or zero.
        distance, tried = Buffer("distance", F64, point.n), Var()
        least.set(enough)
        clear(self.improved, self.plateau, tried)
        self._choose_distances(distance, least, cost)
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
            rise.set(point.evaluate([cost_stage(self._squares)], trial=True)[0][0] - cost)
            self.improved.set(rise < -least)
            self.plateau.set(self.plateau | ((abs(rise) <= least) & ~clipped))
            tried.set(tried + 1)
        point.accept(self.improved.node)

    def _choose_distances(self, distance: Buffer, least: Var, cost: Var) -> None:
        point, residuals = self._point, residual_stage(self._squares)
        plain = _changed(residuals, _without_loss)
        variants = point.perturbed([residuals, plain, _changed(plain, _unsaturated)])
        norms = [point.derivatives.transposed(r, lambda _: ONE, squared=True) for r in variants]
        total, weighted, unweighted, unsaturated = point.evaluate([cost_stage(self._squares), *norms])
        cost.set(total[0])
        with lanes(point.n) as j:
            distance[j] = 0.0
        for segment in (segment for segment in point.segments if not segment.family.manifold):
            with lanes(segment.count) as i:
                (j,), limits = segment.columns(i), segment.limits
                fixed = ~limits.fixed[i].eq(0) if limits.fixed else FALSE
                fixed |= limits.lower[i].eq(limits.upper[i]) if limits.lower and limits.upper else FALSE
                d = weighted[j]
                suspect = (point.n <= MOST_MOVED) | (d * segment.x[i] ** 2 <= 2 * INSENSITIVE**2 * cost)
                moved = suspect & ~fixed & (d > INSENSITIVE * unweighted[j])
                distance[j] = select(moved, sqrt(2 * RISE * least) / sqrt(d), 0.0)
                self.plateau.raise_to(~fixed & unweighted[j].eq(0) & (unsaturated[j] > 0))

    def _move(self, step: Callable[[Node], Node], clipped: Var) -> None:
        clipped.set(False)
        for segment in self._point.segments:
            with lanes(segment.count) as i:
                steps, limits = [*map(step, segment.columns(i))], segment.limits
                segment.set_step(i, steps)
                if limits.lower and limits.upper:
                    end = segment.x[i] + steps[0]
                    clipped.raise_to((end < limits.lower[i]) | (end > limits.upper[i]))
            segment.retract()


def _changed(stage: Stage, change: Callable[[Node], Node]) -> Stage:
    def in_template(roots: Sequence[Node]) -> list[Node]:
        return walk.transform(roots, change)

    return rewrite([stage], lambda read: read, in_template)[0]


def _without_loss(x: Node) -> Node:
    """A loss enters the residuals as a frozen weight."""
    return ONE if x.op == "freeze" else x


def _unsaturated(x: Node) -> Node:
    """The operation, with its arguments shifted to where it has a slope."""
    if not (limit := EXPONENTIAL.get(x.op)):
        return x
    return make(x.op, *(make("freeze", minimum(maximum(z, -limit), limit)) + make("drift", z) for z in x.args))


class SeparateCheck:
    """A check as a program of its own, for a solver that seldom needs it and should not pay for compiling it."""

    @building()
    def __init__(
        self, kind: Callable[[LeastSquares, Point, Progress], Check], problem: Formulation, backend: Backend
    ) -> None:
        self._kind, self._problem, self._target, self._spent = kind, problem, backend, 0.0
        self._model = Lowered(problem)
        self._squares = LeastSquares(self._model, self._model.scalar(problem.objective))
        self._build(Interpreter() if residual_count(self._squares) <= INTERPRETED_RESIDUALS else backend)

    @building()
    def _build(self, backend: Backend) -> None:
        self._backend, self._setup = backend, Setup(self._model.lowering.equal_sizes)
        with Program(backend.lanes) as self._program:
            self._progress, self._point, self._enough = Progress(), Point(self._model, self._setup), Var()
            self._check = self._kind(self._squares, self._point, self._progress)
            self._progress.resume()
            self._check(self._enough)
            take_in(self._setup, lambda: TRUE, lambda: move_inside(self._point, Var()))
        self._executable = backend.compile(self._program)

    def run(
        self, point: Mapping[Any, Any], values: Mapping[Any, Any], enough: float, nit: int, seconds: float
    ) -> tuple[dict[Symbol, np.ndarray] | None, bool]:
        """A point whose cost is lower by more than `enough`, if it finds one; and whether this one is on a plateau."""
        if self._spent > INTERPRETED_SECONDS and self._backend is not self._target and seconds == np.inf:
            self._build(self._target)
        began, on_device, progress = perf_counter(), self._backend.gpu is not None, self._progress
        parameters = {x: values[x] if on_device else on_host(values[x]) for x in self._problem.parameters}
        space = self._setup.bind(self._program, self._executable, self._backend, parameters).space
        space.variables().fill(0)
        space[self._enough], space[progress.nit], space[progress.time_limit], space[progress.room] = (
            enough,
            nit,
            seconds,
            1,
        )
        with space.memory.active():
            for segment in self._point.segments:
                space.fill(segment.x, [on_host(point[x]) for x in segment.family.symbols])
            space.run()
            found = (split(space.get(segment.x), segment.family.symbols) for segment in self._point.segments)
            lower = dict(chain(*found)) if space[self._check.improved] else None
        self._spent += perf_counter() - began
        return lower, bool(space[self._check.plateau])
