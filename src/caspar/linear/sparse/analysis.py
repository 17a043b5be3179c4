"""Choosing an order of elimination: the methods are tried from the quickest on, until one is good enough."""

from __future__ import annotations

import numpy as np

from caspar.linear.sparse import chains
from caspar.linear.sparse.fronts import Fronts, find_fronts
from caspar.linear.sparse.indices import Indices
from caspar.linear.sparse.ordering import Graph, compressed, minimum_degree, nested_dissection
from caspar.linear.sparse.plan import Machine, depth

#: A chain's order will do if it costs no more than this, and this for each entry of the matrix.
TRIFLE, LIGHT = 2e5, 250
#: Nested dissection takes about as long as a few factorisations that cost this much for each edge and vertex.
HEAVY = 20_000


def analyse(size: int, rows: Indices, columns: Indices, blocks: Indices | None, machine: Machine) -> Fronts:
    if blocks is not None:
        a, b = blocks[rows], blocks[columns]
        graph = Graph.of(a[a != b], b[a != b], np.bincount(blocks))
    elif fronts := _as_chain(size, rows, columns, machine):
        return fronts
    else:
        graph, blocks = compressed(Graph.of(rows, columns, np.ones(size, np.int64)))
    fronts = find_fronts(graph, blocks, minimum_degree)
    deep = len(fronts.parent) > machine.deep and depth(fronts, machine) > machine.deep
    if deep or fronts.costs.sum() > HEAVY * (len(graph.high) + graph.size):
        other = find_fronts(graph, blocks, nested_dissection)
        return min(fronts, other, key=lambda f: depth(f, machine) if deep else f.costs.sum())
    return fronts


def _as_chain(size: int, rows: Indices, columns: Indices, machine: Machine) -> Fronts | None:
    if (level := chains.levels(size, rows, columns)) is None:
        return None
    path = Graph.of(level[rows], level[columns], np.bincount(level))
    fronts = find_fronts(path, level, chains.in_sequence)
    if fronts.costs.sum() > TRIFLE + LIGHT * len(rows):
        return None
    return fronts if machine.threads else find_fronts(path, level, chains.by_bisection)
