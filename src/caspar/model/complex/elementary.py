"""Arithmetic and the elementary functions, on pairs (x, y) that stand for x + iy.

Branch cuts are NumPy's. Rewrites do not keep the sign of a zero, so on a cut itself a part counts as +0.
The inverse functions follow Kahan, "Branch cuts for complex elementary functions" (1987).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from caspar.model.complex.pairs import is_zero
from caspar.model.expr import Expr, apply, asexpr

Pair = tuple[Expr, Expr]
#: The greatest whole power that is multiplied out, as in NumPy.
MULTIPLIED = 100


def _where(condition: Expr, a: Any, b: Any) -> Expr:
    return apply("select", condition, a, b)


def _choose(condition: Expr, a: tuple[Any, Any], b: Pair) -> Pair:
    return _where(condition, a[0], b[0]), _where(condition, a[1], b[1])


# Real arithmetic that keeps a vanishing part known, and leaves a symbol a symbol.


def _plus(a: Expr, b: Expr) -> Expr:
    return b if is_zero(a) else a if is_zero(b) else a + b


def _minus(a: Expr, b: Expr) -> Expr:
    return a if is_zero(b) else -b if is_zero(a) else a - b


def _times(a: Expr, b: Expr) -> Expr:
    for x, y in ((a, b), (b, a)):
        if x.op == "number" and x.attr in (0, 1):
            return y if x.attr else x
    return a * b


def _over(a: Expr, b: Expr) -> Expr:
    return a if is_zero(a) else a / b


def _negative(a: Expr) -> Expr:
    return a if is_zero(a) else -a


def multiply(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    return _minus(_times(a, c), _times(b, d)), _plus(_times(a, d), _times(b, c))


def divide(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    if is_zero(d):
        return _over(a, c), _over(b, c)
    if is_zero(c):
        return _over(b, d), _negative(_over(a, d))
    # c² + d² may leave the range. Any scale cancels, so it needs no derivative.
    scale = 1 / apply("freeze", apply("maximum", abs(c), abs(d)))
    c, d = c * scale, d * scale
    (x, y), factor = multiply(z, (c, -d)), scale / (c * c + d * d)
    return _times(x, factor), _times(y, factor)


def power(z: Pair, p: Pair) -> Pair:
    (x, y), (a, b) = z, p
    at_zero = (x == 0) & (y == 0)
    if not is_zero(b):
        limit = _where(a == 0, _where(b == 0, 1, math.nan), _where(a > 0, 0, math.nan))
        return _choose(at_zero, (limit, 0), exp(multiply(p, log(z))))
    if a.op == "number" and a.attr == 0.5:
        return sqrt(z)
    if a.op == "number" and float(a.attr).is_integer() and abs(a.attr) <= MULTIPLIED:
        return _whole_power(z if a.attr >= 0 else divide((asexpr(1), b), z), abs(int(a.attr)))
    polar = _polar(apply("hypot", x, y) ** a, a * argument(z))
    # The angle has no slope at zero, where these powers are smooth.
    smooth = _choose(a == 0, (1, 0), _choose(a == 1, z, _choose(a == 2, multiply(z, z), (b, b))))
    return _choose(at_zero & ((a == 0) | (a >= 1)), smooth, polar)


def _whole_power(z: Pair, n: int) -> Pair:
    if n < 2:
        return z if n else (asexpr(1), asexpr(0))
    half = _whole_power(z, n // 2)
    return multiply(multiply(half, half), z) if n % 2 else multiply(half, half)


def argument(z: Pair) -> Expr:
    x, y = (part if part.op == "number" and part.attr else _where(part == 0, apply("drift", part), part) for part in z)
    return apply("atan2", y, x)


def _polar(radius: Expr, angle: Expr) -> Pair:
    return _times(radius, apply("cos", angle)), angle if is_zero(angle) else _times(radius, apply("sin", angle))


def exp(z: Pair) -> Pair:
    return _polar(asexpr(1) if is_zero(z[0]) else apply("exp", z[0]), z[1])


def expm1(z: Pair) -> Pair:
    x, y = z
    return apply("expm1", x) * apply("cos", y) - 2 * apply("sin", y / 2) ** 2, exp(z)[1]


def log(z: Pair) -> Pair:
    return apply("log", apply("hypot", *z)), argument(z)


def log1p(z: Pair) -> Pair:
    x, y = z
    far, angle = log((1 + x, y))
    return _where(abs(x) + abs(y) < 0.5, apply("log1p", x * (2 + x) + y * y) / 2, far), angle


def sqrt(z: Pair) -> Pair:
    x, y = z
    left, sign = x < 0, _where(y < 0, -1, 1)
    greater = apply("sqrt", _where(left, -x, x) / 2 + apply("hypot", x, y) / 2)  # abs would have no slope at x = 0
    lesser = y / _where(greater == 0, 1, 2 * greater)
    return _choose(left, (sign * lesser, sign * greater), (greater, lesser))


def sinh(z: Pair) -> Pair:
    x, y = z
    return apply("sinh", x) * apply("cos", y), apply("cosh", x) * apply("sin", y)


def cosh(z: Pair) -> Pair:
    x, y = z
    return apply("cosh", x) * apply("cos", y), apply("sinh", x) * apply("sin", y)


def tanh(z: Pair) -> Pair:
    """(sinh x cosh x + i sin y cos y) / (sinh² x + cos² y), with cosh² x divided out."""
    x, y = z
    t, cosine = apply("tanh", x), apply("cos", y)
    sech_squared = 4 * apply("logistic", 2 * x) * apply("logistic", -2 * x)
    below = t * t + sech_squared * cosine * cosine
    return t / below, sech_squared * apply("sin", y) * cosine / below


def asin(z: Pair) -> Pair:
    x, y = z
    (a, b), (c, d) = sqrt((1 - x, y)), sqrt((1 + x, y))
    return apply("atan2", x, a * c + b * d), apply("asinh", a * d + b * c)


def acos(z: Pair) -> Pair:
    x, y = z
    (a, b), (c, d) = sqrt((1 - x, y)), sqrt((1 + x, y))
    return 2 * apply("atan2", a, c), -apply("asinh", a * d + b * c)


def acosh(z: Pair) -> Pair:
    x, y = z
    (a, b), (c, d) = sqrt((x - 1, y)), sqrt((x + 1, y))
    return apply("asinh", a * c + b * d), 2 * apply("atan2", b, c)


def atanh(z: Pair) -> Pair:
    x, y = z
    sign = _where(x < 0, -1, 1)
    distance = apply("hypot", 1 - sign * x, y)
    re = sign / 4 * apply("log1p", 4 * sign * x / distance / distance)
    return re, (argument((1 + x, y)) + argument((1 - x, y))) / 2


def sign(z: Pair) -> Pair:
    radius = apply("hypot", *z)
    return _choose(radius == 0, (0, 0), (z[0] / radius, z[1] / radius))


def _turned(f: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """f(iz) / i, for an odd f that is real on the real axis."""
    return lambda z: f(z[::-1])[::-1]


#: By the name of the scalar operation.
FUNCTIONS: dict[str, Callable[..., Pair]] = {
    "add": lambda z, w: (_plus(z[0], w[0]), _plus(z[1], w[1])),
    "sub": lambda z, w: (_minus(z[0], w[0]), _minus(z[1], w[1])),
    "neg": lambda z: (_negative(z[0]), _negative(z[1])),
    "mul": multiply,
    "div": divide,
    "pow": power,
    "round": lambda z: (apply("round", z[0]), apply("round", z[1])),
    "log10": lambda z: divide(log(z), (asexpr(math.log(10)), asexpr(0))),
    "sin": _turned(sinh),
    "cos": lambda z: cosh((-z[1], z[0])),
    "tan": _turned(tanh),
    "asinh": _turned(asin),
    "atan": _turned(atanh),
    **{f.__name__: f for f in (exp, expm1, log, log1p, sqrt, sinh, cosh, tanh, asin, acos, acosh, atanh, sign)},
}
