"""The expressions of an AMPL .nl file, in prefix notation. Nothing recurses, as they nest deeply."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

from caspar.formats.nl.records import Records
from caspar.formats.nl.rounding import remainder, rounded, to_precision, towards_zero, truncated
from caspar.formats.numbers import quoted
from caspar.model import elementwise as f
from caspar.model.expr import CONDITIONS, Expr, apply, asexpr


class Operator(NamedTuple):
    arity: int | None  # None where the next record gives it
    apply: Callable[..., Any]
    #: How many of its first operands are conditions. The others are numbers.
    conditions: float = 0


#: A constant, the number of a variable, or an operator.
Token = float | int | Operator


def _folded(pair: Callable[[Any, Any], Any], conditions: float = 0) -> Operator:
    return Operator(None, lambda *terms: reduce(pair, terms), conditions)


def _signed_power(x: Expr, power: Expr) -> Expr:
    return f.where(x < 0, -((-x) ** power), x**power)


_UNARY: dict[int, Callable[[Expr], Expr]] = {
    13: f.floor, 14: f.ceil, 15: f.abs, 16: operator.neg, 37: f.tanh, 38: f.tan, 39: f.sqrt, 40: f.sinh, 41: f.sin,
    42: f.log10, 43: f.log, 44: f.exp, 45: f.cosh, 46: f.cos, 47: f.atanh, 49: f.atan, 50: f.asinh, 51: f.asin,
    52: f.acosh, 53: f.acos, 79: partial(apply, "logistic"),
}  # fmt: skip
_BINARY = {
    0: operator.add, 1: operator.sub, 2: operator.mul, 3: operator.truediv, 4: remainder, 5: operator.pow,
    22: operator.lt, 23: operator.le, 24: operator.eq, 28: operator.ge, 29: operator.gt, 30: operator.ne, 48: f.atan2,
    56: to_precision, 57: rounded, 58: truncated, 80: _signed_power,
}  # fmt: skip
OPERATORS: dict[int, Operator] = {
    **{code: Operator(1, function) for code, function in _UNARY.items()},
    **{code: Operator(2, function) for code, function in _BINARY.items()},
    6: Operator(2, lambda a, b: f.maximum(a - b, 0)),  # less
    11: _folded(f.minimum),
    12: _folded(f.maximum),
    20: Operator(2, operator.or_, 2),
    21: Operator(2, operator.and_, 2),
    34: Operator(1, operator.invert, 1),
    35: Operator(3, f.where, 1),
    54: _folded(operator.add),
    55: Operator(2, lambda a, b: towards_zero(a / b)),  # div
    70: _folded(operator.and_, math.inf),
    71: _folded(operator.or_, math.inf),
    72: Operator(3, f.where, 1),  # ==> else
    73: Operator(2, lambda a, b: (a & b) | ~(a | b), 2),  # <==>
}
UNSUPPORTED = {
    59: "count", 60: "numberof", 61: "numberof", 62: "atleast", 63: "atmost", 64: "a piecewise-linear term",
    65: "a symbolic if", 66: "exactly", 67: "!atleast", 68: "!atmost", 69: "!exactly", 74: "alldiff", 75: "!alldiff",
}  # fmt: skip


def read_tokens(records: Records, variables: int) -> list[Token]:
    """One whole expression, which may use the variables numbered below `variables`."""
    tokens: list[Token] = []
    needed = 1
    while needed:
        key, needed = records.key("an expression"), needed - 1
        if key in "nsl":  # a real, a short or a long
            tokens.append(records.number(records.fields(key, "an expression")[0]))
        elif key == "v":
            tokens.append(records.integer("one of the variables that are defined here", variables))
        elif key == "o":
            tokens.append(op := _operator(records, records.whole(records.fields("o", "an operator")[0], "an operator")))
            needed += op.arity or 0
        elif key in "fh":
            raise records.refusal("imported functions and their strings are not supported")
        else:
            raise records.refusal(f"{quoted(key)} starts no number, variable or operator: the expression is not whole")
    return tokens


def _operator(records: Records, code: int) -> Operator:
    if code not in OPERATORS:
        why = f"({UNSUPPORTED[code]}) is not supported" if code in UNSUPPORTED else "is unknown"
        raise records.refusal(f"the operator o{code} {why}")
    if (arity := OPERATORS[code].arity) is None and not (arity := records.integer("a count of operands")):
        raise records.refusal(f"the operator o{code} needs at least one operand")
    return OPERATORS[code]._replace(arity=arity)


def _as(condition: bool, e: Expr) -> Expr:
    """AMPL's true is 1, and any number but 0 is true."""
    if condition == (e.op == "apply" and e.attr in CONDITIONS):
        return e
    return e != 0 if condition else f.where(e, 1.0, 0.0)


def formula(tokens: list[Token], variable: Callable[[int], Expr]) -> Expr:
    """Read backwards, each operator finds its operands on the stack."""
    stack: list[Expr] = []
    for token in reversed(tokens):
        if isinstance(token, Operator):
            stack.append(token.apply(*[_as(k < token.conditions, stack.pop()) for k in range(token.arity or 0)]))
        else:
            stack.append(variable(token) if isinstance(token, int) else asexpr(token))
    return _as(False, stack[0])
