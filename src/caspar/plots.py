"""Pictures of a problem and of its solve. Each returns a figure of Matplotlib, and saves it if `path` is given."""

from __future__ import annotations

from typing import Any

import numpy as np

from caspar.analysis.figures import BLUE, ORANGE, convergence, drawing, plain, thinned
from caspar.analysis.sparsity import pattern_of
from caspar.api.problem import Problem
from caspar.api.result import Result
from caspar.api.solver import Solver
from caspar.arrays import on_host
from caspar.model.expr import asexpr
from caspar.model.printing import brief
from caspar.outputs import FileName

__all__ = ["convergence", "iterates", "sensitivity", "sparsity"]


def sparsity(problem: Problem, path: FileName | None = None, *, params: Any = None) -> Any:
    """The Hessian of the Lagrangian, and the Jacobian of the constraints if there are any."""
    whole, values = problem._at_start(None, params)
    gaps = [c.gap for c in whole.constraints]
    patterns = {"Hessian": pattern_of([whole.objective, *gaps], whole.variables, values, order=2)}
    patterns |= {"Constraints' Jacobian": pattern_of(gaps, whole.variables, values)} if gaps else {}
    with drawing(path, 5 * len(patterns), 5) as figure:
        for k, (title, pattern) in enumerate(patterns.items()):
            (rows, columns), (m, n) = pattern.nonzero(), pattern.shape
            cells = np.histogram2d(rows, columns, (min(m, 400), min(n, 400)), ((0, m), (0, n)))[0] > 0
            axes = figure.add_subplot(1, len(patterns), k + 1, xlabel="unknown")
            axes.set_title(f"{title}: {len(rows):,} entries")
            extent = -0.5, n - 0.5, m - 0.5, -0.5
            axes.imshow(cells, "Blues", vmin=0, vmax=1.2, extent=extent, aspect="auto", interpolation="nearest")
            axes.spines[:].set_visible(True)
    return figure


def iterates(solver: Solver, path: FileName | None = None, **arguments: Any) -> Any:
    """Solve with `solve`'s arguments, and draw the path along its first two principal components."""
    solve: Any = solver.solve
    points = [on_host(solve(**arguments | {"max_iter": 0}).x)]
    result = solve(**arguments | {"callback": lambda step: points.append(on_host(step.x))})
    centred = np.nan_to_num(np.array(points) - np.mean(points, axis=0))
    u, s, _ = np.linalg.svd(np.pad(centred, ((0, 1), (0, 1))), full_matrices=False)
    along, shares = (u[:-1, :2] * s[:2]).T, s[:2] ** 2 / max(s @ s, 1e-300)
    with drawing(path, 6, 4.5) as figure:
        axes = figure.add_subplot(title=f"The iterates: {result.status} after {result.nit}")
        axes.plot(*along, color="0.7", linewidth=1, zorder=1)
        figure.colorbar(axes.scatter(*along, c=range(len(points)), s=18, zorder=2), label="iteration")
        axes.plot(*along[:, -1], "*", color=ORANGE, markersize=14)
        axes.set(xlabel=f"first component ({shares[0]:.0%})", ylabel=f"second component ({shares[1]:.0%})")
    return figure


def sensitivity(result: Result, x: Any, p: Any, path: FileName | None = None) -> Any:
    """dx*/dp, as bars if either is one number, and else as a map."""
    names = [plain(e if isinstance(e, str) else brief(asexpr(e), 30)) for e in (x, p)]
    slopes = on_host(result.sensitivity(x, p))
    slopes = np.reshape(slopes, (-1, np.size(on_host(result[p]))))
    with drawing(path, 6, 4) as figure:
        axes = figure.add_subplot(title=f"Sensitivity of {names[0]} to {names[1]}")
        if 1 in slopes.shape:
            shown = thinned(20 * slopes.size)
            axes.bar(np.arange(slopes.size)[shown], slopes.ravel()[shown], color=BLUE)
            axes.set(xlabel=f"entry of {names[len(slopes) == 1]}")
        else:
            most = np.nanmax(abs(slopes), initial=1e-300)
            image = axes.imshow(slopes, "RdBu_r", vmin=-most, vmax=most, aspect="auto", interpolation="nearest")
            figure.colorbar(image)
            axes.set(xlabel=f"entry of {names[1]}", ylabel=f"entry of {names[0]}")
        axes.xaxis.get_major_locator().set_params(integer=True)
    return figure
