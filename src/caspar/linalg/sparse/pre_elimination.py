"""Eliminating the obvious first.

Most rows of a large KKT system sit in small *groups* (a flow, its equation, its limit) that touch a few busier rows and
no other group. Any order would take them early. Taking them all at once leaves a *core* whose rows have come to look
alike, so that it compresses to a small part of the graph.
"""

from __future__ import annotations

import numpy as np

from caspar.backends.cpu.native import Indices, Indices32, filled, native
from caspar.linalg.sparse.graph import Graph

#: A group's rows have at most this many neighbours each; it has at most so many rows, and touches at most so many.
DEGREE, ROWS, BORDER = 5, 32, 16
#: It pays in a graph of this size, if it takes this share of the rows.
LARGE, SHARE = 5000, 0.5


def pre_eliminated(graph: Graph) -> tuple[Graph, Indices] | None:
    """The compressed core, and a vertex for each row: the groups are numbered first, and then the core's vertices."""
    if graph.size < LARGE or (graph.degrees() <= DEGREE).sum() < SHARE * graph.size:
        return None
    vertex, (a, b) = np.full(graph.size, -1), np.empty((2, BORDER * DEGREE * graph.size // 2), np.int32)
    fill = _groups(graph.starts, graph.neighbours, vertex, a, b)
    kept = vertex < 0
    if not 0 < kept.sum() <= (1 - SHARE) * graph.size:
        return None
    rest, place = graph.within(kept), np.cumsum(kept) - 1
    rows = np.arange(rest.size)
    edges = np.append(np.repeat(rows, rest.degrees()), place[a[:fill]]), np.append(rest.neighbours, place[b[:fill]])
    core_vertex = Graph.of(*edges, rows).supervariables()
    vertex[kept] = vertex.max() + 1 + core_vertex
    return Graph.of(*edges, core_vertex), vertex


@native
def _groups(starts: Indices, neighbours: Indices32, group: Indices, a: Indices32, b: Indices32) -> int:
    """Number the groups, by breadth-first search. Returns how many edges (a, b) their elimination adds."""
    n = len(group)
    seen = filled(n, -1)
    members = filled(n, 0)
    border = filled(n, 0)
    groups, fill = 0, 0
    for root in range(n):
        if seen[root] >= 0 or starts[root + 1] - starts[root] > DEGREE:
            continue
        seen[root], members[0], searched, size, touched = root, root, 0, 1, 0
        while searched < size:
            i, searched = members[searched], searched + 1
            for j in neighbours[starts[i] : starts[i + 1]]:
                if seen[j] != root and starts[j + 1] - starts[j] > DEGREE:
                    border[touched], touched = j, touched + 1
                elif seen[j] != root:
                    members[size], size = j, size + 1
                seen[j] = root
        if size <= ROWS and touched <= BORDER:
            for i in members[0:size]:
                group[i] = groups
            groups += 1
            for k in range(touched):
                for j in border[0:k]:
                    a[fill], b[fill], fill = border[k], j, fill + 1
    return fill
