"""Elementwise operations that have a complex operand."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from caspar.errors import NotReal
from caspar.model.complex import boxing
from caspar.model.complex.elementary import FUNCTIONS, argument
from caspar.model.complex.pairs import Complex, as_complex, asexpr, is_zero
from caspar.model.expr import Expr, apply, spelled
from caspar.model.shaping import spread

_ORDERING = ("lt", "le", "minimum", "maximum")


def apply_complex(op: str, *operands: Any) -> Any:
    """What `apply` returns for them."""
    if any(isinstance(x, Iterator) for x in operands):
        raise NotReal("A generator of complex values cannot be an operand. Make a list of it")
    args = [as_complex(x) for x in operands]
    if op == "abs":
        return modulus(*args)
    if op == "eq":
        return _equal(*args)
    if op == "select":
        condition, a, b = asexpr(operands[0]), *args[1:]
        condition = condition != 0 if isinstance(condition, Complex) else condition
        parts = (
            x if is_zero(x) and is_zero(y) else apply(op, condition, x, y) for x, y in ((a.re, b.re), (a.im, b.im))
        )
        return Complex(next(parts), next(parts), apply(op, condition, a.shown, b.shown))
    if op not in FUNCTIONS:
        fault = "Complex numbers have no order" if op in _ORDERING else f"{op} takes no complex numbers"
        raise NotReal(f"{fault}. Use the expression's .real, .imag, abs() or numpy.angle()")
    shown = apply(op, *(z.shown for z in args))  # first, so that an error names the shapes as written
    re, im = FUNCTIONS[op](*((z.re, z.im) for z in args))
    z, method = Complex(re, im, shown), sys._getframe(2)
    if not shown.axes and method.f_code.co_name.startswith("__") and method.f_back:
        boxing.check(z, operands, method.f_back)
    return z


def modulus(z: Complex) -> Expr:
    parts = [x for x in (z.re, z.im) if not is_zero(x)] or [z.re]
    return spelled(_whole(apply("hypot" if parts[1:] else "abs", *parts), z.shown), "abs", z.shown)


def angle(z: Any, deg: bool = False) -> Expr:
    z = as_complex(z)
    radians = spelled(_whole(argument((z.re, z.im)), z.shown), "angle", z.shown)
    return radians.degrees() if deg else radians  # type: ignore[attr-defined]


def _equal(a: Complex, b: Complex) -> Expr:
    """Parts that vanish on both sides are left out: as a constraint, 0 == 0 would be a singular row."""
    shown = a.shown == b.shown
    sides = [(x, y) for x, y in ((a.re, b.re), (a.im, b.im)) if not (is_zero(x) and is_zero(y))] or [(a.re, b.re)]
    first, *second = (x == y if (x == y).shape == shown.shape else _whole(x, shown) == y for x, y in sides)
    return spelled(first & second[0], "eq", a.shown, b.shown) if second else first


def _whole(e: Expr, like: Expr) -> Expr:
    return e if e.shape == like.shape else spread(e, like.axes)
