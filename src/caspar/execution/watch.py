"""Running a program while Python stays awake: for Ctrl-C, for `cancel`, and for the live display."""

from __future__ import annotations

from collections.abc import Callable

from caspar.execution.progress import Reason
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
