"""The multipliers of constraints, from the flat vector that a method returns; and those of bounds.

Whatever the method, a bound's is what is left of the Lagrangian's gradient.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.compiler.bounds import Bounds, fixed_mask, limit_of
from caspar.compiler.lower.values import value_of
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.model.constraints import Bound, Constraint, Formulation, picked_entries
from caspar.model.expr import Expr
from caspar.model.symbols import Symbol
from caspar.solvers.info import SolverInfo


class Multipliers:
    """In a batch, `of_rows` is of all members at once."""

    def __init__(self, info: SolverInfo, values: Mapping[Any, Any], memory: Mapping[str, Any]) -> None:
        self._info, self._problem, self._values, self._memory = info, info.problem, values, memory
        self._bounds, self._found = Bounds(info.problem), dict[Symbol, np.ndarray]()
        self._written = {bound.constraint: bound for bound in info.problem.bounds}

    def of(self, key: Any) -> Any:
        """λ in cost + λ·(left - right); or for entries of an unknown, in cost + λ·(symbol - bound)."""
        key = self._own_key(key)
        if picked := self._entries(key):
            return self._problem.sign * self._forces(picked[0])[picked[1]] + 0.0  # and never -0
        bound = self._written.get(self._find(key))
        return self._of_bound(bound) if bound else self.of_rows(key)

    def of_rows(self, key: Any) -> Any:
        """None for bounds."""
        key = self._own_key(key)
        if self._entries(key) or (constraint := self._find(key)) in self._written:
            return None
        return (self._problem.sign * constraint.sign * self._own[constraint])[()]

    def _own_key(self, key: Any) -> Any:
        return self._problem.sized(key) if self._problem.sized and isinstance(key, Expr) else key

    @cached_property
    def _own(self) -> dict[Constraint, np.ndarray]:
        return self._by_constraint(self._problem)

    def _by_constraint(self, problem: Formulation) -> dict[Constraint, np.ndarray]:
        flat, found, start = np.asarray(on_host(self._memory.get("multipliers", ()))), {}, 0
        data = Data({x: value[0] if value.ndim > x.ndim else value for x, value in self._values.items()})
        if not flat.shape[-1] and any(all(c.gap.shape) for c in problem.constraints):
            raise ModelError("This method finds no multipliers. Go on from its result with another, by warm_start")
        for constraint in problem.constraints:
            shape = tuple(data.size(axis.size) for axis in constraint.gap.axes)
            found[constraint] = flat[..., start : (start := start + math.prod(shape))].reshape(flat.shape[:-1] + shape)
        return found

    @property
    def _all(self) -> list[Constraint]:
        return [*self._problem.constraints, *self._written]

    def _find(self, key: Any) -> Constraint:
        matches = [c for c in self._all if c.condition is key or (isinstance(key, str) and c.name == key)]
        if len({c.condition for c in matches}) != 1:
            raise ModelError(
                f"{key!r} is not one exact constraint of this problem, nor an unknown. Pass the very object that was "
                "given to the problem, or a name that only it has"
            )
        return matches[0]

    def _entries(self, key: Any) -> tuple[Symbol, np.ndarray] | None:
        """The unknown and its flat entries, if that is what `key` is or names. A constraint's name goes first."""
        if isinstance(key, str) and all(c.name != key for c in self._all):
            named = [x for x in self._problem.variables if x.name == key]
            key = named[0] if len(named) == 1 else key
        picked = picked_entries(key) if isinstance(key, Expr) else None
        return picked if picked and picked[0] in set(self._problem.variables) else None

    def _of_bound(self, bound: Bound) -> np.ndarray:
        """Of several bounds on one entry, the first of the tightest bears all."""
        left, constraint = self._forces(bound.symbol).copy(), bound.constraint
        lower, upper = (np.ravel(x) for x in self._bounds.of(bound.symbol, self._values))
        for other in self._bounds.written[bound.symbol]:
            at, force, limit = other.entries, left[other.entries], limit_of(other.limit, self._values)
            presses = (force > 0) & (limit == upper[at]) & (other.side >= 0)
            presses |= (force < 0) & (limit == lower[at]) & (other.side <= 0)
            if other is bound:
                own_side = 1 if constraint.condition.args[1] is bound.limit else -1
                return np.where(presses, self._problem.sign * constraint.sign * own_side * force, 0.0)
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
            self._found[symbol] = np.where(free | fixed_mask(symbol, self._values), 0.0, force).ravel()
        return self._found[symbol]

    @cached_property
    def _lagrangian(self) -> Expr:
        """Of the problem as the method takes it: at a kink or a cone's apex, only its multipliers know the slope."""
        problem = self._info.smooth if self._info.smooth.variables[-1] in self._values else self._problem
        if self._info.method == "admm":
            from caspar.solvers.admm.splitting import Splitting

            split, duals = Splitting(problem), on_host(self._memory["duals"])
            parts = np.split(duals, np.cumsum([rows.size for _, rows in split.groups], dtype=int))
            return split.smooth + sum((y.reshape(a.shape) * a).sum() for y, (_, a) in zip(parts, split.groups))
        return problem.objective + sum((y * c.gap).sum() for c, y in self._by_constraint(problem).items())
