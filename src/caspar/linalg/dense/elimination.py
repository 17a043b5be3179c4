"""Dense linear solves by elimination, one column a step and one team a column. Columns are contiguous."""

from __future__ import annotations

import math
from collections.abc import Callable

from caspar.ir.program.language import Buffer, Local, Var, across, lane_sum, loop, parallel, serial, teams, when
from caspar.ir.scalar.node import F64, INT, Node, Scalar, finite, maximum, minimum, select


def _inverse(pivot: Node, negligible: Scalar = 0.0) -> Node:
    return select(pivot > negligible, 1 / pivot, 0.0)


def solve_by_qr(a: Buffer, rows: Node, n: Node, x: Buffer, negligible: float, dependent: Var) -> Var:
    """Minimise ‖A x - b‖, where b is column n of `a`, which is destroyed.

    Modified Gram-Schmidt on [A b] is backward stable for least squares, as Householder's method is. A column is left
    out, and counted, if those before it leave a `negligible` squared norm of it. Returns one over the least
    that they leave of any other.
    """
    upper, k = Buffer("upper", F64, n * (n + 1)), Var(INT)
    inverse_pivot = Var()
    k.set(0)
    inverse_pivot.set(0)
    with loop(lambda: k < n):
        with teams(n + 1, rows * n) as (j, lane), when(j > k):
            pivot, square, product = k * rows, Local(F64), Local(F64)
            with across(lane, 0, rows) as i:
                q = a[pivot + i]
                square.set(square + q * q)
                product.set(product + q * a[j * rows + i])
            norm2 = lane_sum(square)
            multiplier = lane_sum(product) * _inverse(norm2, negligible)
            dependent.add(j.eq(n) & lane.eq(0) & (norm2 <= negligible))
            inverse_pivot.raise_to(_inverse(norm2, negligible))
            upper[j * n + k] = multiplier
            with across(lane, 0, rows) as i:
                a[j * rows + i] -= multiplier * a[pivot + i]
        k.set(k + 1)
    _substitute(upper, n, x)
    return inverse_pivot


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
    """S A⁻¹ S for a diagonal S, by Goodnight's sweeps. `lower(i, j)` loads A's entry for i ≥ j.

    It is NaN unless A is positive definite, and no product of like diagonal entries of A and A⁻¹ is past `most`.
    """
    a, k, inflation = Buffer("swept", F64, n * n), Var(INT), Var()
    with parallel(n * n) as e:
        a[e] = lower(maximum(e // n, e % n), minimum(e // n, e % n))
    k.set(0)
    inflation.set(0)
    with loop(lambda: k < n):
        with parallel(n * n) as e:
            i, j, pivot = maximum(e // n, e % n), minimum(e // n, e % n), a[k * (n + 1)]
            row, column, inverse = a[k * n + j], a[i * n + k], select(pivot > 0, 1 / pivot, math.nan)
            swept = select(i.eq(k) & j.eq(k), -inverse, a[e] * inverse)
            out[e] = select(i.eq(k) | j.eq(k), swept, a[e] - row * column * inverse)
        with parallel(n * n) as e:
            a[e] = out[e]
        k.set(k + 1)
    with parallel(n) as j:
        inflation.raise_to(select(finite(product := -a[j * (n + 1)] * lower(j, j)), product, math.inf))
    with parallel(n * n) as e:
        out[e] = select(inflation < most, -a[e] * scales[e // n] * scales[e % n], math.nan)


def _substitute(upper: Buffer, n: Node, x: Buffer) -> None:
    """Solve U x = c, where U has a unit diagonal and c is its column n."""
    with teams(1, n * n // 2) as (_, lane), serial(0, n) as step:
        k, known = n - 1 - step, Local(F64)
        with across(lane, k + 1, n) as j:
            known.set(known + upper[j * n + k] * x[j])
        x[k] = upper[n * n + k] - lane_sum(known)  # every lane stores it, so every lane can read it
