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
    parts = [np.zeros((3, 0), np.int64)]
    for group in groups:
        numbers = data.indices(group.indices, group.loops)
        trips = numbers.shape[1]
        places = (data.size(group.start) + trips * group.slots)[:, None] + np.arange(trips)
        entries = np.array([numbers[group.rows], numbers[group.columns], places])
        parts.append(entries.reshape(3, -1))
        if group.mirrored.any():  # where two inputs are one unknown, an entry and its mirror both lie on the diagonal
            parts.append(entries[:, (entries[0] == entries[1]) & group.mirrored[:, None]])
    return np.concatenate(parts, axis=1)
