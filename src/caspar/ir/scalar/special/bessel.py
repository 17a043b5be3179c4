"""Bessel functions of orders 0 and 1. Below LARGE they are polynomials in x, so no derivative divides by it."""

from __future__ import annotations

import math

from caspar.ir.scalar.node import Node, make, maximum, select, sqrt
from caspar.ir.scalar.special.coefficients import I0, I1, J0, J1, P0, P1, Q0, Q1
from caspar.ir.scalar.special.formulas import polynomial

LARGE = 8
I1E_PEAKS = (-1.5451272579, 1.5451272579)


def _with_parity(n: int, x: Node, right: Node) -> Node:
    return select(x < 0, -right, right) if n else right


def j(n: int, x: Node) -> Node:
    a = maximum(abs(x), LARGE)
    u = 1 / a
    t = 128 * (u * u) - 1
    # Those of a - (2n + 1)π/4, by the addition formulas: rounding that difference would cost digits at large x.
    plus, minus = ((make("sin", a) + sign * make("cos", a)) * math.sqrt(0.5) for sign in (1, -1))
    cosine, sine = (minus, -plus) if n else (plus, minus)
    waves = polynomial((P0, P1)[n], t) * cosine - u * polynomial((Q0, Q1)[n], t) * sine
    near = x**n * polynomial((J0, J1)[n], x * x / 32 - 1)
    return select(abs(x) < LARGE, near, _with_parity(n, x, waves * sqrt(u)))


def _series(n: int, x: Node) -> Node:
    return (x / 2) ** n * polynomial([1 / (math.factorial(k) * math.factorial(k + n)) for k in range(24)], x * x / 4)


def _far(n: int, x: Node) -> Node:
    u = 1 / abs(x)
    return _with_parity(n, x, polynomial((I0, I1)[n], 16 * u - 1) * sqrt(u))


def i(n: int, x: Node) -> Node:
    far = make("exp", abs(x)) * select(abs(x) > 1e3, make("sign", x) ** n, _far(n, x))
    return select(abs(x) < LARGE, _series(n, x), far)


def scaled_i(n: int, x: Node) -> Node:
    return select(abs(x) < LARGE, make("exp", -abs(x)) * _series(n, x), _far(n, x))
