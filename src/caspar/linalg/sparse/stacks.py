"""Where fronts lie in memory. A front is done with once its parent is assembled, so a few stay in the cache for all.

Each job has two stacks, and a front goes on the one that its children are not on.
"""

from __future__ import annotations

from caspar.backends.cpu.native import Indices, filled, native


@native
def stack_fronts(parent: Indices, sizes: Indices, bases: Indices) -> int:
    """Find the start of each front, and return the room for all. The last front of a job must be a root here."""
    n = len(parent)
    children = filled(n + 1, 0)
    height = filled(n + 1, 0)
    stack = filled(n, 0)
    room = filled(2 * n + 1, 0)
    for f in range(n):  # a front lies on its elder siblings
        if parent[f] < n:
            height[f], children[parent[f]] = children[parent[f]], children[parent[f]] + sizes[f]
    for k in range(n):  # and they start where their grandparent will
        f = n - 1 - k
        up, stack[f] = parent[f], 2 * f
        if up < n:
            stack[f] = stack[up] + 1 - stack[up] % 2 * 2
            height[f] += height[parent[up]]
        room[stack[f] + 1] = max(room[stack[f] + 1], height[f] + sizes[f])
    for k in range(2 * n):
        room[k + 1] += room[k]
    for f in range(n):
        bases[f] = room[stack[f]] + height[f]
    return room[2 * n]
