"""The derivative of Cholesky's factor L of A, forward and in reverse.

dL = L·Φ(L⁻¹·dA·L⁻ᵀ), where Φ keeps the lower triangle and halves the diagonal. That takes 4n³ operations. So a large
matrix is halved, and the steps of its blocked factorisation are differentiated, which takes under n³.
All matrices lie by rows, and L has zeros above its diagonal.
"""

from __future__ import annotations

from typing import NamedTuple

from caspar.ir.program.language import Buffer, call, current, when
from caspar.ir.program.matrices import Gemm, Matrix, Trsm
from caspar.ir.scalar.node import F64, Node, const, select
from caspar.linalg.dense import estimate, suits_library
from caspar.linalg.dense.products import each_entry, gemm
from caspar.linalg.dense.triangular import trsm

#: A matrix of so many rows is halved once, twice and three times: on a CPU, and where a call costs a launch. Each time
#: doubles the code.
HALVED, HALVED_FOR_LAUNCH = (100, 200, 800), (1000, 2000, 4000)


class _Plan(NamedTuple):
    """If the library takes the whole matrix, it takes its parts too. Our own kernels take only a whole one."""

    library: bool
    halvings: int

    @staticmethod
    def of(a: Matrix) -> _Plan:
        library, sizes = suits_library(a.rows, a.rows, a.rows), HALVED if current().cheap_calls else HALVED_FOR_LAUNCH
        return _Plan(library, library * sum(estimate(a.rows) >= size for size in sizes))

    def halved(self) -> _Plan:
        return _Plan(self.library, self.halvings - 1)

    def gemm(self, c: Matrix, a: Matrix, b: Matrix, alpha: int = 1, beta: int = 0, lower: bool = False) -> None:
        return call(Gemm(c, a, b, alpha, beta, lower)) if self.library else gemm(c, a, b, alpha, beta, lower)

    def trsm(self, t: Matrix, b: Matrix, lower: bool = True) -> None:
        return call(Trsm(b, t, lower, False)) if self.library else trsm(t, b, lower)


def factor_tangent(factor: Matrix, b: Matrix) -> None:
    """The lower triangle of b holds that of dA. Then b is dL."""
    _tangent(factor, b, _Plan.of(b))


def _tangent(factor: Matrix, b: Matrix, on: _Plan) -> None:
    if not on.halvings:
        work = _scratch(b)
        with each_entry(work) as (i, j):
            work[i, j] = select(j <= i, b[i, j], b[j, i])
        on.trsm(factor, work)
        on.trsm(factor, work.T)
        with each_entry(work) as (i, j):
            work[i, j] = _phi(i, j, work[i, j])
        return on.gemm(b, factor, work)
    (l11, _, l21, l22), (b11, b12, b21, b22) = _quarters(factor), _quarters(b)
    _tangent(l11, b11, on.halved())
    on.gemm(b21, l21, b11.T, -1, 1)
    on.trsm(l11, b21.T)
    on.gemm(b22, b21, l21.T, -1, 1, lower=True)
    on.gemm(b22, l21, b21.T, -1, 1, lower=True)
    _tangent(l22, b22, on.halved())
    with each_entry(b12) as (i, j):
        b12[i, j] = 0.0
    return None


def factor_adjoint(factor: Matrix, b: Matrix) -> None:
    """The lower triangle of b holds a function's slopes by L. Then b holds those by A's lower triangle."""
    _symmetric_adjoint(factor, b, _Plan.of(b))
    with each_entry(b) as (i, j):
        b[i, j] = _phi(i, j, b[i, j])


def _symmetric_adjoint(factor: Matrix, b: Matrix, on: _Plan) -> None:
    """It leaves the slopes plus their transpose."""
    if not on.halvings:
        work = _scratch(b)
        with each_entry(b) as (i, j), when(j > i):
            b[i, j] = 0.0
        on.gemm(work, factor.T, b, lower=True)
        with each_entry(b) as (i, j):
            b[i, j] = select(j <= i, work[i, j], work[j, i])
        on.trsm(factor.T, b, lower=False)
        return on.trsm(factor.T, b.T, lower=False)
    (l11, _, l21, l22), (b11, b12, b21, b22) = _quarters(factor), _quarters(b)
    _symmetric_adjoint(l22, b22, on.halved())
    on.gemm(b21, b22, l21, -1, 1)
    on.trsm(l11.T, b21.T, lower=False)
    on.gemm(b11, b21.T, l21, -1, 1, lower=True)
    _symmetric_adjoint(l11, b11, on.halved())
    with each_entry(b12) as (i, j):
        b12[i, j] = b21[j, i]
    return None


def _phi(i: Node, j: Node, entry: Node) -> Node:
    return select(j < i, entry, select(j.eq(i), entry / 2, 0.0))


def _quarters(a: Matrix) -> list[Matrix]:
    half = a.rows // 2
    spans = [(const(0), half), (half, a.rows - half)]
    return [a.block(top, left, rows, columns) for top, rows in spans for left, columns in spans]


def _scratch(like: Matrix) -> Matrix:
    return Matrix.by_rows(Buffer("work", F64, like.rows * like.rows), like.rows, like.rows)
