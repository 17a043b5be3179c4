"""Eliminating the obvious first.

Most rows of a large KKT system sit in small *groups* (a flow, its equation, its limit) that touch a few busier rows and
no other group. Any order would take them early. Taking them all at once leaves a *core* whose rows have come to look
alike, so that it compresses to a small part of the graph. Groups that touch the same vertices of that share a front.
"""

from __future__ import annotations

import numpy as np

from caspar.backends.cpu.native import Indices, Indices32, filled32, native
from caspar.linalg.sparse.graph import Graph, classes
from caspar.linalg.sparse.indices import changes, grouped, inverse, offsets

#: A group's rows have at most this many neighbours each; it has at most so many rows, and touches at most so many.
DEGREE, ROWS, BORDER = 5, 32, 16
#: It pays in a graph of this size, if it takes this share of the rows.
LARGE, SHARE = 5000, 0.5
#: Groups join a front until it has so many pivots.
TOGETHER = 12


def pre_eliminated(graph: Graph) -> tuple[Graph, Graph, Indices] | None:
    """The compressed graph, its core, and a vertex for each row. The groups come first, and the core's are last."""
    if graph.size < LARGE or (graph.degrees() <= DEGREE).sum() < SHARE * graph.size:
        return None
    vertex = np.full(graph.size, -1)
    count = _groups(graph.starts, graph.neighbours, vertex)
    if not 0 < len(kept := np.flatnonzero(vertex < 0)) <= (1 - SHARE) * graph.size:
        return None
    vertex[kept] = count + np.arange(len(kept))
    graph = graph.merged(vertex)
    starts, neighbours = np.zeros(len(kept) + 1, np.int64), np.empty(BORDER * len(graph.neighbours), np.int32)
    _core(graph.starts, graph.neighbours, count, starts, neighbours)
    core = Graph(starts, neighbours[: starts[-1]], graph.weights[count:])
    like = core.supervariables()
    graph = graph.merged(compressed := np.append(np.arange(count), count + like))
    front = _fronts(graph.hashed(closed=False)[:count], graph.weights[:count])
    joined = np.append(front, front.max() + 1 + np.arange(graph.size - count))
    return graph.merged(joined), core.merged(like), joined[compressed][vertex]


def _fronts(borders: Indices, weights: Indices) -> Indices:
    """A number for each group, given a hash of its border."""
    kind = classes(borders)
    order, starts = grouped(kind, len(kind))
    kind, before = kind[order], offsets(weights[order])
    new = changes(kind) | changes((before[:-1] - before[starts[kind]]) // TOGETHER)
    return (np.cumsum(new) - 1)[inverse(order)]


@native
def _groups(starts: Indices, neighbours: Indices32, group: Indices) -> int:
    """Number the groups, by breadth-first search, and return how many there are."""
    seen = filled32(len(group), -1)
    members = filled32(len(group), 0)
    groups = 0
    for root in range(len(group)):
        if seen[root] >= 0 or starts[root + 1] - starts[root] > DEGREE:
            continue
        seen[root], members[0], searched, size, touched = root, root, 0, 1, 0
        while searched < size:
            i, searched = members[searched], searched + 1
            for j in neighbours[starts[i] : starts[i + 1]]:
                if seen[j] != root and starts[j + 1] - starts[j] > DEGREE:
                    touched += 1
                elif seen[j] != root:
                    members[size], size = j, size + 1
                seen[j] = root
        if size <= ROWS and touched <= BORDER:
            for i in members[0:size]:
                group[i] = groups
            groups += 1
    return groups


@native
def _core(starts: Indices, neighbours: Indices32, groups: int, new_starts: Indices, new: Indices32) -> None:
    """The graph that is left once the groups are eliminated: the neighbours of each form a clique."""
    seen = filled32(len(starts), -1)
    kept = 0
    for i in range(groups, len(starts) - 1):
        seen[i] = i
        for e in range(starts[i], starts[i + 1]):
            first, stop = e, e + 1
            if neighbours[e] < groups:
                first, stop = starts[neighbours[e]], starts[neighbours[e] + 1]
            for j in neighbours[first:stop]:
                new[kept], kept, seen[j] = j - groups, kept + (seen[j] != i), i
        new_starts[i - groups + 1] = kept
