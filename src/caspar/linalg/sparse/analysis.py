"""Choosing an order of elimination: the methods are tried from the quickest on, until one is good enough."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec

import numpy as np

from caspar.backends.cpu.native import Indices
from caspar.linalg.sparse.fronts import Fronts, find_fronts
from caspar.linalg.sparse.graph import Graph
from caspar.linalg.sparse.minimum_degree import minimum_degree
from caspar.linalg.sparse.ordering import by_bisection, is_dense, levels, nested_dissection, ordered
from caspar.linalg.sparse.plan import Machine, depth
from caspar.linalg.sparse.pre_elimination import pre_eliminated

#: A chain's order will do if it costs no more than this, and this for each entry of the matrix.
CHAIN_COST, CHAIN_COST_PER_ENTRY = 2e5, 250
#: Nested dissection takes about as long as a factorisation that costs this much for each edge and vertex.
DISSECTION_COST = 35_000


def analyse(
    size: int, rows: Indices, columns: Indices, blocks: Indices | None, machine: Machine, dense: range = range(0)
) -> Fronts:
    core = graph = Graph.of(rows, columns, np.arange(size) if blocks is None else blocks)
    last = None
    if dense:
        # The block goes with the dense rows. Edges from the first of them all to the others fill in one front.
        blocks, last = np.arange(size), is_dense(graph)
        last[dense.start : dense.stop] = True
        star = np.flatnonzero(last)
        core = graph = Graph.of(np.append(rows, star), np.append(columns, np.full_like(star, star[0])), blocks)
    if blocks is None:
        if fronts := _as_chain(graph, len(rows), machine):
            return fronts
        if pruned := pre_eliminated(graph):
            graph, core, blocks = pruned
        elif (blocks := graph.supervariables()).max() + 1 < size:
            core = graph = graph.merged(blocks)

    def by(method: Callable[[Graph], Indices]) -> Fronts:
        early = graph.size - core.size
        return find_fronts(graph, blocks, np.append(np.arange(early), early + ordered(core, method, last)))

    fronts = by(minimum_degree)
    deep = len(fronts.parent) > machine.deep and depth(fronts, machine) > machine.deep
    costly = fronts.costs.sum() > DISSECTION_COST * (graph.edges + graph.size)
    if (deep or costly) and find_spec("pymetis"):  # it has no wheels for Windows, or for Linux on Arm
        return min(fronts, by(nested_dissection), key=lambda f: depth(f, machine) if deep else f.costs.sum())
    return fronts


def density(size: int, rows: Indices, columns: Indices, dense: range) -> float:
    """The share of the entries that are listed, on the diagonal or in the dense block."""
    outside = (np.minimum(rows, columns) < dense.start) | (np.maximum(rows, columns) >= dense.stop)
    edges = Graph.of(rows[outside], columns[outside], np.arange(size)).edges
    return (size + 2 * edges + len(dense) * (len(dense) - 1)) / max(size, 1) ** 2


def as_one_front(size: int) -> Fronts:
    blocks, none = np.zeros(size, np.int64), np.zeros(0, np.int32)
    return find_fronts(Graph.of(none, none, blocks), blocks, np.arange(1))


def _as_chain(graph: Graph, entries: int, machine: Machine) -> Fronts | None:
    if (level := levels(graph, entries)) is None:
        return None
    path = graph.merged(level)
    fronts = find_fronts(path, level, np.arange(path.size))
    if fronts.costs.sum() > CHAIN_COST + CHAIN_COST_PER_ENTRY * entries:
        return None
    return fronts if machine.threads else find_fronts(path, level, by_bisection(path.size))
