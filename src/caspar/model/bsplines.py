"""An interpolating spline as a sum of B-splines, whose coefficients are linear in the values."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from caspar.model.elementwise import where
from caspar.model.expr import Constant, Expr, asexpr
from caspar.model.lookup import entry, interval, weighted

#: How many knots away a value is first assumed to matter. Its effect on a cubic falls about fourfold with each.
REACH = 32
NEGLIGIBLE = 1e-16


def evaluated(knots: np.ndarray, values: Expr, x: Expr, degree: int, periodic: bool) -> Expr:
    """Periodic values leave out the last knot."""
    if isinstance(values, Constant):
        breaks, numbers = _fitted(knots, values._value, degree, periodic)  # no guard: the result is data again
        coefficients = asexpr(numbers)
    else:
        breaks, matrix = _coefficient_map(knots.tobytes(), degree, periodic)
        columns = values if values.ndim < 3 else values.reshape(len(values), -1)
        coefficients = (matrix @ columns).reshape(-1, *values.shape[1:])
    if periodic:
        x = wrapped(x, knots[0], knots[-1])
    cell, t = interval(asexpr(breaks[degree:-degree]), x, coefficients), asexpr(breaks)
    # Cox and de Boor's recurrence, for the degree + 1 B-splines that do not vanish in the cell.
    near = [entry(t, cell + j) for j in range(1, 2 * degree + 1)]
    basis: list[Any] = [1]
    for order in range(1, degree + 1):
        spans = list(zip(near[degree - order : degree], near[degree:]))
        shares = [b / (high - low) for b, (low, high) in zip(basis, spans)]
        falling = [share * (high - x) for share, (_, high) in zip(shares, spans)]
        rising = [share * (x - low) for share, (low, _) in zip(shares, spans)]
        basis = [falling[0], *(a + b for a, b in zip(rising, falling[1:])), rising[-1]]
    return weighted(coefficients, [[(cell + j, b) for j, b in enumerate(basis)]])


def wrapped(x: Expr, start: Any, end: Any) -> Expr:
    """x, moved into one period."""
    return where((start <= x) & (x < end), x, start + (x - start) % (end - start))


def _fitted(knots: np.ndarray, values: np.ndarray, degree: int, periodic: bool) -> tuple[np.ndarray, np.ndarray]:
    from scipy.interpolate import make_interp_spline  # slow to import

    values = np.concatenate([values, values[:1]]) if periodic else values
    spline = make_interp_spline(knots, values, degree, bc_type="periodic" if periodic else None)
    return spline.t, spline.c


@lru_cache(4)  # a model that is written as a loop asks in each trip
def _coefficient_map(knot_bytes: bytes, degree: int, periodic: bool) -> tuple[np.ndarray, Any]:
    """The breaks, and the matrix from values to coefficients. To rounding it is banded, so it costs O(n)."""
    from scipy.sparse import coo_array

    knots, reach = np.frombuffer(knot_bytes), REACH
    n = len(knots) - periodic
    while blocks := n // (2 * reach + 1):
        # Values at the same place in different blocks are too far apart to mix, so they share a column.
        place = np.concatenate([np.arange(len(block)) for block in np.array_split(np.arange(n), blocks)])
        breaks, mixed = _fitted(knots, np.eye(place.max() + 1)[place], degree, periodic)
        rows = np.arange(len(mixed))[:, None]
        columns = rows - periodic * (degree // 2) + np.arange(-reach, reach + 1)
        band = mixed[rows, place[columns % n]] * (periodic | ((columns >= 0) & (columns < n)))
        matters = abs(band) > NEGLIGIBLE * abs(band).max(1, keepdims=True)
        if not matters[:, [0, 1, -2, -1]].any():
            return breaks, coo_array((band[matters], (matters.nonzero()[0], columns[matters] % n)), (len(mixed), n))
        reach *= 2
    return _fitted(knots, np.eye(n), degree, periodic)
