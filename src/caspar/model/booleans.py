"""NumPy's rules for arithmetic on conditions. In the graph they are 0 and 1, and `&`, `|` and `~` are logical."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from opcode import opname
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from caspar.errors import ModelError, SymbolicValueError
from caspar.ir.scalar.walk import postorder
from caspar.model.expr import PICKING, Array, Constant, Expr, apply, asexpr

#: The functions of NumPy's from which its sums, means, traces and norms add up an array of objects.
_COUNTING = ["_sum", "_mean", "_var", "_wrapreduction", "_wrapfunc", "_wrapit", "_cumulative_func", "trace", "norm"]
#: By their ids, the conditions that have gone into arrays, and what logic has made of them.
_in_arrays: WeakValueDictionary[int, Expr] = WeakValueDictionary()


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
    library, frame = _operator_written_in(), sys._getframe(2)
    counts = library == "caspar" or (library == "numpy" and frame.f_code.co_name in _COUNTING)
    from_zero = library == "numpy" and frame.f_code.co_name == "einsum"
    if counts or not (from_zero or all(x.boolean for x in e.args)):
        return e
    if from_zero or not (e.axes or _means_or(frame, e.args[1])):
        raise SymbolicValueError(
            "This call adds conditions one by one, which may mean a count or `or`. Make one expression of them with "
            "caspar.asexpr(a), or write `1 * a` to count and `a | b` for `or`"
        )
    return like(e, *e.args)


def _means_or(frame: FrameType, term: Expr) -> bool:
    """Whether this is an operator or a dot product. Other compiled loops over objects, such as `a.cumsum()`, count."""
    if opname[frame.f_code.co_code[frame.f_lasti]] == "BINARY_OP":
        return True
    for op in ("not", "eq", "mul"):  # what `like` makes of a product
        if term.op != "apply" or term.attr != op:
            return False
        term = term.args[0]
    return {"cumsum", "trace", "accumulate", "reduce", "reduceat"}.isdisjoint(frame.f_code.co_names)


def difference(e: Expr) -> Expr:
    """`a - b` is a number. But NumPy's `diff` of booleans tells where they differ."""
    in_diff = _operator_written_in() == "numpy" and sys._getframe(2).f_code.co_name == "diff"
    return like(e, *e.args) if in_diff else e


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
    return _checked(op, ~apply("eq", *args) if op == "xor" else apply(op, *args), args)


def note_in_array(items: list[Expr]) -> list[Expr]:
    _in_arrays.update((id(e), e) for e in items if e.boolean)
    return items


def _checked(op: str, e: Expr, operands: Sequence[Expr]) -> Expr:
    """The result of `&`, `|`, `^` or `~`. An array may hold Python's True beside conditions, and its `~` is -2."""
    if not e.axes and any(id(x) in _in_arrays for x in operands):
        if op == "not":
            raise SymbolicValueError(
                "~ would turn a True into -2 in a NumPy array of objects, and this condition is from one. Write "
                "~caspar.asexpr(a), or numpy.logical_not(c) for a single condition"
            )
        note_in_array([e])
    return e


def _holds_flags(e: Expr, op: str) -> bool:
    """Whether e picks from data that are 0 or 1. That is how a parameter stores booleans."""
    source = postorder([e], lambda x: x.args[:1] if x.op in PICKING else ())[0]
    if not isinstance(source, Array) or (op == "not" and isinstance(source, Constant)):
        return False
    value = getattr(source, "value", None)
    return value is None or bool(np.isin(value, (0, 1)).all())
