"""The entries of a matrix, sorted into the rows of the ordered one, and placed in its fronts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caspar.backends.cpu.native import Indices, Indices32, filled32, native
from caspar.linalg.sparse.fronts import Fronts, row_offset
from caspar.linalg.sparse.indices import inverse
from caspar.threads import on_all_cores


class Entries(NamedTuple):
    """The tables of these names in `Tables`."""

    spans: Indices32
    sources: Indices32
    columns: Indices32
    positions: Indices32


def sorted_entries(fronts: Fronts, rows: Indices32, columns: Indices32, mirrored: bool) -> Entries:
    """A counting sort. Its stores are scattered and wait on memory, so each thread takes a range of the spans."""
    place, count = inverse(fronts.order).astype(np.int32), 2 * len(fronts.order)
    spans = np.zeros(count + 1, np.int32)
    _count(rows, columns, place, mirrored, spans)
    free, (sources, others) = spans.copy(), np.empty((2, spans[-1]), np.int32)

    def scatter(part: slice) -> None:
        _scatter(rows, columns, place, mirrored, part.start, part.stop, free, sources, others)

    on_all_cores(scatter, count, sources.nbytes)
    if mirrored:
        on_all_cores(lambda part: _mirror(spans, part.start, part.stop, free, sources, others), count, sources.nbytes)
    positions = np.zeros_like(others) if mirrored else others  # nothing else needs the columns then
    _locate(fronts.starts, fronts.border_starts, fronts.border_rows, spans, others, positions)
    return Entries(spans, sources, others, positions)


@native
def _count(rows: Indices32, columns: Indices32, place: Indices32, mirrored: int, spans: Indices32) -> None:
    for e in range(len(rows)):
        i, j = place[rows[e]], place[columns[e]]
        spans[2 * min(i, j) + 2] += 1
        if mirrored:
            spans[2 * max(i, j) + 1] += i != j
    for k in range(1, len(spans)):
        spans[k] += spans[k - 1]


@native
def _scatter(
    rows: Indices32, columns: Indices32, place: Indices32, mirrored: int, first: int, stop: int, free: Indices32,
    sources: Indices32, others: Indices32,
) -> None:  # fmt: skip
    """Into the spans from `first` to `stop`. An entry that is to be mirrored goes left of the diagonal."""
    for e in range(len(rows)):
        i, j = place[rows[e]], place[columns[e]]
        k, other = 2 * min(i, j) + 1, max(i, j)
        if mirrored and i != j:
            k, other = 2 * other, min(i, j)
        if first <= k and k < stop:
            at = free[k]
            sources[at], others[at], free[k] = e, other, at + 1


@native
def _mirror(spans: Indices32, first: int, stop: int, free: Indices32, sources: Indices32, others: Indices32) -> None:
    """Row by row, so the mirror images end up sorted by column."""
    for i in range(first // 2, len(spans) // 2):
        for e in range(spans[2 * i], spans[2 * i + 1]):
            k = 2 * others[e] + 1
            if first <= k and k < stop:
                at = free[k]
                sources[at], others[at], free[k] = sources[e], i, at + 1


@native
def _locate(
    starts: Indices, border_starts: Indices, border_rows: Indices, spans: Indices32, others: Indices32,
    positions: Indices32,
) -> None:  # fmt: skip
    """For each entry from the diagonal on, the offset of its column, as a row of its own row's front."""
    offset = filled32(len(spans) // 2, 0)
    for front in range(len(starts) - 1):
        first, stop = starts[front], starts[front + 1]
        for i in range(first, stop):
            offset[i] = row_offset(i - first)
        for k in range(border_starts[front], border_starts[front + 1]):
            offset[border_rows[k]] = row_offset(stop - first + k - border_starts[front])
        for i in range(first, stop):
            for e in range(spans[2 * i + 1], spans[2 * i + 2]):
                positions[e] = offset[others[e]]
