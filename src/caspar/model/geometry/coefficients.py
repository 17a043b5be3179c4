"""The scalar functions in the groups' exp and log, whose closed forms are 0/0 at the identity.

Each is a function of the squared angle θ², which is smooth where θ is not, and is a Taylor series near zero. A closed
form loses about ε/θ² in its second derivatives, so the series reach far enough, and are long enough, for both sides of
the switch to keep those to about 1e-14.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import factorial

from caspar.model.elementwise import atan2, cos, sin, sqrt, where
from caspar.model.expr import Expr, asexpr

#: The series serve where the squared angle, or log-scale, is below this.
NEAR = 0.25
#: The same for the squared tangent of half the angle: the series of atan converges slowly.
NEAR_TANGENT = 2.0**-8

_TERMS = range(7)
_HALF_SINE = [(-0.25) ** k / (2 * factorial(2 * k + 1)) for k in _TERMS]
_HALF_COSINE = [(-0.25) ** k / factorial(2 * k) for k in _TERMS]
_SINE_REST = [(-1) ** k / factorial(2 * k + 3) for k in _TERMS]
_ARCTANGENT = [(-1) ** k / (2 * k + 1) for k in _TERMS]
_BERNOULLI = (1 / 6, 1 / 30, 1 / 42, 1 / 30, 5 / 66, 691 / 2730, 7 / 6)  # |B₂|, |B₄|, ...
_COTANGENT_REST = [_BERNOULLI[k] / factorial(2 * k + 2) for k in _TERMS]
_EXPONENTIAL_REST = [1 / factorial(k + 1) for k in range(15)]

Quadratic = tuple[Expr, Expr, Expr]  # (a, b, c) stands for the matrix a + bΩ + cΩ², where Ωv = ω × v and Ω³ = -θ²Ω


def _series(x: Expr, coefficients: Sequence[float]) -> Expr:
    value = asexpr(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


def half_angle(theta2: Expr) -> tuple[Expr, Expr]:
    """sin(θ/2)/θ and cos(θ/2)."""
    near, theta = theta2 < NEAR, sqrt(theta2)
    sine = where(near, _series(theta2, _HALF_SINE), sin(theta / 2) / theta)
    return sine, where(near, _series(theta2, _HALF_COSINE), cos(theta / 2))


def angle_ratio(v2: Expr, w: Expr) -> Expr:
    """k such that k·v is the shortest rotation vector of the quaternion (v, w), of any length; v2 is |v|²."""
    length, sign = sqrt(v2), where(w < 0, -1, 1)  # not abs(w), which has no slope at half a turn
    series = _series(v2 / (w * w), _ARCTANGENT) / w
    return 2 * where(v2 < NEAR_TANGENT * (w * w), series, atan2(sign * length, sign * w) / length)


def sine_rest(theta2: Expr, sinc: Expr) -> Expr:
    """(1 - sinc)/θ², given sinc = sin(θ)/θ."""
    return where(theta2 < NEAR, _series(theta2, _SINE_REST), (1 - sinc) / theta2)


def cotangent_rest(theta2: Expr, cotangent: Expr) -> Expr:
    """(1 - cotangent)/θ², given cotangent = (θ/2)·cot(θ/2)."""
    return where(theta2 < NEAR, _series(theta2, _COTANGENT_REST), (1 - cotangent) / theta2)


def spiral(theta2: Expr, sinc: Expr, versine: Expr, sigma: Expr, scale: Expr) -> Quadratic:
    """(exp(M) - 1)/M for M = σ + Ω, given sinc = sin(θ)/θ, versine = (1 - cos θ)/θ² and scale = exp(σ)."""
    a, b, c = asexpr(_EXPONENTIAL_REST[-1]), asexpr(0), asexpr(0)
    for coefficient in reversed(_EXPONENTIAL_REST[:-1]):  # Horner's rule in M
        a, b, c = a * sigma + coefficient, b * sigma + a - c * theta2, c * sigma + b
    radius2 = sigma * sigma + theta2  # M has the eigenvalues σ and σ ± iθ
    a = where(sigma * sigma < NEAR, a, (scale - 1) / sigma)
    b = where(radius2 < NEAR, b, (1 + scale * (sigma * sinc + theta2 * versine - 1)) / radius2)
    c = where(radius2 < NEAR, c, (a + scale * (sigma * versine - sinc)) / radius2)
    return a, b, c


def inverted(theta2: Expr, matrix: Quadratic) -> Quadratic:
    """The inverse of a matrix that acts as a along the axis, and as the complex a - cθ² + ibθ across it."""
    a, b, c = matrix
    real = a - c * theta2
    modulus2 = real * real + b * b * theta2
    return 1 / a, -b / modulus2, (b * b - real * c) / (a * modulus2)
