"""The loop around a method: one minimisation, or a sequence of subproblems as in the augmented Lagrangian."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import or_

from caspar.execution.progress import Progress, Reason
from caspar.ir.program.language import Buffer, Var, when
from caspar.ir.scalar.node import BOOL, FALSE, Node, Scalar


class OuterLoop:
    """One minimisation, to the user's tolerance."""

    def __init__(self, progress: Progress) -> None:
        self.progress, self.tol = progress, progress.tol
        #: The point or the function was changed from outside, so the method must begin again. That is an iteration.
        self.changed = Var(BOOL)
        self.memory: dict[str, Buffer] = {}

    def run(self, minimise: Callable[[], None]) -> None:
        """`minimise` stages a method that runs until it stops or pauses."""
        self.resume()
        minimise()

    def resume(self) -> None:
        self.progress.resume(~self.fresh())

    def fresh(self) -> Node:
        return ~self.progress.started | self.changed

    def continues(self) -> Node:
        """Whether a fresh function is so like the last that the method should keep the length of its steps."""
        return FALSE

    def ended(self, *reasons: Reason) -> Node:
        return reduce(or_, (self.progress.reason.eq(reason) for reason in reasons))

    def begun(self) -> None:
        """The method has measured a fresh point."""
        with when(self.changed):
            self.progress.count_step()
        self.progress.started.set(True)
        self.changed.set(False)

    def record(self, **values: Scalar) -> None:
        self.progress.record(**values)

    def prepare(self) -> None:
        """Take what an earlier solve left in the memory."""

    def remember(self) -> None:
        """Fill the memory."""

    def begin_again(self) -> None:
        """Restart the method after it has stopped, if another iteration is allowed."""
        progress = self.progress
        progress.reason.set(Reason.RUNNING)
        progress.stop(progress.nit >= progress.max_iter, Reason.MAX_ITERATIONS)
        self.changed.set(progress.running())
