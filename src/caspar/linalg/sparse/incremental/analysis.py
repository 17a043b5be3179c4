"""A new order and new fronts for the top of the forest. All that stays below it acts as cliques on its vertices."""

from __future__ import annotations

from caspar.backends.cpu.native import Indices, Indices32, filled, filled32
from caspar.linalg.sparse.fronts import amalgamate
from caspar.linalg.sparse.minimum_degree import eliminate
from caspar.linalg.sparse.tree import column_counts, elimination_tree, postorder


def adjacency(ends: Indices, members: Indices, starts: Indices, neighbours: Indices32) -> None:
    """The graph of some cliques. Clique c has `members[ends[c] : ends[c + 1]]`."""
    n = len(starts) - 1
    first = filled(n + 2, 0)
    cliques = filled(len(members), 0)
    seen = filled(n, -1)
    for i in members[0 : len(members)]:
        first[i + 2] += 1
    for i in range(n):
        first[i + 2] += first[i + 1]
    for c in range(len(ends) - 1):
        for i in members[ends[c] : ends[c + 1]]:
            cliques[first[i + 1]] = c
            first[i + 1] += 1
    count = 0
    for i in range(n):
        seen[i] = i
        for c in cliques[first[i] : first[i + 1]]:
            for j in members[ends[c] : ends[c + 1]]:
                if seen[j] != i:
                    seen[j], neighbours[count], count = i, j, count + 1
        starts[i + 1] = count


def find_order(
    starts: Indices, neighbours: Indices32, weights: Indices, free: int, sparse: int, order: Indices
) -> None:
    """Minimum degree for the first `free` vertices, and then the others. Those from `sparse` on are not looked at."""
    n, count, rows = len(weights), 0, 0
    start = filled(n + 1, 0)
    lists = filled32(3 * starts[n] + n, 0)
    weight = filled(n, 0)
    for i in range(n):
        if i < sparse:
            for j in neighbours[starts[i] : starts[i + 1]]:
                if j < sparse:
                    lists[count], count = j, count + 1
        start[i + 1], weight[i], rows, order[i] = count, weights[i], rows + weights[i], i
    eliminate(start, lists, weight, rows, free, order)


def group_vertices(
    starts: Indices, neighbours: Indices32, weights: Indices, order: Indices,
    front: Indices, parent: Indices, pivots: Indices, border: Indices,
) -> int:  # fmt: skip
    """As `fronts.find_fronts`: each vertex's front, and an `order` that lists them front by front. Returns how many."""
    n = len(weights)
    place = filled(n, 0)
    unordered = filled(n, 0)
    new = filled(n, 0)
    above = filled(n, 0)
    first = filled(n, 0)
    below = filled(n, 0)
    placed = filled(n, 0)
    ends = filled(n + 2, 0)
    for k in range(n):
        place[order[k]] = k
    elimination_tree(starts, neighbours, order, place, unordered)
    postorder(unordered, new, above, first)
    for i in range(n):
        place[i] = new[place[i]]
        order[place[i]], placed[place[i]] = i, weights[i]
    column_counts(starts, neighbours, weights, order, place, above, below)
    count = amalgamate(above, first, placed, below, new, parent, pivots, border)
    for k in range(n if count > 0 else 0):
        front[order[k]], unordered[k] = new[k], order[k]
        ends[new[k] + 2] += 1
    for f in range(count):
        ends[f + 2] += ends[f + 1]
    for i in unordered[0:n]:
        order[ends[front[i] + 1]] = i
        ends[front[i] + 1] += 1
    return count
