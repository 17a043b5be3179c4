"""Gaussian elimination as loops, over any leading axes: the code does not grow with the matrix."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from caspar.model.axis import Axis, AxisKind, broadcast
from caspar.model.elementwise import sqrt, where
from caspar.model.expr import Expr, Formula, apply, asexpr
from caspar.model.products import diagonal
from caspar.model.reductions import Sum
from caspar.model.shaping import spread

#: `solve_with_signs` takes -1 for a pivot below this. Zero is too common a pivot for the choice to jump there.
TURNING = -0.45


def pivots(a: Expr) -> Expr:
    """The pivots of elimination in the given order."""
    return diagonal(_factors(a))


def signed_pivots(a: Expr) -> tuple[Expr, Expr]:
    """The pivots of partial pivoting, and the sign of its permutation."""
    order = _pivot_rows(a)
    return pivots(_permuted(a, order)), _sign(order)


def down_to_two(a: Expr) -> tuple[Expr, Expr, Expr]:
    """The pivots of complete pivoting but the last two, the sign of its permutations, and the 2 × 2 that is left."""
    a = looped(a)
    across = Formula("pivot_columns", [a], None, a.axes[:-1])
    a = _transposed(_permuted(_transposed(a), across))
    down = _pivot_rows(a)
    factors = _factors(a := _permuted(a, down))
    first = diagonal(factors)[..., :-2]
    lower = apply("opaque", factors[..., -2:, :-2] / where(first == 0, 1, first)[..., None, :])
    return first, _sign(across) * _sign(down), a[..., -2:, -2:] - lower @ factors[..., :-2, -2:]


def _sign(order: Expr) -> Expr:
    k = numbers(order.shape[-1])
    return 1 - 2 * (Sum((k[:, None] < k) & (order[..., None, :] < order[..., None]), (-2, -1)) % 2)


def _transposed(a: Expr) -> Expr:
    return a.transpose([*range(a.ndim - 2), -1, -2])


def solver(a: Expr) -> Callable[[Expr], Expr]:
    """From b to the x with a @ x = b."""
    factors = _factors(_permuted(a, order := _pivot_rows(a)))
    return lambda b: _solved(factors, diagonal(factors), _permuted(b, order))


def solve_in_order(a: Expr, b: Expr) -> Expr:
    """With no pivoting, which is safe if a + aᵀ is positive definite."""
    factors = _factors(a)
    return _solved(factors, diagonal(factors), b)


def solve_with_signs(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """x with (a + diag(s)) @ x = b, and the signs s, each of which is chosen to keep its pivot away from zero."""
    factors = _factors(a, signed=True)
    signs = where(diagonal(factors) < TURNING, -1, 1)
    return _solved(factors, diagonal(factors) + signs, b), signs


def _solved(factors: Expr, pivot: Expr, b: Expr) -> Expr:
    y = _substituted(factors / pivot[..., None, :], b)
    # An upper triangle with both axes reversed is a lower one.
    upper = (factors / pivot[..., None])[..., ::-1, ::-1]
    return _substituted(upper, (y / pivot[..., None])[..., ::-1, :])[..., ::-1, :]


def cholesky(a: Expr) -> Expr:
    a, k = looped(a), numbers(a.shape[-1])
    below = k <= k[:, None]
    factors = _factors(where(below, a, _transposed(a)))
    return where(below, factors / sqrt(diagonal(factors))[..., None, :], 0)


def _factors(a: Expr, signed: bool = False) -> Expr:
    """U on and above the diagonal, and below it L with each column times its pivot."""
    a = looped(a)
    return Formula("eliminate", [a], TURNING if signed else None, a.axes)


def _substituted(lower: Expr, b: Expr) -> Expr:
    """x with L @ x = b, where L has ones on its diagonal and `lower` below it."""
    axes = (*broadcast(lower.axes[:-2], b.axes[:-2]), *b.axes[-2:])
    b = looped(spread(b, axes))
    return Formula("substitute", [b, lower], None, b.axes)


def _pivot_rows(a: Expr) -> Expr:
    """The row that partial pivoting takes at each step."""
    a = looped(a)
    return Formula("pivot_rows", [a], None, a.axes[:-1])


def _permuted(a: Expr, order: Expr) -> Expr:
    """a[order], as a sum: an index that depends on unknowns would need its own table for each derivative."""
    taken = order[..., None] == numbers(a.shape[-2])
    return Sum(where(taken[..., None], looped(a)[..., None, :, :], 0), -2)


def numbers(n: int) -> Expr:
    """0 to n - 1, along a loop."""
    return Formula("view", [asexpr(np.arange(n))], ((0, 0, 1),), (Axis(n, AxisKind.ROWS),))


def looped(a: Expr) -> Expr:
    """a, with loops for its last two axes. Entries that were stacked are stored, or every trip would compute all."""
    stored = Formula("buffer", [a], None, a.axes) if a.op == "concatenate" else a
    axes = (*a.axes[:-2], *(Axis(axis.size, AxisKind.ROWS) for axis in a.axes[-2:]))
    return Formula("view", [stored], tuple((k, 0, 1) for k in range(a.ndim)), axes)
