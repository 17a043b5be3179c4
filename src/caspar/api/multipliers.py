"""Multipliers and violations by constraint, from the flat vector that a method returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.errors import ModelError
from caspar.model.constraints import Bound, Constraint, Formulation, is_squares
from caspar.model.expr import Expr
from caspar.terms.bounds import Bounds, limit_of
from caspar.terms.data import Data
from caspar.terms.values import value_of

#: A constraint is named as part of a conflict if its violation is at least this share of the worst.
CULPABLE, MOST_NAMED = 1e-4, 8
NEARLY_ZERO = 1e-3


class Multipliers:
    def __init__(self, problem: Formulation, values: Mapping[Any, np.ndarray], flat: np.ndarray) -> None:
        """`flat` may go on past the problem's constraints, with those that a method has added."""
        self.problem, self.values, self.flat = problem, values, flat

    def of_constraints(self) -> np.ndarray:
        return np.concatenate([[], *(y.ravel() for y in self._general.values())])

    @cached_property
    def _general(self) -> dict[Constraint, np.ndarray]:
        flat, found, start = np.asarray(on_host(self.flat)), {}, 0
        data = Data({x: value[0] if value.ndim > x.ndim else value for x, value in self.values.items()})
        if not flat.shape[-1] and any(all(c.gap.shape) for c in self.problem.constraints):
            raise ModelError("This method finds no multipliers. Go on from its result with another, by warm_start")
        for constraint in self.problem.constraints:
            shape = tuple(data.size(axis.size) for axis in constraint.gap.axes)
            found[constraint] = flat[..., start : (start := start + math.prod(shape))].reshape(flat.shape[:-1] + shape)
        return found

    def _find(self, key: Any) -> Constraint:
        known = [*self.problem.constraints, *(bound.constraint for bound in self.problem.bounds)]
        matches = [c for c in known if c.condition is key or (isinstance(key, str) and c.name == key)]
        if len({c.condition for c in matches}) != 1:
            raise ModelError(
                f"{key!r} is not one exact constraint of this problem. Pass the very object that was given to the "
                "problem, or a name that only it has"
            )
        return matches[0]

    def of(self, key: Any) -> Any:
        """λ in cost + λ·(left - right), for a constraint given as its condition or its name."""
        constraint, bounds = self._find(key), {bound.constraint: bound for bound in self.problem.bounds}
        by_gap = self._of_bound(bounds[constraint]) if constraint in bounds else self._general[constraint]
        return (self.problem.sign * constraint.sign * by_gap)[()]

    def of_rows(self, key: Any) -> np.ndarray | None:
        """`of` for all members of a batch at once, unless it is a bound."""
        return self.of(key) if self._find(key) in self._general else None

    def _of_bound(self, bound: Bound) -> np.ndarray:
        """What is left of the Lagrangian's gradient is borne by the first of the tightest bounds."""
        lagrangian: Expr = self.problem.objective + sum((y * c.gap).sum() for c, y in self._general.items())
        left = np.array(value_of(lagrangian.grad(bound.symbol), self.values)).ravel()
        if bound.symbol.fixed is not None:
            left[np.broadcast_to(bound.symbol.fixed, bound.symbol.shape).ravel()] = 0
        bounds = Bounds(self.problem)
        lower, upper = (np.ravel(x) for x in bounds.of(bound.symbol, self.values))
        for other in bounds.written[bound.symbol]:
            at, slope = other.entries, left[other.entries]
            limit = limit_of(other.limit, self.values)
            presses = ((slope < 0) & (limit == upper[at]) & (other.side >= 0)) | (
                (slope > 0) & (limit == lower[at]) & (other.side <= 0)
            )
            if other is bound:
                own_side_first = bound.constraint.condition.args[1] is bound.limit
                return np.where(presses, -slope if own_side_first else slope, 0.0)
            left[at[presses]] = 0
        raise AssertionError("every bound is listed under its symbol")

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
