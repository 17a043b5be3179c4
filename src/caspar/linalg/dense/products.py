"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from caspar.ir.program.language import Buffer, call, current, team_count, teams, when
from caspar.ir.program.matrices import Gemm, Matrix
from caspar.ir.scalar.integers import unflatten
from caspar.ir.scalar.node import Node, Scalar, const, is_number, minimum, node_of
from caspar.linalg.dense import estimate, suits_library
from caspar.linalg.dense.tiles import tile

#: A tile has so many rows, and so many registers in each. With its operands, that fits 16 registers.
ROWS, REGISTERS = 6, 2
Member = Callable[[Node], tuple[Matrix, Matrix, Matrix]]


def gemm(c: Matrix, a: Matrix, b: Matrix, alpha: int = 1, beta: int = 0, lower: bool = False) -> None:
    """c = alpha·a·b + beta·c. With `lower`, what lies above the diagonal is undefined. All three have one type."""
    if suits_library(c.rows, c.columns, a.columns):
        call(Gemm(c, a, b, alpha, beta, lower))
    else:
        gemm_batch(const(1), lambda _: (c, a, b), alpha, beta, lower)


def gemm_batch(count: Node, member: Member, alpha: int = 1, beta: int = 0, lower: bool = False) -> None:
    """`gemm` by our own kernel, for each of some members. Their matrices differ only in where they start."""
    turned = not is_number(member(const(0))[0].column_stride, 1)  # the lanes run along what is contiguous

    def matrices(k: Node) -> tuple[Matrix, Matrix, Matrix]:
        c, a, b = member(k)
        return (c.T, b.T, a.T) if turned else (c, a, b)

    (c, a, _), lanes = matrices(const(0)), current().lanes
    m, n, depth, type = c.rows, c.columns, a.columns, c.buffer.type
    registers = range(REGISTERS if estimate(n) > lanes else 1)
    width = lanes * len(registers)
    panels, bands = (n + width - 1) // width, (m + ROWS - 1) // ROWS
    # b in panels as wide as a tile, and padded with zeros, so that the inner loop reads it in order and needs no mask.
    packed = Buffer("packed", type, count * panels * depth * width)
    with teams(count * panels * depth, packed.size) as (team, lane):
        which, panel, k = unflatten(team, [count, panels, depth])
        for j in (r * lanes + lane for r in registers):
            packed[team * width + j] = 0.0
            with when(panel * width + j < n):
                packed[team * width + j] = matrices(which)[2][k, panel * width + j]
    with teams(count * bands * panels, count * m * n * depth // (ROWS * REGISTERS)) as (team, lane):
        which, band, panel = unflatten(team, [count, bands, panels])
        (c, a, _), top, left, first = matrices(which), band * ROWS, panel * width, (which * panels + panel) * depth
        rows = [minimum(top + i, m - 1) for i in range(ROWS)]
        with when((top < left + width if turned else left < top + ROWS) if lower else True):
            sums = tile(
                type,
                (ROWS, len(registers)),
                0,
                depth,
                lambda k: [a[i, k] for i in rows],
                lambda k: [packed[(first + k) * width + r * lanes + lane] for r in registers],
            )
            for r in registers:
                with when((j := left + r * lanes + lane) < n):
                    for i, row_sums in enumerate(sums):
                        with when(top + i < m):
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
