"""The expressions of an AMPL .nl file: prefix notation, one token to a line. Nothing recurses, as they nest deeply."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from caspar.formats.nl_lines import Lines
from caspar.formats.numbers import quoted
from caspar.model import elementwise as f
from caspar.model.expr import Expr, asexpr


class Operator(NamedTuple):
    arity: int | None  # None where the next line gives it
    apply: Callable[..., Any]


#: A constant, the number of a variable, or an operator.
Token = float | int | Operator


def _folded(pair: Callable[[Any, Any], Any]) -> Operator:
    return Operator(None, lambda *terms: reduce(pair, terms))


def _truncated(x: Expr) -> Expr:
    return f.where(x < 0, f.ceil(x), f.floor(x))


def _rounded(x: Expr, places: Expr) -> Expr:
    return f.round(x * 10**places) / 10**places


_UNARY = {
    13: f.floor, 14: f.ceil, 15: f.abs, 16: operator.neg, 34: operator.invert, 37: f.tanh, 38: f.tan, 39: f.sqrt,
    40: f.sinh, 41: f.sin, 42: f.log10, 43: f.log, 44: f.exp, 45: f.cosh, 46: f.cos, 47: f.atanh, 49: f.atan,
    50: f.asinh, 51: f.asin, 52: f.acosh, 53: f.acos,
}  # fmt: skip
_BINARY = {
    0: operator.add, 1: operator.sub, 2: operator.mul, 3: operator.truediv, 5: operator.pow, 20: operator.or_,
    21: operator.and_, 22: operator.lt, 23: operator.le, 24: operator.eq, 28: operator.ge, 29: operator.gt,
    30: operator.ne, 48: f.atan2, 57: _rounded,
}  # fmt: skip
OPERATORS: dict[int, Operator] = {
    **{code: Operator(1, function) for code, function in _UNARY.items()},
    **{code: Operator(2, function) for code, function in _BINARY.items()},
    4: Operator(2, lambda a, b: a - b * _truncated(a / b)),  # mod, with the sign of a as in C
    6: Operator(2, lambda a, b: f.maximum(a - b, 0)),  # less
    11: _folded(f.minimum),
    12: _folded(f.maximum),
    35: Operator(3, f.where),
    54: _folded(operator.add),
    55: Operator(2, lambda a, b: _truncated(a / b)),  # div
    58: Operator(2, lambda x, places: _truncated(x * 10**places) / 10**places),
    70: _folded(operator.and_),
    71: _folded(operator.or_),
}
UNSUPPORTED = {
    56: "precision", 59: "count", 60: "numberof", 61: "numberof", 62: "atleast", 63: "atmost",
    64: "a piecewise-linear term", 65: "a symbolic if", 66: "exactly", 67: "!atleast", 68: "!atmost", 69: "!exactly",
    72: "==>", 73: "<==>", 74: "alldiff",
}  # fmt: skip


def read_tokens(lines: Lines, variables: int) -> list[Token]:
    """One whole expression, which may use the variables numbered below `variables`."""
    tokens: list[Token] = []
    needed = 1
    while needed:
        text, needed = lines.take("an expression"), needed - 1
        if text[0] in "nsl":  # a real, a short or a long
            tokens.append(lines.number(text[1:]))
        elif text[0] == "v":
            tokens.append(lines.whole(text[1:], "one of the variables that are defined here", variables))
        elif text[0] == "o":
            tokens.append(op := _operator(lines, lines.whole(text[1:], "an operator")))
            needed += op.arity or 0
        elif text[0] in "fh":
            raise lines.refusal("imported functions and their strings are not supported")
        else:
            raise lines.refusal(f"{quoted(text)} is no number, variable or operator, and the expression is not whole")
    return tokens


def _operator(lines: Lines, code: int) -> Operator:
    if code not in OPERATORS:
        why = f"({UNSUPPORTED[code]}) is not supported" if code in UNSUPPORTED else "is unknown"
        raise lines.refusal(f"the operator o{code} {why}")
    arity, apply = OPERATORS[code]
    if arity is None and not (arity := lines.whole(lines.take("an expression"))):
        raise lines.refusal(f"the operator o{code} needs at least one operand")
    return Operator(arity, apply)


def formula(tokens: list[Token], variable: Callable[[int], Expr]) -> Expr:
    """Read backwards, each operator finds its operands on the stack."""
    stack: list[Expr] = []
    for token in reversed(tokens):
        if isinstance(token, Operator):
            stack.append(token.apply(*[stack.pop() for _ in range(token.arity or 0)]))
        else:
            stack.append(variable(token) if isinstance(token, int) else asexpr(token))
    return stack[0]
