"""Where fronts lie in memory. A front is done with once its parent is assembled, so a few stay in the cache for all.

Each job has two stacks, and a front goes on the one that its children are not on.
"""

from __future__ import annotations

import numpy as np

from caspar.linalg.sparse.indices import Indices, grouped, offsets


def stacked(parent: Indices, sizes: Indices) -> tuple[Indices, int]:
    """The start of each front, and the room for all. The last front of a job must be a root here."""
    n = len(parent)
    root, (children, starts) = parent == n, grouped(parent, n + 1)
    ends, earlier = offsets(sizes[children]), np.empty(n, np.int64)
    earlier[children] = ends[:-1] - ends[starts[parent[children]]]  # the room of a front's elder siblings
    height = _up_to_the_root(np.append(parent, n)[parent], np.where(root, 0, earlier))
    job, depth = (_up_to_the_root(parent, steps) for steps in (np.where(root, np.arange(n), 0), ~root))
    stack, room = 2 * job + depth % 2, np.zeros(2 * n, np.int64)
    np.maximum.at(room, stack, height + sizes)
    return offsets(room)[stack] + height, int(room.sum())


def _up_to_the_root(parent: Indices, values: np.ndarray) -> Indices:
    """Sums over each vertex and its ancestors, by pointer jumping."""
    n = len(parent)
    above, sums = np.append(parent, n), np.append(values, 0)
    while above.min() < n:
        sums, above = sums + sums[above], above[above]
    return sums[:n]
