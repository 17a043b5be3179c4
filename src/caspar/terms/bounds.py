"""The bounds of each unknown: its own, and those that were written as constraints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.model.constraints import Bound, Constraint, Formulation, as_bound
from caspar.model.expr import Constant, Expr
from caspar.model.symbols import Symbol, named
from caspar.terms.values import value_of


def limit_of(e: Expr, values: Mapping[Any, Any]) -> Any:
    if e.op == "number" or isinstance(e, Constant):
        return e.value if isinstance(e, Constant) else e.attr
    return values[e] if e in values else value_of(e, values)


def _tightest(symbol: Symbol, bounds: Sequence[Bound], values: Mapping[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    lower, upper = np.full(symbol.shape, -np.inf), np.full(symbol.shape, np.inf)
    for array, own in ((lower, symbol.lower), (upper, symbol.upper)):
        if own is not None:
            array[...] = limit_of(own, values)
    for bound in bounds:
        limit = np.broadcast_to(limit_of(bound.limit, values), bound.entries.shape)
        for array, tighten, side in ((lower, np.maximum, -1), (upper, np.minimum, 1)):
            if bound.side in (side, 0):
                tighten.at(array.reshape(-1), bound.entries.ravel(), limit.ravel())
    return lower, upper


def formulate(objective: Expr, variables: Sequence[Symbol], constraints: Sequence[Constraint]) -> Formulation:
    """Tell bounds from other constraints. Bounds that contradict each other stay constraints: it is infeasible."""
    unknown = set(variables)
    by_symbol: dict[Symbol, list[Bound]] = {}
    for bound in filter(None, (as_bound(constraint, unknown) for constraint in constraints)):
        by_symbol.setdefault(bound.symbol, []).append(bound)
    bounds = []
    for symbol, own in by_symbol.items():
        inputs = named([*(bound.limit for bound in own), *(e for e in (symbol.lower, symbol.upper) if e is not None)])
        if all(x.value is not None for x in inputs):
            lower, upper = _tightest(symbol, own, {})
            crossed = lower > upper
            if symbol.fixed is not None:
                start = 0 if symbol.value is None else symbol.value
                crossed = crossed | (symbol.fixed & ((start < lower) | (start > upper)))
            own = [bound for bound in own if not np.ravel(crossed)[bound.entries].any()]
        bounds += own
    taken = {bound.constraint for bound in bounds}
    return Formulation(objective, variables, [c for c in constraints if c not in taken], bounds)


class Bounds:
    def __init__(self, problem: Formulation) -> None:
        self.parameters = named(problem.limits)
        self.written: dict[Symbol, list[Bound]] = {
            x: [] for x in problem.variables if x.lower is not None or x.upper is not None
        }
        for bound in problem.bounds:
            self.written.setdefault(bound.symbol, []).append(bound)
        self._latest: dict[Symbol, tuple[list[Any], tuple[np.ndarray, np.ndarray]]] = {}

    def __contains__(self, symbol: Symbol) -> bool:
        return symbol in self.written

    def of(self, symbol: Symbol, values: Mapping[Any, Any]) -> tuple[Any, Any]:
        """The lower and the upper bounds, which broadcast to the symbol's shape."""
        if symbol not in self.written:
            return -np.inf, np.inf
        inputs, latest = [values[x] for x in self.parameters], self._latest.get(symbol)
        if latest is None or any(new is not old for new, old in zip(inputs, latest[0])):
            lower, upper = _tightest(symbol, self.written[symbol], values)
            if not np.all(lower <= upper):
                entry = np.argwhere(np.atleast_1d(~(lower <= upper)))[0].tolist()
                raise ModelError(f"The lower bound of {symbol.name!r} is not below its upper bound, at entry {entry}")
            latest = self._latest[symbol] = inputs, (lower, upper)
        return latest[1]
