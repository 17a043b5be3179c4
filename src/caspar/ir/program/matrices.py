"""Matrices that lie in buffers, and the statements that a back end hands to its BLAS and LAPACK."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from caspar.ir.program.statements import Routine
from caspar.ir.scalar.node import Node, Scalar, const, is_number, node_of

if TYPE_CHECKING:
    from caspar.ir.program.language import Buffer


@dataclass(frozen=True, eq=False)
class Matrix:
    """A view of a buffer. For a `Routine`, its numbers are made of sizes, and one of the strides is 1."""

    buffer: Buffer
    rows: Node
    columns: Node
    row_stride: Node
    column_stride: Node
    start: Node

    @staticmethod
    def by_rows(buffer: Buffer, rows: Scalar, columns: Scalar) -> Matrix:
        return Matrix(buffer, node_of(rows), node_of(columns), node_of(columns), const(1), const(0))

    @staticmethod
    def by_columns(buffer: Buffer, rows: Scalar, columns: Scalar) -> Matrix:
        return Matrix.by_rows(buffer, columns, rows).T

    @property
    def T(self) -> Matrix:
        return Matrix(self.buffer, self.columns, self.rows, self.column_stride, self.row_stride, self.start)

    @property
    def is_by_columns(self) -> bool:
        return is_number(self.row_stride, 1)

    @property
    def numbers(self) -> tuple[Node, ...]:
        return self.start, self.rows, self.columns, self.row_stride, self.column_stride

    def block(self, i: Scalar, j: Scalar, rows: Scalar, columns: Scalar) -> Matrix:
        return replace(self, rows=node_of(rows), columns=node_of(columns), start=self._place(i, j))

    def _place(self, i: Scalar, j: Scalar) -> Node:
        return self.start + self.row_stride * i + self.column_stride * j

    def __getitem__(self, at: tuple[Scalar, Scalar]) -> Node:
        return self.buffer[self._place(*at)]

    def __setitem__(self, at: tuple[Scalar, Scalar], value: Scalar) -> None:
        self.buffer[self._place(*at)] = value


@dataclass(eq=False)
class Gemm(Routine):
    """out = alpha·a·b + beta·out, in float64 or float32. With `lower`, what lies above the diagonal is undefined."""

    out: Matrix
    a: Matrix
    b: Matrix
    alpha: int
    beta: int
    lower: bool


@dataclass(eq=False)
class Trsm(Routine):
    """out = t⁻¹·out, where t is the lower or the upper triangle, perhaps with ones on its diagonal."""

    out: Matrix
    t: Matrix
    lower: bool
    unit: bool


@dataclass(eq=False)
class Potrf(Routine):
    """The lower triangle becomes Cholesky's factor, and the rest undefined. `info` is not 0 if that has failed."""

    out: Matrix
    info: Buffer
    outputs = 2


@dataclass(eq=False)
class Potri(Routine):
    """`out` holds the identity, and becomes the inverse of factor·factorᵀ."""

    out: Matrix
    factor: Matrix


@dataclass(eq=False)
class Getrf(Routine):
    """A square matrix by columns becomes L and U. Step k has swapped row k with row `pivots[k]` - 1."""

    out: Matrix
    pivots: Buffer
    outputs = 2


@dataclass(eq=False)
class Geqrf(Routine):
    """A matrix by columns, with no fewer rows, gets the R of its QR above its diagonal and on it. Q is not kept."""

    out: Matrix
