"""Approximate minimum degree (Amestoy, Davis and Duff, 1996).

The graph is kept as a quotient graph. A pivot becomes an *element*, whose list has the variables that its elimination
joins into a clique. A variable's list has its elements, and then the variables that it meets in none of those.
"""

from __future__ import annotations

import numpy as np

from caspar.backends.cpu.native import Indices, Indices32, filled, native
from caspar.linalg.sparse.graph import Graph
from caspar.linalg.sparse.indices import inverse


def minimum_degree(graph: Graph) -> Indices:
    """The place of each vertex."""
    # The elements' lists follow those of the variables. Together they never need more room than the graph did.
    lists, order = np.empty(3 * len(graph.neighbours) + graph.size, np.int32), np.empty(graph.size, np.int64)
    lists[: len(graph.neighbours)] = graph.neighbours
    eliminate(graph.starts.copy(), lists, graph.weights.copy(), graph.weights.sum(), graph.size, order)
    return inverse(order)


@native
def eliminate(start: Indices, lists: Indices32, weight: Indices, left: int, free: int, order: Indices) -> None:
    """Order the first `free` vertices. The others, the halo, count in their degrees but are left for later.

    `left` counts the rows to go. Only a principal variable has a weight, and an absorbed element has no length.
    """
    n = len(weight)
    length = filled(n, 0)
    elements = filled(n, 0)  # how many of a variable's list are elements
    degree = filled(n, 0)  # a bound on a variable's external degree, or an element's weight
    outside = filled(n, 0)  # an element's weight outside the newest element
    met = filled(n, -1)  # the last pivot whose element had this variable, or overlapped this element
    ring = filled(n, 0)  # links the variables of a supervariable
    bucket = filled(n, -1)  # by hash, the variables of the newest element
    hashes = filled(n, 0)
    collision = filled(n, 0)
    seen = filled(n, -1)
    after = filled(n + left + 2, 0)  # the variables of degree d are linked in a ring with n + d
    before = filled(n + left + 2, 0)
    halo = n + left + 1
    for head in range(n, len(after)):
        after[head], before[head] = head, head
    for i in range(n):
        length[i], ring[i] = start[i + 1] - start[i], i
        for j in lists[start[i] : start[i + 1]]:
            degree[i] += weight[j]
        _append(after, before, n + degree[i] if i < free else halo, i)

    done, least, end = 0, n, start[n]
    while done < free:
        while after[least] == least:
            least += 1
        p = after[least]
        after[least], before[after[p]] = after[p], least
        left -= weight[p]
        weight[p] = 0
        if end + n > len(lists):
            end = _compact(start, length, lists, order, done)

        # The new element has the pivot's variables, and those of its elements, which it absorbs.
        first, size = end, 0
        for k in range(elements[p] + 1):
            e = lists[start[p] + k] if k < elements[p] else p
            for i in lists[start[e] + (elements[p] if e == p else 0) : start[e] + length[e]]:
                if weight[i] > 0 and met[i] != p:
                    met[i], lists[end], end, size = p, i, end + 1, size + weight[i]
                    after[before[i]], before[after[i]] = after[i], before[i]
            length[e] = 0
        for i in lists[first:end]:
            for e in lists[start[i] : start[i] + elements[i]]:
                met[e], outside[e] = p, (outside[e] if met[e] == p else degree[e]) - weight[i]

        # Prune the lists of its variables, and add up what each meets outside it.
        for i in lists[first:end]:
            own, kept, external, total = start[i], start[i], 0, 0
            for e in lists[own : own + elements[i]]:
                if length[e] > 0 and outside[e] > 0:
                    lists[kept], kept, external, total = e, kept + 1, external + outside[e], total + e
                else:
                    length[e] = 0  # aggressive absorption
            middle = kept
            for j in lists[own + elements[i] : own + length[i]]:
                if weight[j] > 0 and met[j] != p:
                    lists[kept], kept, external, total = j, kept + 1, external + weight[j], total + j
            lists[kept] = lists[middle]  # there is room, as the list has lost the pivot or one of its elements
            lists[middle] = lists[own]
            lists[own], elements[i], length[i] = p, middle - own + 1, kept - own + 1
            degree[i], hashes[i] = min(degree[i], external), total
            if i >= free:
                continue

            # One that meets nothing outside goes with the pivot. One with the same list as another joins that.
            twin = p if external == 0 else bucket[total % n]
            while twin >= 0 and twin != p:
                if hashes[twin] == total and _same(start, length, lists, seen, i, twin):
                    break
                twin = collision[twin]
            if twin < 0:
                collision[i], bucket[total % n] = bucket[total % n], i
                continue
            if twin == p:  # mass elimination
                left, size = left - weight[i], size - weight[i]
            else:
                weight[twin] += weight[i]
            weight[i], length[i], ring[i], ring[twin] = 0, 0, ring[twin], ring[i]

        # Keep the principal variables, with their new degrees.
        stop, end = end, first
        for i in lists[first:stop]:
            if weight[i] > 0:
                lists[end], end, bucket[hashes[i] % n] = i, end + 1, -1
                degree[i] = min(degree[i] + size, left) - weight[i]
                least = min(least, n + degree[i])
                _append(after, before, n + degree[i] if i < free else halo, i)
        start[p], length[p], degree[p] = first, end - first, size
        order[done], done, i = p, done + 1, ring[p]
        while i != p:
            order[done], done, i = i, done + 1, ring[i]


def _append(after: Indices, before: Indices, head: int, i: int) -> None:
    """Among equal degrees, the variable that has waited longest goes first. That keeps the tree low."""
    before[i], after[i] = before[head], head
    after[before[i]], before[head] = i, i


def _same(start: Indices, length: Indices, lists: Indices32, seen: Indices, i: int, j: int) -> bool:
    """Whether two lists have the same members."""
    for k in lists[start[j] : start[j] + length[j]]:
        seen[k] = -1
    for k in lists[start[i] : start[i] + length[i]]:
        seen[k] = i
    shared = 0
    for k in lists[start[j] : start[j] + length[j]]:
        shared += seen[k] == i
    return shared == length[i] and shared == length[j]


def _compact(start: Indices, length: Indices, lists: Indices32, order: Indices, done: int) -> int:
    """Close the gaps that absorbed elements have left. Returns the new end."""
    end = start[len(order)]
    for e in order[0:done]:
        old, start[e] = start[e], end
        for i in lists[old : old + length[e]]:
            lists[end], end = i, end + 1
    return end
