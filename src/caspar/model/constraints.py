"""Constraints, and a whole problem as the solvers receive it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.model.expr import AtLeast, Constant, Expr, apply, asexpr
from caspar.model.symbols import Named, Symbol, named
from caspar.model.traversal import shallow_state


@dataclass(frozen=True, eq=False)
class Constraint:
    """`lesser <= greater`, or `lesser == greater`, entry by entry."""

    condition: Expr
    #: One name, or one for each entry.
    name: str | tuple[str, ...] | None = None

    @property
    def equality(self) -> bool:
        return self.condition.attr == "eq"

    @property
    def sign(self) -> int:
        """The user's left - right is sign · gap."""
        return -1 if isinstance(self.condition, AtLeast) else 1

    @cached_property
    def gap(self) -> Expr:
        lesser, greater = self.condition.args
        for limit, infinity in ((greater, np.inf), (lesser, -np.inf)):  # such an entry holds whatever the unknowns are
            value = limit.value if isinstance(limit, Constant) else limit.attr if limit.op == "number" else 0
            if not self.equality and np.any(value == infinity):
                return apply("select", limit == infinity, -1.0, lesser - greater)
        return lesser - greater

    def penalty(self, weight: Any) -> Expr:
        """weight · Σ violation²"""
        violation = self.gap if self.equality else apply("maximum", self.gap, 0)
        return asexpr(weight * violation**2).sum()

    @property
    def rows(self) -> Any:
        """How many entries it has: a number, or a node if a parameter sets it."""
        return math.prod(axis.size for axis in self.gap.axes)

    def __str__(self) -> str:
        return repr(self.name) if self.name and isinstance(self.name, str) else str(self.condition)


def is_squares(e: Expr) -> bool:
    pending = [e]
    while pending:
        part = pending.pop()
        if (part.op, part.attr) == ("apply", "add") or (part.op == "reduce" and part.attr[1] == "add"):
            pending += part.args
        elif (part.op, part.attr) != ("number", 0) and not _is_square(part):
            return False
    return True


def _is_square(e: Expr) -> bool:
    return e.args[0] is e.args[1] if e.attr == "mul" else e.attr == "pow" and e.args[1].attr == 2


def comparisons(condition: Any) -> Iterator[Expr]:
    """The comparisons in a condition, which may join several with & or list them."""
    if isinstance(condition, np.ndarray) and condition.dtype == object:
        condition = list(condition.flat)
    if isinstance(condition, bool | np.bool_ | np.ndarray) and np.asarray(condition).dtype == bool:
        if not np.all(condition):  # one that holds is harmless: a sum over an empty list gives such
            raise ModelError("A constraint compares plain numbers and is false, so no point can meet it")
    elif isinstance(condition, list | tuple | Iterator) or (isinstance(condition, Expr) and condition.attr == "and"):
        for part in condition.args if isinstance(condition, Expr) else condition:
            yield from comparisons(part)
    elif isinstance(condition, Expr) and condition.op == "apply" and condition.attr in ("le", "eq"):
        if condition.free:
            raise ModelError("A constraint cannot be made inside vmap: return its two sides, and compare them outside")
        yield condition
    else:
        raise ModelError(f"A constraint must compare expressions with <=, >= or ==; got {condition!r}")


def UnitQuaternionConstraint(q: Any) -> Expr:
    """Each quaternion along the last axis has length one."""
    q = asexpr(q)
    if q.shape[-1:] != (4,):
        raise ModelError(f"UnitQuaternionConstraint needs a last axis of 4; got shape {q.shape}")
    return (q**2).sum(-1) == 1


@dataclass(frozen=True, eq=False)
class Bound:
    """A constraint that only limits some entries of one symbol: from above (side 1), below (-1), or both (0)."""

    constraint: Constraint
    symbol: Symbol
    entries: np.ndarray  # flat positions, in the constraint's shape
    limit: Expr
    side: int


def as_bound(constraint: Constraint, variables: Container[Expr]) -> Bound | None:
    lesser, greater = constraint.condition.args
    for own, limit, side in ((lesser, greater, 1), (greater, lesser, -1)):
        found = picked_entries(own)
        if found and found[0] in variables and not found[0].manifold:
            symbol, entries = found
            if None not in constraint.condition.shape and not _reads_any(limit, variables):
                entries = np.broadcast_to(entries, constraint.condition.shape)
                return Bound(constraint, symbol, entries, limit, 0 if constraint.equality else side)
    return None


def _reads_any(e: Expr, arrays: Container[Expr]) -> bool:
    """Depth first, so that a long formula of the unknowns is known as one after a few steps."""
    pending, seen = [e], {e}
    while pending:
        part = pending.pop()
        if part in arrays:
            return True
        pending += [arg for arg in part.args if arg not in seen]
        seen.update(part.args)
    return False


def picked_entries(e: Expr) -> tuple[Symbol, np.ndarray] | None:
    """The symbol of which e only picks entries, and their flat positions."""
    chain = []
    while e.op in ("view", "reshape", "take") and e.args[0].axes and None not in e.shape:
        if not all(isinstance(index, Constant) or index.op == "number" for index in e.args[1:]):
            return None
        if e.op == "take" and any(e.attr):  # it was written for an open size, so its indices are not checked yet
            return None
        chain.append(e)
        e = e.args[0]
    if not isinstance(e, Symbol) or None in e.shape:
        return None

    def position(level: int, index: Sequence[Any]) -> Any:
        if level == len(chain):
            return np.ravel_multi_index(index, e.shape) if e.ndim else 0
        link, inner = chain[level], chain[level].args[0]
        if link.op == "view":
            return position(level + 1, [start + (0 if k is None else step * index[k]) for k, start, step in link.attr])
        if link.op == "reshape":
            flat = np.ravel_multi_index(index, link.shape) if link.ndim else 0
            return position(level + 1, np.unravel_index(flat, inner.shape))
        rank = link.ndim - inner.ndim + len(link.args) - 1
        tables = (np.broadcast_to(getattr(t, "value", t.attr), link.shape[:rank]) for t in link.args[1:])
        return position(level + 1, [*(table[tuple(index[:rank])].astype(int) for table in tables), *index[rank:]])

    shape = (chain[0] if chain else e).shape
    return e, np.broadcast_to(position(0, tuple(np.indices(shape))), shape)


class Formulation:
    """Minimise `objective` over `variables`, within `bounds` and subject to the other `constraints`."""

    def __init__(
        self, objective: Expr, variables: Sequence[Symbol], constraints: Sequence[Constraint], bounds: Sequence[Bound]
    ) -> None:
        self.objective, self.variables = objective, list(variables)
        self.constraints, self.bounds = list(constraints), list(bounds)
        #: The user's cost is sign · objective: -1 where it is maximised.
        self.sign = 1
        #: Those of the constraints and bounds that `guard_domains` has added.
        self.guards: list[Constraint] = []
        #: If it is a problem that grows at the sizes of one solve, what takes that one's expressions to its own.
        self.sized: Any = None
        own = [limit for x in variables for limit in (x.lower, x.upper, x.fixed) if isinstance(limit, Expr)]
        #: What the bounds and the fixed entries depend on.
        self.limits = [*own, *(bound.limit for bound in bounds)]
        self.rows = [objective, *(constraint.gap for constraint in constraints)]
        self.formulas = [*self.rows, *self.limits]

    def __getstate__(self) -> dict[str, Any]:
        return shallow_state(vars(self), self.formulas)

    def with_objective(self, objective: Expr) -> Formulation:
        """With an equal cost, written otherwise."""
        if objective is self.objective:
            return self
        problem = Formulation(objective, self.variables, self.constraints, self.bounds)
        problem.sign, problem.guards, problem.sized = self.sign, self.guards, self.sized
        return problem

    @cached_property
    def parameters(self) -> list[Named]:
        unknown = set(self.variables)
        return [x for x in named(self.formulas) if x not in unknown]

    @cached_property
    def growing(self) -> list[Symbol]:
        """The unknowns whose rows are counted at each solve."""
        return [x for x in self.variables if None in x.shape]

    @cached_property
    def parameter_of(self) -> dict[Any, Named]:
        """Each parameter under itself, and under its name if no other has that."""
        names = Counter(x.name for x in self.parameters)
        return {key: x for x in self.parameters for key in (x, x.name) if key is x or names[x.name] == 1}
