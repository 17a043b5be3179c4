"""Bundle adjustments and pose graphs, before and after."""

from __future__ import annotations

from typing import Any

import numpy as np

from caspar.analysis.figures import BLUE, ORANGE, before_and_after, drawing, thinned
from caspar.outputs import FileName


def scene(points: list[np.ndarray], centres: list[np.ndarray], errors: list[np.ndarray], path: FileName | None) -> Any:
    """Each list holds the start and the end. `centres` are the cameras', and `errors` are in pixels."""
    count, sizes = len(points[0]), [np.linalg.norm(e, axis=1).clip(1e-3, 1e4) for e in errors]
    with drawing(path, 13, 4.4) as figure:
        for axes, seen in before_and_after(figure, [np.vstack(pair) for pair in zip(points, centres)], 3):
            axes.plot(*seen[:count][thinned(count)].T, ".", color=BLUE, markersize=1.5, alpha=0.5, markeredgewidth=0)
            axes.plot(*seen[count:].T, "^", color=ORANGE, markersize=4)
        shown = np.nan_to_num(np.vstack([np.nanpercentile(seen, [4, 96], axis=0), seen[count:]]))
        centre, radius = (shown.max(0) + shown.min(0)) / 2, 0.6 * np.ptp(shown, axis=0).max() or 1
        axes.set(xlim=centre[0] + radius * np.array([-1, 1]), ylim=centre[1] + radius * np.array([-1, 1]))
        axes = figure.add_subplot(1, 3, 3, title="Reprojection errors", xlabel="pixels", xscale="log")
        bins = np.geomspace(1e-2, max(np.nanmax(sizes[0], initial=1), 1), 60)
        for name, size, colour in zip(("before", "after"), sizes, ("0.6", BLUE)):
            axes.hist(size[size > 0], bins, color=colour, alpha=0.7, label=f"{name}: median {np.nanmedian(size):.2f}")
        axes.legend(frameon=False)
    return figure


def graph(positions: list[np.ndarray], poses: int, edges: np.ndarray, path: FileName | None) -> Any:
    """Landmarks follow the poses. Edges between neighbours in the order of ids are odometry, and others close loops."""
    closing = abs(edges[:, 0] - edges[:, 1]) > 1
    with drawing(path, 10, 5) as figure:
        for axes, seen in before_and_after(figure, positions):
            for own, colour, width in ((edges[closing], ORANGE, 0.3), (edges[~closing], BLUE, 0.7)):
                lines = np.pad(seen[own], ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, 2)
                axes.plot(*lines.T, color=colour, linewidth=width)
            axes.plot(*seen[np.setdiff1d(np.arange(poses), edges)].T, ".", color=BLUE, markersize=3)
            axes.plot(*seen[poses:].T, ".", color="0.3", markersize=3)
    return figure
