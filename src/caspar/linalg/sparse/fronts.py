"""Symbolic factorisation: the tree of dense matrices in which the elimination takes place.

A *front* has some consecutive rows of the ordered matrix as its pivots, and then the rows that they touch, its
*border*. Eliminating the pivots leaves a Schur complement on the border, which is added to the parent's front.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from caspar.linalg.sparse import tree
from caspar.linalg.sparse.indices import Indices, distinct_pairs, grouped, inverse, offsets, pack, ranges
from caspar.linalg.sparse.ordering import Graph

#: Columns are updated this many at a time, in registers. Fronts are padded with zeros to whole panels.
PANEL = 8
#: The time that a front takes, and each of its entries, counted in the multiplications of an update.
FRONT_COST, ENTRY_COST = 3000, 12
#: A whole subtree that fits in a front of this size gets one.
TWIG = 2 * PANEL

Count = TypeVar("Count", int, Indices)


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
    #: The front and the row of each entry of a border, packed and sorted.
    keys: Indices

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
    def costs(self) -> np.ndarray:
        return cost(self.pivots, self.border).astype(float)

    def position(self, fronts: Indices, rows: Indices) -> Indices:
        """Where in some fronts some of their rows are."""
        result = rows - self.starts[fronts]
        outside = np.flatnonzero(result >= self.pivots[fronts])
        fronts, skipped = fronts[outside], self.pivots - self.border_starts[:-1]
        result[outside] = np.searchsorted(self.keys, pack(fronts, rows[outside])) + skipped[fronts]
        return result


def find_fronts(graph: Graph, vertex_of_row: Indices, place: Indices) -> Fronts:
    """The fronts of a compressed graph, given each vertex's place in the order of elimination."""
    later, parent, first = tree.postorder(tree.elimination_tree(graph.renumbered(place)))
    place = later[place]
    graph = graph.renumbered(place)
    front, parent, first = _amalgamate(parent, first, graph.weights, tree.column_counts(graph, parent, first))
    count = len(parent)
    by_front, _ = grouped(front, count)
    later, weights = inverse(by_front), graph.weights[by_front]
    order, _ = grouped(later[place][vertex_of_row], graph.size)

    rows, starts = distinct_pairs(later[graph.high], front[graph.low])
    fronts, rows = distinct_pairs(*tree.paths(parent, rows, starts, front[by_front][rows]))
    keys = ranges(pack(fronts, offsets(weights)[rows]), weights[rows])
    pivots = np.bincount(front, graph.weights, count).astype(np.int64)
    return Fronts(order, parent, first, pivots, np.bincount(keys >> 32, minlength=count), keys)


def _amalgamate(parent: Indices, first: Indices, weights: Indices, below: Indices) -> tuple[Indices, Indices, Indices]:
    """The front of each vertex, and the tree of fronts. A child joins its parent if the zeros cost less than it did."""
    n = len(parent)
    ends = np.ones(n, bool)  # of supernodes: chains of columns with one pattern, and small subtrees
    ends[:-1] = (parent[:-1] != np.arange(1, n)) | (below[:-1] != below[1:] + weights[1:])
    ends &= np.append(tree.subtree_sums(first, weights) + below > TWIG, True)[parent]
    supernode = np.append(offsets(ends)[:-1], count := int(ends.sum()))
    above = supernode[parent[ends]]
    pivots, border = np.bincount(supernode[:-1], weights).astype(np.int64).tolist(), below[ends].tolist()
    costs = cost(np.array(pivots, np.int64), below[ends]).tolist()
    home = np.arange(count + 1)
    for child, up in enumerate(above.tolist()):
        if up < count and (joined := cost(pivots[child] + pivots[up], border[up])) <= costs[child] + costs[up]:
            pivots[up] += pivots[child]
            costs[up], home[child] = joined, up
    kept = home == np.arange(count + 1)
    while not kept[home].all():
        home = home[home]
    front = (np.cumsum(kept) - 1)[home]
    place, parent, first = tree.postorder(front[above[kept[:-1]]])
    return place[front[supernode[:-1]]], parent, first
