"""Orders of elimination, each as the place of every vertex."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from caspar.backends.cpu.native import Indices
from caspar.linalg.sparse.graph import Graph


def nested_dissection(graph: Graph) -> Indices:
    """METIS's order. It takes longer to find than minimum degree, but gives a low tree, and less fill on meshes."""
    import pymetis

    adjacency = pymetis.CSRAdjacency(graph.starts, graph.neighbours.astype(np.int64))
    return np.asarray(pymetis.nested_dissection(adjacency)[1], np.int64)


def ordered(graph: Graph, method: Callable[[Graph], Indices]) -> Indices:
    """Dense rows, which would take either method quadratic time, go last."""
    sparse = graph.degrees() <= 10 * graph.size**0.5
    rest = graph if sparse.all() else graph.within(sparse)
    place = np.empty(graph.size, np.int64)
    place[sparse] = method(rest) if rest.edges > 1 else np.arange(rest.size)
    place[~sparse] = np.arange(rest.size, graph.size)
    return place
