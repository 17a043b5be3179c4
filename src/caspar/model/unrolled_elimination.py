"""Gaussian elimination written out entry by entry, for small matrices, over any leading axes.

Every entry has constant indices, so the formula has O(n³) operations even where a user of the result makes one of its
axes a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import combinations
from operator import add
from typing import TypeAlias

from caspar.model.elementwise import sqrt, where
from caspar.model.expr import Expr, apply, asexpr
from caspar.model.shaping import spread, stack

Rows: TypeAlias = list[list[Expr]]


def pivots(a: Expr) -> Expr:
    """The pivots of elimination in the given order."""
    rows, found = _rows(a), []
    while rows:
        found.append(rows[0][0])
        rows = _complement(rows, rows[0][0])
    return stack(found, -1)


def signed_pivots(a: Expr) -> tuple[Expr, Expr]:
    """The pivots of partial pivoting, and the sign of its permutation."""
    rows, found, sign = _rows(a), [], asexpr(1)
    while len(rows) > 1:
        rows, swaps = _pivoted(rows)
        found.append(pivot := rows[0][0])
        sign, rows = sign * swaps, _complement(rows, where(pivot == 0, 1, pivot))
    return stack([*found, rows[0][0]], -1), sign


def down_to_two(a: Expr) -> tuple[Expr, Expr, Expr]:
    """The pivots of complete pivoting but the last two, the sign of its permutations, and the 2 × 2 that is left."""
    rows, found, sign = _rows(a), [], asexpr(1)
    while len(rows) > 2:
        columns, across = _pivoted(_transposed(rows), lambda column: reduce(add, map(abs, column)))
        rows, down = _pivoted(_transposed(columns))
        found.append(pivot := rows[0][0])
        sign, rows = sign * across * down, _complement(rows, where(pivot == 0, 1, pivot))
    return stack(found, -1), sign, stack([stack(row, -1) for row in rows], -2)


def solve(a: Expr, b: Expr) -> Expr:
    # A whole row of b is one more entry of each row, so b may have any number of columns.
    rows, upper = [[*(x[..., None] for x in row), b[..., i, :]] for i, row in enumerate(_rows(a))], []
    while rows:
        rows, _ = _pivoted(rows)
        upper.append(rows[0])
        rows = _complement(rows, rows[0][0])
    solution: list[Expr] = []
    for pivot, *others, right in reversed(upper):
        solution.insert(0, _less(right, others, solution) / pivot)
    return stack(solution, -2)


def cholesky(a: Expr) -> Expr:
    lower: Rows = []
    for i, row in enumerate(_rows(a)):
        new: list[Expr] = []
        for entry, (*earlier, diagonal) in zip(row, lower):
            new.append(_less(entry, earlier, new) / diagonal)
        lower.append([*new, sqrt(_less(row[i], new, new))])
    zero = spread(asexpr(0), a.axes[:-2])
    padded = [stack(row + [zero] * (len(lower) - len(row)), -1) for row in lower]
    return stack(padded, -2)


def laplace(a: Expr) -> Expr:
    """The determinant from minors: those of the first k rows, by their columns, from those of the first k - 1."""
    rows, n = _rows(a), a.shape[-1]
    minors: dict[tuple[int, ...], Expr] = {(): asexpr(1)}
    for k, row in enumerate(rows):
        for columns in combinations(range(n), k + 1):
            terms = [(-1) ** (k + i) * row[j] * minors[columns[:i] + columns[i + 1 :]] for i, j in enumerate(columns)]
            minors[columns] = reduce(add, terms)
    return minors[tuple(range(n))]


def _rows(a: Expr) -> Rows:
    n = a.shape[-1]
    return [[a[..., i, j] for j in range(n)] for i in range(n)]


def _less(x: Expr, a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """x - a·b."""
    for p, q in zip(a, b):
        x = x - p * q
    return x


def _transposed(rows: Rows) -> Rows:
    return [list(column) for column in zip(*rows)]


def _pivoted(rows: Rows, size: Callable[[list[Expr]], Expr] = lambda row: abs(row[0])) -> tuple[Rows, Expr]:
    """The rows with the greatest on top, and the sign of that permutation."""
    top, rest, sign = rows[0], [], asexpr(1)
    for row in rows[1:]:
        swap = size(row) > size(top)
        rest.append([where(swap, x, y) for x, y in zip(top, row)])
        top, sign = [where(swap, y, x) for x, y in zip(top, row)], where(swap, -sign, sign)
    return [top, *rest], sign


def _complement(rows: Rows, pivot: Expr) -> Rows:
    """What is left after eliminating the first column with the first row."""
    (_, *top), *rest = rows
    factors = [apply("opaque", row[0] / pivot) for row in rest]  # regrouped as a²/p, (a/p)·a could overflow
    return [[x - factor * y for x, y in zip(row[1:], top)] for factor, row in zip(factors, rest)]
