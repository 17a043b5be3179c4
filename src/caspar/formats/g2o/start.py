"""Where the poses start: as the file has them, or by the chordal relaxation."""

from __future__ import annotations

from typing import Any

import numpy as np

from caspar.compiler.lower.values import evaluate
from caspar.formats.g2o.graph import Edges, Graph
from caspar.formats.g2o.landmarks import observed
from caspar.formats.g2o.tags import BETWEEN, POINT_PRIOR, POSE_PRIOR, POSITION_PRIOR
from caspar.model.geometry.chordal import chordal_start
from caspar.model.geometry.numeric import nearest_rotations, split, stored
from caspar.model.geometry.relaxation import anchored, components


def from_file(graph: Graph) -> np.ndarray:
    """The file's poses. Those without a vertex are placed by measurements along a spanning tree from those with one.

    The tree prefers edges between near ids: those are odometry, whereas a loop closure may be false. Priors come last.
    """
    from scipy.sparse import csgraph, csr_array  # slow to import

    group, poses, known = graph.group, graph.poses.values, graph.poses.lines >= 0
    if known.all():
        return poses
    world, (pairs, measured, _) = len(poses), _links(graph)
    roots = np.flatnonzero(anchored(np.append(known, True), pairs)[:world])
    # One edge from the world's origin to each root, and each of the others both ways.
    tails = np.concatenate([np.full(len(roots), world), pairs[:, 0], pairs[:, 1]])
    heads = np.concatenate([roots, pairs[:, 1], pairs[:, 0]])
    steps = np.concatenate([poses[roots], measured, evaluate(group(measured).inverse().data)])
    keys, edges = np.unique(tails * (world + 1) + heads, return_index=True)
    lengths = np.where(np.maximum(tails, heads) == world, world + np.minimum(tails, heads), abs(tails - heads)) + 1
    lengths[: len(roots)] = 1
    links = csr_array((lengths[edges], np.array([tails[edges], heads[edges]], np.int32)), shape=(world + 1, world + 1))
    parent = csgraph.breadth_first_order(csgraph.minimum_spanning_tree(links), world, directed=False)[1][:world]
    placed = steps[edges[np.searchsorted(keys, parent.astype(int) * (world + 1) + np.arange(world))]]
    # Each pose is relative to its parent. Skipping to the grandparent halves the depth of the tree.
    while len(below := np.flatnonzero(parent != world)):
        outer: Any = group(placed[parent[below]])
        placed[below], parent[below] = evaluate((outer @ group(placed[below])).data), parent[parent[below]]
    return placed


def chordal(graph: Graph, poses: np.ndarray, held: np.ndarray) -> np.ndarray:
    """The chordal start, in the frame that the held poses and the priors give, or else in that of `poses`."""
    group: Any = graph.group
    world, (pairs, measured, information) = len(poses), _links(graph)
    value, fixed = np.vstack([poses, group.identity().value]), np.append(held, True)
    found = chordal_start(group, pairs[:, 0], pairs[:, 1], measured, information, value=value, fixed=fixed).value
    return _aligned(graph, found[:world], np.append(np.flatnonzero(held), pairs[pairs[:, 0] == world, 1]))


def _links(graph: Graph) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs of poses, the measurements between them with the sensors' offsets taken out, and their information.

    A prior that says something of the rotation is a link from the world, which is numbered after the poses.
    """
    group, links = graph.group, []
    for edges in (edges for edges in graph.edges.values() if edges.kind in (BETWEEN, POSE_PRIOR)):
        pairs, (measured, roots) = edges.ends, _without_offsets(graph, edges)
        used: Any = slice(None)
        if edges.kind is POSE_PRIOR:
            pairs = np.insert(pairs, 0, len(graph.poses.ids), axis=1)
            used = roots[:, :, group.dimension :].any(axis=(1, 2))
        links.append((pairs[used], measured[used], roots[used].mT @ roots[used]))
    pairs, measured, information = map(np.concatenate, zip(*links))
    return pairs, measured, information


def _without_offsets(graph: Graph, edges: Edges) -> tuple[np.ndarray, np.ndarray]:
    """Oᵢ Z Oⱼ⁻¹, and the roots of the information turned into the frame of pose j. Lever arms do not change those."""
    if not edges.offsets or not len(edges.ends):
        return edges.measured, edges.roots
    group: Any = graph.group
    *first, last = edges.offsets
    measured = group(edges.measured) @ group(last).inverse()
    turn, d, roots = split(group, last)[0], group.dimension, edges.roots.copy()
    for k in range(0, group.dof - d + 1, d):  # the translation's columns, and in 3-D the rotation's
        roots[:, :, k : k + d] @= turn.mT
    return evaluate((group(first[0]) @ measured if first else measured).data), roots


def _aligned(graph: Graph, poses: np.ndarray, placed: np.ndarray) -> np.ndarray:
    """The poses, with each component that has none of `placed` moved rigidly onto its known positions (Kabsch)."""
    d, marks = graph.group.dimension, graph.landmarks
    rows, targets = [len(poses) + np.flatnonzero(marks.fixed)], [marks.values[marks.fixed]]
    weights = [np.ones(len(rows[0]))]
    for priors in graph.of_kind(POSE_PRIOR, POSITION_PRIOR, POINT_PRIOR):
        rows.append(graph.numbered(priors)[:, 0])
        targets.append(priors.measured[:, :d])
        weights.append(np.square(priors.roots[:, :, :d]).sum(axis=(1, 2)))
    row, target, weight = map(np.concatenate, (rows, targets, weights))
    component = components(len(poses) + len(marks.ids), graph.pairs())
    if not (loose := np.setdiff1d(component[row[weight > 0]], component[placed])).size:
        return poses
    rotations, translations = split(graph.group, poses)
    source = np.vstack([translations, observed(graph, poses, marks.values)])[row]
    for label in loose:
        own, moved = component[row] == label, component[: len(poses)] == label
        here, there = (np.average(x[own], axis=0, weights=weight[own]) for x in (source, target))
        spread = (weight[own, None] * (target[own] - there)).T @ (source[own] - here)
        # Of the turns that fit equally well, as about a single position or a line of them, take the least.
        least = (1e-9 * abs(spread).max() if own.sum() > 1 and spread.any() else 1) * np.eye(d)
        (turn,), _ = nearest_rotations((spread + least)[None])
        rotations[moved], translations[moved] = turn @ rotations[moved], (translations[moved] - here) @ turn.T + there
    return np.where(np.isin(component[: len(poses), None], loose), stored(rotations, translations), poses)
