"""Multipliers and violations by constraint, from the flat vector that a method returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.compiler.lower.values import value_of
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.model.constraints import Bound, Constraint, Formulation, is_squares, picked_entries
from caspar.model.expr import Expr
from caspar.model.symbols import Symbol

#: A constraint is named as part of a conflict if its violation is at least this share of the worst.
CULPABLE, MOST_NAMED = 1e-4, 8
NEARLY_ZERO = 1e-3


class Multipliers:
    def __init__(self, problem: Formulation, values: Mapping[Any, np.ndarray], flat: np.ndarray) -> None:
        """`flat` may go on past the problem's constraints, with those that a method has added."""
        self.problem, self.values, self.flat = problem, values, flat

    def of_constraints(self) -> np.ndarray:
        return np.concatenate([[], *(y.ravel() for y in self.by_constraint.values())])

    @cached_property
    def by_constraint(self) -> dict[Constraint, np.ndarray]:
        flat, found, start = np.asarray(on_host(self.flat)), {}, 0
        data = Data({x: value[0] if value.ndim > x.ndim else value for x, value in self.values.items()})
        if not flat.shape[-1] and any(all(c.gap.shape) for c in self.problem.constraints):
            raise ModelError("This method finds no multipliers. Go on from its result with another, by warm_start")
        for constraint in self.problem.constraints:
            shape = tuple(data.size(axis.size) for axis in constraint.gap.axes)
            found[constraint] = flat[..., start : (start := start + math.prod(shape))].reshape(flat.shape[:-1] + shape)
        return found

    @property
    def _all(self) -> list[Constraint]:
        return [*self.problem.constraints, *(bound.constraint for bound in self.problem.bounds)]

    def _find(self, key: Any) -> Constraint:
        matches = [c for c in self._all if c.condition is key or (isinstance(key, str) and c.name == key)]
        if len({c.condition for c in matches}) != 1:
            raise ModelError(
                f"{key!r} is not one exact constraint of this problem, nor an unknown. Pass the very object that was "
                "given to the problem, or a name that only it has"
            )
        return matches[0]

    def bound(self, key: Any) -> Bound | None:
        """The bound that a constraint is, if it is one."""
        constraint = self._find(key)
        return next((bound for bound in self.problem.bounds if bound.constraint is constraint), None)

    def entries(self, key: Any) -> tuple[Symbol, np.ndarray] | None:
        """The unknown and its flat entries, if that is what `key` is or names. A constraint's name goes first."""
        if isinstance(key, str) and all(c.name != key for c in self._all):
            named = [x for x in self.problem.variables if x.name == key]
            key = named[0] if len(named) == 1 else key
        picked = picked_entries(key) if isinstance(key, Expr) else None
        return picked if picked and picked[0] in set(self.problem.variables) else None

    def of_rows(self, key: Any) -> Any:
        """λ in cost + λ·(left - right), for all members of a batch at once. None for bounds."""
        if self.entries(key) or self.bound(key):
            return None
        constraint = self._find(key)
        return (self.problem.sign * constraint.sign * self.by_constraint[constraint])[()]

    def conflict(self) -> str:
        """The constraints that the point breaks, worst first."""
        broken: dict[Constraint | str, float] = {}
        for constraint in self.problem.constraints:
            gap = value_of(constraint.gap, self.values)
            excess = np.ravel(abs(gap) if constraint.equality else gap)
            if isinstance(constraint.name, tuple):
                broken |= {repr(name): off for name, off in zip(constraint.name, excess.tolist()) if off > 0}
            else:
                broken[constraint] = float(excess.max(initial=0))
        worst = sorted(broken, key=broken.__getitem__, reverse=True)
        culprits = [c for c in worst if broken[c] > CULPABLE * broken[worst[0]]]
        more = f"; and {len(culprits) - MOST_NAMED} more" if len(culprits) > MOST_NAMED else ""
        text = "; ".join(f"{c} (off by {broken[c]:.3g})" for c in culprits[:MOST_NAMED]) + more + "."
        if any(isinstance(c, Constraint) and _pins_squares(c) for c in culprits):
            text += " A sum of squares that must be nearly zero has no slope left there: write its terms as equalities."
        return text


def _pins_squares(constraint: Constraint) -> bool:
    lesser, greater = constraint.condition.args
    return greater.op == "number" and 0 <= greater.attr <= NEARLY_ZERO and is_squares(lesser)
