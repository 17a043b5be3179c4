"""The bounds of each unknown: its own, and those that were written as constraints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from caspar.arrays import on_host
from caspar.compiler.picks import pick
from caspar.errors import ModelError
from caspar.execution.data import Data
from caspar.model.constraints import Bound, Constraint, Formulation, as_bound
from caspar.model.expr import Constant, Expr
from caspar.model.symbols import Symbol, named
from caspar.model.traversal import picked_from


def limit_of(e: Expr, values: Mapping[Any, Any]) -> Any:
    if e.op == "number" or isinstance(e, Constant):
        return e.value if isinstance(e, Constant) else e.attr
    source, data = picked_from(e), Data(values)
    if source is not None and (found := pick(e, data.array(source), data)) is not None:
        return found
    from caspar.compiler.lower.values import value_of  # most limits need no compiler

    return value_of(e, values)


def fixed_mask(symbol: Symbol, values: Mapping[Any, Any]) -> np.ndarray:
    """Whether each entry of its tangent is fixed."""
    fixed = False if symbol.fixed is None else symbol.fixed
    return _spread(
        symbol, "fixed", symbol.as_mask(limit_of(fixed, values)) if isinstance(fixed, Expr) else fixed, values
    )


def _spread(symbol: Symbol, what: str, array: Any, values: Mapping[Any, Any]) -> np.ndarray:
    """Over a symbol's tangent. A parameter with an open size must have as many rows, and not just one for all."""
    given = getattr(getattr(symbol, what), "shape", ())
    shape = [len(values[symbol]) if axis.length is None else axis.length for axis in symbol.tangent_axes]
    if None in given and (np.ndim(array) > len(shape) or len(array) != shape[-np.ndim(array)]):
        raise ModelError(f"`{what}` of {symbol.name!r} has shape {np.shape(array)}, which does not fit {tuple(shape)}")
    if np.shape(array) == (*shape[:-1], 1):  # NumPy is slow to broadcast along a short last axis
        return np.repeat(array, shape[-1], -1)
    (whole := np.empty(shape, np.result_type(array)))[...] = array
    return whole


class Piece(NamedTuple):
    """A limit on some flat entries of a symbol, to which it broadcasts: from above (1), below (-1), or both (0)."""

    entries: np.ndarray
    limit: Expr
    side: int


def pieces_of(symbol: Symbol, bounds: Sequence[Bound]) -> list[Piece]:
    own = [(limit, side) for limit, side in ((symbol.lower, -1), (symbol.upper, 1)) if limit is not None]
    pieces = [Piece(np.arange(symbol.size).reshape(symbol.shape), limit, side) for limit, side in own]
    return pieces + [Piece(bound.entries, bound.limit, bound.side) for bound in bounds]


def tightest(symbol: Symbol, pieces: Sequence[Piece], values: Mapping[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    lower, upper = np.full(symbol.shape, -np.inf), np.full(symbol.shape, np.inf)
    for piece in pieces:
        limit = np.full(piece.entries.shape, limit_of(piece.limit, values))
        for array, tighten, side in ((lower, np.maximum, -1), (upper, np.minimum, 1)):
            if piece.side in (side, 0):
                with np.errstate(invalid="ignore"):
                    tighten.at(array.reshape(-1), piece.entries.ravel(), limit.ravel())
    return lower, upper


def _own(symbol: Symbol, values: Mapping[Any, Any]) -> list[np.ndarray]:
    ends = ("lower", symbol.lower, -np.inf), ("upper", symbol.upper, np.inf)
    return [_spread(symbol, what, none if e is None else limit_of(e, values), values) for what, e, none in ends]


def formulate(objective: Expr, variables: Sequence[Symbol], constraints: Sequence[Constraint]) -> Formulation:
    """Tell bounds from other constraints. Bounds that contradict each other stay constraints: it is infeasible."""
    unknown = set(variables)
    by_symbol: dict[Symbol, list[Bound]] = {}
    for bound in filter(None, (as_bound(constraint, unknown) for constraint in constraints)):
        by_symbol.setdefault(bound.symbol, []).append(bound)
    bounds = []
    for symbol, own in by_symbol.items():
        limits = [*(bound.limit for bound in own), symbol.lower, symbol.upper]
        inputs = named([e for e in limits if e is not None])
        if all(x.value is not None for x in inputs):
            lower, upper = tightest(symbol, pieces_of(symbol, own), {})
            crossed = lower > upper
            if isinstance(symbol.fixed, np.ndarray):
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

    def pieces(self, symbol: Symbol) -> list[Piece]:
        return pieces_of(symbol, self.written.get(symbol, []))

    def of(self, symbol: Symbol, values: Mapping[Any, Any]) -> tuple[Any, Any]:
        """The lower and the upper bounds, which broadcast to the symbol's shape."""
        if symbol not in self.written:
            return -np.inf, np.inf
        inputs, latest = [values[x] for x in self.parameters], self._latest.get(symbol)
        growing = None in symbol.shape
        if latest is None or growing or any(new is not old for new, old in zip(inputs, latest[0])):
            lower, upper = _own(symbol, values) if growing else tightest(symbol, self.pieces(symbol), values)
            if not np.all(lower <= upper):
                entry = np.argwhere(np.atleast_1d(~(lower <= upper)))[0].tolist()
                raise ModelError(f"The lower bound of {symbol.name!r} is not below its upper bound, at entry {entry}")
            latest = self._latest[symbol] = inputs, (lower, upper)
        return latest[1]

    def inside(self, start: Mapping[Any, Any], values: Mapping[Any, Any]) -> dict[Any, Any]:
        """A start moved within the bounds, on the host."""
        moved = dict(start)
        for symbol in self.written:
            value = on_host(start[symbol]) if symbol in start else np.zeros(symbol.shape)
            moved[symbol] = np.asarray(np.clip(value, *self.of(symbol, values)))
            if symbol.fixed is not None and (fixed_mask(symbol, values) & (abs(moved[symbol] - value) > 0)).any():
                raise ModelError(f"An entry of {symbol.name!r} is fixed outside its bounds")
        return moved
