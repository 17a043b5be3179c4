"""Cholesky's factor of a positive definite matrix, and the inverse from it."""

from __future__ import annotations

from caspar.ir.program.language import Buffer, Var, call, lanes, loop, when
from caspar.ir.program.matrices import Matrix, Potrf, Potri
from caspar.ir.scalar.node import BOOL, F64, INT, Node, finite, minimum, select, sqrt, total
from caspar.linalg.dense import suits_library
from caspar.linalg.dense.products import each_entry
from caspar.linalg.dense.tiles import tile
from caspar.linalg.dense.triangular import trsm

PANEL = 6


def potrf(a: Matrix) -> Var:
    """The lower triangle becomes L, and the rest undefined. Returns whether it has failed, as a is not definite."""
    failed, n = Var(BOOL), a.rows
    if suits_library(n, n, n):
        call(Potrf(a, info := Buffer("info", INT, 1)))
        failed.set(~info[0].eq(0))
    else:
        _by_panels(a)
        failed.set(False)
    with lanes(n) as j:
        failed.raise_to(~((a[j, j] > 0) & finite(a[j, j])))
    return failed


def potri(factor: Matrix, out: Matrix) -> None:
    """out = (L Lᵀ)⁻¹."""
    with each_entry(out) as (i, j):
        out[i, j] = select(i.eq(j), 1.0, 0.0)
    if suits_library(out.rows, out.rows, out.rows):
        call(Potri(out, factor))
    else:
        trsm(factor, out)
        trsm(factor.T, out, lower=False)


def _by_panels(a: Matrix) -> None:
    """Left-looking: a panel of columns takes all of its updates in registers, and is then divided by its corner."""
    n, left, corner = a.rows, Var(INT), Matrix.by_columns(Buffer("corner", F64, PANEL * PANEL), PANEL, PANEL)
    left.set(0)
    with loop(lambda: left < n):
        with lanes(n, n * n // 6) as i:
            first = left.node()
            columns = [minimum(first + j, n - 1) for j in range(PANEL)]  # the last may be repeated
            with when(i >= first):
                sums = tile(F64, (PANEL, 1), 0, first, lambda k: [a[j, k] for j in columns], lambda k: [a[i, k]])
                row = [a[i, j] - taken for j, (taken,) in zip(columns, sums)]
                for column, x in zip(columns, row):
                    a[i, column] = x
                with when(i < first + PANEL):
                    for j, x in enumerate(row):
                        corner[i - first, j] = x
        with lanes(n, n * PANEL) as i:
            first, lower = left.node(), list[list[Node]]()
            for j in range(PANEL):
                lower.append(_divided([corner[j, k] for k in range(j)], lower))
                lower[j].append(sqrt(corner[j, j] - total(x * x for x in lower[j])))
            with when(i >= first):
                row = _divided([a[i, minimum(first + j, n - 1)] for j in range(PANEL)], lower)
                for j, x in enumerate(row):
                    with when(first + j < n):
                        a[i, first + j] = select(i.eq(first + j), lower[j][j], x)
        left.set(left + PANEL)


def _divided(row: list[Node], lower: list[list[Node]]) -> list[Node]:
    """row · lower⁻ᵀ."""
    found: list[Node] = []
    for x, (*before, pivot) in zip(row, lower):
        found.append((x - total(p * q for p, q in zip(found, before))) * (1 / pivot))
    return found
