"""The graph of a symmetric matrix, and the orders of elimination that libraries find for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from caspar.linalg.sparse.indices import Indices, changes, distinct_pairs, inverse, offsets


class Graph(NamedTuple):
    """Each edge once, with `high > low`, sorted. A vertex stands for `weights` rows of the matrix."""

    high: Indices
    low: Indices
    weights: Indices

    @staticmethod
    def of(a: Indices, b: Indices, weights: Indices) -> Graph:
        apart = a != b
        a, b = a[apart], b[apart]
        return Graph(*distinct_pairs(np.maximum(a, b), np.minimum(a, b)), weights)

    @property
    def size(self) -> int:
        return len(self.weights)

    def degrees(self) -> Indices:
        return np.bincount(self.high, minlength=self.size) + np.bincount(self.low, minlength=self.size)

    def merged(self, vertex: Indices) -> Graph:
        return Graph.of(vertex[self.high], vertex[self.low], np.bincount(vertex))

    def renumbered(self, place: Indices) -> Graph:
        return Graph.of(place[self.high], place[self.low], self.weights[inverse(place)])

    def within(self, kept: np.ndarray) -> Graph:
        edges, place = kept[self.high] & kept[self.low], np.cumsum(kept) - 1
        return Graph(place[self.high[edges]], place[self.low[edges]], self.weights[kept])


def classes(sums: Indices) -> Indices:
    """A number for each distinct sum, in order of first appearance, by which minimum degree breaks ties."""
    order = np.argsort(sums)
    new = changes(sums[order])
    return inverse(np.argsort(np.minimum.reduceat(order, np.flatnonzero(new))))[np.cumsum(new) - 1][inverse(order)]


def compressed(graph: Graph) -> tuple[Graph, Indices]:
    """One vertex for each set of rows with the same pattern, and the vertex of each row."""
    # Patterns are told apart by sums of random numbers. If two should collide, there is merely more fill.
    high, low, own = graph.high, graph.low, np.random.default_rng(0).integers(2**63, size=graph.size)
    sums = own.copy()
    np.add.at(sums, high, own[low])
    np.add.at(sums, low, own[high])
    vertex = classes(sums)
    return graph.merged(vertex), vertex


def minimum_degree(graph: Graph) -> Indices:
    """SuperLU's order. SciPy gives it only with a factorisation, so it gets an incomplete one that drops everything."""
    from scipy.sparse import csc_array
    from scipy.sparse.linalg import spilu

    diagonal = np.arange(graph.size)
    columns, rows = distinct_pairs(np.concatenate([graph.high, diagonal]), np.concatenate([graph.low, diagonal]))
    starts = offsets(np.bincount(columns)).astype(np.int32)
    matrix = csc_array(((rows == columns).astype(float), rows.astype(np.int32), starts))
    options = {"SymmetricMode": True, "Equil": False, "RowPerm": "NOROWPERM"}
    return spilu(matrix, 1.0, 1, "basic", "MMD_AT_PLUS_A", 0.0, 1, 1, options).perm_c


def nested_dissection(graph: Graph) -> Indices:
    """METIS's order. It takes longer to find, but gives a low tree, and less fill on meshes."""
    import pymetis

    a, b = distinct_pairs(np.concatenate([graph.high, graph.low]), np.concatenate([graph.low, graph.high]))
    adjacency = pymetis.CSRAdjacency(offsets(np.bincount(a, minlength=graph.size)), b)
    return np.asarray(pymetis.nested_dissection(adjacency)[1])


def ordered(graph: Graph, method: Callable[[Graph], Indices]) -> Indices:
    """The place of each vertex. Dense rows, which would take either method quadratic time, go last."""
    sparse = graph.degrees() <= 10 * graph.size**0.5
    rest = graph if sparse.all() else graph.within(sparse)
    place = np.empty(graph.size, np.int64)
    place[sparse] = method(rest) if len(rest.high) > 1 else np.arange(rest.size)
    place[~sparse] = np.arange(rest.size, graph.size)
    return place
