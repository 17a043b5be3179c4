"""Reading a table at computed indices, and finding them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from caspar.model.axis import broadcast
from caspar.model.elementwise import minimum, where
from caspar.model.expr import Expr, Formula, asexpr
from caspar.model.symbols import Symbol, named

#: Indices along one axis, always in range, with their weights.
Stencil = Sequence[tuple[Expr, Expr]]


def weighted(table: Expr, stencils: Sequence[Stencil]) -> Expr:
    """The sum of entries times weights, with a stencil for each leading axis of the table. Further axes are kept."""
    indices = [stencil[0][0] for stencil in stencils]
    axes, rest = broadcast(*(x.axes for x in indices)), table.axes[len(stencils) :]
    checked = _has_unknowns([table])
    if checked and _has_unknowns(indices):  # no table of indices could follow the point, so every entry takes part
        value = table
        for k, stencil in enumerate(stencils):
            knots = np.arange(table.shape[k])
            weights = sum(where(index[..., None] == knots, weight[..., None], 0) for index, weight in stencil)
            value = (asexpr(weights)[(..., *[None] * (table.ndim - k - 1))] * value).sum(k - table.ndim)
        return value
    checks, corners = ("the grid" if checked else None,) * len(stencils), itertools.product(*stencils)
    terms: list[Expr] = [
        Formula("take", [table, *(index for index, _ in corner)], checks, (*axes, *rest)) for corner in corners
    ]
    return blended(terms, stencils, len(rest))


def blended(terms: list[Expr], stencils: Sequence[Stencil], kept: int) -> Expr:
    """The weighted sum of the entries at all corners, which have so many axes of their own."""
    for stencil in stencils[::-1]:  # one axis at a time, which shares the products
        weights_of = [weight[(..., *[None] * kept)] for _, weight in stencil]
        terms = [_blend(weights_of, terms[k : k + len(stencil)]) for k in range(0, len(terms), len(stencil))]
    return terms[0]


def entry(table: Expr, index: Expr) -> Expr:
    """Of a vector, at an index that is always in range."""
    if _has_unknowns([table]):
        return weighted(table, [[(index, asexpr(1))]])
    return Formula("take", [table, index], (None,), index.axes)


def interval(knots: Expr, x: Expr, table: Expr) -> Expr:
    """The last k up to n - 2 with knots[k] <= x, or else 0. It is for reading `table`."""
    last = len(knots) - 2
    if _has_unknowns([knots]):
        return (knots[1:-1] <= x[..., None]).sum(-1)
    k = where(x == 0, 0, 0)  # in the shape of x
    for bit in reversed(range(last.bit_length())):  # bisection
        trial = minimum(k + 2**bit, last)
        k = where(entry(knots, trial) <= x, trial, k)
    # Where only the table moves, set-up searches once.
    return Formula("buffer", [k], None, k.axes) if _has_unknowns([table]) and not _has_unknowns([x]) else k


def _has_unknowns(roots: list[Expr]) -> bool:
    return any(isinstance(x, Symbol) for x in named(roots))


def _blend(weights: list[Expr], values: list[Expr]) -> Expr:
    return sum((w * x for w, x in zip(weights[1:], values[1:])), weights[0] * values[0])
