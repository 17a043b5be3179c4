"""The patterns of products of sparse matrices, with tables by which a program can work out their values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caspar.backends.cpu.native import Indices32, filled32, native
from caspar.errors import ModelError
from caspar.linalg.sparse.indices import changes, grouped, offsets, ranges

#: Tables have 32 bits.
MOST_TERMS = 2**31 - 1


class Terms(NamedTuple):
    """Each new entry is a sum, from its `first` term on: a value at some place, times an earlier entry."""

    first: np.ndarray
    places: np.ndarray
    earlier: np.ndarray


class Chain:
    """A matrix by rows that begins as the identity, and gains rows that are combinations of those before."""

    def __init__(self, size: int, most: int = MOST_TERMS) -> None:
        self.size, self._most = size, most
        #: Where each row starts; and each entry's column, which rises within a row.
        self.starts, self.columns = np.arange(size + 1), np.arange(size)
        self._latest = 0

    def extend(self, count: int, rows: np.ndarray, others: np.ndarray, places: np.ndarray) -> Terms:
        """By `count` rows. Each of the new `rows` takes one of the `others`, times the value at one of the `places`."""
        widths = np.diff(self.starts)[others]
        _check(len(self.columns) + widths.sum(), self._most)
        earlier, taker = ranges(self.starts[others], widths), np.arange(len(rows)).repeat(widths)
        order = grouped(self.columns[earlier], self.size)[0]
        order = order[grouped(rows[taker[order]], count)[0]]
        earlier, taker = earlier[order], taker[order]
        first = np.flatnonzero(changes(rows[taker]) | changes(self.columns[earlier]))
        starts = len(self.columns) + offsets(np.bincount(rows[taker[first]], minlength=count))
        self._latest, self.starts = len(self.starts) - 1, np.append(self.starts, starts[1:])
        self.columns = np.append(self.columns, self.columns[earlier[first]])
        return Terms(np.append(first, len(order)), places[taker], earlier)

    def latest(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and columns of the rows that came last, as a matrix of their own."""
        starts = self.starts[self._latest :]
        return starts - starts[0], self.columns[starts[0] :]


class Gram:
    """AᵀA above its diagonal, by Gustavson's method: row a of it takes, for each entry in column a of A, the products
    with the later entries of that entry's row."""

    def __init__(self, size: int, starts: np.ndarray, columns: np.ndarray, most: int = MOST_TERMS) -> None:
        widths = np.diff(starts)
        _check(pairs := pair_count(starts), most)
        #: A by columns: its entries, and where each column starts among them. Each has its row, and that row's end.
        self.entries, self.first = (x.astype(np.int32) for x in grouped(columns, size))
        self.rows = np.arange(len(widths), dtype=np.int32).repeat(widths)[self.entries]
        self.ends = starts.astype(np.int32)[1:][self.rows]
        #: Where each row of AᵀA starts among its entries, and among the products; and each product's entry.
        self.starts, self.first_product = np.zeros((2, size + 1), np.int32)
        self.targets, found = np.empty(pairs, np.int32), np.empty(min(pairs, size**2 // 2), np.int32)
        tables = self.starts, self.first_product, self.targets, found
        _gustavson(self.first, self.entries, self.ends, columns.astype(np.int32), *tables)
        self.pattern = np.arange(size, dtype=np.int32).repeat(np.diff(self.starts)), found[: self.starts[-1]]


def pair_count(starts: np.ndarray) -> int:
    widths = np.diff(starts)
    return int(widths @ (widths - 1)) // 2


def _check(count: int, most: int) -> None:
    if count > most:
        raise ModelError(f'The rows are too dense for linear_solver="ldlt": JᵀJ takes {count:,} products. Use "pcg"')


@native
def _gustavson(
    first: Indices32, entries: Indices32, ends: Indices32, columns: Indices32, starts: Indices32,
    first_product: Indices32, targets: Indices32, found: Indices32,
) -> None:  # fmt: skip
    latest = filled32(len(first), -1)
    count, product = 0, 0
    for a in range(len(first) - 1):
        for k in range(first[a], first[a + 1]):
            for b in columns[entries[k] + 1 : ends[k]]:
                if latest[b] < starts[a]:
                    latest[b], found[count], count = count, b, count + 1
                targets[product], product = latest[b], product + 1
        starts[a + 1], first_product[a + 1] = count, product
