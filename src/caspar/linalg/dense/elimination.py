"""Dense linear solves by elimination, one column a step and one team a column. Columns are contiguous."""

from __future__ import annotations

import math
from collections.abc import Callable

from caspar.ir.program.language import (
    Buffer,
    Local,
    Var,
    across,
    call,
    lane_sum,
    lanes,
    loop,
    otherwise,
    parallel,
    serial,
    teams,
    when,
)
from caspar.ir.program.matrices import Geqrf, Matrix
from caspar.ir.scalar.node import F64, INT, Node, Scalar, maximum, minimum, select
from caspar.linalg.dense import estimate, suits_library
from caspar.linalg.dense.cholesky import potrf, potri
from caspar.linalg.dense.products import each_entry
from caspar.linalg.dense.triangular import trsm

#: From so many columns on, blocks pay.
BLOCKED = 32


def _inverse(pivot: Node, negligible: Scalar = 0.0) -> Node:
    return select(pivot > negligible, 1 / pivot, 0.0)


def solve_by_qr(a: Buffer, rows: Node, n: Node, x: Buffer, negligible: float, dependent: Var) -> Var:
    """Minimise ‖A x - b‖, where b is column n of `a`, which is destroyed.

    A column is left out, and counted, if those before it leave a `negligible` squared norm of it. Returns one over the
    least that they leave of any other.
    """
    inverse_pivot = Var()
    inverse_pivot.set(0)
    if estimate(n) < BLOCKED or not suits_library(rows, n, n):
        _gram_schmidt(a, rows, rows, n, x, negligible, dependent, inverse_pivot)
        return inverse_pivot
    call(Geqrf(whole := Matrix.by_columns(a, rows, n + 1)))
    r = whole.block(0, 0, n, n)
    with lanes(n) as j:
        inverse_pivot.raise_to(1 / r[j, j] ** 2)
        x[j] = whole[j, n]
    with when(inverse_pivot * negligible < 1):
        trsm(r, Matrix.by_columns(x, n, 1), lower=False)
    with otherwise():
        inverse_pivot.set(0)
        with each_entry(r) as (i, j), when(i > j):
            r[i, j] = 0.0
        _gram_schmidt(a, rows, n, n, x, negligible, dependent, inverse_pivot)
    return inverse_pivot


def _gram_schmidt(
    a: Buffer, rows: Node, used: Node, n: Node, x: Buffer, negligible: float, dependent: Var, inverse_pivot: Var
) -> None:
    """Modified Gram-Schmidt on [A b] is backward stable for least squares, as Householder's method is."""
    upper, k = Buffer("upper", F64, n * (n + 1)), Var(INT)
    k.set(0)
    with loop(lambda: k < n):
        with teams(n + 1, used * n) as (j, lane), when(j > k):
            pivot, square, product = k * rows, Local(F64), Local(F64)
            with across(lane, 0, used) as i:
                q = a[pivot + i]
                square.set(square + q * q)
                product.set(product + q * a[j * rows + i])
            norm2 = lane_sum(square)
            multiplier = lane_sum(product) * _inverse(norm2, negligible)
            dependent.add(j.eq(n) & lane.eq(0) & (norm2 <= negligible))
            inverse_pivot.raise_to(_inverse(norm2, negligible))
            upper[j * n + k] = multiplier
            with across(lane, 0, used) as i:
                a[j * rows + i] -= multiplier * a[pivot + i]
        k.set(k + 1)
    _substitute(upper, n, x)


def solve_by_cholesky(a: Buffer, n: Node, x: Buffer, floor: Scalar = 0.0) -> None:
    """Solve A x = b. Column j of `a` has n + 1 entries: A[j:, j] in rows j to n - 1, then b[j]. It is destroyed.

    Rounding may not push a pivot below `floor`.
    """
    upper, k, rows = Buffer("upper", F64, n * (n + 1)), Var(INT), n + 1
    k.set(0)
    with loop(lambda: k < n):
        with teams(n + 1, rows * n // 2) as (j, lane), when(j > k):
            pivot = k * rows
            multiplier = a[pivot + j] * _inverse(maximum(a[pivot + k], floor))
            upper[j * n + k] = multiplier
            with when(j < n), across(lane, j, rows) as i:
                a[j * rows + i] -= multiplier * a[pivot + i]
        k.set(k + 1)
    _substitute(upper, n, x)


def invert_definite(lower: Callable[[Node, Node], Node], n: Node, scales: Buffer, most: float, out: Buffer) -> None:
    """S A⁻¹ S for a diagonal S. `lower(i, j)` loads A's entry for i ≥ j.

    It is NaN unless A is positive definite, and no product of like diagonal entries of A and A⁻¹ is past `most`.
    """
    factor, inverse = Matrix.by_columns(Buffer("factor", F64, n * n), n, n), Matrix.by_rows(out, n, n)
    with parallel(n * n) as e:
        factor.buffer[e] = lower(maximum(e // n, e % n), minimum(e // n, e % n))
    failed = potrf(factor)
    potri(factor, inverse)
    with parallel(n) as j:
        failed.raise_to(~(inverse[j, j] * lower(j, j) < most))
    with parallel(n * n) as e:
        out[e] = select(failed, math.nan, out[e] * scales[e // n] * scales[e % n])


def _substitute(upper: Buffer, n: Node, x: Buffer) -> None:
    """Solve U x = c, where U has a unit diagonal and c is its column n."""
    with teams(1, n * n // 2) as (_, lane), serial(0, n) as step:
        k, known = n - 1 - step, Local(F64)
        with across(lane, k + 1, n) as j:
            known.set(known + upper[j * n + k] * x[j])
        x[k] = upper[n * n + k] - lane_sum(known)  # every lane stores it, so every lane can read it
