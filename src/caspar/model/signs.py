"""The signs that an expression's entries can have, from its form, its constants and its unknowns' bounds."""

from __future__ import annotations

import numpy as np

from caspar.ir.scalar.walk import postorder
from caspar.model.expr import PICKING, Constant, Expr
from caspar.model.reductions import as_greatest
from caspar.model.symbols import Parameter, Symbol

Signs = frozenset[int]
ANY, POSITIVE, NOT_NEGATIVE = Signs([-1, 0, 1]), Signs([1]), Signs([0, 1])
_KEEPING = ("opaque", "sinh", "asinh", "tanh", "atan", "erf", "expm1", "log1p", "sqrt")


def direction(signs: Signs) -> int:
    """1 if none is negative, -1 if none is positive, and otherwise 0."""
    return 1 if -1 not in signs else -1 if 1 not in signs else 0


class SignAnalysis(dict[Expr, Signs]):
    """A parameter is taken not to be negative, and `guessed` has all whose signs rest on that."""

    def __init__(self) -> None:
        self.guessed: set[Expr] = set()

    def __missing__(self, root: Expr) -> Signs:
        for e in postorder([root], lambda e: () if e in self else _operands(e)):
            if e not in self:
                self[e] = _signs(e, [self[arg] for arg in _operands(e)])
                if isinstance(e, Parameter) or not self.guessed.isdisjoint(_operands(e)):
                    self.guessed.add(e)
        return self[root]


def _operands(e: Expr) -> tuple[Expr, ...]:
    """Those that bear on the sign. No other data is looked at, so it stays out of the cache's key."""
    if isinstance(e, Symbol):
        return () if e.lower is None else (e.lower,)
    if found := as_greatest(e):
        return found[:1]
    if e.op in PICKING or e.op in ("buffer", "segment_sum") or (e.op in ("reduce", "scan") and e.attr[1] == "add"):
        return e.args[:1]
    if e.op == "concatenate" or (e.op == "apply" and e.attr in (*_KEEPING, "add", "sub", "neg", "mul", "div")):
        return e.args
    if e.op == "apply" and e.attr in ("maximum", "minimum"):  # a zero settles it
        return tuple(arg for arg in e.args if (arg.op, arg.attr) == ("number", 0)) or e.args
    if e.op == "apply" and e.attr == "pow":
        return () if e.args[1].op == "number" and e.args[1].attr % 2 == 0 else e.args[:1]
    return e.args[1:] if (e.op, e.attr) == ("apply", "select") else ()


def _signs(e: Expr, operands: list[Signs]) -> Signs:
    if e.op == "number" or isinstance(e, Constant):
        value = e.value if isinstance(e, Constant) else e.attr
        return Signs(sign for sign in ANY if np.any(np.sign(value) == sign))
    if e.boolean or e.op == "count" or isinstance(e, Parameter):
        return NOT_NEGATIVE
    if isinstance(e, Symbol):
        return Signs(range(min(operands[0], default=1), 2)) if operands else ANY
    if e.op != "apply" or as_greatest(e):
        if e.op in ("reduce", "scan", "segment_sum") and operands:
            return operands[0] | {0} if e.op == "segment_sum" or not direction(operands[0]) else operands[0]
        return Signs().union(*operands) if operands else ANY
    first, last = (operands[0], operands[-1]) if operands else (ANY, ANY)
    match e.attr:
        case "add" | "sub":
            last = last if e.attr == "add" else Signs(-b for b in last)
            return Signs().union(*(ANY if a * b < 0 else {a or b} for a in first for b in last))
        case "mul" | "div":
            return Signs(a * b for a in first for b in last)
        case "neg":
            return Signs(-a for a in first)
        case "maximum" | "minimum":
            pick = max if e.attr == "maximum" else min
            return Signs(pick(a, b) for a in first for b in (last if len(operands) > 1 else ANY))
        case "pow":
            return NOT_NEGATIVE if not operands else first if -1 not in first else ANY
        case "exp" | "cosh" | "logistic":
            return POSITIVE
        case "abs" | "root" | "hypot" | "sqrt":
            return NOT_NEGATIVE
    return first | last
