"""Orders of elimination, each as the place of every vertex."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from caspar.backends.cpu.native import Indices, Indices32, filled, native
from caspar.linalg.sparse.graph import Graph
from caspar.linalg.sparse.indices import inverse

#: The search gives up at a level this wide, or after so many levels and one more for each of so many entries.
WIDEST, LEVELS, ENTRIES_PER_LEVEL = 96, 500, 100
#: Bisection stops at runs of this many levels.
RUN = 4


def nested_dissection(graph: Graph) -> Indices:
    """METIS's order. It takes longer to find than minimum degree, but gives a low tree, and less fill on meshes."""
    import pymetis

    adjacency = pymetis.CSRAdjacency(graph.starts, graph.neighbours.astype(np.int64))
    return np.asarray(pymetis.nested_dissection(adjacency)[1], np.int64)


def is_dense(graph: Graph) -> np.ndarray:
    """The rows that would take either method quadratic time."""
    return graph.degrees() > 10 * graph.size**0.5


def ordered(graph: Graph, method: Callable[[Graph], Indices], last: np.ndarray | None = None) -> Indices:
    """The dense rows go `last`, unless others are named."""
    sparse = ~(is_dense(graph) if last is None else last)
    rest = graph if sparse.all() else graph.within(sparse)
    place = np.empty(graph.size, np.int64)
    place[sparse] = method(rest.sorted()) if rest.edges > 1 else np.arange(rest.size)
    place[~sparse] = np.arange(rest.size, graph.size)
    return place


def levels(graph: Graph, entries: int) -> Indices | None:
    """Each row's distance from the first, if the graph is thin. Rows that touch no other get levels of their own.

    Levels make any matrix block tridiagonal. If they are narrow, as in a trajectory, that is as good an order as any,
    and all that is left to analyse is a path with a vertex for each level.
    """
    level = np.full(graph.size, -1)
    count = _search(graph.starts, graph.neighbours, WIDEST, level)
    if count > LEVELS + entries // ENTRIES_PER_LEVEL or graph.degrees()[alone := np.flatnonzero(level < 0)].any():
        return None
    level[alone] = count + np.arange(len(alone))
    return level


def is_thin(graph: Graph, widest: int) -> bool:
    """Whether no level is wider, once the dense rows are left out."""
    graph = graph.within(~dense) if (dense := is_dense(graph)).any() else graph
    _search(graph.starts, graph.neighbours, widest, level := np.full(graph.size, -1))
    return not graph.degrees()[level < 0].any()


@native
def _search(starts: Indices, neighbours: Indices32, widest: int, level: Indices) -> int:
    """Returns the number of levels. It stops before one that is too wide."""
    queue = filled(len(level), 0)
    count = 0
    for root in range(len(level)):
        if level[root] >= 0 or starts[root] == starts[root + 1]:
            continue
        queue[0], level[root], first, end = root, count, 0, 1
        while first < end:
            if end - first > widest:
                level[root] = -1
                return count
            count, stop = count + 1, end
            for i in queue[first:stop]:
                for j in neighbours[starts[i] : starts[i + 1]]:
                    if level[j] < 0:
                        level[j], queue[end], end = count, j, end + 1
            first = stop
    return count


def by_bisection(count: int) -> Indices:
    """Nested dissection of a path: a vertex comes the later, the higher the power of two that divides its number."""
    number = np.arange(1, count + 1)
    return inverse(np.argsort(np.maximum(number & -number, RUN // 2), kind="stable"))
