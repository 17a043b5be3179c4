"""Elementwise functions, with NumPy's values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.model import booleans, reductions
from caspar.model.complex import pairs
from caspar.model.expr import Expr, apply, asexpr, spelled


def _unary(op: str) -> Callable[[Any], Expr]:
    def function(x: Any) -> Expr:
        return booleans.apply_like(op, x) if op in ("abs", "floor", "ceil") else apply(op, x)

    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"{op} of each entry."
    return function


sin, cos, tan, asin, acos, atan = map(_unary, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"])
exp, expm1, log10, log1p, erf = map(_unary, ["exp", "expm1", "log10", "log1p", "erf"])
abs, sign, floor, ceil, round = map(_unary, ["abs", "sign", "floor", "ceil", "round"])


def _summand(e: Expr) -> Expr | None:
    return e.args[0] if e.op == "reduce" and e.attr[1] == "add" else None


def log(x: Any) -> Expr:
    """The natural logarithm of each entry."""
    if not isinstance(x, Expr) and not isinstance(x := pairs.asexpr(x), Expr):
        return apply("log", x)
    if x.spelling and x.spelling[0] == "det":
        from caspar.model.linalg import log_of_det  # which is built on this module

        return spelled(log_of_det(*x.spelling[1]), "log", x)
    term = _summand(x)
    if term is not None and (term.op, term.attr) == ("apply", "exp"):
        return reductions.logsumexp(term.args[0], x.attr[0] if x.ndim else None)
    return apply("log", x)


def sqrt(x: Any) -> Expr:
    """The square root of each entry."""
    if not isinstance(x, Expr) and not isinstance(x := pairs.asexpr(x), Expr):
        return apply("sqrt", x)
    term = _summand(x)
    squares = term is not None and (term.op, term.attr) == ("apply", "pow") and term.args[1].attr == 2
    return apply("root" if squares and not x.attr[2] else "sqrt", x)  # a long sum of squares: a norm


def atan2(y: Any, x: Any) -> Expr:
    """The angle of each point (x, y), from -π to π."""
    return apply("atan2", y, x)


def hypot(x: Any, y: Any) -> Expr:
    """√(x² + y²), entry by entry and without overflow."""
    return apply("hypot", x, y)


def minimum(a: Any, b: Any) -> Expr:
    """The lesser of each pair of entries."""
    return booleans.apply_like("minimum", a, b)


def maximum(a: Any, b: Any) -> Expr:
    """The greater of each pair of entries."""
    return booleans.apply_like("maximum", a, b)


def clip(x: Any, lower: Any = None, upper: Any = None) -> Expr:
    """Each entry, limited to the range from `lower` to `upper`. None is no limit."""
    x = asexpr(x) if lower is None else maximum(x, lower)
    return x if upper is None else minimum(x, upper)


def where(condition: Any, a: Any, b: Any) -> Expr:
    """a where the condition holds, else b. The branch not taken has no effect on the value or its derivatives."""
    return apply("select", condition, a, b)


def Piecewise(*pieces: tuple[Any, Any]) -> Expr:
    """The value of the first (value, condition) pair whose condition holds. The last condition must be True."""
    paired = pieces and all(isinstance(piece, tuple | list) and len(piece) == 2 for piece in pieces)
    if not paired or not (pieces[-1][1] is True or pieces[-1][1] is np.True_):
        raise ModelError("Piecewise takes (value, condition) pairs, and the last condition must be True")
    result = pairs.asexpr(pieces[-1][0])
    for value, condition in reversed(pieces[:-1]):
        result = where(condition, value, result)
    return result
