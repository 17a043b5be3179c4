"""LU with partial pivoting within one lane, so that a team takes several small matrices side by side."""

from __future__ import annotations

from contextlib import nullcontext

from caspar.ir.program.language import Local, serial, when
from caspar.ir.program.matrices import Matrix
from caspar.ir.scalar.node import F64, INT, Node, Scalar, cast, select


def factorise(a: Matrix, swaps: Matrix, sparse: bool = False) -> None:
    """L below the diagonal, U above it, and on it the reciprocal of U's. `swaps` gets the row that each step takes.

    If the matrix may be `sparse`, rows that have nothing to eliminate are skipped.
    """
    n = a.rows
    with serial(0, n) as k:
        greatest, chosen = Local(F64, abs(a[k, k])), Local(F64, k)
        with serial(k + 1, n) as i:
            size = abs(a[i, k])
            chosen.set(select(better := size > greatest, cast(i, F64), chosen))
            greatest.set(select(better, size, greatest))
        swaps[k, 0] = chosen
        _swap(a, k, chosen.node())
        pivot = a[k, k]
        a[k, k] = 1 / pivot
        with serial(k + 1, n) as i:
            a[i, k] = factor = a[i, k] / pivot
            with when(~factor.eq(0)) if sparse else nullcontext(), serial(k + 1, n) as j:
                a[i, j] -= factor * a[k, j]


def solve(a: Matrix, swaps: Matrix, b: Matrix, transposed: bool) -> None:
    """b becomes A⁻¹·b or A⁻ᵀ·b, from what `factorise` left."""
    n, factors = a.rows, a.T if transposed else a

    def substitute(i: Node, start: Scalar, stop: Scalar, unit: bool) -> None:
        with serial(0, b.columns) as j:
            rest = Local(F64, b[i, j])
            with serial(start, stop) as k:
                rest.set(rest - factors[i, k] * b[k, j])
            b[i, j] = rest if unit else rest * a[i, i]

    if not transposed:
        with serial(0, n) as k:
            _swap(b, k, swaps[k, 0])
    with serial(0, n) as i:
        substitute(i, 0, i, unit=not transposed)
    with serial(0, n) as i:
        substitute(n - 1 - i, n - i, n, unit=transposed)
    if transposed:
        with serial(0, n) as k:
            _swap(b, n - 1 - k, swaps[n - 1 - k, 0])


def _swap(a: Matrix, k: Node, chosen: Node) -> None:
    with when(chosen > k), serial(0, a.columns) as j:
        i = cast(chosen, INT)
        a[k, j], a[i, j] = a[i, j], a[k, j]
