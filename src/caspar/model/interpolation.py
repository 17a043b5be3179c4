"""Tables as smooth functions."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from caspar.errors import ModelError, unknown_name
from caspar.model.axis import broadcast
from caspar.model.elementwise import clip, floor, where
from caspar.model.expr import Expr, Formula, asexpr, spelled
from caspar.model.symbols import Symbol, named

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
    axes, rest = broadcast(*(x.axes for x in points)), table.axes[len(points) :]
    stencils = [_stencil(x, n, method) for x, n in zip(points, table.shape)]
    kept, checked = (..., *[None] * len(rest)), _has_unknowns([table])
    if checked and _has_unknowns(points):  # no table of indices could follow the point, so every entry takes part
        value = table
        for k, stencil in enumerate(stencils):
            knots = np.arange(table.shape[k])
            weights = sum(where(index[..., None] == knots, weight[..., None], 0) for index, weight in stencil)
            value = (asexpr(weights)[(..., *[None] * (table.ndim - k - 1))] * value).sum(k - table.ndim)
        return spelled(value, "interpolate", table, *points)
    checks, corners = ("the grid" if checked else None,) * len(points), itertools.product(*stencils)
    terms: list[Expr] = [
        Formula("take", [table, *(index for index, _ in corner)], checks, (*axes, *rest)) for corner in corners
    ]
    for stencil in stencils[::-1]:  # one axis at a time, which shares the products
        weights_of = [weight[kept] for _, weight in stencil]
        terms = [_blend(weights_of, terms[k : k + len(stencil)]) for k in range(0, len(terms), len(stencil))]
    return spelled(terms[0], "interpolate", table, *points)


def _has_unknowns(roots: list[Expr]) -> bool:
    return any(isinstance(x, Symbol) for x in named(roots))


def _blend(weights: list[Expr], values: list[Expr]) -> Expr:
    return sum((w * x for w, x in zip(weights[1:], values[1:])), weights[0] * values[0])


def _stencil(x: Expr, n: int, method: str) -> list[tuple[Expr, Expr]]:
    """Indices that are always in range, even for NaN, with their weights."""
    inside = clip(x, 0, n - 1)
    cell = floor(where(inside > 0, where(inside < n - 1, inside, max(n - 2, 0)), 0))
    t = inside - cell
    if method == "linear" or n < 3:
        return [(cell, 1 - t), (clip(cell + 1, None, n - 1), t)]
    w = [((2 - t) * t - 1) * t / 2, ((3 * t - 5) * t * t + 2) / 2, ((4 - 3 * t) * t + 1) * t / 2, (t - 1) * t * t / 2]
    # Past an edge, the grid goes on in a straight line.
    first, last = where(cell == 0, w[0], 0), where(cell == n - 2, w[3], 0)
    w = [w[0] - first, w[1] + 2 * first - last, w[2] - first + 2 * last, w[3] - last]
    return [(clip(cell + (k - 1), 0, n - 1), weight) for k, weight in enumerate(w)]
