"""AᵀB for matrices of small dense blocks, all of which lie in one buffer.

Set-up lists the pairs of blocks that meet in each block of the product. So each sum has one owner and a fixed order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from caspar.backends.cpu.native import Indices, Indices32, filled, native
from caspar.errors import ModelError
from caspar.execution.binding import Binding
from caspar.execution.setup import found_size
from caspar.ir.program.language import Buffer, Local, current, parallel, serial, teams, when
from caspar.ir.scalar.node import F64, INT, Node, select
from caspar.linalg.sparse.indices import grouped

#: The buffer of blocks must be this much too long, as a SIMD register loads past the end of a row.
SPARE = 8


class BlockMatrix(NamedTuple):
    """For each block: its row and column among blocks, where it starts in the buffer, and its height.

    A block is stored by rows. One whose height is given as negative is subtracted from the product.
    """

    row: Indices
    column: Indices
    start: Indices
    height: Indices

    @staticmethod
    def joined(parts: list[BlockMatrix]) -> BlockMatrix:
        return BlockMatrix(*(np.concatenate([np.zeros(0, np.int64), *(x[k] for x in parts)]) for k in range(4)))


class BlockProducts:
    """The product's blocks are `rows` × `columns`. A long sum may be cut into *pieces*, for the caller to add up."""

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns
        self.pieces, self._work = found_size(), found_size()
        #: Where each piece's pairs start; and for each pair, where its two blocks start, and their height.
        self._spans, self._pairs = Buffer("spans", INT, given=True), Buffer("pairs", INT, given=True)

    def load(
        self, bound: Binding, a: BlockMatrix, b: BlockMatrix, lower: bool = False, longest: int = 2**31
    ) -> tuple[Indices, Indices]:
        """Returns each piece's row and column among blocks. With `lower`, there are none above the diagonal."""
        inner, height, width = (int(x.max(initial=-1)) + 1 for x in (np.append(a.row, b.row), a.column, b.column))
        (by_column, a_starts), (by_row, b_starts) = grouped(a.column, height), grouped(b.row, inner)
        most = int(np.diff(b_starts)[a.row].sum())  # what is never written takes no memory
        if 3 * most >= 2**31 * (2 if lower else 1):
            raise ModelError(f"A product of block-sparse matrices has about {most:,} pairs of blocks, too many to list")
        pairs, (spans, rows, columns) = np.empty(3 * most, np.int32), np.empty((3, most + 1), np.int32)
        left = a_starts, a.row[by_column], a.start[by_column], a.height[by_column]
        right = b_starts, b.column[by_row], b.start[by_row]
        count = _pair_up(*left, *right, width, lower, longest, pairs, spans, rows, columns)
        bound.set_size(self.pieces, count)
        bound.set_size(self._work, spans[count])
        bound.space.put(self._spans, spans[: count + 1])
        bound.space.put(self._pairs, pairs[: 3 * int(spans[count])])
        return rows[:count].astype(np.int64), columns[:count].astype(np.int64)

    def multiply(self, blocks: Buffer, found: Callable[[Node, Node, list[Node]], None]) -> None:
        """`found` is given a piece, the number of a row within it, and that row."""
        with self._each_row() as (piece, i):
            sums = [Local(F64) for _ in range(self.columns)]
            with serial(self._spans[piece], self._spans[piece + 1]) as pair:
                a, b, height = (self._pairs[3 * pair + k] for k in range(3))
                sign = select(height < 0, -1.0, 1.0)
                with serial(0, abs(height)) as k:
                    x = sign * blocks[a + k * self.rows + i]
                    for j, entry in enumerate(sums):
                        entry.set(entry + x * blocks[b + k * self.columns + j])
            with when(i < self.rows):
                found(piece, i, [entry.node() for entry in sums])

    @contextmanager
    def _each_row(self) -> Iterator[tuple[Node, Node]]:
        """The lanes of a SIMD register take the rows of one piece. A GPU has a thread for each."""
        lanes = current().lanes
        if lanes <= SPARE:
            with teams(self.pieces, self._work) as (piece, lane), serial(0, -(-self.rows // lanes)) as trip:
                yield piece, trip * lanes + lane
        else:
            with parallel(self.pieces * self.rows, self._work) as item:
                yield item // self.rows, item % self.rows


@native
def _pair_up(
    a_starts: Indices, a_row: Indices, a_start: Indices, a_height: Indices,
    b_starts: Indices, b_column: Indices, b_start: Indices, width: int, lower: int, longest: int,
    pairs: Indices32, spans: Indices32, rows: Indices32, columns: Indices32,
) -> int:  # fmt: skip
    """Gustavson's product, from A by columns and B by rows, with a counting sort of each row's pairs."""
    place = filled(width, 0)  # first how many pairs a column has in this row, and then where its next one goes
    met = filled(width, 0)
    pieces, total = 0, 0
    for i in range(len(a_starts) - 1):
        count, last = 0, i if lower else width
        for k in a_row[a_starts[i] : a_starts[i + 1]]:
            for j in b_column[b_starts[k] : b_starts[k + 1]]:
                if j <= last:
                    if place[j] == 0:
                        met[count], count = j, count + 1
                    place[j] += 1
        for j in met[0:count]:
            end, place[j] = total + place[j], total
            while total < end:
                spans[pieces], rows[pieces], columns[pieces] = total, i, j
                pieces, total = pieces + 1, min(total + longest, end)
        for e in range(a_starts[i], a_starts[i + 1]):
            for f in range(b_starts[a_row[e]], b_starts[a_row[e] + 1]):
                j = b_column[f]
                if j <= last:
                    at = 3 * place[j]
                    pairs[at], pairs[at + 1], pairs[at + 2] = a_start[e], b_start[f], a_height[e]
                    place[j] += 1
        for j in met[0:count]:
            place[j] = 0
    spans[pieces] = total
    return pieces
