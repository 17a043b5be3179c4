"""Where the entries of a sparse derivative belong, which set-up works out from their templates of indices."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from caspar.execution.data import Data
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Loop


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


def coordinates(groups: Sequence[EntryGroup], data: Data, by_trips: bool = False) -> np.ndarray:
    """Three rows: each entry's row, its column, and the place of its value. They come slot by slot, or `by_trips`."""
    counts = [len(group.slots) * data.rows(group.loops) for group in groups]
    table, repeated = np.empty((3, sum(counts)), np.int32), []  # as programs store them
    for group, stop, count in zip(groups, accumulate(counts), counts):
        numbers = data.indices(group.indices, group.loops).astype(np.int32)
        trips, own = np.arange(numbers.shape[1], dtype=np.int32), table[:, stop - count : stop]
        starts, mirrored = (data.size(group.start) + len(trips) * group.slots).astype(np.int32), group.mirrored
        if by_trips:
            numbers, trips = np.ascontiguousarray(numbers.T), trips[:, None]
        else:
            starts, mirrored = starts[:, None], mirrored[:, None]
        rows, columns, places = own.reshape(3, *np.broadcast_shapes(starts.shape, trips.shape))
        numbers.take(group.rows, int(by_trips), rows, "clip")  # that mode needs no copy
        numbers.take(group.columns, int(by_trips), columns, "clip")
        np.add(starts, trips, places)
        # Where two inputs are one unknown, an entry and its mirror both lie on the diagonal.
        if mirrored.any() and (twice := (rows == columns) & mirrored).any():
            repeated.append((stop, own[:, twice.ravel()]))
    for stop, entries in reversed(repeated):
        table = np.concatenate([table[:, :stop], entries, table[:, stop:]], axis=1)
    return table
