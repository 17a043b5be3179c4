"""Matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from caspar.ir.program.language import Buffer, call, current, team_count, teams, when
from caspar.ir.program.matrices import Gemm, Matrix
from caspar.ir.scalar.node import Node, Scalar, is_number, minimum, node_of
from caspar.linalg.dense import estimate, suits_library
from caspar.linalg.dense.tiles import tile

#: A tile has so many rows, and so many registers in each. With its operands, that fits 16 registers.
ROWS, REGISTERS = 6, 2


def gemm(c: Matrix, a: Matrix, b: Matrix, alpha: int = 1, beta: int = 0, lower: bool = False) -> None:
    """c = alpha·a·b + beta·c. With `lower`, what lies above the diagonal is undefined. All three have one type."""
    if suits_library(c.rows, c.columns, a.columns):
        call(Gemm(c, a, b, alpha, beta, lower))
    elif is_number(c.column_stride, 1):
        _multiply(c, a, b, alpha, beta, int(lower))
    else:
        _multiply(c.T, b.T, a.T, alpha, beta, -int(lower))


def _multiply(c: Matrix, a: Matrix, b: Matrix, alpha: int, beta: int, side: int) -> None:
    """With a `side`, only the lower (1) or the upper (-1) triangle is needed."""
    lanes, depth = current().lanes, a.columns
    registers = range(REGISTERS if estimate(c.columns) > lanes else 1)
    width = lanes * len(registers)
    panels, bands = (c.columns + width - 1) // width, (c.rows + ROWS - 1) // ROWS
    # b in panels as wide as a tile, and padded with zeros, so that the inner loop reads it in order and needs no mask.
    packed = Buffer("packed", c.buffer.type, panels * depth * width)
    with teams(panels * depth, packed.size) as (row, lane):
        for j in (r * lanes + lane for r in registers):
            packed[row * width + j] = 0.0
            with when((column := row // depth * width + j) < c.columns):
                packed[row * width + j] = b[row % depth, column]
    with teams(panels * bands, c.rows * c.columns * depth // (ROWS * REGISTERS)) as (team, lane):
        top, panel = team // panels * ROWS, team % panels
        left, rows = panel * width, [minimum(top + i, c.rows - 1) for i in range(ROWS)]
        with when(left < top + ROWS if side > 0 else top < left + width if side else True):
            sums = tile(
                c.buffer.type,
                (ROWS, len(registers)),
                0,
                depth,
                lambda k: [a[i, k] for i in rows],
                lambda k: [packed[(panel * depth + k) * width + r * lanes + lane] for r in registers],
            )
            for r in registers:
                with when((j := left + r * lanes + lane) < c.columns):
                    for i, row_sums in enumerate(sums):
                        with when(top + i < c.rows):
                            c[top + i, j] = alpha * row_sums[r] + (beta * c[top + i, j] if beta else 0)


@contextmanager
def each_entry(a: Matrix) -> Iterator[tuple[Node, Node]]:
    """A lane for each entry, in the order in which they lie."""
    lines, length = (a.columns, a.rows) if a.is_by_columns else (a.rows, a.columns)
    with each_pair(lines, length) as (line, k):
        yield (k, line) if a.is_by_columns else (line, k)


@contextmanager
def each_pair(lines: Scalar, length: Scalar) -> Iterator[tuple[Node, Node]]:
    """A lane for each place in each line."""
    across = team_count(length)
    with teams(across * lines, node_of(lines) * length) as (team, lane):
        k = team % across * current().lanes + lane
        with when(k < length):
            yield team // across, k
