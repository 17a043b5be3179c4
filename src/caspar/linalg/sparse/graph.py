"""The graph of a symmetric matrix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caspar.backends.cpu.native import Indices, Indices32, filled, filled32, native
from caspar.linalg.sparse.indices import grouped, offsets


class Graph(NamedTuple):
    """Each vertex has a run of neighbours, and stands for `weights` rows of the matrix."""

    starts: Indices
    neighbours: Indices32
    weights: Indices

    @staticmethod
    def of(a: Indices, b: Indices, vertex: Indices) -> Graph:
        """From entries (a, b), and each row's vertex."""
        weights = np.bincount(vertex)
        a, b = (np.ascontiguousarray(x, np.int32) for x in (a, b))
        starts, pairs = np.zeros(len(weights) + 2, np.int64), np.empty(2 * len(a), np.int32)
        neighbours = np.empty(_edges(a, b, vertex.astype(np.int32), pairs, starts), np.int32)
        _adjacency(pairs, starts, neighbours)
        return Graph(starts[:-1], neighbours[: starts[-2]], weights)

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

    def sorted(self) -> Graph:
        neighbours = np.empty_like(self.neighbours)
        _transpose(self.starts, self.neighbours, neighbours)
        return self._replace(neighbours=neighbours)

    def merged(self, vertex: Indices) -> Graph:
        """Each vertex becomes part of a new one."""
        weights = np.bincount(vertex, self.weights).astype(np.int64)
        starts, neighbours = np.zeros(len(weights) + 1, np.int64), np.empty_like(self.neighbours)
        members = grouped(vertex, len(weights))[0]
        _merge(self.starts, self.neighbours, vertex.astype(np.int32), members, starts, neighbours)
        return Graph(starts, neighbours[: starts[-1]], weights)

    def hashed(self, closed: bool) -> Indices:
        """For each vertex, the sum of its neighbours' hashes; and of its own, if `closed`."""
        own = hashes(0, self.size) >> 20  # so that no sum overflows
        sums = own * closed
        _add_neighbours(self.starts, self.neighbours, own, sums)
        return sums

    def supervariables(self) -> Indices:
        """A number for each vertex, the same for those whose rows have the same pattern."""
        return classes(self.hashed(closed=True))  # if two hashes should collide, there is merely more fill


def hashes(start: int, count: int) -> Indices:
    """Scattered numbers for a range of integers. Importing `numpy.random` would take longer than most analyses."""
    result = np.arange(start + 1, start + count + 1)
    for _ in range(2):
        result *= 0x5851F42D4C957F2D
        result ^= result >> 29
    return result


def classes(sums: Indices) -> Indices:
    """A number for each distinct sum, in order of first appearance, by which minimum degree breaks ties."""
    numbers = np.empty(len(sums), np.int64)
    _number(sums & 2**62 - 1, numbers)
    return numbers


@native
def _number(keys: Indices, numbers: Indices) -> None:
    """By a hash table, with linear probing. It has the first item with each key."""
    table = filled32(2 * len(keys) + 1, -1)
    count = 0
    for i in range(len(keys)):
        at = keys[i] % len(table)
        while table[at] >= 0 and keys[table[at]] != keys[i]:
            at = (at + 1) % len(table)
        if table[at] < 0:
            table[at], numbers[i], count = i, count, count + 1
        numbers[i] = numbers[table[at]]


@native
def _edges(a: Indices32, b: Indices32, vertex: Indices32, pairs: Indices32, starts: Indices) -> int:
    """List and count the ends of each edge, but not again for the next entries of a block. Returns the length."""
    count, last_i, last_j = 0, 0, 0
    for e in range(len(a)):
        i, j = vertex[a[e]], vertex[b[e]]
        if i != j and (i != last_i or j != last_j):
            pairs[count], pairs[count + 1], count, last_i, last_j = i, j, count + 2, i, j
            starts[i + 2] += 1
            starts[j + 2] += 1
    return count


@native
def _adjacency(pairs: Indices32, starts: Indices, neighbours: Indices32) -> None:
    """A counting sort, as in `grouped`. Then duplicates are dropped."""
    seen = filled32(len(starts), -1)
    for i in range(1, len(starts)):
        starts[i] += starts[i - 1]
    for e in range(len(neighbours) // 2):
        i, j = pairs[2 * e], pairs[2 * e + 1]
        neighbours[starts[i + 1]], neighbours[starts[j + 1]] = j, i
        starts[i + 1] += 1
        starts[j + 1] += 1
    start, kept = 0, 0
    for i in range(len(starts) - 2):
        for j in neighbours[start : starts[i + 1]]:
            neighbours[kept], kept, seen[j] = j, kept + (seen[j] != i), i
        start, starts[i + 1] = starts[i + 1], kept


@native
def _transpose(starts: Indices, neighbours: Indices32, result: Indices32) -> None:
    count = filled(len(starts), 0)
    for i in range(len(starts) - 1):
        for j in neighbours[starts[i] : starts[i + 1]]:
            result[starts[j] + count[j]], count[j] = i, count[j] + 1


@native
def _merge(
    starts: Indices, neighbours: Indices32, vertex: Indices32, members: Indices, new_starts: Indices, new: Indices32
) -> None:
    seen = filled32(len(new_starts), -1)
    kept = 0
    for member in members[0 : len(members)]:
        i = vertex[member]
        seen[i] = i
        for other in neighbours[starts[member] : starts[member + 1]]:
            j = vertex[other]
            new[kept], kept, seen[j] = j, kept + (seen[j] != i), i
        new_starts[i + 1] = kept


@native
def _add_neighbours(starts: Indices, neighbours: Indices32, own: Indices, sums: Indices) -> None:
    for i in range(len(sums)):
        for j in neighbours[starts[i] : starts[i + 1]]:
            sums[i] += own[j]
