"""A matrix and its fronts, as the staged code sees them.

A front is cut into *bands* of PANEL rows. Each is stored column by column, as far as the diagonal, so an update reads
two bands straight through. Entry (i, j) is at `base + row_offset(i) + PANEL * j`. Finished panels are copied out
one after another, so a substitution reads straight through too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from caspar.backends.cpu.native import Indices, Indices32, filled, native
from caspar.errors import ModelError
from caspar.execution.binding import Binding
from caspar.execution.setup import found_size
from caspar.ir.program.language import Buffer, Local, current, serial
from caspar.ir.scalar.node import F64, INT, Node
from caspar.linalg.sparse.entries import Entries
from caspar.linalg.sparse.fronts import PANEL, Fronts, band_offset, row_offset
from caspar.linalg.sparse.indices import grouped, offsets, ranges
from caspar.linalg.sparse.plan import ALL, BRIEF, Plan


class Table:
    """Records of integers, which set-up fills."""

    def __init__(self, name: str, width: int = 1) -> None:
        self.buffer, self.width = Buffer(name, INT, given=True), width

    def load(self, bound: Binding, *columns: Indices) -> None:
        bound.space.put(self.buffer, np.array(columns).T if self.width > 1 else columns[0])

    def __getitem__(self, i: Node) -> list[Node]:
        return [self.buffer[i * self.width + k] for k in range(self.width)]

    def at(self, i: Node) -> Node:
        return self.buffer[i]

    def span(self, i: Node) -> tuple[Node, Node]:
        return self.buffer[i], self.buffer[i + 1]


class Compressed:
    """A sparse matrix by rows or by columns: each entry's other index, and its place among the model's values."""

    def __init__(self) -> None:
        self.first, self.other, self.place = (Buffer(name, INT, given=True) for name in ("first", "other", "place"))

    def load(self, bound: Binding, count: int, own: np.ndarray, other: np.ndarray, place: np.ndarray) -> None:
        self.put(bound, *self.sorted(count, own, other, place))

    @staticmethod
    def sorted(count: int, *entries: np.ndarray) -> tuple[Indices32, Indices32, Indices32]:
        own, other, place = (np.ascontiguousarray(x, np.int32) for x in entries)
        first, (others, places) = np.zeros(count + 2, np.int32), np.empty((2, len(own)), np.int32)
        _compress(own, other, place, first, others, places)
        return first[:-1], others, places

    def put(self, bound: Binding, *tables: Indices32) -> None:
        for buffer, table in zip((self.first, self.other, self.place), tables):
            bound.space.put(buffer, table)

    def width(self, i: Node) -> Node:
        return self.first[i + 1] - self.first[i]

    @contextmanager
    def entries(self, i: Node, values: Buffer) -> Iterator[tuple[Node, Node]]:
        """Yields the other index and the value of each entry of a row or column."""
        with serial(self.first[i], self.first[i + 1]) as k:
            yield self.other[k], values[self.place[k]]

    def sum(self, i: Node, values: Buffer) -> Node:
        total = Local(F64)
        with self.entries(i, values) as (_, value):
            total.set(total + value)
        return total.node()


@native
def _compress(
    own: Indices32, other: Indices32, place: Indices32, first: Indices32, others: Indices32, places: Indices32
) -> None:
    """A counting sort, as in `grouped`."""
    for i in own[0 : len(own)]:
        first[i + 2] += 1
    for i in range(1, len(first)):
        first[i] += first[i - 1]
    for e in range(len(own)):
        k = first[own[e] + 1]
        others[k], places[k], first[own[e] + 1] = other[e], place[e], k + 1


class Row(NamedTuple):
    band: Node
    within: Node

    @property
    def number(self) -> Node:
        return PANEL * self.band + self.within

    @property
    def offset(self) -> Node:
        return band_offset(self.band) + self.within

    @property
    def kept(self) -> Node:
        return PANEL * PANEL * self.band + self.within


class Front(NamedTuple):
    #: Where it starts in `values` and in `factors`, its bands, and where it starts in vectors that have all their rows.
    base: Node
    kept: Node
    bands: Node
    slot: Node
    #: The first pivot's row in the ordered matrix.
    start: Node
    pivots: Node
    border: Node
    #: Where `in_parent` has its border, and the parent's slot.
    border_start: Node
    parent_slot: Node

    @property
    def panels(self) -> Node:
        """Those that have pivots."""
        return (self.pivots + PANEL - 1) // PANEL

    def column(self, j: Node) -> Node:
        return self.base + PANEL * j

    def kept_columns(self, panel: Node) -> list[Node]:
        """Where `factors` would have row 0 of a panel's columns. Bands are PANEL² apart there."""
        start = self.kept + PANEL * PANEL * panel * self.bands - band_offset(panel)
        return [start + PANEL * j for j in range(PANEL)]


class Tables:
    def __init__(self, mirrored: bool, strip: int) -> None:
        """Schur complements are moved in runs of rows, each within one `strip` of so many rows of the parent."""
        self.mirrored, self._strip = mirrored, strip
        self.size, self.slots, self._values, self._factors, self.entries = (found_size() for _ in range(5))
        #: Where the ordered matrix has the dense block, whose rows keep their order.
        self.dense_start = found_size()
        self.values = Buffer("fronts", F64, self._values)
        #: The columns of L·D, whose place in the fronts L takes; and 1/D, with zeros in the slots of borders.
        self.factors, self.inverses = Buffer("factors", F64, self._factors), Buffer("inverses", F64, self.slots)
        #: The ordered matrix by rows. Each has two spans: left of the diagonal, if `mirrored`, and then the rest.
        #: If it is mirrored, the rest is sorted by column.
        self.spans = Table("spans")
        #: For each of its entries: the caller's entry, the column, and the offset of that row in this one's front.
        self.sources, self.columns, self.positions = Table("sources"), Table("columns"), Table("positions")
        #: For each of its rows: the caller's row, and the sign of the pivot.
        self.order, self.signs = Table("order"), Table("signs")
        self._fronts, self.in_parent = Table("front", len(Front._fields)), Table("in_parent")
        #: For each run, the offset of its strip in its own front and in the parent; and which rows of that it has.
        self.moves = Table("moves", 2 if strip == 1 else 4)
        #: For each slot, the slots of children's borders that stand for the same row.
        self.contributions, self.contribution_spans = Table("contributions"), Table("contribution_spans")
        #: For each panel, its front and its place in that.
        self.panels = Table("panels", 2)
        #: Some columns of a child's Schur complement that go into one panel: where the first starts, their number,
        #: where `in_parent` has the first, and the range of their rows' `moves`.
        self.updates, self.update_spans = Table("updates", 5), Table("update_spans")

    def front(self, i: Node) -> Front:
        return Front(*self._fronts[i])

    def load_matrix(self, bound: Binding, fronts: Fronts, entries: Entries, signs: np.ndarray) -> None:
        bound.set_size(self.size, len(fronts.order))
        bound.set_size(self.entries, len(entries.sources))
        self.order.load(bound, fronts.order)
        self.signs.load(bound, signs[fronts.order])
        self.spans.load(bound, entries.spans)
        self.sources.load(bound, entries.sources)
        self.positions.load(bound, entries.positions)
        if self.mirrored:
            self.columns.load(bound, entries.columns)

    def load_fronts(self, bound: Binding, fronts: Fronts, forest: Indices) -> None:
        count, pivots, bands = len(fronts.parent), fronts.pivots, fronts.panels
        bases, panels = np.empty(count, np.int64), (pivots + PANEL - 1) // PANEL
        room = _stack_fronts(forest, band_offset(bands), bases)
        kept = offsets(PANEL * PANEL * panels * (bands + 1) - band_offset(panels))
        slots, borders = offsets(PANEL * bands), fronts.border_starts
        if (most := max(room, kept[-1])) >= 2**31:
            raise ModelError(f"The sparse factorisation needs over {8 * most:,} bytes, and can address 16 GiB")
        bound.set_size(self._values, room)
        bound.set_size(self._factors, kept[-1])
        bound.set_size(self.slots, slots[-1])
        fields = (bases, kept, bands, slots, fronts.starts, pivots, fronts.border, borders, slots[fronts.parent])
        self._fronts.load(bound, *(field[:count] for field in fields))
        self.panels.load(bound, np.arange(count).repeat(bands), ranges(0 * bands, bands))

        self.in_parent.load(bound, fronts.in_parent)
        self._load_moves(bound, fronts, bases, slots)

    def _load_moves(self, bound: Binding, fronts: Fronts, bases: Indices, slots: Indices) -> None:
        rows, counts = len(fronts.in_parent), np.zeros(2, np.int64)
        (fed, feeding, panels), moves, updates = (
            np.empty((3, rows), np.int64),
            *(np.empty((rows, width), np.int32) for width in (4, 5)),
        )
        tree = fronts.parent, fronts.pivots, fronts.border_starts, fronts.in_parent
        _find_moves(*tree, bases, slots, self._strip, fed, feeding, panels, moves.ravel(), updates.ravel(), counts)
        bound.space.put(self.moves.buffer, moves[: counts[0], : self.moves.width])
        order, spans = grouped(fed, slots[-1])
        self.contributions.load(bound, feeding.take(order))
        self.contribution_spans.load(bound, spans)
        order, spans = grouped(panels[: counts[1]], slots[-1] // PANEL)
        bound.space.put(self.updates.buffer, updates.take(order, axis=0))
        self.update_spans.load(bound, spans)


@native
def _find_moves(
    parent: Indices, pivots: Indices, border_starts: Indices, in_parent: Indices, bases: Indices, slots: Indices,
    strip: int, fed: Indices, feeding: Indices, panels: Indices, moves: Indices32, updates: Indices32, counts: Indices,
) -> None:  # fmt: skip
    """For each row of a border, the slot that it feeds and its own; the moves; and the updates, with their panels."""
    m, u = 0, 0
    for f in range(len(parent)):
        earlier, last, within = u, -PANEL - 1, 0
        for k in range(border_starts[f], border_starts[f + 1]):
            own, there = pivots[f] + k - border_starts[f], in_parent[k]
            fed[k], feeding[k], within = slots[parent[f]] + there, slots[f] + own, within + 1
            if last < 0 or there // PANEL != last // PANEL:
                updates[5 * u], updates[5 * u + 1], updates[5 * u + 2] = bases[f] + PANEL * own, 0, k
                updates[5 * u + 3], panels[u], u = m, fed[k] // PANEL, u + 1
            if there != last + 1 or own % PANEL == 0 or within == strip:
                within = there % strip
                moves[4 * m], moves[4 * m + 1] = row_offset(own) - within, row_offset(there) - within
                moves[4 * m + 2], m = within, m + 1
            moves[4 * m - 1], updates[5 * u - 4], last = within + 1, updates[5 * u - 4] + 1, there
        for k in range(earlier, u):
            updates[5 * k + 4] = m
    counts[0], counts[1] = m, u


@native
def _stack_fronts(parent: Indices, sizes: Indices, bases: Indices) -> int:
    """Find the start of each front, and return the room for all. The last front of a job must be a root here.

    A front is done with once its parent is assembled, so a few stay in the cache for all. Each job has two stacks, and
    a front goes on the one that its children are not on.
    """
    n = len(parent)
    children = filled(n + 1, 0)
    height = filled(n + 1, 0)
    stack = filled(n, 0)
    room = filled(2 * n + 1, 0)
    for f in range(n):  # a front lies on its elder siblings
        if parent[f] < n:
            height[f], children[parent[f]] = children[parent[f]], children[parent[f]] + sizes[f]
    for k in range(n):  # and they start where their grandparent will
        f = n - 1 - k
        up, stack[f] = parent[f], 2 * f
        if up < n:
            stack[f] = stack[up] + 1 - stack[up] % 2 * 2
            height[f] += height[parent[up]]
        room[stack[f] + 1] = max(room[stack[f] + 1], height[f] + sizes[f])
    for k in range(2 * n):
        room[k + 1] += room[k]
    for f in range(n):
        bases[f] = room[stack[f]] + height[f]
    return room[2 * n]


class Jobs:
    """A plan, in a program."""

    def __init__(self) -> None:
        self.steps, self.table = Table("steps", 1), Table("jobs", 4)
        self.count, self.teams, self.work = found_size(), found_size(), found_size()
        #: The steps between two looks for an interruption.
        self.stride = found_size()
        #: If teams wait for one another: the plan's links, and the number of its tasks.
        self.links, self.tasks = Table("links", 3) if current().waits else None, found_size()

    def load(self, bound: Binding, plan: Plan) -> None:
        self.steps.load(bound, plan.steps)
        self.table.load(bound, *plan.jobs.T)
        if self.links:
            self.links.load(bound, *plan.links.T)
            bound.set_size(self.tasks, int(plan.links[:, 0].max()) + 1)
        bound.set_size(self.count, len(plan.steps) - 1)
        bound.set_size(self.stride, min(math.ceil((len(plan.steps) - 1) * BRIEF / max(plan.cost, 1)), ALL))
        bound.set_size(self.teams, plan.teams)
        bound.set_size(self.work, plan.teams << 20)  # the plan has judged that each team is worth a thread
