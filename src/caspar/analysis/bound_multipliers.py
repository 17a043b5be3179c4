"""The multipliers of bounds. Whatever the method, they are what is left of the Lagrangian's gradient."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from caspar.analysis.multipliers import Multipliers
from caspar.arrays import on_host
from caspar.compiler.bounds import Bounds, limit_of
from caspar.compiler.lower.values import value_of
from caspar.model.constraints import Bound
from caspar.model.expr import Expr
from caspar.model.symbols import Symbol
from caspar.solvers.admm.method import Admm
from caspar.solvers.admm.splitting import Splitting
from caspar.solvers.info import SolverInfo


class BoundMultipliers:
    def __init__(self, info: SolverInfo, values: Mapping[Any, Any], memory: Mapping[str, Any]) -> None:
        self._info, self._memory, self._values = info, memory, {x: on_host(v) for x, v in values.items()}
        self._bounds, self._found = Bounds(info.problem), dict[Symbol, np.ndarray]()

    def of_symbol(self, symbol: Symbol) -> np.ndarray:
        """λ in cost + λ·(symbol - bound), flat."""
        return self._info.problem.sign * self._forces(symbol) + 0.0  # and never -0

    def of(self, bound: Bound) -> np.ndarray:
        """λ in cost + λ·(left - right). Of several bounds on one entry, the first of the tightest bears all."""
        left, constraint = self._forces(bound.symbol).copy(), bound.constraint
        lower, upper = (np.ravel(x) for x in self._bounds.of(bound.symbol, self._values))
        for other in self._bounds.written[bound.symbol]:
            at, force, limit = other.entries, left[other.entries], limit_of(other.limit, self._values)
            presses = (force > 0) & (limit == upper[at]) & (other.side >= 0)
            presses |= (force < 0) & (limit == lower[at]) & (other.side <= 0)
            if other is bound:
                own_side = 1 if constraint.condition.args[1] is bound.limit else -1
                return np.where(presses, self._info.problem.sign * constraint.sign * own_side * force, 0.0)
            left[at[presses]] = 0
        raise AssertionError("every bound is listed under its symbol")

    def _forces(self, symbol: Symbol) -> np.ndarray:
        """Minus the gradient, where a bound stands in its way."""
        if symbol not in self._bounds:
            return np.zeros(symbol.size)
        if symbol not in self._found:
            force = -value_of(self._lagrangian.grad(symbol), self._values)
            lower, upper = self._bounds.of(symbol, self._values)
            free = np.where(force > 0, upper == np.inf, lower == -np.inf)
            self._found[symbol] = np.where(free if symbol.fixed is None else free | symbol.fixed, 0.0, force).ravel()
        return self._found[symbol]

    @cached_property
    def _lagrangian(self) -> Expr:
        """Of the problem as the method takes it: at a kink or a cone's apex, only its multipliers know the slope."""
        problem = self._info.smooth
        if self._info.method == Admm.name:
            split, duals = Splitting(problem), on_host(self._memory["duals"])
            parts = np.split(duals, np.cumsum([rows.size for _, rows in split.groups], dtype=int))
            return split.smooth + sum((y.reshape(a.shape) * a).sum() for y, (_, a) in zip(parts, split.groups))
        general = Multipliers(problem, self._values, self._memory.get("multipliers", ())).by_constraint
        return problem.objective + sum((y * c.gap).sum() for c, y in general.items())
