"""Long, thin graphs, such as those of trajectories, for which no library is needed.

The levels of a breadth-first search make any matrix block tridiagonal. If they are narrow, that is as good an order as
any, and all that is left to analyse is a path with a vertex for each level.
"""

from __future__ import annotations

import numpy as np

from caspar.linalg.sparse.indices import Indices, changes, inverse, offsets, pack, ranges

#: The search gives up at a level this wide, or after so many levels and one more for each of so many entries.
WIDEST, LEVELS, ENTRIES_PER_LEVEL = 96, 500, 100
#: Bisection stops at runs of this many levels.
RUN = 4


def levels(size: int, rows: Indices, columns: Indices) -> Indices | None:
    """Each row's distance from the first, if the graph is thin. Rows that touch no other get levels of their own."""
    apart = rows != columns
    a, b = np.concatenate([rows[apart], columns[apart]]), np.concatenate([columns[apart], rows[apart]])
    neighbours, degrees = np.sort(pack(a, b)) & 0xFFFFFFFF, np.bincount(a, minlength=size)
    starts, level, unseen = offsets(degrees), np.empty(size, np.int64), degrees > 0
    current, count = np.flatnonzero(unseen)[:1], 0
    while len(current):
        if len(current) > WIDEST or count > LEVELS + len(rows) // ENTRIES_PER_LEVEL:
            return None
        level[current], unseen[current], count = count, False, count + 1
        reached = neighbours[ranges(starts[current], degrees[current])]
        reached = np.sort(reached[unseen[reached]])
        current = reached[changes(reached)] if len(reached) else np.flatnonzero(unseen)[:1]
    alone = np.flatnonzero(degrees == 0)
    level[alone] = count + np.arange(len(alone))
    return level


def by_bisection(count: int) -> Indices:
    """Nested dissection of a path: a vertex comes the later, the higher the power of two that divides its number."""
    number = np.arange(1, count + 1)
    return inverse(np.argsort(np.maximum(number & -number, RUN // 2), kind="stable"))
