"""Where the entries of a sparse derivative belong, which set-up works out from their templates of indices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from caspar.backends.cpu.native import Indices, Indices32, native
from caspar.execution.data import Data
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Loop

#: So many trips are listed at a time, so that their entries stay in the cache.
TRIPS = 32


class EntryGroup(NamedTuple):
    """The entries of one rule. For each trip of its loops there is one for each of `rows`, `columns` and `slots`."""

    loops: tuple[Loop, ...]
    indices: Sequence[Node]
    #: Which of the indices is each entry's row, and which its column.
    rows: np.ndarray
    columns: np.ndarray
    #: The values are stored slot by slot, from `start` on.
    slots: np.ndarray
    start: Node
    #: Which entries stand for their mirror images too.
    mirrored: np.ndarray


def coordinates(groups: Sequence[EntryGroup], data: Data, by_trips: bool = False, diagonal: int = 0) -> np.ndarray:
    """Three rows: each entry's row, its column, and the place of its value. They come slot by slot, or `by_trips`.

    They end with so many entries of the `diagonal`, which have no places.
    """
    counts = [len(group.slots) * data.rows(group.loops) for group in groups]
    table, repeated = np.empty((3, sum(counts) + diagonal), np.int32), []  # as programs store them
    table[:, sum(counts) :] = np.arange(diagonal)
    for group, stop, count in zip(groups, accumulate(counts), counts):
        numbers, (rows, columns, places) = data.indices(group.indices, group.loops), table[:, stop - count : stop]
        slots = np.array([group.rows, group.columns, group.slots, group.mirrored], np.int64)
        trips, start = numbers.shape[1], data.size(group.start)
        # Where two inputs are one unknown, an entry and its mirror both lie on the diagonal.
        if _list(numbers.ravel(), trips, slots.ravel(), start, by_trips, rows, columns, places):
            mirrored = np.tile(group.mirrored, trips) if by_trips else group.mirrored.repeat(trips)
            repeated.append((stop, table[:, stop - count : stop][:, (rows == columns) & mirrored]))
    for stop, entries in reversed(repeated):
        table = np.concatenate([table[:, :stop], entries, table[:, stop:]], axis=1)
    return table


@native
def _list(
    numbers: Indices, trips: int, slots: Indices, start: int, by_trips: int, rows: Indices32, columns: Indices32,
    places: Indices32,
) -> int:  # fmt: skip
    """`slots` has a group's four arrays. Returns how many mirrored entries lie on the diagonal."""
    width, twice = len(slots) // 4, 0
    stride = width if by_trips else 1
    for block in range((trips + TRIPS - 1) // TRIPS):
        first = block * TRIPS
        for k in range(width):
            a, b, place = slots[k] * trips, slots[width + k] * trips, start + slots[2 * width + k] * trips
            e, equal = first * width + k if by_trips else k * trips + first, 0
            for trip in range(first, min(first + TRIPS, trips)):
                i, j = numbers[a + trip], numbers[b + trip]
                rows[e], columns[e], places[e], e, equal = i, j, place + trip, e + stride, equal + (i == j)
            twice += equal * slots[3 * width + k]
    return twice
