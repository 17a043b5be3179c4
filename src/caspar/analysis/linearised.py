"""A problem's sparse derivatives at one point, on the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from scipy import sparse

from caspar.compiler.autodiff.host_jacobian import sparse_jacobian
from caspar.compiler.autodiff.patterns import Patterns
from caspar.compiler.autodiff.stages import Derivatives
from caspar.compiler.lower.lowering import Lowering
from caspar.compiler.lower.values import values_of
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.squares import LeastSquares, NotLeastSquares, Term
from caspar.execution.data import Data
from caspar.ir.scalar.integers import flatten
from caspar.ir.scalar.node import building
from caspar.ir.stages import Rule, Stage, finish, row_count
from caspar.model.axis import Axis, shape_of
from caspar.model.constraints import Formulation
from caspar.model.expr import Array, Constant, Expr, replace
from caspar.model.kinks import Kinks
from caspar.model.symbols import Offset, Symbol


def columns_of(variables: Sequence[Symbol]) -> dict[Symbol, np.ndarray]:
    """The entries of a step: each variable's tangent, flat, one after another."""
    shapes: list[Any] = [shape_of(x.tangent_axes) for x in variables]
    starts = accumulate(map(math.prod, shapes), initial=0)
    return {x: start + np.arange(math.prod(shape)).reshape(shape) for x, start, shape in zip(variables, starts, shapes)}


def moved_by(step: Expr, columns: Mapping[Symbol, np.ndarray]) -> dict[Expr, Expr]:
    """Each variable after its part of a small step."""
    parts = {x: step[own.flat[0] : own.flat[-1] + 1].reshape(own.shape) for x, own in columns.items() if own.size}
    return {x: x.manifold.nudge(x, own) if x.manifold else x + own for x, own in parts.items()}


def name_of(column: int, columns: Mapping[Symbol, np.ndarray]) -> str:
    x, own = next((x, own) for x, own in columns.items() if own.size and own.flat[-1] >= column)
    return f"{x.name}{[int(i) for i in np.unravel_index(column - own.flat[0], own.shape)] or ''}"


@building()
def pattern_of(
    expressions: Sequence[Expr], variables: Sequence[Symbol], values: Mapping[Any, Any], order: int = 1
) -> Any:
    """Which derivatives by a step can be other than zero, on any branch; or which second derivatives."""
    columns, lowering = columns_of(variables), Lowering()
    step = Offset("step", (Axis(sum(own.size for own in columns.values())),))
    target = lowering.stage(replace(expressions, moved_by(step, columns)))
    patterns = Patterns(target, Derivatives(lowering.source(step), step.size), Data(values))
    return patterns.jacobian() if order == 1 else patterns.hessian()


class Linearised:
    @building()
    def __init__(self, problem: Formulation, values: Mapping[Any, np.ndarray]) -> None:
        self.problem, self.model, self.data = problem, LoweredProblem(problem), Data(values)
        self.columns, self.values = columns_of(problem.variables), values
        self.n = sum(own.size for own in self.columns.values())
        step = Offset("step", (Axis(self.n),))
        self._derivatives, self._moved = Derivatives(self.model.step(step), self.n), moved_by(step, self.columns)

    def fixed(self) -> np.ndarray:
        """The entries that cannot move: by `fixed`, or as their bounds meet, which is what x[0] == 1 becomes."""
        fixed = np.equal(*self.bounds()[1:])
        for x, own in self.columns.items():
            fixed[own] |= False if x.fixed is None else x.fixed.reshape(own.shape)
        return fixed

    def rows(self) -> np.ndarray:
        """The objective, and then the constraints' gaps."""
        return np.concatenate([np.ravel(x) for x in values_of(self.problem.rows, self.values)])

    def points(self) -> np.ndarray:
        """For each entry, a positive number that names its point on a manifold; or zero."""
        numbers = np.zeros(self.n, int)
        for x, own in self.columns.items():
            numbers[own] = 1 + own[..., :1] if x.manifold else 0
        return numbers

    @building()
    def jacobian(self, expressions: Sequence[Expr] | None = None) -> Any:
        """The Jacobian of some expressions; by default, of the objective and then the constraints."""
        rows = self.problem.rows if expressions is None else expressions
        return self._jacobian(self.model.stage(replace(rows, self._moved)))

    @building()
    def hessian(self, multipliers: np.ndarray) -> Any:
        """Of the Lagrangian."""
        weights = self.model.lowering.source(Constant(np.r_[1.0, multipliers]))
        rows = self.model.stage(replace(self.problem.rows, self._moved))
        return self._jacobian(self._derivatives.vjp(rows, weights.read))

    @building()
    def residual_jacobian(self) -> Any:
        """J, if the cost is ½‖r‖². Else None."""
        (objective,) = replace([self.problem.objective], self._moved)
        try:
            terms = LeastSquares(self.model, self.model.scalar(objective)).terms
        except NotLeastSquares:
            return None
        return sparse.vstack([self._jacobian(_residuals(term)) for term in terms], "csr") if terms else None

    def bounds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each entry of a step: its unknown's value, and the lower and upper bound. A tangent has the value 1."""
        x, lower, upper = np.ones(self.n), np.full(self.n, -np.inf), np.full(self.n, np.inf)
        for symbol, own in self.columns.items():
            x[own] = 1 if symbol.manifold else self.values[symbol]
            if symbol in self.model.bounds:
                lower[own], upper[own] = self.model.bounds.of(symbol, self.values)
        return x, lower, upper

    def after(self, step: np.ndarray) -> dict[Any, np.ndarray]:
        """All values after a small step, which ends at the bounds."""
        x, lower, upper = self.bounds()
        moved = moved_by(Constant(step.clip(lower - x, upper - x)), self.columns)
        return {**self.values, **dict(zip(moved, values_of(list(moved.values()), self.values)))}

    @building()
    def crossings(self, kinks: Kinks) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """For each group, how many kinks lie between the ends of two steps."""
        ends = [Array(name, (Axis(self.n),)) for name in ("start", "end")]
        (stage,) = finish([Lowering().stage(kinks.crossings(*(moved_by(e, self.columns) for e in ends)))])
        return lambda *steps: Data({**self.values, **dict(zip(ends, steps))}).flat(stage)

    def _jacobian(self, stage: Stage) -> Any:
        return sparse_jacobian(stage, self._derivatives, self.data)


def _residuals(term: Term) -> Stage:
    width = len(term.residuals)
    first = flatten([loop.index for loop in term.loops], [loop.count for loop in term.loops]) * width
    rule = Rule(term.loops, tuple(first + k for k in range(width)), term.residuals)
    return Stage(row_count(term.loops) * width, [rule])
