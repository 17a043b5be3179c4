"""The progress of a solve or a batch, on a terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from caspar.execution.progress import TRACED


@contextmanager
def live_display(enabled: bool) -> Iterator[Callable[[int, np.ndarray], None]]:
    """Yields `show(first, rows)`, which prints those rows of the trace, numbered from `first`, that are new."""
    if not enabled:
        yield lambda first, rows: None
        return
    from rich.console import Console

    console, shown = Console(stderr=True, highlight=False), 0

    def show(first: int, rows: np.ndarray) -> None:
        nonlocal shown
        table = rows.reshape(-1, len(TRACED))
        lines = [
            f"{nit:9d}  {cost:15.8e}  {optimality:10.2e}  {violation:9.2e}  {damping:9.1e}  {seconds:9.4f}"
            for nit, (cost, seconds, optimality, violation, damping) in enumerate(table, first)
            if nit >= shown
        ]
        shown = max(shown, first + len(table))
        if lines:
            console.print("\n".join(lines))

    console.print(
        f"{'iteration':>9}  {'cost':>15}  {'optimality':>10}  {'violation':>9}  {'damping':>9}  {'seconds':>9}",
        style="bold",
    )
    with console.status("solving"):
        yield show


@contextmanager
def progress_bar(enabled: bool, total: int) -> Iterator[Callable[[int], None]]:
    """Yields `show(done)`."""
    if not enabled:
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task("solving", total=total)
        yield lambda done: bar.update(task, completed=done)
