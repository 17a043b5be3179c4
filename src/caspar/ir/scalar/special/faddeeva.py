"""Faddeeva's w(z) = exp(-z²) erfc(-iz), the Voigt profile, and their derivatives, as pairs of real formulas.

Within a square, w is a quadrature, and its derivatives follow from w' = 2i/√π - 2zw. Outside, that would cancel. There
w is its asymptotic series, the *wings*, which is differentiated term by term, plus a multiple of exp(-z²).
"""

from __future__ import annotations

import math

from caspar.ir.scalar.node import F64, ZERO, Node, cast, make, maximum, select, total
from caspar.ir.scalar.special.normal import ROOT_HALF

#: Half the square's side, the series' terms, and the quadrature's step and nodes.
NEAR, TERMS, STEP, NODES = 7, 24, 0.5, 14
CORE, WINGS = ("wofz_core_real", "wofz_core_imag"), ("wofz_wings_real", "wofz_wings_imag")
Complex = tuple[Node, Node]


def _times(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _is_near(x: Node, y: Node) -> Node:
    return (abs(x) <= NEAR) & (abs(y) <= NEAR)


def core(part: int, x: Node, y: Node, exponent: Node) -> Node:
    """w within the square, and what the wings leave of it outside. `exponent` is y² - x².

    The trapezoidal or midpoint rule, whichever has its nodes further from x, with the residue of the pole at z (Al Azah
    and Chandler-Wilde, 2021). Its real part is a sum of Lorentzians, so it is accurate by itself, however small.
    """
    near = _is_near(x, y)
    turn = select(near, 2 * math.pi / STEP * x, 0.0)
    cos, sin = make("cos", turn), make("sin", turn)
    midpoint, radius, terms = cos > 0, x * x + y * y, []
    for k in range(NODES):
        nodes = (k + 0.5) * STEP, k * STEP
        t = select(midpoint, *nodes)
        weight = select(midpoint, *(math.exp(-node * node) * STEP / math.pi * (2 if node else 1) for node in nodes))
        distances = ((x - t) ** 2 + y * y) * ((x + t) ** 2 + y * y)
        terms.append(weight * (radius - t * t if part else radius + t * t) / distances)
    quadrature = select(near, (x if part else y) * total(terms[::-1]), 0.0)

    g = make("exp", select(near, 2 * math.pi / STEP * y, 0.0))
    a, b = 1 + g * abs(cos), g * select(midpoint, sin, -sin)
    stokes = select(y < -0.05, 2.0, 1.0)  # on the real axis, the Gaussian is all of the real part
    share = select(near, 2 * a / (a * a + b * b), stokes), select(near, 2 * b / (a * a + b * b), 0.0)
    counts = (y < select(near, math.pi / STEP, 0.05)) & (exponent > -746)
    angle = select(counts, -2 * x * y, 0.0)
    factor = _times(share, (make("cos", angle), make("sin", angle)))[part]
    return quadrature + select(counts, make("gate", make("exp", select(counts, exponent, 0.0)), factor), 0.0)


def wings(order: int, part: int, x: Node, sigma: Node, y: Node) -> Node:
    """A derivative by x of i/π Σ (2k - 1)!! σ²ᵏ / (x + iy)²ᵏ⁺¹."""
    scale = maximum(abs(x), abs(y))
    a, b = x / scale, y / scale
    d = 1 / (a * a + b * b) / scale
    q = a * d, -b * d
    ratio = sigma * q[0], sigma * q[1]
    square, series = _times(ratio, ratio), (ZERO, ZERO)
    for k in reversed(range(TERMS)):
        real, imaginary = _times(series, square)
        series = real + (-1) ** order * math.factorial(2 * k + order) / (2**k * math.factorial(k)) / math.pi, imaginary
    for _ in range(order + 1):
        series = _times(series, q)
    return select(scale.eq(math.inf), 0.0, series[0] if part else -series[1])


def _from_core(order: int, part: int, x: Node, y: Node, exponent: Node) -> Node:
    """A derivative of `core`."""
    before = ZERO, select(_is_near(x, y), -1 / math.sqrt(math.pi), 0.0)
    w = make(CORE[0], x, y, exponent), make(CORE[1], x, y, exponent)
    for n in range(order):
        real, imaginary = _times((x, y), w)
        before, w = w, (-2 * (real + max(n, 1) * before[0]), -2 * (imaginary + max(n, 1) * before[1]))
    return select((abs(x) < math.inf) & (abs(y) < math.inf), w[part], 0.0) if order else w[part]


def wofz(order: int, part: int, x: Node, y: Node) -> Node:
    kind, x, y = max(x.type, y.type), cast(x, F64), cast(y, F64)
    far = math.sqrt(math.pi) * make(WINGS[part] + "'" * order, x, ROOT_HALF, y)
    return cast(_from_core(order, part, x, y, (y - x) * (y + x)) + select(_is_near(x, y), 0.0, far), kind)


def voigt(order: int, part: int, *arguments: Node) -> Node:
    """A derivative by x of w((x + iγ) / (σ √2)) / (σ √(2π))."""
    x, sigma, gamma = (cast(a, F64) for a in arguments)
    u, v = x / sigma * ROOT_HALF, gamma / sigma * ROOT_HALF
    exponent = select(gamma.eq(0), -((x / sigma) ** 2) / 2, (v - u) * (v + u))  # a pure Gaussian is rounded less
    near = _from_core(order, part, u, v, exponent) / math.sqrt(math.pi)
    for _ in range(order + 1):
        near = near * ROOT_HALF / sigma
    far = select(_is_near(u, v), 0.0, make(WINGS[part] + "'" * order, x, sigma, gamma))
    value = select(sigma.eq(0), select(x.eq(0) & gamma.eq(0), math.inf, far), near + far)
    return cast(value, max(a.type for a in arguments))


def voigt_depth(x: Node, sigma: Node, gamma: Node) -> Node:
    return select(gamma.eq(0), (x / sigma) ** 2 / 2, 0.0)


def slopes(names: tuple[str, str], order: int, part: int, _: Node, *arguments: Node) -> list[Node]:
    """By the real and the imaginary part of z: the Cauchy-Riemann equations."""
    real, imaginary = (make(name + "'" * (order + 1), *arguments) for name in names)
    return [imaginary, real] if part else [real, -imaginary]
