"""The operations that the preludes lack, as formulas in those that they have.

WGSL has no elementary functions of float64, and those of float32 may be off by 2⁻¹¹ or hold only in part of their
domain. These are good to a few units in the last place, and give NumPy's values at NaN and the infinities.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce

from caspar.ir.scalar.node import BOOL, F64, INT, Node, Scalar, Type, cast, finite, intern, make, node_of, select, sqrt
from caspar.ir.scalar.special.normal import erfc

#: log 2, and the same in two parts, of which the first has so few bits that its multiples are exact.
LOG2, LOG2_HIGH, LOG2_LOW = math.log(2), 0.6931471803691238, 1.9082149292705877e-10
#: Past this, 1 + x² is x²; and past the second, 1 + exp(x) is exp(x).
LARGE, LARGE_EXPONENT = 1e9, 40.0
#: The operations that are no part of the scalar language.
PRIMITIVES = ("isnan", "signbit", "exponent", "scale", "remainder", "quadrant", "past_quadrant")


def _primitive(name: str, type: Type, *args: Scalar) -> Node:
    return intern(name, tuple(map(node_of, args)), type)


_isnan, _signbit = partial(_primitive, "isnan", BOOL), partial(_primitive, "signbit", BOOL)
_exponent, _scale = partial(_primitive, "exponent", INT), partial(_primitive, "scale", F64)
# No rule may rewrite these, as log1p(exp x) would become the logaddexp that is being defined.
_exp, _expm1, _log, _log1p = (partial(_primitive, name, F64) for name in ("exp", "expm1", "log", "log1p"))
_floor = partial(make, "floor")


def _series(x: Node, coefficients: Iterable[float]) -> Node:
    """The lowest power first."""
    *lower, highest = coefficients
    return reduce(lambda total, c: total * x + c, reversed(lower), node_of(highest))


def _signed_as(x: Node, size: Node) -> Node:
    return select(_signbit(x), -size, size)


def _round(x: Node) -> Node:
    """Halves go to the even neighbour."""
    down = _floor(size := abs(x))
    up = (size - down > 0.5) | ((size - down).eq(0.5) & (2 * _floor(0.5 * down) < down))
    return select(x < 0, -(whole := select(up, down + 1, down)), select(x.eq(0), x, whole))


def _fmod(a: Node, b: Node) -> Node:
    defined = finite(a) & (abs(b) > 0)
    size = _primitive("remainder", F64, select(defined, abs(a), 0.0), select(defined, abs(b), 1.0))
    return select(defined, _signed_as(a, size), math.nan)


def _mod(a: Node, b: Node) -> Node:
    rest = _fmod(a, b)
    return select(rest.eq(0), _signed_as(b, abs(rest)), select(_opposed(rest, b), rest + b, rest))


def _floordiv(a: Node, b: Node) -> Node:
    rest = _fmod(a, b)
    return select(b.eq(0), a / b, make("round", (a - rest) / b) - select(_opposed(rest, b), 1.0, 0.0))


def _opposed(a: Node, b: Node) -> Node:
    return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))


def _hypot(a: Node, b: Node) -> Node:
    most = make("maximum", abs(a), abs(b))
    unit = select(most > 1e150, 2.0**-600, select(most < 1e-150, 2.0**600, 1.0))
    length = make("root", (a * unit) ** 2 + (b * unit) ** 2) / unit
    return select(abs(a).eq(math.inf) | abs(b).eq(math.inf), math.inf, length)


def _powers_of_two(x: Node, most: float) -> tuple[Node, Node]:
    """n and f with exp(x) = 2ⁿ(1 + f), for x clipped to ±most."""
    x = select(x < -most, -most, select(x > most, most, x))
    n = _floor(x * (1 / LOG2) + 0.5)
    r = (x - n * LOG2_HIGH) - n * LOG2_LOW
    return cast(n, INT), r + r * r * _series(r, (1 / math.factorial(k) for k in range(2, 14)))


def _exponential(x: Node) -> Node:
    n, f = _powers_of_two(x, 800)
    return _scale(1 + f, n)


def _exponential_minus_one(x: Node) -> Node:
    n, f = _powers_of_two(select(x < -LARGE_EXPONENT, -LARGE_EXPONENT, x), 800)
    return _scale(f + (1 - _scale(1.0, -n)), n)


def _split(x: Node) -> tuple[Node, Node]:
    """n and l with log x = n log 2 + l, for a finite x > 0. l is 2 atanh s, for |s| below 0.18."""
    m = _scale(x, -_exponent(x))
    above = m > math.sqrt(2)
    f = select(above, 0.5 * m, m) - 1
    s = f / (2 + f)
    tail = s * s * _series(s * s, (2 / k for k in range(3, 23, 2)))
    return cast(_exponent(x) + cast(above, INT), F64), f - s * (f - tail)


def _logarithm(x: Node) -> Node:
    n, rest = _split(x)
    outside = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & finite(x), n * LOG2_HIGH + (rest + n * LOG2_LOW), outside)


def _logarithm_of_one_plus(x: Node) -> Node:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    u = 1 + x
    return _log(u) + select((u > 0) & (u < LARGE), (x - _primitive("sub", F64, u, 1.0)) / u, 0.0)


def _power(x: Node, y: Node) -> Node:
    """Whole powers of two are kept out of the exponential, which would magnify their rounding."""
    n, rest = _split(abs(x))
    short = _floor(y * 2.0**20) * 2.0**-20
    whole = _floor(short * n)
    more, f = _powers_of_two((short * n - whole + (y - short) * n) * LOG2 + y * rest, 2000)
    usual = finite(x) & ~x.eq(0) & finite(short) & (abs(y * (n * LOG2 + rest)) < 800)
    limit = select((abs(x) > 1) & (y > 0) | (abs(x) < 1) & (y < 0), math.inf, select(abs(x).eq(1), 1.0, 0.0))
    size = select(usual, _scale(1 + f, cast(whole, INT) + more), limit)
    integer = _floor(y).eq(y)
    signed = select(_signbit(x) & integer & (2 * _floor(0.5 * y) < y), -size, size)
    undefined = _isnan(x) | _isnan(y) | ((x < 0) & finite(x) & ~integer)
    return select(y.eq(0) | x.eq(1), 1.0, select(undefined, math.nan, signed))


def _wave(x: Node, lead: int) -> Node:
    """sin(|x| + lead · π/2)."""
    far = abs(x) > math.pi / 4
    r = select(far, _primitive("past_quadrant", F64, x) * (math.pi / 2 * 2.0**-62), abs(x))
    quadrant = select(far, _primitive("quadrant", INT, x), 0) + lead
    odd = make("bitwise_and", quadrant, 1).eq(1)
    terms = (select(odd, *((-1) ** k / math.factorial(2 * k + j) for j in (0, 1))) for k in range(8, 0, -1))
    first = select(odd, 1.0, r)
    value = first + first * (r * r * reduce(lambda total, c: total * (r * r) + c, terms))
    return select(finite(x), select(make("bitwise_and", quadrant, 2).eq(2), -value, value), math.nan)


def _atan2(y: Node, x: Node) -> Node:
    steep = abs(y) > abs(x)
    low, high = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    slope = select(high.eq(0) & low.eq(0), 0.0, select(low.eq(high), 1.0, low / high))
    turned = slope > math.sqrt(2) - 1
    t = select(turned, (slope - 1) / (slope + 1), slope)
    angle = t + t * (t * t * _series(t * t, ((-1) ** k / (2 * k + 1) for k in range(1, 21))))
    angle = select(turned, math.pi / 4 + angle, angle)
    angle = select(steep, math.pi / 2 - angle, angle)
    return _signed_as(y, select(_signbit(x), math.pi - angle, angle))


def _hyperbolic(x: Node, of_expm1: Callable[[Node], Node]) -> Node:
    """sinh |x| or cosh x, which overflow later than exp |x| does."""
    e = _expm1(select(abs(x) > LARGE_EXPONENT, 0.5 * abs(x), abs(x)))
    return select(abs(x) > LARGE_EXPONENT, (0.5 * (e + 1)) * (e + 1), of_expm1(e))


def _tanh(x: Node) -> Node:
    e = _expm1(-2 * abs(x))
    return _signed_as(x, -e / (e + 2))


def _area(x: Node, excess: Node) -> Node:
    """log(1 + excess), which is log 2x for a large x."""
    return _log1p(select(x > LARGE, x - 1, excess)) + select(x > LARGE, LOG2, 0.0)


def _erf(x: Node) -> Node:
    terms = (2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(18))
    return select(abs(x) < 1, x * _series(x * x, terms), _signed_as(x, 1 - erfc(abs(x))))


def _logaddexp(a: Node, b: Node) -> Node:
    return select(a.eq(b), a + LOG2, make("maximum", a, b) + _log1p(_exp(-abs(a - b))))


#: These are worked out in the type of their operands.
IN_ANY_TYPE: dict[str, Callable[..., Node]] = {
    "square": lambda x: intern("mul", (x, x), x.type),
    "reciprocal": lambda x: 1 / x,
    "root": sqrt,
    **dict.fromkeys(("rsqrt", "rsqrt_of_normal"), lambda x: 1 / sqrt(x)),
    "maximum": lambda a, b: select((a >= b) | _isnan(a), a, b),
    "minimum": lambda a, b: select((a <= b) | _isnan(a), a, b),
    "sign": lambda x: select(x > 0, 1.0, select(x < 0, -1.0, x)),
    "ceil": lambda x: -_floor(-x),
    "round": _round,
}
IN_FLOAT64: dict[str, Callable[..., Node]] = {
    "mod": _mod,
    "floordiv": _floordiv,
    "hypot": _hypot,
    "exp": _exponential,
    "expm1": _exponential_minus_one,
    "logistic": lambda x: 1 / (1 + _exp(-x)),
    "log": _logarithm,
    "log1p": _logarithm_of_one_plus,
    "log10": lambda x: _log(x) * (1 / math.log(10)),
    "logaddexp": _logaddexp,
    "pow": _power,
    "sin": lambda x: _signed_as(x, _wave(x, 0)),
    "cos": lambda x: _wave(x, 1),
    "tan": lambda x: make("sin", x) / make("cos", x),
    "atan2": _atan2,
    "atan": lambda x: make("atan2", x, 1.0),
    "asin": lambda x: make("atan2", x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: make("atan2", sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: _signed_as(x, _hyperbolic(x, lambda e: 0.5 * (e + e / (e + 1)))),
    "cosh": lambda x: _hyperbolic(x, lambda e: 1 + e * e / (2 * (e + 1))),
    "tanh": _tanh,
    "asinh": lambda x: _signed_as(x, _area(abs(x), abs(x) + x * x / (1 + sqrt(1 + x * x)))),
    "acosh": lambda x: select(x < 1, math.nan, _area(x, (x - 1) + sqrt((x - 1) * (x + 1)))),
    "atanh": lambda x: select(abs(x) > 1, math.nan, _signed_as(x, 0.5 * _log1p(2 * abs(x) / (1 - abs(x))))),
    "erf": _erf,
}
