"""The host's part: the tables of a forest of fronts, for up to so many elements and vertices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from caspar.linalg.sparse.incremental import fields
from caspar.linalg.sparse.incremental.fields import ForestTables
from caspar.linalg.sparse.incremental.update import update

#: All is ordered afresh once the factorisation costs so many times as much as when it last was, and more than this.
GROWTH, NEGLIGIBLE = 1.5, 1_000_000


class ElementShape(NamedTuple):
    """Of an element: its rows, and the columns of each of its slots.

    Its numbers are [J r] by rows; then like rows with Jᵀr and with the diagonal of JᵀJ; then one for each residual.
    """

    height: int
    dofs: tuple[int, ...]

    @property
    def width(self) -> int:
        return sum(self.dofs) + 1

    @property
    def numbers(self) -> int:
        """In whole groups of four."""
        return -(-((self.height + 2) * self.width + self.height) // 4) * 4


class Forest:
    def __init__(
        self,
        families: Sequence[tuple[int, int]],
        terms: Sequence[tuple[ElementShape, int]],
        room: tuple[int, int],
        zeros: Callable[[int], np.ndarray],
    ) -> None:
        """For each family the columns of a vertex, and for each term the shape of an element, with how many there may
        be. Both are numbered in that order. There is `room` for so many fronts, and integers in their lists."""
        vertices = np.zeros((sum(dof * count for dof, count in families), fields.VERTEX), np.int32)
        vertices[:, fields.DOF] = np.concatenate([np.tile([dof] + [0] * (dof - 1), n) for dof, n in families])
        vertices[:, fields.HEAD], vertices[:, fields.CHANGED] = -1, 1
        elements, slots, places = _elements(terms)
        sizes = elements.size, slots.size, vertices.size, fields.RECORD * room[0], room[1], places, room[0]
        self.tables = ForestTables(*map(zeros, sizes))
        for table, records in zip(self.tables, (elements, slots, vertices)):
            table[:] = records.ravel()
        self.fronts, self.vertices = (
            self.tables.fronts.reshape(-1, fields.RECORD),
            self.tables.vertices.reshape(vertices.shape),
        )
        #: The range of each term's elements.
        self.spans = list(pairwise(accumulate((count for _, count in terms), initial=0)))
        #: The vertex in each slot, or -1.
        self.held = np.full(len(slots), -1, np.int32)
        self.counters = np.zeros(fields.FREE + 2 * fields.CLASSES, np.int64)
        self.counters[fields.UPDATES] = 1
        self._pending, self._ordered_cost = np.zeros(len(elements) + room[0], np.int32), 0

    def update(self, wanted: np.ndarray) -> bool:
        """Give each slot the vertex that is wanted. Returns False, and is then of no use, if there is no room."""
        (changed,) = (wanted != self.held).nonzero()
        cost = self.counters[fields.COST]
        afresh = cost > NEGLIGIBLE and cost > GROWTH * self._ordered_cost
        if len(changed) and update(changed, wanted, self.held, afresh, self.counters, self._pending, *self.tables):
            return False
        if len(changed) and (afresh or not cost):
            self._ordered_cost = self.counters[fields.COST]
        return True

    @property
    def is_fresh(self) -> bool:
        """Whether it has been updated once at most."""
        return self.counters[fields.UPDATES] <= 2

    def sparsity(self) -> dict[str, int]:
        """As `Binding.factorised`. The entries are those of the elements' lower triangles."""
        fronts = self.fronts[self.tables.sequence[: self.counters[fields.LIVE]]].astype(np.int64)
        pivots, rows = fronts[:, fields.PIVOTS], fronts[:, fields.ROWS]
        elements = self.tables.elements.reshape(-1, fields.ELEMENT)
        widths = elements[elements[:, fields.HOME] > 0, fields.WIDTH].astype(np.int64)
        counts = pivots, widths * (widths - 1) // 2, pivots * rows - pivots * (pivots - 1) // 2
        return {name: int(x.sum()) for name, x in zip(("rows", "entries", "factor_entries"), counts)}

    def path(self, columns: np.ndarray) -> list[int]:
        """The fronts from those that have some columns as pivots up to their roots, each after its children."""
        found, parents = dict[int, int](), self.fronts[:, fields.PARENT].data
        for f in dict.fromkeys(self.vertices[columns, fields.FRONT].tolist()):
            way = []
            while f and f not in found:
                way.append(f)
                f = parents[f]
            found |= {own: depth for depth, own in enumerate(reversed(way), found.get(f, 0) + 1)}
        return sorted(found, key=found.__getitem__, reverse=True)


def _elements(terms: Sequence[tuple[ElementShape, int]]) -> tuple[np.ndarray, np.ndarray, int]:
    """The records of all elements and of their slots, and the length of their places."""
    elements, slots, (element, slot, numbers, places) = [], [], (0, 0, 0, 0)
    for shape, count in terms:
        row, own = np.arange(count), np.zeros((count, fields.ELEMENT), np.int32)
        own[:, fields.FIRST_SLOT] = slot + len(shape.dofs) * row
        own[:, fields.END_SLOT] = own[:, fields.FIRST_SLOT] + len(shape.dofs)
        own[:, fields.HEIGHT], own[:, fields.WIDTH] = shape.height, shape.width
        own[:, fields.NUMBERS], own[:, fields.PLACES] = numbers + shape.numbers * row, places + 2 * shape.width * row
        its = np.zeros((count, len(shape.dofs), fields.SLOT), np.int32)
        its[..., fields.OWNER] = element + row[:, None]
        offsets = shape.height * shape.width + np.cumsum([0, *shape.dofs[:-1]])
        its[..., fields.GRADIENT] = own[:, fields.NUMBERS, None] + offsets
        elements.append(own)
        slots.append(its.reshape(-1, fields.SLOT))
        element, slot = element + count, slot + count * len(shape.dofs)
        numbers, places = numbers + count * shape.numbers, places + 2 * count * shape.width
    return np.concatenate(elements), np.concatenate(slots), places
