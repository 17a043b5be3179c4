"""Figures of Matplotlib, drawn from plain arrays."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from caspar.errors import CasparError, ModelError, unknown_name
from caspar.outputs import FileName, file_aside

#: More points than this are thinned out.
MOST_POINTS = 40_000
SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
BLUE, ORANGE = "#1f6fb2", "#e07b00"


def require_matplotlib(path: FileName | None) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise CasparError("Plots need Matplotlib. Install Caspar with its extra `plot`")
    if path and (suffix := Path(path).suffix.lower()) not in ("", *SUFFIXES):
        raise unknown_name("kind of picture", suffix, SUFFIXES)


@contextmanager
def drawing(path: FileName | None, width: float = 10, height: float = 4) -> Iterator[Any]:
    """A figure that is saved if there is a path. Otherwise pyplot has it, for `show` and for notebooks."""
    require_matplotlib(path)
    import matplotlib.figure

    make = matplotlib.figure.Figure if path else importlib.import_module("matplotlib.pyplot").figure
    with matplotlib.rc_context({"axes.spines.top": False, "axes.spines.right": False}):
        yield (figure := make(figsize=(width, height), layout="constrained"))
        if path:
            with file_aside(path) as aside, aside.open("wb") as file:
                figure.savefig(file, dpi=110, format=aside.suffix[1:] or "png")


def plain(text: str) -> str:
    return text.replace("$", r"\$")


def convergence(result: Any, path: FileName | None = None) -> Any:
    """The cost, the optimality and the violation at each iteration."""
    if not result.history:
        raise ModelError("This batch has no history to plot. Solve it with history=True")
    with drawing(path) as figure:
        left, right = figure.subplots(1, 2)
        history = {name: np.atleast_2d(rows)[:200].T for name, rows in result.history.items()}
        style = {
            "marker": "." if len(history["cost"]) < 60 else None,
            "alpha": max(history["cost"].shape[1] ** -0.5, 0.2),
        }
        left.plot(history["cost"], color=BLUE, **style)
        costs = history["cost"][np.isfinite(history["cost"])]
        wide = costs.size and costs.min() > 0 and costs.max() > 10 * costs.min()
        left.set(title="Cost", xlabel="iteration", yscale="log" if wide else "linear")
        for name, colour in (("optimality", BLUE), ("violation", ORANGE)):
            if (history[name] > 0).any():
                lines = right.semilogy(np.where(history[name] > 0, history[name], np.nan), color=colour, **style)
                lines[0].set_label(name)
                right.legend(frameon=False)
        right.set(title="Distance from a solution", xlabel="iteration")
        for axes in (left, right):
            axes.xaxis.get_major_locator().set_params(integer=True)
        status = f": {result.status}" if np.ndim(result.status) == 0 else ""
        figure.suptitle(f"{result.method} on {result.target}{status}")
    return figure


def before_and_after(figure: Any, clouds: list[np.ndarray], columns: int = 2) -> Iterator[tuple[Any, np.ndarray]]:
    """Axes on one scale for two clouds of points, each with its points as seen across the second's flattest side."""
    after = clouds[1][np.isfinite(clouds[1]).all(axis=1)]
    centre = np.median(after, axis=0) if len(after) else np.zeros(after.shape[1])
    distances = np.linalg.norm(after - centre, axis=1)
    near = (after - centre)[distances <= 3 * np.percentile(distances, 80)] if len(after) else after
    view = np.eye(2) if after.shape[1] == 2 else np.linalg.eigh(near.T @ near)[1][:, :0:-1]
    shared = None
    for k, (title, cloud) in enumerate(zip(("Before", "After"), clouds)):
        shared = figure.add_subplot(1, columns, k + 1, sharex=shared, sharey=shared, title=title, aspect="equal")
        yield shared, (cloud - centre * (after.shape[1] > 2)) @ view


def thinned(count: int) -> slice:
    return slice(None, None, count // MOST_POINTS + 1)
