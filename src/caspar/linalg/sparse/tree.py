"""Elimination trees. A tree is the array of parents; each comes after its children, and that of a root is the size.

Row i of L is not zero on the paths that lead from the entries of row i of the matrix up to i (Liu, 1990). Here `order`
lists a graph's vertices as they are eliminated, `place` is its inverse, and all else counts by place.
"""

from __future__ import annotations

from caspar.backends.cpu.native import Indices, Indices32, filled, native


@native
def elimination_tree(starts: Indices, neighbours: Indices32, order: Indices, place: Indices, parent: Indices) -> None:
    """Liu's algorithm, with path compression."""
    n = len(order)
    ancestor = filled(n, n)
    for i in range(n):
        parent[i] = n
        for vertex in neighbours[starts[order[i]] : starts[order[i] + 1]]:
            j = place[vertex]
            while j < i:
                above, ancestor[j] = ancestor[j], i
                if above == n:
                    parent[j] = i
                j = above


@native
def postorder(parent: Indices, new: Indices, new_parent: Indices, first: Indices) -> None:
    """New places that make each subtree a range; and by those, the parent and the start of that range."""
    n = len(parent)
    sizes = filled(n + 1, 1)
    end = filled(n + 1, n)  # each range is filled from its end
    for child in range(n):
        sizes[parent[child]] += sizes[child]
    for k in range(n):
        child = n - 1 - k
        up = parent[child]
        own = end[up] - 1
        new[child], end[child], end[up] = own, own, end[up] - sizes[child]
        new_parent[own], first[own] = new[up] if up < n else n, own + 1 - sizes[child]


@native
def column_counts(
    starts: Indices, neighbours: Indices32, weights: Indices, order: Indices, place: Indices, parent: Indices,
    below: Indices,
) -> None:  # fmt: skip
    """The rows of L below each vertex, in postorder (Gilbert, Ng and Peyton, 1994). `below` starts as zeros.

    A path counts 1 at its start, and -1 where it joins the last path of its row. A column adds up its subtree.
    """
    n = len(order)
    ancestor = filled(n + 1, 0)
    last = filled(n, 0)
    for j in range(n):
        ancestor[j], last[j] = j, j
    for j in range(n):
        for vertex in neighbours[starts[order[j]] : starts[order[j] + 1]]:
            i = place[vertex]
            if i > j:
                joint, last[i] = last[i], j
                while ancestor[joint] != joint:
                    ancestor[joint] = ancestor[ancestor[joint]]
                    joint = ancestor[joint]
                below[j] += weights[vertex]
                below[joint] -= weights[vertex]
        if parent[j] < n:
            ancestor[j] = parent[j]
            below[parent[j]] += below[j]
