"""Interval arithmetic on arrays, rounded outward: a rule for each operation of the table.

An interval holds every value that its operation takes where it is defined. Both ends are NaN if it is defined nowhere,
and `doubt` says that it may be undefined somewhere. Conditions are intervals of 0 and 1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from caspar.ir.scalar.node import OPS

INF, EPS, TINY, HUGE = np.inf, 2.0**-52, 5e-324, np.finfo(float).max
#: NumPy's functions are within 4 units in the last place.
LIBRARY_ERROR = 8 * EPS
Ends = tuple[Any, Any]


class Interval(NamedTuple):
    low: Any
    high: Any
    doubt: Any = False

    @classmethod
    def at(cls, value: Any) -> Interval:
        value = np.asarray(value, float)
        return cls(value, value, np.isnan(value))

    def holds(self, value: Any) -> Any:
        return (self.low <= value) & (value <= self.high)

    def map(self, function: Callable[[Any], Any]) -> Interval:
        return Interval(*map(function, np.broadcast_arrays(*self)))


ANY = Interval(np.float64(-INF), np.float64(INF))
#: Where a function is defined, and whether the ends belong.
DOMAINS: dict[str, tuple[float, float, bool]] = {
    **dict.fromkeys(("log", "log10"), (0, INF, False)),
    **dict.fromkeys(("sqrt", "root"), (0, INF, True)),
    **dict.fromkeys(("asin", "acos"), (-1, 1, True)),
    **{"log1p": (-1, INF, False), "acosh": (1, INF, True), "atanh": (-1, 1, False)},
}


def apply(op: str, args: Sequence[Interval]) -> Interval:
    """An operation with no rule, such as a user's own, may be anything."""
    with np.errstate(all="ignore"):
        if op in _DECISIONS:
            return _DECISIONS[op](*args)
        rule = RULES.get(op) or getattr(OPS.find(op), "interval", None)
        low, high, *doubts = rule(*args) if rule else (-INF, INF, True)
        empty = reduce(np.logical_or, (np.isnan(x.low) for x in args), np.isnan(low) | np.isnan(high))
        low, high = np.where(empty, np.nan, np.minimum(low, HUGE)), np.where(empty, np.nan, np.maximum(high, -HUGE))
        return Interval(low, high, reduce(np.logical_or, [*doubts, *(x.doubt for x in args)], empty))


def _outward(value: Any, exact: Any) -> Ends:
    return np.where(exact, value, np.nextafter(value, -INF)), np.where(exact, value, np.nextafter(value, INF))


def _short(x: Any) -> Any:
    """Whether a number has 24 bits at most, so that the product of two such is exact."""
    return np.float32(x) == x


def _sum(a: Any, b: Any) -> Ends:
    total = np.nan_to_num(a + b, nan=0.0, posinf=INF, neginf=-INF)
    return _outward(total, (total - a == b) & (total - b == a) & np.isfinite(total))


def _product(a: Any, b: Any) -> Ends:
    zero = (a == 0) | (b == 0)
    return _signed(*_outward(np.where(zero, 0.0, a * b), zero | (_short(a) & _short(b))), np.sign(a) * np.sign(b))


def _quotient(a: Any, b: Any) -> Ends:
    q = np.where((a == 0) | np.isinf(b), 0.0, a / b)
    return _signed(*_outward(q, (a == 0) | (_short(q) & _short(b) & (q * b == a))), np.sign(a) * np.copysign(1, b))


def _signed(low: Any, high: Any, sign: Any) -> Ends:
    return np.where(sign > 0, np.maximum(low, 0), low), np.where(sign < 0, np.minimum(high, 0), high)


def _library(op: str, *args: Any) -> Ends:
    value = OPS[op].value(*args)
    trivial = ((args[0] == 0) | (args[0] == 1)) & ((value == 0) | (value == 1))
    exact = np.isinf(value) | (_short(value) & (value * value == args[0]) if op in ("sqrt", "root") else trivial)
    error = np.where(exact, 0.0, LIBRARY_ERROR * abs(value) + 4 * TINY)
    return value - error, value + error


def _corners(ends: Callable[[Any, Any], Ends], a: Interval, b: Interval) -> Ends:
    lows, highs = zip(*(ends(x, y) for x in a[:2] for y in b[:2]))
    return reduce(np.fmin, lows), reduce(np.fmax, highs)


def _add(a: Interval, b: Interval) -> Ends:
    return _sum(a.low, b.low)[0], _sum(a.high, b.high)[1]


def _neg(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def _abs(x: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(x.low, -x.high), 0), np.maximum(-x.low, x.high))


def _square(x: Interval) -> Ends:
    low, high, _ = _abs(x)
    return _product(low, low)[0], _product(high, high)[1]


def _div(a: Interval, b: Interval) -> Interval:
    across = ((b.low < 0) & (b.high > 0)) | ((b.low == 0) & (b.high == 0))
    low, high = _corners(_quotient, a, Interval(b.low + 0.0, np.where(b.high == 0, -0.0, b.high)))
    return Interval(np.where(across, -INF, low), np.where(across, INF, high), b.holds(0))


def _floordiv(a: Interval, b: Interval) -> Interval:
    low, high, doubt = _div(a, b)
    return Interval(np.floor(low), np.floor(high), doubt)


def _mod(a: Interval, b: Interval) -> Interval:
    turns = _floordiv(a, b)
    low, high = _add(a, _neg(Interval(*_corners(_product, turns, b))))
    return Interval(np.fmax(low, np.minimum(b.low, 0)), np.fmin(high, np.maximum(b.high, 0)), turns.doubt)


def _pow(x: Interval, p: Interval) -> Interval:
    def of_size(low: Any, high: Any, exists: Any) -> Ends:
        low, high = _corners(partial(_library, "pow"), Interval(abs(low), abs(high)), p)
        return np.where(exists, np.maximum(low, 0), np.nan), np.where(exists, high, np.nan)

    whole = (p.low == p.high) & (p.low % 1 == 0)
    right = of_size(np.maximum(x.low, 0), x.high, x.high >= 0)
    least, most = of_size(np.minimum(x.high, 0), x.low, (x.low < 0) & (np.ceil(p.low) <= p.high))
    even, odd = whole & (p.low % 2 == 0), whole & (p.low % 2 == 1)
    low, high = np.fmin(right[0], np.where(even, least, -most)), np.fmax(right[1], np.where(odd, -least, most))
    return Interval(low, high, ((x.low < 0) & ~whole) | (x.holds(0) & (p.low < 0)))


def _monotone(op: str, least: float, most: float, x: Interval) -> Interval:
    first, last, closed = DOMAINS.get(op, (-INF, INF, True))
    outside = (x.low < first) | (x.high > last) if closed else (x.low <= first) | ((x.high >= last) & (last < INF))
    ends = np.where((x.high < first) | (x.low > last), np.nan, np.clip(np.broadcast_arrays(*x[:2]), first, last))
    lows, highs = _library(op, ends)
    return Interval(np.clip(lows.min(0), least, most), np.clip(highs.max(0), least, most), outside)


def _meets(x: Interval, phase: float, period: float) -> Any:
    low, high = (x.low - phase) / period, (x.high - phase) / period
    return np.ceil(low - 4 * EPS * (abs(low) + 1)) <= high + 4 * EPS * (abs(high) + 1)


def _wave(op: str, peak: float, x: Interval) -> Ends:
    low, high, _ = _monotone(op, -1, 1, x)
    return np.where(_meets(x, peak + np.pi, 2 * np.pi), -1, low), np.where(_meets(x, peak, 2 * np.pi), 1, high)


def _tan(x: Interval) -> Interval:
    (low, high, _), pole = _monotone("tan", -INF, INF, x), _meets(x, np.pi / 2, np.pi)
    return Interval(np.where(pole, -INF, low), np.where(pole, INF, high), pole)


def _atan2(y: Interval, x: Interval) -> Ends:
    (low, high), cut = _corners(partial(_library, "atan2"), y, x), y.holds(0) & (x.low <= 0)
    return np.where(cut, -np.nextafter(np.pi, 4), low), np.where(cut, np.nextafter(np.pi, 4), high)


def _rising(op: str, *args: Interval) -> Ends:
    """An operation that is exact, and never falls as an argument rises."""
    return OPS[op].value(*(x.low for x in args)), OPS[op].value(*(x.high for x in args))


def _logaddexp(a: Interval, b: Interval) -> Ends:
    low, high = _rising("logaddexp", a, b)  # its error is that of a term of up to log 2
    return low - LIBRARY_ERROR * (np.minimum(abs(low), HUGE) + 1), high + LIBRARY_ERROR * (
        np.minimum(abs(high), HUGE) + 1
    )


def _hypot(a: Interval, b: Interval) -> Ends:
    low, high = _corners(partial(_library, "hypot"), _abs(a), _abs(b))
    return np.maximum(low, 0), high


RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _neg(b)),
    "neg": _neg,
    "mul": partial(_corners, _product),
    "div": _div,
    "reciprocal": lambda x: _div(Interval.at(1), x),
    "floordiv": _floordiv,
    "mod": _mod,
    "pow": _pow,
    "square": _square,
    "abs": _abs,
    "sin": partial(_wave, "sin", np.pi / 2),
    "cos": partial(_wave, "cos", 0),
    "tan": _tan,
    "cosh": lambda x: _monotone("cosh", 1, INF, _abs(x)),
    "atan2": _atan2,
    "hypot": _hypot,
    "logaddexp": _logaddexp,
}
RULES |= {op: partial(_rising, op) for op in ("maximum", "minimum", "sign", "floor", "ceil", "round")}
for _ops, _range in {
    "log log10 log1p asin atan sinh asinh atanh": (-INF, INF),
    "exp sqrt root acos acosh": (0, INF),
    "expm1": (-1, INF),
    "tanh erf": (-1, 1),
    "logistic": (0, 1),
}.items():
    RULES |= {op: partial(_monotone, op, *_range) for op in _ops.split()}


def _truth(surely: Any, perhaps: Any) -> Interval:
    return Interval(np.asarray(surely, float), np.asarray(perhaps, float))


def _can_be(x: Interval) -> Ends:
    """Whether it can count as false, and as true."""
    return x.holds(0), (x.low != 0) | (x.high != 0) | x.doubt


def _select(condition: Interval, a: Interval, b: Interval) -> Interval:
    false, true = _can_be(condition)
    low, high = (
        pick(np.where(true, a[k], np.nan), np.where(false, b[k], np.nan)) for k, pick in enumerate((np.fmin, np.fmax))
    )
    return Interval(low, high, (true & a.doubt) | (false & b.doubt))


def _sure(a: Interval, b: Interval) -> Any:
    return np.logical_not(a.doubt | b.doubt)


#: These make something of what is undefined: a comparison with it is false, and a branch that is not taken is dropped.
_DECISIONS: dict[str, Callable[..., Interval]] = {
    "select": _select,
    "lt": lambda a, b: _truth((a.high < b.low) & _sure(a, b), a.low < b.high),
    "le": lambda a, b: _truth((a.high <= b.low) & _sure(a, b), a.low <= b.high),
    "eq": lambda a, b: _truth(
        (a.high <= b.low) & (b.high <= a.low) & _sure(a, b), (a.low <= b.high) & (b.low <= a.high)
    ),
    "not": lambda x: _truth(~_can_be(x)[1], _can_be(x)[0]),
    "and": lambda a, b: _truth(~(_can_be(a)[0] | _can_be(b)[0]), _can_be(a)[1] & _can_be(b)[1]),
    "or": lambda a, b: _truth(~(_can_be(a)[0] & _can_be(b)[0]), _can_be(a)[1] | _can_be(b)[1]),
}
