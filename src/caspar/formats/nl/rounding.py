"""AMPL's rounding operators, with the values that the AMPL Solver Library gives them.

It rounds the exact binary value to decimal places, with ties to even: 2.675 is a little less, and so becomes 2.67.
"""

from __future__ import annotations

from caspar.model import elementwise as f
from caspar.model.expr import Expr, apply

#: From here on, every float64 is a whole number.
WHOLE = 2.0**53
MOST_PLACES = 308


def remainder(a: Expr, b: Expr) -> Expr:
    """C's fmod, which is exact and has the sign of a."""
    return f.where(a < 0, -(-a % f.abs(b)), a % f.abs(b))


def towards_zero(x: Expr) -> Expr:
    return f.where(x < 0, f.ceil(x), f.floor(x))


def rounded(x: Expr, places: Expr) -> Expr:
    """Scaling may round onto a tie. A remainder, being exact, then tells on which side of it x lies."""
    size, places = apply("opaque", f.abs(x)), towards_zero(places)
    power = f.round(10 ** f.minimum(f.abs(places), MOST_PLACES))
    scaled = f.where(places < 0, size / power, size * power)
    tie = f.floor(scaled) + 0.5
    left = tie % size  # tie - size·power, plus size if that is negative
    side = f.where(places < 0, f.sign(size % power - power / 2), f.where(left > size / 2, 1, -f.sign(left)))
    whole = f.sign(x) * f.round(f.where(scaled == tie, tie + side / 4, scaled))
    return f.where(scaled < WHOLE, f.where(places < 0, whole * power, whole / power), x)


def truncated(x: Expr, places: Expr) -> Expr:
    """A number that reads as having no more places stays, as 0.29 does, though it is a little less."""
    lowered = rounded(x - f.sign(x) * 0.5 * 10 ** -towards_zero(places), places)
    return f.where(places == 0, towards_zero(x), f.where(rounded(x, places) == x, x, lowered))


def to_precision(x: Expr, digits: Expr) -> Expr:
    """To so many significant digits. None means all."""
    digits = towards_zero(digits)
    places = f.maximum(digits, 1) - 1 - f.floor(f.log10(f.abs(x)))
    return f.where((digits == 0) | (x == 0), x, rounded(x, places))
