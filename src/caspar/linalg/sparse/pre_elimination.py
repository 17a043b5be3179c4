"""Eliminating the obvious first.

Most rows of a large KKT system sit in *twigs*: small groups (a flow, its equation, its limit) that touch a few busier
rows and no other twig. Any order would take them early. Taking them all at once, by array operations, leaves a *core*
whose rows have come to look alike, so that it compresses to a small part of the graph.
"""

from __future__ import annotations

import numpy as np

from caspar.linalg.sparse.indices import Indices, offsets
from caspar.linalg.sparse.ordering import Graph, compressed

#: A twig's rows have at most this many neighbours each; it has at most so many rows, and touches at most so many.
DEGREE, ROWS, BORDER = 5, 32, 16
#: It pays in a graph of this size, if it takes this share of the rows.
LARGE, SHARE = 5000, 0.5


def without_twigs(graph: Graph) -> tuple[Graph, Indices] | None:
    """The compressed core, and a vertex for each row: the twigs are numbered first, and then the core's vertices."""
    n, quiet = graph.size, graph.degrees() <= DEGREE
    if n < LARGE or quiet.sum() < SHARE * n:
        return None
    from scipy.sparse import csgraph, csr_array

    inner = quiet[graph.high] & quiet[graph.low]
    starts = offsets(np.bincount(graph.high[inner], minlength=n)).astype(np.int32)
    links = csr_array((np.ones(starts[-1]), graph.low[inner].astype(np.int32), starts), (n, n))
    count, group = csgraph.connected_components(links, directed=False)

    outer = quiet[graph.high] ^ quiet[graph.low]
    high, low = graph.high[outer], graph.low[outer]
    inside = np.where(quiet[high], high, low)
    touches = csr_array((np.ones(len(inside), bool), (group[inside], high + low - inside)), (count, n))
    twig = (np.bincount(group) <= ROWS) & (np.diff(touches.indptr) <= BORDER)
    twig[group[~quiet]] = False
    kept = ~twig[group]
    if not 0 < kept.sum() <= (1 - SHARE) * n:
        return None

    # Eliminating a twig joins all the rows that it touches.
    touches, rest, place = touches[np.flatnonzero(twig)], graph.within(kept), np.cumsum(kept) - 1
    fill = (touches.T @ touches).tocoo()
    below = fill.row > fill.col
    high, low = np.append(rest.high, place[fill.row[below]]), np.append(rest.low, place[fill.col[below]])
    core, core_vertex = compressed(Graph.of(high, low, rest.weights))
    vertex = (np.cumsum(twig) - 1)[group]
    vertex[kept] = twig.sum() + core_vertex
    return core, vertex
