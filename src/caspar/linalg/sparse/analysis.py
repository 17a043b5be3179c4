"""Choosing an order of elimination: the methods are tried from the quickest on, until one is good enough."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from caspar.linalg.sparse import chains
from caspar.linalg.sparse.fronts import Fronts, find_fronts
from caspar.linalg.sparse.indices import Indices
from caspar.linalg.sparse.ordering import Graph, compressed, minimum_degree, nested_dissection, ordered
from caspar.linalg.sparse.plan import Machine, depth
from caspar.linalg.sparse.pre_elimination import without_twigs

#: A chain's order will do if it costs no more than this, and this for each entry of the matrix.
TRIFLE, LIGHT = 2e5, 250
#: Nested dissection takes about as long as a few factorisations that cost this much for each edge and vertex.
HEAVY = 20_000


def analyse(size: int, rows: Indices, columns: Indices, blocks: Indices | None, machine: Machine) -> Fronts:
    if blocks is not None:
        core = graph = Graph.of(blocks[rows], blocks[columns], np.bincount(blocks))
    elif fronts := _as_chain(size, rows, columns, machine):
        return fronts
    elif pruned := without_twigs(graph := Graph.of(rows, columns, np.ones(size, np.int64))):
        core, blocks = pruned
        graph = graph.merged(blocks)
    else:
        graph, blocks = compressed(graph)
        core = graph

    def by(method: Callable[[Graph], Indices]) -> Fronts:
        twigs = graph.size - core.size
        return find_fronts(graph, blocks, np.append(np.arange(twigs), twigs + ordered(core, method)))

    fronts = by(minimum_degree)
    deep = len(fronts.parent) > machine.deep and depth(fronts, machine) > machine.deep
    if deep or fronts.costs.sum() > HEAVY * (len(graph.high) + graph.size):
        return min(fronts, by(nested_dissection), key=lambda f: depth(f, machine) if deep else f.costs.sum())
    return fronts


def _as_chain(size: int, rows: Indices, columns: Indices, machine: Machine) -> Fronts | None:
    if (level := chains.levels(size, rows, columns)) is None:
        return None
    path = Graph.of(level[rows], level[columns], np.bincount(level))
    fronts = find_fronts(path, level, np.arange(path.size))
    if fronts.costs.sum() > TRIFLE + LIGHT * len(rows):
        return None
    return fronts if machine.threads else find_fronts(path, level, chains.by_bisection(path.size))
