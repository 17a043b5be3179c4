"""Python's operators on numbers, where C's differ."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from caspar.interop.kernels.values import Fail, Unsupported, number, whole
from caspar.ir.program.language import Local, as_long_as
from caspar.ir.scalar.node import BOOL, F32, INT, OPS, REAL, Node, Op, cast, const, is_number, make, minimum, select

OPERATORS: dict[type, Callable[..., Any]] = {
    getattr(ast, node): getattr(operator, name)
    for node, name in zip(
        "Add Sub Mult Div FloorDiv Mod Pow BitAnd BitOr BitXor LShift RShift Lt LtE Gt GtE Eq NotEq Is IsNot".split(),  # noqa: SIM905
        "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne is_ is_not".split(),  # noqa: SIM905
    )
}
#: In float32. A GPU has an instruction for it, which is good to 2 units in the last place and many times quicker.
#: It takes no subnormal number, so the second is for arguments that cannot be one.
for _name in ("rsqrt", "rsqrt_of_normal"):
    _source = f"#ifndef {_name}_f32\n#define {_name}_f32(x) (1.0f / sqrtf(x))\n#endif\n"
    OPS[_name] = Op(lambda x: 1 / np.sqrt(x), _name + "_f32({0})", source=_source)
_BITS = {ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor"}


def binary(op: type, left: Any, right: Any, fail: Fail, in_array: bool = False) -> Any:
    if op not in OPERATORS:
        raise Unsupported(f"The operator {op.__name__} is not supported in a kernel")
    if op in (ast.Is, ast.IsNot) or all(isinstance(x, int | float | str) for x in (left, right)):
        try:
            return OPERATORS[op](left, right)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise Unsupported(f"This cannot be worked out: {error}") from None
    a, b = number(left), number(right)
    integers = max(a.type, b.type) <= INT
    if op in (ast.Eq, ast.NotEq):
        return a.eq(b) if op is ast.Eq else ~a.eq(b)
    if in_array and a.type == b.type == BOOL and op in (ast.Add, ast.Mult):  # NumPy's meaning
        return a | b if op is ast.Add else a & b
    if op in _BITS:
        bits = make(_BITS[op], whole(a, "An operand of & | ^"), whole(b, "An operand of & | ^"))
        return cast(bits, BOOL) if a.type == b.type == BOOL else bits
    if op in (ast.LShift, ast.RShift):
        a, b = whole(a, "What is shifted"), whole(b, "A shift")
        fail(b < 0, ValueError, "A shift is negative")
        shifted = make("left_shift" if op is ast.LShift else "right_shift", a, minimum(b, 63))
        return select(b > 63, 0, shifted) if op is ast.LShift else shifted
    if op is ast.Div and is_number(a, 1) and b.op == "sqrt" and b.type == F32:
        return make("rsqrt_of_normal" if _is_softened(*b.args) else "rsqrt", *b.args)
    if integers and op in (ast.FloorDiv, ast.Mod):
        fail(b.eq(0), ZeroDivisionError, "An integer is divided by zero")
    return power(cast(a, INT), cast(b, INT), fail) if integers and op is ast.Pow else OPERATORS[op](a, b)


def _is_softened(x: Node) -> bool:
    """A sum with a constant c is zero, or at least half a unit in the last place of c."""
    return x.op == "add" and any(term.op == "const" and abs(term.value) > 2**-100 for term in x.args)


def power(base: Node, exponent: Node, fail: Fail) -> Node:
    """Of integers, by squaring."""
    if exponent.op == "const" and exponent.value < 0:
        return cast(base, REAL) ** float(exponent.value)
    if exponent.op == "const":
        half = power(base, const(exponent.value // 2), fail) if exponent.value else const(1)
        return half * half * (base if exponent.value % 2 else 1)
    fail(exponent < 0, ValueError, "An integer has a negative power, which would make it a float. Use float() on it")
    result, square, left, going = Local(INT, 1), Local(INT, base), Local(INT, exponent), Local(BOOL, exponent > 0)
    with as_long_as(going):
        result.set(select((left % 2).eq(1), result * square, result))
        square.set(square * square)
        left.set(left // 2)
        going.set(left > 0)
    return result.node()
