"""Where the entries of a sparse derivative belong, which set-up works out from their templates of indices."""

from __future__ import annotations

from collections.abc import Sequence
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


def coordinates(groups: Sequence[EntryGroup], data: Data) -> np.ndarray:
    """Three rows: each entry's row, its column, and the place of its value."""
    parts = []
    for group in groups:
        numbers = data.indices(group.indices, group.loops).astype(np.int32)  # as programs store them
        trips = np.arange(numbers.shape[1], dtype=np.int32)
        entries = np.empty((3, len(group.slots), len(trips)), np.int32)
        numbers.take(np.array([group.rows, group.columns]), 0, entries[:2], "clip")  # that mode needs no copy
        np.add((data.size(group.start) + len(trips) * group.slots).astype(np.int32)[:, None], trips, entries[2])
        parts.append(entries.reshape(3, -1))
        # Where two inputs are one unknown, an entry and its mirror both lie on the diagonal.
        if group.mirrored.any() and (twice := (entries[0] == entries[1]) & group.mirrored[:, None]).any():
            parts.append(entries[:, twice])
    return parts[0] if len(parts) == 1 else np.concatenate([np.zeros((3, 0), np.int32), *parts], axis=1)
