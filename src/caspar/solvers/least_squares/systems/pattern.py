"""Where the entries of a sparse JᵀJ lie. Set-up finds that from the data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caspar.execution.binding import Binding
from caspar.execution.setup import found_size
from caspar.ir.program.records import Columns
from caspar.ir.scalar.node import INT
from caspar.linalg.sparse.coordinates import EntryGroup, coordinates
from caspar.linalg.sparse.graph import classes, hashes
from caspar.linalg.sparse.setup import Pattern
from caspar.linalg.sparse.tables import Compressed


class NormalPattern:
    """An entry of `gradient` has an unknown for its row, and for its column a number that like unknowns share."""

    def __init__(self, size: int, gradient: Sequence[EntryGroup], products: Sequence[EntryGroup]) -> None:
        self._size, self._gradient, self._products = size, gradient, products
        #: Each unknown's parts of the gradient; and the row, the column and the place of each of `count` products.
        self.parts, self.count = Compressed(), found_size()
        self.products = Columns("products", INT, found_size(), 3, given=True)

    def load(self, bound: Binding) -> Pattern:
        size, parts = self._size, coordinates(self._gradient, bound.data)
        products = coordinates(self._products, bound.data, by_trips=True, diagonal=size)
        bound.set_size(self.count, products.shape[1] - size)
        bound.set_size(self.products.count, products.shape[1])

        def load() -> None:
            self.parts.load(bound, size, *parts)
            bound.space.put(self.products.buffer, products)

        # Unknowns that are in the same rows end with equal sums of hashes.
        sums = np.zeros(size, np.int64)
        np.add.at(sums, parts[0], hashes(0, int(parts[1].max(initial=0)) + 1).take(parts[1]))
        blocks = classes(sums if sums.all() else np.where(sums == 0, hashes(-size - 1, size), sums))
        return Pattern(size, products[0], products[1], np.ones(size), blocks, meanwhile=load)
