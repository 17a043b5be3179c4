"""The derivative of Cholesky's factor L of A, forward and in reverse.

dL = L·Φ(L⁻¹·dA·L⁻ᵀ), where Φ keeps the lower triangle and halves the diagonal. That takes 4n³ operations. So a large
matrix is halved, and the steps of its blocked factorisation are differentiated, which takes under n³.
All matrices lie by rows, and L has zeros above its diagonal.
"""

from __future__ import annotations

from caspar.ir.program.language import Buffer, when
from caspar.ir.program.matrices import Matrix
from caspar.ir.scalar.node import F64, Node, const, select
from caspar.linalg.dense import estimate, suits_library
from caspar.linalg.dense.products import each_entry, gemm
from caspar.linalg.dense.triangular import trsm

#: A matrix is halved at most so often, as each time doubles the code.
HALVINGS = 2


def factor_tangent(factor: Matrix, b: Matrix, halvings: int = HALVINGS) -> None:
    """The lower triangle of b holds that of dA. Then b is dL."""
    if not _is_halved(b, halvings):
        work = _scratch(b)
        with each_entry(work) as (i, j):
            work[i, j] = select(j <= i, b[i, j], b[j, i])
        trsm(factor, work)
        trsm(factor, work.T)
        with each_entry(work) as (i, j):
            work[i, j] = _phi(i, j, work[i, j])
        return gemm(b, factor, work)
    (l11, _, l21, l22), (b11, b12, b21, b22) = _quarters(factor), _quarters(b)
    factor_tangent(l11, b11, halvings - 1)
    gemm(b21, l21, b11.T, -1, 1)
    trsm(l11, b21.T)
    gemm(b22, b21, l21.T, -1, 1, lower=True)
    gemm(b22, l21, b21.T, -1, 1, lower=True)
    factor_tangent(l22, b22, halvings - 1)
    with each_entry(b12) as (i, j):
        b12[i, j] = 0.0
    return None


def factor_adjoint(factor: Matrix, b: Matrix) -> None:
    """The lower triangle of b holds a function's slopes by L. Then b holds those by A's lower triangle."""
    _symmetric_adjoint(factor, b, HALVINGS)
    with each_entry(b) as (i, j):
        b[i, j] = _phi(i, j, b[i, j])


def _symmetric_adjoint(factor: Matrix, b: Matrix, halvings: int) -> None:
    """It leaves the slopes plus their transpose."""
    if not _is_halved(b, halvings):
        work = _scratch(b)
        with each_entry(b) as (i, j), when(j > i):
            b[i, j] = 0.0
        gemm(work, factor.T, b, lower=True)
        with each_entry(b) as (i, j):
            b[i, j] = select(j <= i, work[i, j], work[j, i])
        trsm(factor.T, b, lower=False)
        return trsm(factor.T, b.T, lower=False)
    (l11, _, l21, l22), (b11, b12, b21, b22) = _quarters(factor), _quarters(b)
    _symmetric_adjoint(l22, b22, halvings - 1)
    gemm(b21, b22, l21, -1, 1)
    trsm(l11.T, b21.T, lower=False)
    gemm(b11, b21.T, l21, -1, 1, lower=True)
    _symmetric_adjoint(l11, b11, halvings - 1)
    with each_entry(b12) as (i, j):
        b12[i, j] = b21[j, i]
    return None


def _phi(i: Node, j: Node, entry: Node) -> Node:
    return select(j < i, entry, select(j.eq(i), entry / 2, 0.0))


def _is_halved(a: Matrix, halvings: int) -> bool:
    """Only into parts that the library takes: each call of our own kernels is more code to compile."""
    return halvings > 0 and suits_library(*[estimate(a.rows) // 2] * 3)


def _quarters(a: Matrix) -> list[Matrix]:
    half = a.rows // 2
    spans = [(const(0), half), (half, a.rows - half)]
    return [a.block(top, left, rows, columns) for top, rows in spans for left, columns in spans]


def _scratch(like: Matrix) -> Matrix:
    return Matrix.by_rows(Buffer("work", F64, like.rows * like.rows), like.rows, like.rows)
