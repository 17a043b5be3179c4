"""NumPy's rules for arithmetic on conditions. In the graph they are 0 and 1, and `&`, `|` and `~` are logical."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.ir.scalar.walk import postorder
from caspar.model.expr import PICKING, Array, Constant, Expr, apply, asexpr


def like(result: Expr, *operands: Expr) -> Expr:
    """The result of an operation that keeps NumPy's type bool: a condition, if all its operands are."""
    if result.boolean or not all(x.boolean for x in operands):
        return result
    return ~apply("eq", result, 0)


def apply_like(op: str, *operands: Any) -> Expr:
    e = apply(op, *operands)
    return like(e, *e.args)


def total(e: Expr) -> Expr:
    """`a + b` is `a | b` for two conditions. But Caspar's own sums count them, as does NumPy's sum of a list."""
    return e if _operator_written_in() in ("caspar", "numpy") else like(e, *e.args)


def logical(op: str, *operands: Any) -> Expr:
    """The operator `&`, `|` or `~`. In Caspar's own formulas, any number but 0 is true."""
    return apply(op, *operands) if _operator_written_in() == "caspar" else bitwise(op, *operands)


def _operator_written_in() -> str:
    return sys._getframe(3).f_globals.get("__name__", "").partition(".")[0]


def bitwise(op: str, *operands: Any) -> Expr:
    """`&`, `|`, `^` or `~`, where working on the bits of an integer would not give something else."""
    args = [asexpr(x) for x in operands]
    for x in args:
        one_bit = x.op == "number" and x.attr in (0, 1) and any(other.boolean for other in args)
        if not (x.boolean or one_bit or _holds_flags(x, op)):
            raise ModelError(
                "& | ^ and ~ need conditions, not numbers. Compare first, as in `a != 0`, and put each comparison in "
                "parentheses: `(a < x) & (x < b)`"
            )
    return ~apply("eq", *args) if op == "xor" else apply(op, *args)


def _holds_flags(e: Expr, op: str) -> bool:
    """Whether e picks from data that are 0 or 1. That is how a parameter stores booleans."""
    source = postorder([e], lambda x: x.args[:1] if x.op in PICKING else ())[0]
    if not isinstance(source, Array) or (op == "not" and isinstance(source, Constant)):
        return False
    value = getattr(source, "value", None)
    return value is None or bool(np.isin(value, (0, 1)).all())
