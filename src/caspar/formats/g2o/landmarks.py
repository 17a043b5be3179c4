"""Where landmarks start, given the poses that see them."""

from __future__ import annotations

import numpy as np

from caspar.formats.g2o.graph import Edges, Graph
from caspar.formats.g2o.tags import BEARING, BETWEEN, POINT_PRIOR, SIGHTING
from caspar.model.geometry.numeric import split

#: Rows of landmarks (m,), a point for each (m, d), and its information (m, d, d).
Evidence = tuple[np.ndarray, np.ndarray, np.ndarray]
#: The weight, against the others, of a direction of which nothing is known.
FAINT = 1e-9


def located(graph: Graph, poses: np.ndarray, points: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """`points`, with those that are not kept placed by their observations and priors."""
    if kept.all():
        return points
    priors = [(x.ends[:, 0], x.measured, x.roots.mT @ x.roots) for x in graph.of_kind(POINT_PRIOR)]
    return np.where(kept[:, None], points, observed(graph, poses, points, *priors))


def observed(graph: Graph, poses: np.ndarray, points: np.ndarray, *more: Evidence) -> np.ndarray:
    """`points`, each at the weighted mean of its sightings and `more`, or else where its bearings cross."""
    for bearings in graph.of_kind(BEARING):
        points = _triangulated(points, bearings, poses, _typical_length(graph))
    evidence = [*(_sighted(graph, edges, poses) for edges in graph.of_kind(SIGHTING)), *more]
    return _mean(points, *map(np.concatenate, zip(*evidence))) if evidence else points


def _sighted(graph: Graph, edges: Edges, poses: np.ndarray) -> Evidence:
    frames, origins = split(graph.group, poses[edges.ends[:, 0]])
    for turns, shifts in (split(graph.group, offsets) for offsets in edges.offsets):
        frames, origins = frames @ turns, origins + np.matvec(frames, shifts)
    roots = edges.roots @ frames.mT
    return edges.ends[:, 1], origins + np.matvec(frames, edges.measured), roots.mT @ roots


def _triangulated(points: np.ndarray, bearings: Edges, poses: np.ndarray, length: float) -> np.ndarray:
    """Nearest to each landmark's rays. If they do not meet ahead of the poses, it lies `length` along one of them."""
    seers, rows = poses[bearings.ends[:, 0]], bearings.ends[:, 1]
    origins, angles = seers[:, :2], seers[:, 2] + bearings.measured[:, 0]
    rays = np.column_stack([np.cos(angles), np.sin(angles)])
    across = np.eye(2) - rays[:, :, None] * rays[:, None]
    found = _mean(points, rows, origins + length * rays, bearings.roots**2 * across)
    behind = np.vecdot(found[rows] - origins, rays) < 1e-3 * length
    found[rows[behind]] = (origins + length * rays)[behind]
    return found


def _mean(points: np.ndarray, rows: np.ndarray, seen: np.ndarray, information: np.ndarray) -> np.ndarray:
    """`points`, with each that `rows` names at the p that minimises Σ (p − seen)ᵀ Ω (p − seen)."""
    named, firsts, rows = np.unique(rows, return_index=True, return_inverse=True)
    d, found = points.shape[1], points.copy()
    total, pull = np.zeros((len(named), d, d)), np.zeros((len(named), d))
    np.add.at(total, rows, information)
    np.add.at(pull, rows, np.matvec(information, seen - seen[firsts][rows]))
    size = total.trace(axis1=1, axis2=2)[:, None, None]
    size[size == 0] = 1
    found[named] = seen[firsts] + np.linalg.solve(total / size + FAINT * np.eye(d), pull[..., None] / size)[..., 0]
    return found


def _typical_length(graph: Graph) -> float:
    """The median of the ranges and steps that were measured."""
    lengths = [np.hypot(*edges.measured[:, :2].T) for edges in graph.of_kind(BETWEEN, SIGHTING)]
    return (float(np.median(np.concatenate(lengths))) if lengths else 0) or 1
