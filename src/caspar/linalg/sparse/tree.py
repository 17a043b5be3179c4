"""Elimination trees. A tree is the array of parents; each comes after its children, and that of a root is the size.

Row i of L is not zero on the paths that lead from the entries of row i of the matrix up to i (Liu, 1990).
"""

from __future__ import annotations

import numpy as np

from caspar.linalg.sparse.indices import Indices, offsets
from caspar.linalg.sparse.ordering import Graph

#: A graph with no more edges than this, and one for each vertex, is not worth thinning out.
FEW_EDGES = 5000


def _spanning_forest(graph: Graph) -> Graph:
    """The forest whose edges end earliest, which has the same elimination tree as the graph."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import minimum_spanning_tree

    n = graph.size
    starts = offsets(np.bincount(graph.high, minlength=n)).astype(np.int32)
    edges = csr_array((graph.high.astype(float), graph.low.astype(np.int32), starts), (n, n))
    forest = minimum_spanning_tree(edges, overwrite=True)
    return Graph(np.repeat(np.arange(n), np.diff(forest.indptr)), forest.indices, graph.weights)


def elimination_tree(graph: Graph) -> Indices:
    """Liu's algorithm, with path compression."""
    n = graph.size
    graph = _spanning_forest(graph) if len(graph.high) > FEW_EDGES + n else graph
    parent, ancestor = [n] * n, [n] * n
    for high, low in zip(graph.high.tolist(), graph.low.tolist()):
        while (above := ancestor[low]) < high:
            ancestor[low], low = high, above
        if above == n:
            parent[low] = ancestor[low] = high
    return np.array(parent, np.int64)


def postorder(parent: Indices) -> tuple[Indices, Indices, Indices]:
    """Places that make each subtree a range; and by place, the parent and the start of that range."""
    n, above = len(parent), parent.tolist()
    sizes = [1] * (n + 1)
    for child, up in enumerate(above):
        sizes[up] += sizes[child]
    places, free = [n] * (n + 1), [n] * (n + 1)  # each range is filled from its end
    for child in range(n - 1, -1, -1):
        places[child] = free[child] = free[above[child]] - 1
        free[above[child]] -= sizes[child]
    place, tree, first = np.array(places), np.empty(n, np.int64), np.empty(n, np.int64)
    tree[place[:n]], first[place[:n]] = place[parent], place[:n] + 1 - np.array(sizes[:n], np.int64)
    return place[:n], tree, first


def subtree_sums(first: Indices, values: np.ndarray) -> np.ndarray:
    sums = np.concatenate([[0], np.cumsum(values)])
    return sums[1:] - sums[first]


def _limits(rows: Indices, starts: Indices, ends: Indices) -> Indices:
    """In postorder, a path has joined the next one of its row once it has reached that one's start or gone past it."""
    limits = ends.copy()
    np.copyto(limits[:-1], starts[1:], where=rows[1:] == rows[:-1])
    return limits


def column_counts(graph: Graph, parent: Indices, first: Indices) -> Indices:
    """The rows of L below each vertex of a graph in postorder. A path counts 1 at its start and -1 at its end."""
    n, limits = graph.size, _limits(graph.high, graph.low, graph.high)
    jumps = [np.append(parent, n)]  # to the parent, the grandparent, the fourth ancestor and so on
    while (jumps[-1][graph.low] < limits).any():
        jumps.append(jumps[-1][jumps[-1]])
    last = graph.low
    for jump in jumps[-2::-1]:
        higher = jump[last]
        last = np.where(higher < limits, higher, last)
    weights = graph.weights[graph.high]
    steps = np.bincount(graph.low, weights, n) - np.bincount(parent[last], weights, n)
    return subtree_sums(first, steps).astype(np.int64)


def paths(parent: Indices, rows: Indices, starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """Each vertex from a start up to just before its end, with the row; once a row. Rows and starts are sorted."""
    limits, vertices, owners = _limits(rows, starts, ends), [starts[:0]], [rows[:0]]
    while len(going := np.flatnonzero(starts < limits)):
        starts, rows, limits = starts[going], rows[going], limits[going]
        vertices.append(starts)
        owners.append(rows)
        starts = parent[starts]
    return np.concatenate(vertices), np.concatenate(owners)
