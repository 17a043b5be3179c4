"""Determinants, solves and factors of small matrices, over any leading axes.

Elimination is written out entry by entry. Every entry then has constant indices, so the formula has O(n³) operations
even where a user of the result makes one of its axes a loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from operator import add, and_
from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.model.elementwise import log, sqrt, where
from caspar.model.expr import Expr, apply, asexpr, spelled
from caspar.model.shaping import spread, stack

#: The most rows of a matrix. The time to build a formula grows as the cube of this.
MAX_SIZE = 24
#: The most rows for which `det` is a polynomial.
POLYNOMIAL = 4

Rows = list[list[Expr]]


def det(matrix: Any) -> Expr:
    """The determinant. Its slopes are right at singular matrices too, and up to 4 × 4 so are all its derivatives."""
    a = _square(matrix, "det")
    return spelled((_laplace if a.shape[-1] <= POLYNOMIAL else _pivot_product)(_rows(a)), "det", a)


def logdet(matrix: Any) -> Expr:
    """The logarithm of the determinant of a positive definite matrix, without overflow. NaN if a pivot is negative."""
    a = _square(matrix, "logdet")
    rows, logs = _rows(a), []
    while rows:
        logs.append(log(rows[0][0]))
        rows = _complement(rows, rows[0][0])
    return spelled(reduce(add, logs), "logdet", a)


def linsolve(matrix: Any, b: Any) -> Expr:
    """x with `matrix @ x = b`, not finite if the matrix is singular. As in NumPy, b is (n,) or (..., n, k)."""
    a, b = _square(matrix, "linsolve"), asexpr(b)
    n = a.shape[-1]
    if b.shape == (n,):
        return spelled(linsolve(a, b[:, None])[..., 0], "linsolve", a, b)
    if b.ndim < 2 or b.shape[-2] != n:
        raise ModelError(
            f"linsolve with a matrix of shape {a.shape} needs b of shape ({n},) or (..., {n}, k); got {b.shape}. "
            "For one vector to each matrix, pass b[..., None]"
        )
    # A whole row of b is one more entry of each row, so b may have any number of columns.
    rows, upper = [[*(x[..., None] for x in row), b[..., i, :]] for i, row in enumerate(_rows(a))], []
    while rows:
        rows, _ = _pivoted(rows)
        upper.append(rows[0])
        rows = _complement(rows, rows[0][0])
    solution: list[Expr] = []
    for pivot, *others, right in reversed(upper):
        solution.insert(0, _less(right, others, solution) / pivot)
    return spelled(stack(solution, -2), "linsolve", a, b)


def inv(matrix: Any) -> Expr:
    """The inverse, not finite if the matrix is singular. To apply it to a few vectors, `linsolve` is cheaper."""
    a = _square(matrix, "inv")
    identity = stack(np.eye(a.shape[-1]), -1)  # stacked, its columns unroll and its zeros fold
    return spelled(linsolve(a, identity), "inv", a)


def cholesky(matrix: Any) -> Expr:
    """The lower triangular L with L @ L.T = matrix, from its lower triangle. NaN if it is not positive definite."""
    a = _square(matrix, "cholesky")
    lower: Rows = []
    for i, row in enumerate(_rows(a)):
        new: list[Expr] = []
        for entry, (*earlier, diagonal) in zip(row, lower):
            new.append(_less(entry, earlier, new) / diagonal)
        lower.append([*new, sqrt(_less(row[i], new, new))])
    zero = spread(asexpr(0), a.axes[:-2])
    padded = [stack(row + [zero] * (len(lower) - len(row)), -1) for row in lower]
    return spelled(stack(padded, -2), "cholesky", a)


def _square(matrix: Any, name: str) -> Expr:
    a = asexpr(matrix)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or not a.shape[-1]:
        raise ModelError(f"{name} needs square matrices, of shape (..., n, n) with n >= 1; got {a.shape}")
    if a.shape[-1] > MAX_SIZE:
        raise ModelError(f"{name} takes matrices of at most {MAX_SIZE} rows; got shape {a.shape}")
    return a


def _rows(a: Expr) -> Rows:
    n = a.shape[-1]
    return [[a[..., i, j] for j in range(n)] for i in range(n)]


def _less(x: Expr, a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """x - a·b."""
    for p, q in zip(a, b):
        x = x - p * q
    return x


def _laplace(rows: Rows) -> Expr:
    """Expansion in minors: those of the first k rows, by their columns, from those of the first k - 1."""
    n = len(rows)
    minors: dict[tuple[int, ...], Expr] = {(): asexpr(1)}
    for k, row in enumerate(rows):
        for columns in combinations(range(n), k + 1):
            terms = [(-1) ** (k + i) * row[j] * minors[columns[:i] + columns[i + 1 :]] for i, j in enumerate(columns)]
            minors[columns] = reduce(add, terms)
    return minors[tuple(range(n))]


def _pivot_product(rows: Rows) -> Expr:
    """The determinant by elimination."""
    product = asexpr(1)
    while len(rows) > 1:
        # A column of zeros goes last, where nothing divides by it: the slopes by its entries would be lost here.
        empty = reduce(and_, [row[0] == 0 for row in rows])
        rows = [[where(empty, row[-1], row[0]), *row[1:-1], where(empty, -row[0], row[-1])] for row in rows]
        rows, sign = _pivoted(rows)
        pivot = rows[0][0]
        product, rows = product * (sign * pivot), _complement(rows, where(pivot == 0, 1, pivot))
    return product * rows[0][0]


def _pivoted(rows: Rows) -> tuple[Rows, Expr]:
    """The rows with the greatest first entry on top, and the sign of that permutation."""
    top, rest, sign = rows[0], [], asexpr(1)
    for row in rows[1:]:
        swap = abs(row[0]) > abs(top[0])
        rest.append([where(swap, x, y) for x, y in zip(top, row)])
        top, sign = [where(swap, y, x) for x, y in zip(top, row)], where(swap, -sign, sign)
    return [top, *rest], sign


def _complement(rows: Rows, pivot: Expr) -> Rows:
    """What is left after eliminating the first column with the first row."""
    (_, *top), *rest = rows
    factors = [apply("opaque", row[0] / pivot) for row in rest]  # regrouped as a²/p, (a/p)·a could overflow
    return [[x - factor * y for x, y in zip(row[1:], top)] for factor, row in zip(factors, rest)]
