"""What a pose graph may leave unsaid: which poses to hold, and where those without a vertex start."""

from __future__ import annotations

from typing import Any

import numpy as np

from caspar.compiler.lower.values import evaluate
from caspar.formats.g2o.records import PoseGroup


def anchored(marked: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The marked poses, and the first of each component that has none."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    links = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(marked), len(marked)))
    _, component = csgraph.connected_components(links, directed=False)
    labels, firsts = np.unique(component, return_index=True)
    marked = marked.copy()
    marked[firsts[~np.isin(labels, component[marked])]] = True
    return marked


def completed(
    group: PoseGroup, poses: np.ndarray, known: np.ndarray, pairs: np.ndarray, measured: np.ndarray
) -> np.ndarray:
    """`poses`, with those not known placed by measurements along a spanning tree from those that are.

    The tree prefers edges between near ids: those are odometry, whereas a loop closure may be false.
    """
    from scipy.sparse import csgraph, csr_array

    world, roots = len(poses), np.flatnonzero(anchored(known, pairs))
    # Each edge both ways, and one from the world's origin to each root.
    tails = np.concatenate([pairs[:, 0], pairs[:, 1], np.full(len(roots), world)])
    heads = np.concatenate([pairs[:, 1], pairs[:, 0], roots])
    steps = np.concatenate([measured, evaluate(group(measured).inverse().data), poses[roots]])
    keys, edges = np.unique(tails * (world + 1) + heads, return_index=True)
    lengths = np.where(tails == world, 0.5, abs(tails - heads))
    links = csr_array((lengths[edges], np.array([tails[edges], heads[edges]], np.int32)), shape=(world + 1, world + 1))
    parent = csgraph.breadth_first_order(csgraph.minimum_spanning_tree(links), world, directed=False)[1][:world]
    placed = steps[edges[np.searchsorted(keys, parent.astype(int) * (world + 1) + np.arange(world))]]
    # Each pose is relative to its parent. Skipping to the grandparent halves the depth of the tree.
    while len(below := np.flatnonzero(parent != world)):
        outer: Any = group(placed[parent[below]])
        placed[below], parent[below] = evaluate((outer @ group(placed[below])).data), parent[parent[below]]
    return placed
