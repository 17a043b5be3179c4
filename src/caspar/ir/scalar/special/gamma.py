"""The gamma function and its logarithm's derivatives: by recurrence below LARGE, and by Stirling's series above."""

from __future__ import annotations

import math

from caspar.ir.scalar.node import ONE, Node, make, minimum, select, total
from caspar.ir.scalar.special.coefficients import LOG_GAMMA
from caspar.ir.scalar.special.formulas import polynomial, slope

LARGE = 10
#: B₂, B₄, ...
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)


def _reduced(x: Node) -> tuple[Node, Node, Node]:
    """(f, above, below) with Γ(x) = exp(f) · above / below, for 0 <= x < LARGE. f is log Γ of a number near 2."""
    n = make("round", x)
    r, above = x - n, ONE
    for k in range(1, LARGE - 1):
        above *= select(n >= k + 2, x - k, 1.0)
    return r * polynomial(LOG_GAMMA, 2 * r), above, select(n < 1, x * (x + 1), select(n < 2, x, 1.0))


def _stirling(x: Node) -> Node:
    """log Γ(x) - (x - 1/2) log x + x."""
    u = 1 / x
    series = [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(BERNOULLI)]
    return math.log(2 * math.pi) / 2 + u * polynomial(series, u * u)


def _angle(x: Node) -> Node:
    """π x, less a multiple of π. The subtraction is exact."""
    return math.pi * (x - make("round", x))


def gamma(x: Node) -> Node:
    a = minimum(abs(x), 200)
    f, above, below = _reduced(a)
    root = a ** (a / 2 - 0.25)  # its square overflows before Γ does
    large = root * make("exp", -a) * make("exp", _stirling(a)) * root
    right = select(a < LARGE, make("exp", f) * above / below, large)
    n = make("round", x)
    sine = select(make("round", n / 2).eq(n / 2), 1.0, -1.0) * make("sin", _angle(x))
    return select(x < 0, select(x.eq(n), math.nan, math.pi / sine / (a * right)), select(x.eq(0), 1 / x, right))


def gammaln(x: Node) -> Node:
    a = abs(x)
    f, above, below = _reduced(a)
    # One of the two is 1, and the inverse of the other would be rounded near the zero at 1.
    log = make("log", select(a < LARGE, above * below, a))
    right = select(a < LARGE, f + select(a < 2, -log, log), (a - 0.5) * (log - 1) + (_stirling(a) - 0.5))
    left = make("log", math.pi / abs(make("sin", _angle(x))) / a) - right
    return select(x < 0, select(a < 1e-100, right, left), right)


def digamma(x: Node) -> Node:
    a = select(x < 0, 1 - x, x)
    f, above, below = _reduced(a)
    small = slope(f + make("log", above) - make("log", below), a)
    right = select(a < LARGE, small, make("log", a) - 0.5 / a + slope(_stirling(a), a))
    left = right - math.pi * make("cos", _angle(x)) / make("sin", _angle(x))
    return select(x < 0, select(_angle(x).eq(0), math.nan, left), select(x.eq(0), -1 / x, right))


def trigamma(x: Node) -> Node:
    a = select(x < 0, 1 - x, x)
    u = 1 / (a + LARGE)
    right = u + u * u * (0.5 + u * polynomial(BERNOULLI, u * u)) + total((1 / (a + k)) ** 2 for k in range(LARGE))
    return select(x < 0, (math.pi / make("sin", _angle(x))) ** 2 - right, right)
