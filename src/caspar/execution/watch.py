"""Running a program while Python stays awake: for Ctrl-C, for `cancel`, and for the live display."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from caspar.execution.progress import TRACED, Reason
from caspar.threads import in_background

POLL_SECONDS = 0.05
#: A thread that keeps Ctrl-C alive costs more than a small solve. So after one whose iterations took less than QUICK
#: seconds each, the next runs in the caller's thread, until its first step that ends after SLICE seconds.
QUICK, SLICE = 0.05, 0.02


class Interrupt:
    """A request to stop, from any thread. It reaches the program that is running, or the next one to run."""

    def __init__(self) -> None:
        self.reason = Reason.RUNNING
        self._signal: Callable[[float], None] | None = None

    def clear(self) -> None:
        self.reason, self._signal = Reason.RUNNING, None

    def connect(self, signal: Callable[[float], None]) -> None:
        self._signal = signal
        if self.reason:
            signal(self.reason)

    def cancel(self, reason: Reason = Reason.CANCELLED) -> None:
        self.reason = self.reason or reason
        if signal := self._signal:
            signal(self.reason)


def run_watched(run: Callable[[], None], cancel: Callable[[], None], poll: Callable[[], None]) -> None:
    """`run` in a thread, and `poll` meanwhile. Whatever interrupts the wait cancels the run before it goes on up."""
    with in_background(run, cancel) as task:
        while not task.done.wait(POLL_SECONDS):
            poll()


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
