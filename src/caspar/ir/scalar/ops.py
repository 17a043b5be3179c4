"""The table of operations: each one's value, C spelling and derivative stand together."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from caspar.ir.scalar.node import BOOL, INT, ONE, OPS, ZERO, Node, Op, dot, is_number, make, select, sqrt, total


def _smooth(name: str, numpy: Callable[..., Any], slope: Callable[[Node, Node], Node], c: str = "") -> None:
    """A function of one argument x with the result y, and its slope(y, x). C's float versions end in `{f}`."""
    OPS[name] = Op(numpy, c or name + "{f}({0})", lambda y, x, dx: slope(y, x) * dx)


def _erf(x: Any) -> Any:
    from scipy.special import erf  # slow to import

    return erf(x)


def _inverse(x: Node) -> Node:
    return make("reciprocal", x)


def _or_zero(x: Node, slope: Node, tangent: Node) -> Node:
    """A tangent that is taken as zero where x is."""
    return select(x.eq(0), 0.0, slope * tangent)


def _power_tangent(y: Node, x: Node, p: Node, dx: Node, dp: Node) -> Node:
    by_base = select(p.eq(0) & x.eq(0), 0.0, p * x ** (p - 1) * dx)  # x⁰ is 1 at zero too
    return by_base + _or_zero(x, y * make("log", x), dp)


def _expand_power(x: Node, p: Node) -> Node:
    if p.op != "const" or not float(p.value).is_integer() or abs(p.value) > 64:
        return x**p
    n = int(abs(p.value))
    power = x if n == 1 else make("square", _expand_power(x, ONE * (n // 2))) * (x if n % 2 else 1)
    return power if p.value > 0 else 1 / power


def _cross(a: list[Node], b: list[Node], i: int) -> Node:
    return a[(i + 1) % 3] * b[(i + 2) % 3] - a[(i + 2) % 3] * b[(i + 1) % 3]


def _rotation_row(i: int, q: list[Node]) -> list[Node]:
    j, k, scale = (i + 1) % 3, (i + 2) % 3, 2 / dot(q, q)
    row = {i: 1 - scale * (q[j] * q[j] + q[k] * q[k]), j: scale * (q[i] * q[j] - q[k] * q[3])}
    return [row.get(column, scale * (q[i] * q[k] + q[j] * q[3])) for column in range(3)]


def _rotate(i: int, *args: Node) -> Node:
    return dot(_rotation_row(i, list(args[:4])), args[4:])


def _rotate_tangent(i: int, _: Node, *args: Node) -> Node:
    """d(R p) = R dp + ω × R p, with ω = 2 vec(dq q*) / |q|². A row then sees three directions of q, not nine of R."""
    q, dq, dp = list(args[:4]), list(args[7:11]), args[11:]
    scale = 2 / dot(q, q)
    spin = [scale * (q[3] * dq[k] - q[k] * dq[3] + _cross(q, dq, k)) for k in range(3)]
    turned = [make(f"rotate{k}", *args[:7]) for k in range(3)]
    return total([dot(_rotation_row(i, q), dp), _cross(spin, turned, i)])


def _gate_tangent(_: Node, slope: Node, weight: Node, dslope: Node, dweight: Node) -> Node:
    return total(make("gate", a, b) for a, b in ((dslope, weight), (slope, dweight)) if not is_number(a * b, 0))


def _gated(slope: Node, weight: Node) -> Node:
    return ZERO if is_number(slope, 0) else _or_zero(weight, slope, weight)


OPS.update(
    add=Op(np.add, "{0} + {1}", lambda y, a, b, da, db: da + db, least=INT, commutes=True),
    sub=Op(np.subtract, "{0} - {1}", lambda y, a, b, da, db: da - db, least=INT),
    neg=Op(np.negative, "-{0}", lambda y, x, dx: -dx, least=INT),
    mul=Op(np.multiply, "{0} * {1}", lambda y, a, b, da, db: b * da + a * db, least=INT, commutes=True),
    div=Op(np.divide, "{0} / {1}", lambda y, a, b, da, db: _inverse(b) * (da - y * db)),
    floordiv=Op(np.floor_divide, "floor_divide_{t}({0}, {1})", least=INT),
    mod=Op(np.mod, "modulo_{t}({0}, {1})", lambda y, a, b, da, db: da - (a // b) * db, least=INT),
    pow=Op(np.power, "pow{f}({0}, {1})", _power_tangent, _expand_power),
    atan2=Op(np.arctan2, "atan2{f}({0}, {1})", lambda y, a, b, da, db: _inverse(a * a + b * b) * (b * da - a * db)),
    hypot=Op(np.hypot, "hypot_{t}({0}, {1})", lambda y, a, b, da, db: _or_zero(y, _inverse(y), a * da + b * db)),
    logaddexp=Op(
        np.logaddexp,
        "log_add_exp_{t}({0}, {1})",
        lambda y, a, b, da, db: make("logistic", a - b) * da + make("logistic", b - a) * db,
    ),
    maximum=Op(
        np.maximum, "{0} >= {1} || {0} != {0} ? {0} : {1}", lambda y, a, b, da, db: select(a >= b, da, db), least=INT
    ),
    minimum=Op(
        np.minimum, "{0} <= {1} || {0} != {0} ? {0} : {1}", lambda y, a, b, da, db: select(a <= b, da, db), least=INT
    ),
    sign=Op(np.sign, "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}"),
    floor=Op(np.floor, "floor{f}({0})"),
    ceil=Op(np.ceil, "ceil{f}({0})"),
    round=Op(np.rint, "rint{f}({0})"),
    select=Op(np.where, "{0} ? {1} : {2}", lambda y, c, a, b, dc, da, db: select(c, da, db), least=BOOL),
    lt=Op(np.less, "{0} < {1}", least=INT, result=BOOL),
    le=Op(np.less_equal, "{0} <= {1}", least=INT, result=BOOL),
    eq=Op(np.equal, "{0} == {1}", least=INT, result=BOOL, commutes=True),
)
OPS["and"] = Op(np.logical_and, "{0} & {1}", least=BOOL, result=BOOL, commutes=True)
OPS["or"] = Op(np.logical_or, "{0} | {1}", least=BOOL, result=BOOL, commutes=True)
OPS["not"] = Op(np.logical_not, "!{0}", least=BOOL, result=BOOL)

for _name, _sign in {
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "left_shift": "<<",
    "right_shift": ">>",
}.items():
    OPS[_name] = Op(getattr(np, _name), f"{{0}} {_sign} {{1}}", least=INT, result=INT)

_smooth("square", np.square, lambda y, x: 2 * x, "{0} * {0}")
_smooth("reciprocal", np.reciprocal, lambda y, x: -(y * y), "reciprocal_{t}({0})")
_smooth("abs", np.abs, lambda y, x: make("sign", x), "fabs{f}({0})")
_smooth("sqrt", np.sqrt, lambda y, x: 0.5 * _inverse(y))
_smooth("exp", np.exp, lambda y, x: y)
_smooth("expm1", np.expm1, lambda y, x: make("exp", x))
_smooth("log", np.log, lambda y, x: _inverse(x))
_smooth("log1p", np.log1p, lambda y, x: _inverse(1 + x))
_smooth("log10", np.log10, lambda y, x: _inverse(x) / math.log(10))
_smooth("logistic", lambda x: 1 / (1 + np.exp(-x)), lambda y, x: y * make("logistic", -x), "1 / (1 + exp{f}(-{0}))")
_smooth("sin", np.sin, lambda y, x: make("cos", x))
_smooth("cos", np.cos, lambda y, x: -make("sin", x))
_smooth("tan", np.tan, lambda y, x: 1 + y * y)
_smooth("asin", np.arcsin, lambda y, x: _inverse(sqrt((1 - x) * (1 + x))))
_smooth("acos", np.arccos, lambda y, x: -_inverse(sqrt((1 - x) * (1 + x))))
_smooth("atan", np.arctan, lambda y, x: _inverse(1 + x * x))
_smooth("sinh", np.sinh, lambda y, x: make("cosh", x))
_smooth("cosh", np.cosh, lambda y, x: make("sinh", x))
_smooth("tanh", np.tanh, lambda y, x: 1 - y * y)
_smooth("asinh", np.arcsinh, lambda y, x: _inverse(make("hypot", x, 1)))
_smooth("acosh", np.arccosh, lambda y, x: _inverse(sqrt((x - 1) * (x + 1))))
_smooth("atanh", np.arctanh, lambda y, x: _inverse((1 - x) * (1 + x)))
_smooth("erf", _erf, lambda y, x: 2 / math.sqrt(math.pi) * make("exp", -(x * x)))

# Operations that exist for their derivatives, or to mark structure.
OPS.update(
    # The square root of a sum of squares: a norm, whose slope at zero is taken as zero.
    root=Op(np.sqrt, "sqrt{f}({0})", lambda y, s, ds: _or_zero(y, 0.5 * _inverse(y), ds)),
    # The value without the derivative, and the derivative without the value.
    freeze=Op(expand=lambda x: x),
    drift=Op(tangent=lambda y, x, dx: dx, expand=lambda x: ZERO),
    # integral(slope, x, curvature): ∫ slope dx from the present x, so zero. `curvature` estimates |d slope / dx|.
    integral=Op(tangent=lambda y, slope, x, curvature, dslope, dx, dcurvature: slope * dx, expand=lambda *args: ZERO),
    # A value that rewrites do not look into.
    opaque=Op(tangent=lambda y, x, dx: dx, expand=lambda x: x),
    # robust(s, ρ(s)): a loss, with the squared norm that it is a function of.
    robust=Op(tangent=lambda y, s, rho, ds, drho: drho, expand=lambda s, rho: rho),
    # graduated(s, a², ρ(s)): a loss that the solver is to come to by way of smoother ones.
    graduated=Op(tangent=lambda y, s, limit, rho, ds, dlimit, drho: drho, expand=lambda s, limit, rho: rho),
    # slope · weight, and zero where the weight is zero even if the slope is not finite.
    gate=Op(tangent=_gate_tangent, expand=_gated),
)
for _i in range(3):  # a component of the point p turned by the quaternion q: (qx, qy, qz, qw, px, py, pz)
    OPS[f"rotate{_i}"] = Op(tangent=partial(_rotate_tangent, _i), expand=partial(_rotate, _i))
