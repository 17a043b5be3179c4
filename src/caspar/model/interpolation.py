"""Tables as smooth functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from caspar.errors import ModelError, unknown_name
from caspar.model import bsplines
from caspar.model.complex import pairs
from caspar.model.complex.lifting import linear
from caspar.model.elementwise import clip, floor, where
from caspar.model.expr import Constant, Expr, asexpr, is_symbolic, real_array, spelled
from caspar.model.lookup import entry, interval, weighted
from caspar.model.symbols import Named, Symbol

METHODS = ("linear", "cubic")


def interpolate(grid: Any, *coordinates: Any, method: str = "linear") -> Expr:
    """The grid between its entries, at coordinates that count them and broadcast together. Outside, it is constant.

    There is one coordinate for each of its first one to three axes, and further axes are kept. "cubic" is Catmull and
    Rom's spline, whose slope is continuous, and which is exact for quadratics away from the edges.
    """
    table, points = asexpr(grid), [asexpr(x) for x in coordinates]
    if method not in METHODS:
        raise unknown_name("method", method, METHODS)
    if not 1 <= len(points) <= min(table.ndim, 3) or not all(table.shape):
        raise ModelError(
            f"interpolate needs one to three coordinates, each for an axis of known length; got {len(points)} for a "
            f"grid of shape {table.shape}"
        )
    stencils = [_stencil(x, n, method) for x, n in zip(points, table.shape)]
    return spelled(weighted(table, stencils), "interpolate", table, *points)


def spline(knots: Any, values: Any, x: Any, *, degree: int = 3, periodic: bool = False) -> Expr:
    """The spline through `values` at the increasing `knots`, at x. It has degree - 1 continuous derivatives.

    The knots are numbers. `values` has a row for each, and may hold parameters or unknowns. As in SciPy's `CubicSpline`
    and `make_interp_spline`, the ends are not-a-knot, and the outer pieces go on beyond them. With `periodic`, the last
    knot is the first again, so its value is not read and may be left out.
    """
    at, table, x = real_array(knots, "A spline's knots"), pairs.asexpr(values), asexpr(x)
    if at.ndim != 1 or len(at) < 2 or not (np.isfinite(at).all() and (np.diff(at) > 0).all()):
        raise ModelError("A spline needs a vector of at least two finite knots, each greater than the one before")
    if not hasattr(degree, "__index__") or degree < 1:
        raise ModelError(f"A spline's degree must be a whole number from 1; got {degree!r}")
    periodic, n = bool(periodic), len(at)
    if not table.ndim or table.shape[0] not in (n, n - periodic):
        raise ModelError(f"A spline on {n} knots needs a row of values for each; got shape {table.shape}")
    degree = int(degree if periodic else min(degree, n - 1))

    def through(part: Expr) -> Expr:
        if isinstance(part, Constant) and not np.isfinite(part._value).all():
            raise ModelError("A spline's values must be finite. Leave the other knots out")
        part = _one_period(part, n) if periodic else part
        if degree == 1:  # apart, since it has kinks
            closed = part[np.arange(n) % (n - 1)] if periodic else part
            return _polyline(asexpr(at), closed, bsplines.wrapped(x, at[0], at[-1]) if periodic else x, level=False)
        return bsplines.evaluated(at, part, x, degree, periodic)

    value = through(table) if isinstance(table, Expr) else pairs.Complex(*map(through, table.args))
    return pairs.spelled_as(value, "spline", asexpr(knots), table, x)


def _one_period(values: Expr, n: int) -> Expr:
    """Without the value at the last knot. Numbers stay numbers, which need no solve at run time."""
    if len(values) < n:
        return values
    numbers = None if isinstance(values, Symbol) else _numbers(values)  # a start need not be periodic
    if numbers is not None and (abs(numbers[-1] - numbers[0]) > 1e-12 * abs(numbers).max(0)).any():
        raise ModelError(
            "A periodic spline needs equal values at its first and last knots. Add a knot one period after the first"
        )
    return asexpr(values._value[:-1]) if isinstance(values, Constant) else values[:-1]


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Expr:
    """NumPy's. Where an expression for xp comes to decrease, the result is NaN."""
    x, knots, table = asexpr(x), asexpr(xp), pairs.asexpr(fp)
    written = x, knots, table
    if knots.ndim != 1 or knots.shape != table.shape or not knots.shape[0]:
        raise ModelError(f"interp needs xp and fp of one fixed length; got shapes {knots.shape} and {table.shape}")
    if period is not None:
        length = abs(float(real_array(period, "interp's period")))
        if not 0 < length < np.inf:
            raise ModelError(f"interp's period must be finite and not 0; got {period}")
        at = real_array(xp, "With a period, interp's xp") % length
        order = np.argsort(at)[np.arange(-1, len(at) + 1) % len(at)]  # and one more at each end
        knots, table = asexpr(at[order] + length * np.r_[-1, 0 * at, 1]), table[order]
        x, left, right = x % length, None, None
    elif (at := _numbers(knots)) is not None and not (np.diff(at) >= 0).all():
        raise ModelError("interp needs xp in increasing order. Sort xp and fp with numpy.argsort(xp)")
    if len(knots) == 1:
        knots, table = knots[[0, 0]], table[[0, 0]]
    value = linear(lambda part: _polyline(knots, asexpr(part), x, level=True))(table)
    value = value if left is None else where(x < knots[0], left, value)
    value = value if right is None else where(x > knots[-1], right, value)
    if is_symbolic(xp):
        value = value + where((knots[1:] < knots[:-1]).sum() > 0, np.nan, 0)
    return pairs.spelled_as(value, "interp", *written)


def _numbers(e: Expr) -> Any:
    """The numbers that e has now, if it is stored. They are only checked, so the cache need not guard them."""
    return e._value if isinstance(e, Constant | Named) else None


def _polyline(knots: Expr, values: Expr, x: Expr, level: bool) -> Expr:
    """Straight between the knots. Beyond them it is level, or goes straight on."""
    cell = interval(knots, x, values)
    low, high = entry(knots, cell), entry(knots, cell + 1)
    t = (x - low) / (high - low)
    if level:
        t = where(x < low, 0, where((x > high) | ((x == high) & (low == high)), 1, t))
    return weighted(values, [[(cell, 1 - t), (cell + 1, t)]])


def catmull_rom(t: Expr) -> list[Expr]:
    """The weights of the entries -1, 0, 1 and 2, at t between 0 and 1."""
    return [
        ((2 - t) * t - 1) * t / 2,
        ((3 * t - 5) * t * t + 2) / 2,
        ((4 - 3 * t) * t + 1) * t / 2,
        (t - 1) * t * t / 2,
    ]


def _stencil(x: Expr, n: int, method: str) -> list[tuple[Expr, Expr]]:
    """Indices that are always in range, even for NaN, with their weights."""
    inside = clip(x, 0, n - 1)
    cell = floor(where(inside > 0, where(inside < n - 1, inside, max(n - 2, 0)), 0))
    t = inside - cell
    if method == "linear" or n < 3:
        return [(cell, 1 - t), (clip(cell + 1, None, n - 1), t)]
    w = catmull_rom(t)
    # Past an edge, the grid goes on in a straight line.
    first, last = where(cell == 0, w[0], 0), where(cell == n - 2, w[3], 0)
    w = [w[0] - first, w[1] + 2 * first - last, w[2] - first + 2 * last, w[3] - last]
    return [(clip(cell + (k - 1), 0, n - 1), weight) for k, weight in enumerate(w)]
