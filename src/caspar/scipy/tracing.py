"""SciPy's functions, bounds and constraints as formulas."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from operator import eq, ge, le
from typing import Any

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint

from caspar.compiler.lower.values import evaluate, value_of
from caspar.errors import ModelError, is_ours
from caspar.model.complex import pairs
from caspar.model.expr import Expr, is_symbolic, real_array
from caspar.model.monotone import Monotone
from caspar.model.symbols import Symbol
from caspar.model.traversal import parts_of, place_of, replace
from caspar.model.updates import Update, recorded


def limits(bounds: Any, n: int) -> tuple[Any, Any]:
    if bounds is None:
        return None, None
    if isinstance(bounds, Bounds):
        lower, upper = bounds.lb, bounds.ub
    else:
        ends = [(-np.inf if low is None else low, np.inf if high is None else high) for low, high in bounds]
        if len(ends) not in (1, n):
            raise ModelError(f"bounds has {len(ends)} pairs, and x0 has {n} entries")
        lower, upper = real_array(ends, "bounds").reshape(-1, 2).T
    if np.any(lower > upper):
        raise ModelError("An upper bound is less than the corresponding lower bound")
    return lower, upper


class ConstraintRows:
    """One of SciPy's constraints, as lower ≤ value ≤ upper."""

    def __init__(self, c: Any, x: Symbol) -> None:
        #: The Jacobian, if it is given as a matrix.
        self.matrix = c.A if isinstance(c, LinearConstraint) else None
        if isinstance(c, Mapping):
            if (kind := str(c.get("type")).lower()) not in ("eq", "ineq") or "fun" not in c:
                raise ModelError('A constraint that is a dictionary needs "fun", and a "type" of "eq" or "ineq"')
            value, ends = traced(lambda x: c["fun"](x, *c.get("args", ())), x), (0, 0 if kind == "eq" else np.inf)
        else:
            value, ends = traced(c.fun, x) if self.matrix is None else c.A @ x, (c.lb, c.ub)
        self.keep_feasible = np.any(getattr(c, "keep_feasible", False))
        self.value = value.ravel()
        self.lower, self.upper = (np.broadcast_to(end, self.value.shape) for end in ends)
        #: By its relation, each condition with the entries that it is for.
        self.conditions: dict[Any, tuple[Expr, np.ndarray]] = {}
        equal = self.lower == self.upper
        # As a row, the 0 of 0 ≤ ‖x‖ ≤ b would keep slacks from standing for the kink.
        implied = (self.lower <= 0) & bool(Monotone([x]).rises_in_size(self.value))
        #: The entries that SLSQP has an inequality for, by its relation.
        self.inequalities = {ge: ~equal & np.isfinite(self.lower), le: ~equal & np.isfinite(self.upper)}
        sides = (eq, self.lower, equal), (ge, self.lower, ~equal & ~implied), (le, self.upper, ~equal)
        for relation, limit, used in sides:
            if (used := used & np.isfinite(limit)).any():
                self.conditions[relation] = relation(self.value if used.all() else self.value[used], limit[used]), used


def rows_of(constraints: Any, x: Symbol) -> list[ConstraintRows]:
    single = isinstance(constraints, Mapping | LinearConstraint | NonlinearConstraint)
    return [ConstraintRows(c, x) for c in ([constraints] if single else constraints or ())]


def traced(function: Callable[[Any], Any], x: Symbol, unit: float | None = 1) -> Expr:
    """On the symbol, or else on an array of its entries. With a `unit`, the formula is checked by `agrees`."""
    failures = []
    for as_objects in (False, True):
        argument = np.fromiter((x[k] for k in range(x.size)), object) if as_objects else x
        try:
            with recorded() as updates:
                e = pairs.asexpr(function(argument))
            rivals = _rivals(pairs.packed(e), updates, x) if updates else []
            return e if unit is None and not rivals else _checked(e, function, x, unit or 0, rivals)
        except Exception as error:  # whatever the user's code raises
            failures.append(error)
    frames = [(frame, line) for frame, line in traceback.walk_tb(failures[0].__traceback__) if not is_ours(frame)]
    place = (frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None
    if not place and isinstance(failures[0], ModelError):
        place = failures[0].file, failures[0].line
    function(np.array(x.value))  # an error that has nothing to do with tracing is the user's own
    cause = str(getattr(failures[0], "message", failures[0]))
    if cause.startswith("setting an array element"):  # NumPy's words
        cause = "An array of floats cannot hold formulas. Make it with dtype=object, or return a list"
    raise ModelError(f"The function cannot be traced. {cause}", place) from failures[0]


def _rivals(e: Expr, updates: list[Update], x: Symbol) -> list[tuple[Expr, Expr]]:
    """For updates of arrays that e also reads as they were: the new array, and e with a tenth of that change."""
    parts, suspects = parts_of([e]), {}
    alike: dict[tuple[int, ...], list[Expr]] = {}  # `spelled` makes copies
    for part in parts - {twin for update in updates for twin in _halves(update.twin) if twin.args}:
        alike.setdefault(_identity(part), []).append(part)
    for update in updates:
        read = []
        for array, twin in zip(_halves(update.old), _halves(update.twin)):
            while array.op in ("view", "reshape"):
                array = array.args[0]
            read += alike.get(_identity(array), [])
            if array.op == "reduce" and twin not in parts:  # a sum or a logarithm of a sum reads its terms instead
                terms = array.args[0]
                read += parts & {terms, *terms.args[: terms.attr == "exp"]}
        if read := [part for part in read if part.op != "number" and not part.boolean]:
            shown = getattr(update.new, "shown", update.new)
            suspects[place_of(shown), parts.isdisjoint(_halves(update.twin))] = shown, read, update  # a loop's last
    return [
        (shown, replace([e], {part: part + abs(update.new - update.old).max() / 10 for part in read})[0])
        for shown, read, update in suspects.values()
        if x in parts_of(_halves(update.new))
    ]


def _halves(z: Any) -> tuple[Expr, ...]:
    return (z.re, z.im) if isinstance(z, pairs.Complex) else (z,)


def _identity(e: Expr) -> tuple[int, ...]:
    return tuple(map(id, (e.attr, *e.args) if e.args else (e,)))


def _checked(e: Expr, function: Callable[[Any], Any], x: Symbol, unit: float, rivals: list[tuple[Expr, Expr]]) -> Expr:
    """An update in place may have been lost, unless the check can tell the formula from its rival."""
    low, high = (
        default if end is None else value_of(end, {}) for end, default in ((x.lower, -np.inf), (x.upper, np.inf))
    )
    point = probe(x.value, low, high)

    def fits(formula: Expr) -> bool:
        return agrees(lambda: pairs.unpacked(e, value_of(formula, {x: point})), function, point, unit)

    if not fits(pairs.packed(e)):
        raise ModelError(
            "Its formula gives other values than it does. It must depend on its arguments alone, and must not change "
            "in place an array that has another name too, as one passed to a helper has"
        )
    for new, rival in rivals:
        if fits(rival):
            raise ModelError(
                "It changes in place an array that is read under another name too, as one passed to a helper is. "
                "Write `y = y + b` for `y += b`, and return the new array",
                place_of(new),
            )
    return e


def probe(start: np.ndarray, lower: Any, upper: Any) -> np.ndarray:
    """A point near the start, in any units, at which no entry is zero or equal to another by design."""
    return np.clip(start + 1e-3 * np.sin(np.arange(1, start.size + 1)) * (abs(start) + (start == 0)), lower, upper)


def agrees(formula: Callable[[], Any], function: Callable[[Any], Any], point: np.ndarray, unit: float) -> bool:
    """Values far below the `unit` may be all rounding."""
    with np.errstate(all="ignore"):
        found = function(point.copy())
        found = evaluate(found) if is_symbolic(found) else found  # as `odeint` gives, even of numbers
        ours, theirs = np.ravel(formula()), 1.0 * np.ravel(np.asarray(found).tolist())
    finite = np.isfinite(theirs)
    rounding = 1e-9 * abs(theirs[finite]).max(initial=unit)
    return ours.shape == theirs.shape and np.allclose(ours[finite], theirs[finite], rtol=1e-6, atol=rounding)
