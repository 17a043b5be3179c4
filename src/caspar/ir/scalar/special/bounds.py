"""Interval rules of the special functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caspar.ir.scalar.intervals import ANY, EPS, HUGE, INF, Ends, Interval, apply
from caspar.ir.scalar.node import OPS, Node
from caspar.ir.scalar.special.faddeeva import NEAR
from caspar.ir.scalar.walk import nodes

#: The formulas' relative error, with room to spare, and the size below which they may lose digits to underflow.
ERROR, UNDERFLOW = 1e-12, 1e-305
#: Where Γ is least among positive numbers.
GAMMA_MINIMUM = 1.4616321449683623


def _widened(low: Any, high: Any, floor: Any = UNDERFLOW) -> Ends:
    return low - ERROR * np.minimum(abs(low), HUGE) - floor, high + ERROR * np.minimum(abs(high), HUGE) + floor


def _hull(op: str, x: Interval, turns: Sequence[float] = (), floor: Any = UNDERFLOW) -> Ends:
    """Of the values at the ends, and at those of the turning points that lie between them."""
    values = OPS[op].value(np.array(np.broadcast_arrays(x.low, x.high, *(np.clip(t, x.low, x.high) for t in turns))))
    return _widened(np.fmin.reduce(values), np.fmax.reduce(values), floor)


def through(body: Callable[[], tuple[list[Node], Node]], *args: Interval) -> Interval:
    """A formula, operation by operation. That is tight only on narrow intervals."""
    arguments, result = body()
    found = dict(zip(arguments, args, strict=True))
    for x in nodes([result]):
        if x not in found:
            found[x] = apply(x.op, [found[arg] for arg in x.args]) if x.args else Interval.at(x.value)
    low, high, doubt = found[result]
    return Interval(*_widened(low, high), doubt)


def monotone(least: float, most: float, turns: Sequence[float] = ()) -> Callable[[str, Interval], Ends]:
    """The rule for a function with this range, which changes direction only at `turns`."""

    def bound(op: str, x: Interval) -> Ends:
        low, high = _hull(op, x, turns)
        return np.clip(low, least, most), np.clip(high, least, most)

    return bound


def logit(op: str, p: Interval) -> Interval:
    low, high = _hull(op, Interval(np.maximum(p.low, 0), np.minimum(p.high, 1)))
    return Interval(np.where((p.high < 0) | (p.low > 1), np.nan, low), high, (p.low <= 0) | (p.high >= 1))


def wave(op: str, x: Interval) -> Ends:
    """A Bessel function's curvature is at most 1, and its amplitude at most 0.85/√|x|."""
    rounding = EPS * (64 + np.maximum(abs(x.low), abs(x.high)))
    low, high = _hull(op, x, floor=(x.high - x.low) ** 2 / 8 + rounding)
    amplitude = np.minimum(1 + ERROR, 0.85 / np.sqrt(abs(np.clip(0, x.low, x.high))))
    return np.fmax(low, -amplitude), np.fmin(high, amplitude)


def _poles(x: Interval) -> tuple[Any, Any]:
    """Whether it holds a pole of Γ, and whether it holds one other than a lower end of zero."""
    pole = np.ceil(x.low) <= np.minimum(x.high, 0)
    return pole, pole & (x.low < 0)


def digamma(op: str, x: Interval) -> Interval:
    pole, across = _poles(x)
    low, high = _hull(op, x, floor=ERROR)
    return Interval(np.where(pole, -INF, low), np.where(across, INF, high), pole)


def gammaln(op: str, x: Interval) -> Interval:
    """It is convex between poles, so it lies above its tangent."""
    pole, across = _poles(x)
    low, high = _hull("gammaln", x, [GAMMA_MINIMUM], ERROR)
    centre = np.asarray(x.low / 2 + x.high / 2)
    tangent = OPS["gammaln"].value(centre) - abs(OPS["digamma"].value(centre)) * (x.high - x.low) * 0.51
    low = np.where(x.low < 0, np.fmin(low, _widened(tangent, tangent, ERROR)[0]), low)
    return Interval(np.where(across, -INF, low), np.where(pole, INF, high), pole)


def gamma(op: str, x: Interval) -> Interval:
    pole, across = _poles(x)
    least, most = _widened(*np.exp(np.broadcast_arrays(*gammaln(op, x)[:2])))
    negative = (x.low < 0) & (np.floor(x.low) % 2 == 1)
    low, high = np.where(negative, -most, np.maximum(least, 0)), np.where(negative, -least, most)
    return Interval(np.where(across, -INF, low), np.where(across, INF, high), pole)


def times_log(log: str, x: Interval, y: Interval) -> Interval:
    logarithm, zero = apply(log, [y]), x.holds(0)
    low, high, doubt = apply("mul", [x, logarithm])
    return Interval(np.where(zero, np.fmin(low, 0), low), np.where(zero, np.fmax(high, 0), high), doubt)


def wofz(part: int, x: Interval, y: Interval) -> Interval:
    """In the upper half plane, |w| <= 1 and its real part is positive. In the lower, w(z) = 2 exp(-z²) - w(-z)."""
    most = (1 + np.where(y.low < 0, 2 * np.exp(y.low**2), 0)) * (1 + ERROR)
    return Interval(np.where((y.low < 0) | part, -most, 0), most, np.isinf(most))


def core(op: str, x: Interval, y: Interval, exponent: Interval) -> Interval:
    """In the upper half of its square it is w, whose slope is at most 2/√π. Its formula alone would cancel."""
    body = OPS[op].body
    assert body
    inside = (x.low >= -NEAR) & (x.high <= NEAR) & (y.low >= 0) & (y.high <= NEAR)
    low, high, doubt = ANY if np.all(inside) else through(body, x, y, exponent)
    a, b = x.low / 2 + x.high / 2, y.low / 2 + y.high / 2
    centre = OPS[op].value(a, b, (b - a) * (b + a))
    reach = np.where(inside, np.hypot(x.high - x.low, y.high - y.low) / math.sqrt(math.pi) + ERROR, INF)
    most = np.where(y.low >= 0, 1 + ERROR, INF)
    low, high = np.fmax(low, np.fmax(centre - reach, -most)), np.fmin(high, np.fmin(centre + reach, most))
    return Interval(low, high, doubt & ~inside)


def voigt(x: Interval, sigma: Interval, gamma: Interval) -> Interval:
    """It is no higher than the Gaussian or the Lorentzian that it is made of."""
    usual = (sigma.low >= 0) & (gamma.low >= 0)
    peak = (1 + ERROR) / abs(np.maximum(sigma.low * math.sqrt(2 * math.pi), gamma.low * math.pi))
    return Interval(np.where(usual, 0, -INF), np.where(usual, peak, INF), ~usual | np.isinf(peak))
