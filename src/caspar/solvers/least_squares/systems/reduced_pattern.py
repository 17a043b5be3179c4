"""The step of set-up that finds which blocks meet in the reduced matrix. `reduced_matrix` has the mathematics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caspar.arrays import on_host
from caspar.errors import ModelError
from caspar.execution.binding import Binding
from caspar.execution.data import Data
from caspar.execution.setup import found_size
from caspar.execution.sorting import Gather
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import INT, Node
from caspar.linalg.sparse.block_products import BlockMatrix, BlockProducts
from caspar.linalg.sparse.setup import Pattern

#: A sum of more pairs than this is shared among several threads. The factorisation adds up their pieces.
LONGEST = 512


class StoredJacobian(NamedTuple):
    """A term's rows, in the order of a gather. Each has a record, with a block of J for each of its slots."""

    gather: Gather
    residuals: int
    start: Node
    stride: int
    #: For each slot: its family's count, the index of its block, and where the record has it.
    slots: Sequence[tuple[Node, Node, int]]


class Product:
    """Products of blocks, and where they start in the buffer that takes them."""

    def __init__(self, rows: int, columns: int) -> None:
        self.blocks, self.start = BlockProducts(rows, columns), found_size()
        #: For each piece of the reduced matrix, its first row and column.
        self.corners = Buffer("corners", INT, given=True)


@dataclass(eq=False)
class ReducedPattern:
    """Families are known by their counts."""

    jacobians: Sequence[StoredJacobian]
    eliminated: Node
    #: Z for each kept family, and the reduced matrix for each pair of them.
    couplings: dict[Node, Product]
    parts: dict[tuple[Node, Node], Product]
    #: How many numbers J has; J and Z together; and the reduced matrix, without its damping.
    jacobian_size: Node
    stored: Node
    entries: Node

    def load(self, bound: Binding) -> Pattern:
        jacobian, rows = self._jacobian(bound)
        stacked, stored = {}, bound.data.size(self.jacobian_size)
        for family, coupling in self.couplings.items():
            kept, eliminated = coupling.blocks.load(bound, jacobian[family], jacobian[self.eliminated])
            height, size = coupling.blocks.columns, coupling.blocks.rows * coupling.blocks.columns
            z = BlockMatrix(rows + eliminated, kept, stored + size * np.arange(len(kept)), np.full(len(kept), -height))
            stacked[family] = BlockMatrix.joined([jacobian[family], z])
            bound.set_size(coupling.start, stored)
            stored += size * len(kept)
        if stored >= 2**31:
            raise ModelError(f"The Schur complement needs over {8 * stored:,} bytes, and can address 16 GiB")
        bound.set_size(self.stored, stored)
        return self._pattern(bound, stacked)

    def _jacobian(self, bound: Binding) -> tuple[dict[Node, BlockMatrix], int]:
        """Each family's columns of J, and the number of rows."""
        parts: dict[Node, list[BlockMatrix]] = {family: [] for family in (self.eliminated, *self.couplings)}
        data, rows = Data(bound.data.values), 0
        for term in self.jacobians:
            order = on_host(bound.row_orders[term.gather]).astype(np.int64)
            place, heights = np.arange(len(order)), np.full(len(order), term.residuals)
            starts = data.size(term.start) + term.stride * place
            for family, index, offset in term.slots:
                (blocks,) = data.at_rows([index], term.gather.loops, order)
                parts[family].append(BlockMatrix(rows + place, blocks, starts + offset, heights))
            rows += len(order)
        return {family: BlockMatrix.joined(own) for family, own in parts.items()}, rows

    def _pattern(self, bound: Binding, stacked: dict[Node, BlockMatrix]) -> Pattern:
        """The pieces one after another, each by columns, and then the diagonal."""
        sizes = {family: bound.data.size(family) * x.blocks.rows for family, x in self.couplings.items()}
        first, size = dict(zip(sizes, np.cumsum([0, *sizes.values()]))), sum(sizes.values())
        rows, columns = list[np.ndarray](), list[np.ndarray]()
        for (a, b), part in self.parts.items():
            height, width = part.blocks.rows, part.blocks.columns
            i, j = part.blocks.load(bound, stacked[a], stacked[b], a is b, LONGEST)
            i, j = first[a] + height * i, first[b] + width * j
            bound.space.put(part.corners, np.stack([i, j], axis=1))
            bound.set_size(part.start, sum(map(len, rows)))
            rows.append((i[:, None] + np.tile(np.arange(height), width)).ravel())
            columns.append((j[:, None] + np.arange(width).repeat(height)).ravel())
        bound.set_size(self.entries, sum(map(len, rows)))
        widths = np.repeat([x.blocks.rows for x in self.couplings.values()], [*map(bound.data.size, self.couplings)])
        i, j = (np.concatenate([*x, np.arange(size)]) for x in (rows, columns))
        return Pattern(size, i, j, np.ones(size), np.arange(len(widths)).repeat(widths))
