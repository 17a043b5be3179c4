"""Symbolic factorisation: the tree of dense matrices in which the elimination takes place.

A *front* has some consecutive rows of the ordered matrix as its pivots, and then the rows that they touch, its
*border*. Eliminating the pivots leaves a Schur complement on the border, which is added to the parent's front.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from caspar.backends.cpu.native import Indices, Indices32, filled, native
from caspar.ir.scalar.node import Node
from caspar.linalg.sparse import tree
from caspar.linalg.sparse.graph import Graph
from caspar.linalg.sparse.indices import grouped, inverse, offsets

#: Columns are updated this many at a time, in registers. Fronts are padded with zeros to whole panels.
PANEL = 8
#: The time that a front takes, and each of its entries, counted in the multiplications of an update.
FRONT_COST, ENTRY_COST = 3000, 12
#: A whole subtree that fits in a front of this size gets one.
SMALL_SUBTREE = 2 * PANEL

Count = TypeVar("Count", int, Indices)
Index = TypeVar("Index", Node, Indices, int)


def band_offset(band: Index) -> Index:
    """A front is stored in bands of PANEL rows: see `tables`."""
    return band * (band + 1) * (PANEL * PANEL // 2)


def row_offset(i: Index) -> Index:
    return band_offset(i // PANEL) + i % PANEL


def cost(pivots: Count, border: Count) -> Count:
    size = pivots + border
    return FRONT_COST + ENTRY_COST * size * size + pivots * (size * border + pivots * pivots // 3) // 2


@dataclass
class Fronts:
    """Fronts in postorder. `order` lists the matrix's rows as they are eliminated; all else counts in that order."""

    order: Indices
    parent: Indices
    #: The first front of each one's subtree.
    first: Indices
    pivots: Indices
    border: Indices
    #: The rows of each border in order, and where the parent's front has them.
    border_rows: Indices
    in_parent: Indices

    @cached_property
    def starts(self) -> Indices:
        """The first pivot of each front."""
        return offsets(self.pivots)

    @cached_property
    def border_starts(self) -> Indices:
        return offsets(self.border)

    @cached_property
    def panels(self) -> Indices:
        return (self.pivots + self.border + PANEL - 1) // PANEL

    @cached_property
    def entries(self) -> Indices:
        """Of the factor."""
        return self.pivots * (self.pivots + 1) // 2 + self.pivots * self.border

    @cached_property
    def costs(self) -> np.ndarray:
        return cost(self.pivots, self.border).astype(float)

    @cached_property
    def subtree_costs(self) -> np.ndarray:
        before = np.append(0, self.costs.cumsum())
        return before[1:] - before[self.first]


def find_fronts(graph: Graph, vertex_of_row: Indices, place: Indices) -> Fronts:
    """The fronts of a compressed graph, given each vertex's place in the order of elimination."""
    unordered, new, parent, first, below, front, above, pivots, border = np.zeros((9, graph.size), np.int64)
    tree.elimination_tree(graph.starts, graph.neighbours, inverse(place), place, unordered)
    tree.postorder(unordered, new, parent, first)
    order = inverse(place := new[place])
    tree.column_counts(*graph, order, place, parent, below)
    count = amalgamate(parent, first, graph.weights[order], below, front, above, pivots, border)

    new, parent, first = np.empty((3, count), np.int64)
    tree.postorder(above[:count], new, parent, first)
    front, old = new[front], inverse(new)
    order, pivots, border = order[grouped(front, count)[0]], pivots[old], border[old]
    rows, in_parent = np.empty((2, border.sum()), np.int64)
    list_borders(*graph, order, front[place], parent, offsets(pivots), offsets(border), rows, in_parent)
    order, _ = grouped(inverse(order)[vertex_of_row], graph.size)
    return Fronts(order, parent, first, pivots, border, rows, in_parent)


@native
def amalgamate(
    parent: Indices, first: Indices, weights: Indices, below: Indices,
    front: Indices, above: Indices, pivots: Indices, border: Indices,
) -> int:  # fmt: skip
    """Find each vertex's front, and each front's parent and sizes. Returns the number of fronts."""
    n = len(parent)
    before = filled(n + 1, 0)  # the rows before each vertex
    rows = filled(n, 0)  # the pivots of the supernode that a vertex ends
    top = filled(n + 1, n)  # the last vertex of each one's supernode, and later of its front
    for j in range(n):
        before[j + 1] = before[j] + weights[j]
    # Supernodes are chains of columns with one pattern, and small subtrees.
    for k in range(n):
        j = n - 1 - k
        up = parent[j]
        chained = up == j + 1 and up < n and below[j] == below[up] + weights[up]
        small = up < n and before[up + 1] - before[first[up]] + below[up] <= SMALL_SUBTREE
        top[j] = top[up] if chained or small else j
        rows[top[j]] += weights[j]
    # A child joins its parent if the zeros cost less than it did. Children that touch all that their parent does, as
    # the rows of a regression, join one another while that lowers the cost of a pivot.
    sibling = filled(n + 1, -1)
    for j in range(n):
        if top[j] == j:
            up, other = top[parent[j]], sibling[parent[j]]
            if up < n and cost(rows[j] + rows[up], below[up]) <= cost(rows[j], below[j]) + cost(rows[up], below[up]):
                rows[up], top[j] = rows[up] + rows[j], up
            elif up < n and below[j] == below[parent[j]] + weights[parent[j]]:
                sibling[parent[j]] = j
                if other >= 0:
                    both = rows[j] + rows[other]
                    if cost(both, below[j]) * rows[other] <= cost(rows[other], below[j]) * both:
                        rows[j], top[other] = both, j
    count = 0
    for j in range(n):
        if top[j] == j:
            front[j], pivots[count], border[count], count = count, rows[j], below[j], count + 1
    for k in range(n):
        j = n - 1 - k
        front[j] = front[top[j]]
        if top[j] == j:
            above[front[j]] = front[parent[j]] if parent[j] < n else count
    return count


@native
def list_borders(
    starts: Indices, neighbours: Indices32, weights: Indices, order: Indices, front: Indices, parent: Indices,
    pivot_starts: Indices, border_starts: Indices, rows: Indices, in_parent: Indices,
) -> None:  # fmt: skip
    """A vertex is in the border of each front on the paths from its neighbours up to its own."""
    found = filled(len(parent), 0)
    last = filled(len(parent), -1)
    row = 0
    for i in order[0 : len(order)]:
        for j in neighbours[starts[i] : starts[i + 1]]:
            f = front[j]
            while f < front[i] and last[f] != i:
                up, at = parent[f], border_starts[f] + found[f]
                there = pivot_starts[up + 1] - pivot_starts[up] + found[up] - (weights[i] if last[up] == i else 0)
                if up == front[i]:
                    there = row - pivot_starts[up]
                for k in range(weights[i]):
                    rows[at + k], in_parent[at + k] = row + k, there + k
                last[f], found[f], f = i, found[f] + weights[i], up
        row += weights[i]
