"""The dense work on a panel of a front: update it with the pivots before it, and eliminate its own.

Only the lower triangle of a front means anything. What lands above the diagonal is never read into it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Protocol

from caspar.ir.program.language import Buffer, Local, barrier, current, otherwise, serial, when
from caspar.ir.scalar.node import F64, FALSE, Node, Scalar, minimum, select
from caspar.linalg.dense.tiles import accumulate
from caspar.linalg.sparse.fronts import PANEL, band_offset
from caspar.linalg.sparse.tables import Front, Row
from caspar.linalg.sparse.team import is_simd, overlaps, rows_of

#: A register tile spans so many bands; and by a register's lanes so many columns, for 24 sums in 32 or 12 in 16.
TILE_BANDS, TILE_COLUMNS = 3, {8: 8, 4: 2}


class Storage(Protocol):
    """The fronts, the columns of L·D, and 1/D."""

    values: Buffer
    factors: Buffer
    inverses: Buffer


def _reduced(row: list[Node], block: list[list[Node]], inverses: list[Node]) -> list[Node]:
    """A panel's row of L·D, given the rows of the diagonal block above it. The next of those is its own last one."""
    for k, inverse in enumerate(inverses):
        multiplier = row[k] * inverse
        for j in range(k + 1, len(row)):
            row[j] -= multiplier * (block[j] if j < len(block) else row)[k]
    return row


class Panel(ABC):
    def __init__(self, storage: Storage, front: Front, band: Node, lane: Node) -> None:
        self.storage, self.values, self.front, self.band, self.lane = storage, storage.values, front, band, lane
        self.left = PANEL * band
        self.last_pivot = minimum(self.left + PANEL, front.pivots)
        self.columns = [front.column(self.left + j) for j in range(PANEL)]
        #: The offsets of the rows that match those columns.
        self.rows = [band_offset(band) + j for j in range(PANEL)]

    def update(self, start: Node, stop: Node) -> None:
        """Subtract the outer products of some earlier columns, from `start`, which is the first of a panel."""
        front, band, lanes = self.front, self.band, current().lanes
        with when(start < stop):
            if is_simd():
                height, width = TILE_BANDS, TILE_COLUMNS[lanes]
                tiles, parts = (front.bands - band) // height, range(0, PANEL, lanes)
                with serial(0, tiles) as turn, serial(0, PANEL // width) as group:
                    rows = [Row(band + turn * height + b, part + self.lane) for b in range(height) for part in parts]
                    self._update_tile(rows, [group * width + j for j in range(width)], start, stop)
                band += tiles * height
            with rows_of(front, self.lane, band) as i:
                self._update_tile([i], range(PANEL), start, stop)
            barrier()

    def _update_tile(self, rows: list[Row], columns: Sequence[Node | int], start: Node, stop: Node) -> None:
        values, factors, front = self.values, self.storage.factors, self.front
        places = [[front.column(self.left + j) + i.offset for i in rows] for j in columns]
        sums = [[Local(F64, values[at]) for at in column] for column in places]
        with serial(start // PANEL, (stop + PANEL - 1) // PANEL) as panel:
            kept, pivots = front.kept_columns(panel)[0] + PANEL * PANEL * self.band, stop - PANEL * panel

            def left(k: Scalar) -> list[Node]:
                return [values[front.column(PANEL * panel + k) + i.offset] for i in rows]

            def top(k: Scalar) -> list[Node]:
                return [-factors[kept + PANEL * k + j] for j in columns]

            if overlaps():
                for k, entries in enumerate([left(k) for k in range(PANEL)]):
                    for column, x in zip(sums, top(k)):
                        for total, y in zip(column, entries):
                            total.set(total + x * select(k < pivots, y, 0.0))
            else:
                accumulate(sums, 0, minimum(pivots, PANEL), top, left)
        for at, entry in zip(chain(*places), chain(*sums)):
            values[at] = entry

    def eliminate(self) -> None:
        """Each lane factorises the diagonal block, and passes once over its rows; unless a pivot is too small."""
        if not (is_simd() or overlaps()):
            return self._eliminate_one_by_one()
        block, inverses, small = list[list[Node]](), list[Node](), FALSE
        for k, offset in enumerate(self.rows):
            row = _reduced([self.values[column + offset] for column in self.columns[: k + 1]], block, inverses)
            block.append(row)
            inverses.append(select(self._is_pivot(k), 1 / row[k], 0.0))
            small |= self._is_pivot(k) & self._is_small(self.left + k, row[k])
        barrier()  # every lane has read the block that is now overwritten
        with when(small):
            self._eliminate_one_by_one()
        with otherwise():
            for k, inverse in enumerate(inverses):
                self.storage.inverses[self.front.slot + self.left + k] = inverse
            self._keep(inverses, lambda row: _reduced(row, block, inverses))

    def _is_pivot(self, k: int) -> Node:
        return self.left + k < self.front.pivots

    def _eliminate_one_by_one(self) -> None:
        with serial(self.left, self.last_pivot) as k:
            self._eliminate_pivot(k)
        self._keep([self.storage.inverses[self.front.slot + self.left + k] for k in range(PANEL)], list)

    def _eliminate_pivot(self, k: Node) -> None:
        values, front, own = self.values, self.front, self.front.column(k)
        pivot = own + self.rows[0] + k - self.left
        with when(self._is_small(k, values[pivot])):
            self._replace_pivot(k, pivot)
        inverse = 1 / values[pivot]
        self.storage.inverses[front.slot + k] = inverse
        pivot_row = [select(self.left + j > k, values[own + self.rows[j]], 0.0) for j in range(1, PANEL)]
        with rows_of(front, self.lane, self.band) as i:
            multiplier = select(i.number > k, values[own + i.offset] * inverse, 0.0)
            row = [values[column + i.offset] - multiplier * entry for column, entry in zip(self.columns[1:], pivot_row)]
            for column, entry in zip(self.columns[1:], row):
                values[column + i.offset] = entry
        barrier()

    def _keep(self, inverses: list[Node], finished: Callable[[list[Node]], list[Node]]) -> None:
        """Copy out L·D, and leave L in its place."""
        scales = [select(self._is_pivot(k), inverse, 1.0) for k, inverse in enumerate(inverses)]
        with rows_of(self.front, self.lane, self.band) as i:
            row = finished([self.values[column + i.offset] for column in self.columns])
            for column, kept, entry, scale in zip(self.columns, self.front.kept_columns(self.band), row, scales):
                self.storage.factors[kept + i.kept], self.values[column + i.offset] = entry, entry * scale
        barrier()

    @abstractmethod
    def _is_small(self, k: Node, pivot: Node) -> Node:
        """Whether pivot k of the front may have to be replaced."""

    @abstractmethod
    def _replace_pivot(self, k: Node, at: Node) -> None: ...
