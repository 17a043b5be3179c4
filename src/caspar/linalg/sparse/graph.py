"""The graph of a symmetric matrix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caspar.backends.cpu.native import Indices, Indices32, filled, native
from caspar.linalg.sparse.indices import changes, inverse, offsets


class Graph(NamedTuple):
    """Each vertex has a sorted run of neighbours, and stands for `weights` rows of the matrix."""

    starts: Indices
    neighbours: Indices32
    weights: Indices

    @staticmethod
    def of(a: Indices, b: Indices, vertex: Indices) -> Graph:
        """From entries (a, b), and each row's vertex."""
        weights = np.bincount(vertex)
        pairs = np.empty(2 * len(a), np.int32)
        a, b, vertex = (np.ascontiguousarray(x, np.int32) for x in (a, b, vertex))
        pairs = pairs[: _edges(a, b, vertex, pairs)]
        starts, (unsorted, neighbours) = np.zeros(len(weights) + 1, np.int64), np.empty((2, len(pairs)), np.int32)
        _adjacency(pairs, starts, unsorted, neighbours)
        return Graph(starts, neighbours[: starts[-1]], weights)

    @property
    def size(self) -> int:
        return len(self.weights)

    @property
    def edges(self) -> int:
        return len(self.neighbours) // 2

    def degrees(self) -> Indices:
        return self.starts[1:] - self.starts[:-1]

    def within(self, kept: np.ndarray) -> Graph:
        edges, place = np.repeat(kept, self.degrees()) & kept[self.neighbours], np.cumsum(kept, dtype=np.int32) - 1
        starts = offsets(edges)[self.starts[np.append(kept, True)]]
        return Graph(starts, place[self.neighbours[edges]], self.weights[kept])

    def supervariables(self) -> Indices:
        """A number for each vertex, the same for those whose rows have the same pattern."""
        # Patterns are told apart by sums of hashes. If two should collide, there is merely more fill.
        own = hashes(0, self.size)
        return classes(own + np.diff(offsets(own[self.neighbours])[self.starts]))


def hashes(start: int, count: int) -> Indices:
    """Scattered numbers for a range of integers. Importing `numpy.random` would take longer than most analyses."""
    result = np.arange(start + 1, start + count + 1)
    for _ in range(2):
        result *= 0x5851F42D4C957F2D
        result ^= result >> 29
    return result


def classes(sums: Indices) -> Indices:
    """A number for each distinct sum, in order of first appearance, by which minimum degree breaks ties."""
    order = np.argsort(sums)
    new = changes(sums[order])
    return inverse(np.argsort(np.minimum.reduceat(order, np.flatnonzero(new))))[np.cumsum(new) - 1][inverse(order)]


@native
def _edges(a: Indices32, b: Indices32, vertex: Indices32, pairs: Indices32) -> int:
    """List the two ends of each edge, but not again for the next entries of the same block. Returns the length."""
    count, last_i, last_j = 0, 0, 0
    for e in range(len(a)):
        i, j = vertex[a[e]], vertex[b[e]]
        if i != j and (i != last_i or j != last_j):
            pairs[count], pairs[count + 1], count, last_i, last_j = i, j, count + 2, i, j
    return count


@native
def _adjacency(pairs: Indices32, starts: Indices, unsorted: Indices32, neighbours: Indices32) -> None:
    """Two counting sorts, with the duplicates dropped between them."""
    n = len(starts) - 1
    ends = filled(n + 1, 0)
    seen = filled(n, -1)
    for i in pairs[0 : len(pairs)]:
        ends[i + 1] += 1
    for i in range(n):
        ends[i + 1] += ends[i]
    for e in range(len(pairs) // 2):
        i, j = pairs[2 * e], pairs[2 * e + 1]
        unsorted[ends[i]], unsorted[ends[j]] = j, i
        ends[i] += 1
        ends[j] += 1
    start, kept = 0, 0
    for i in range(n):
        for j in unsorted[start : ends[i]]:
            if seen[j] != i:
                seen[j], unsorted[kept] = i, j
                kept += 1
        start, ends[i], starts[i + 1] = ends[i], starts[i], kept
    for i in range(n):
        for j in unsorted[starts[i] : starts[i + 1]]:
            neighbours[ends[j]] = i
            ends[j] += 1
