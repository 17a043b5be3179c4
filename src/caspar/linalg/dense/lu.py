"""Gaussian elimination of a square matrix that lies by columns: P·A = L·U, and solves with it."""

from __future__ import annotations

import math
from collections.abc import Callable

from caspar.ir.program.language import (
    Buffer,
    Local,
    Var,
    across,
    barrier,
    call,
    lanes,
    loop,
    parallel,
    serial,
    teams,
    when,
)
from caspar.ir.program.matrices import Getrf, Matrix
from caspar.ir.scalar.node import BOOL, F64, INT, Node, select
from caspar.linalg.dense import suits_library
from caspar.linalg.dense.products import each_entry
from caspar.linalg.dense.triangular import trsm


def getrf(a: Matrix) -> Buffer:
    """a becomes L and U, by partial pivoting. As in LAPACK, step k has swapped row k with row `result[k]` - 1."""
    n, swaps = a.rows, Buffer("swaps", INT, a.rows)
    if suits_library(n, n, n):
        undefined = Var(BOOL)  # cuSOLVER does not always pass a NaN on
        undefined.set(False)
        with each_entry(a) as (i, j):
            undefined.raise_to(~(entry := a[i, j]).eq(entry))
        call(Getrf(a, swaps))
        with when(undefined), each_entry(a) as (i, j):
            a[i, j] = math.nan
        return swaps
    k = Var(INT)
    k.set(0)
    with loop(lambda: k < n):
        with parallel(1, n):
            row, pivot = Local(INT, k), Local(F64, a[k, k])
            with serial(k + 1, n) as i, when(abs(entry := a[i, k]) > abs(pivot)):
                row.set(i)
                pivot.set(entry)
            swaps[k], a[row, k], a[k, k] = row + 1, a[k, k], pivot
        with lanes(n) as i, when(i > k):
            a[i, k] = a[i, k] / select(a[k, k].eq(0), 1.0, a[k, k])
        with teams(n, n * n // 2) as (j, lane), when(~j.eq(k)):
            other = swaps[k] - 1
            top, displaced = a[other, j], a[k, j]
            barrier()
            with when(lane.eq(0)):
                a[other, j], a[k, j] = displaced, top
            barrier()
            with when(j > k), across(lane, k + 1, n) as i:
                a[i, j] -= a[i, k] * top
        k.set(k + 1)
    return swaps


def getrs(factors: Matrix, swap: Callable[[Node], Node], b: Matrix, transposed: bool) -> None:
    """b = A⁻¹·b, or A⁻ᵀ·b. Step k of the elimination has swapped row k with row `swap(k)`."""
    n = factors.rows

    def permute() -> None:
        with lanes(b.columns, n * b.columns) as j, serial(0, n) as step:
            k = n - 1 - step if transposed else step
            other = swap(k)
            b[k, j], b[other, j] = b[other, j], b[k, j]

    if transposed:
        trsm(factors.T, b)
        trsm(factors.T, b, lower=False, unit=True)
        permute()
    else:
        permute()
        trsm(factors, b, unit=True)
        trsm(factors, b, lower=False)


def has_positive_pivots(a: Matrix) -> Node:
    """Whether elimination in the given order meets no others. It destroys a."""
    n, k = a.rows, Var(INT)
    k.set(0)
    with loop(lambda: (k < n) & (a[k % n, k % n] > 0)):
        with teams(n, n * n // 2) as (j, lane), when(j > k):
            multiplier = a[k, j] / a[k, k]
            with across(lane, k + 1, n) as i:
                a[i, j] -= a[i, k] * multiplier
        k.set(k + 1)
    return k.eq(n)
