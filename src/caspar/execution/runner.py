"""One solve: run its program, pausing for whoever watches."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from caspar.execution.binding import Binding
from caspar.execution.display import live_display
from caspar.execution.executable import Executable
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Limits, RawResult
from caspar.execution.packing import FlatArrays
from caspar.execution.progress import OUTCOME, TRACED, Reason
from caspar.execution.watch import QUICK, Interrupt, run_watched

#: It is given the state after an iteration, with that iteration's row of the trace. True cancels the solve.
Observer = Callable[[RawResult], Any]


class Runner:
    def __init__(self, executable: Executable, interrupt: Interrupt) -> None:
        self.executable, self.interrupt = executable, interrupt
        #: When set-up ended in the latest solve.
        self.ready = 0.0

    def solve(
        self, inputs: Inputs, limits: Limits, observer: Observer | None = None, verbose: bool = False
    ) -> RawResult:
        bound, self.ready = self.executable.load(inputs, limits), perf_counter()
        return self.finish(bound, inputs, observer, verbose, [])

    def finish(
        self, bound: Binding, inputs: Inputs, observer: Observer | None, verbose: bool, traces: list[np.ndarray]
    ) -> RawResult:
        """`traces` holds the iterations before the one that the program starts at."""
        space, began = bound.space, perf_counter()
        self.interrupt.connect(space.arrays[self.executable.progress.request].fill)
        if bound.quick and not (observer or verbose):
            traces.append(self._run(bound, inputs, space.run))
        if not space.slots[0]:  # the reason
            self._watch(bound, inputs, traces, observer, verbose)
        bound.quick = perf_counter() - began < QUICK * (space.slots[1] or 1)  # the iterations
        return self.read(bound, inputs, traces[0] if len(traces) == 1 else np.concatenate(traces))

    def _run(self, bound: Binding, inputs: Inputs, run: Callable[[], None]) -> np.ndarray:
        """Run until the program stops or pauses, and return what it has traced."""
        progress, review = self.executable.progress, self.executable.review
        trace = bound.space.arrays[progress.trace]
        bound.space.slots[progress.filled.slot] = trace[0] = 0.0
        run()
        if review and review.in_doubt(bound.space):
            review.reconsider(bound, inputs.start, self.executable.backend)
        return _filled(trace)

    def _watch(
        self, bound: Binding, inputs: Inputs, traces: list[np.ndarray], observer: Observer | None, verbose: bool
    ) -> None:
        """Run to the end. It is one launch, unless an observer or a full trace makes it pause."""
        space, progress, rows = bound.space, self.executable.progress, sum(map(len, traces)) // len(TRACED)
        space[progress.stepwise], space[progress.pause_at_time] = observer is not None, math.inf
        seen = int(space[progress.nit]) + 1

        def run() -> None:
            run_watched(space.run, self.interrupt.cancel, lambda: show(rows, _filled(space.arrays[progress.trace])))

        with live_display(verbose) as show:
            while space[progress.reason] == Reason.RUNNING:
                traces.append(new := self._run(bound, inputs, run))
                show(rows, new)
                rows += len(new) // len(TRACED)
                if observer and len(new) and rows > seen and observer(self.at_row(bound, inputs, rows - 1, new)):
                    self.interrupt.cancel()

    def at_row(self, bound: Binding, inputs: Inputs, nit: int, trace: np.ndarray) -> RawResult:
        """The state, with the outcome of the trace's last row."""
        raw, last = self.read(bound, inputs, trace), dict(zip(TRACED, trace[-len(TRACED) :].tolist()), nit=nit)
        return raw._replace(outcome=[last.get(name, value) for name, value in zip(OUTCOME, raw.outcome)])

    def read(self, bound: Binding, inputs: Inputs, trace: np.ndarray) -> RawResult:
        executable, space, point = self.executable, bound.space, bound.point
        read = space.memory.copy if inputs.kind else space.memory.read
        with space.memory.active():
            point = (
                executable.placements.fetch(bound, read)
                if point is None
                else FlatArrays(read(point.flat), point.layout)
            )
            memory = FlatArrays(read(bound.memory.flat), bound.memory.layout)
        if inputs.kind:
            executable.backend.finish()
        if bound.point is None and len(point) < len(executable.added):  # nothing reads the others
            point = executable.bounds.inside(inputs.start, inputs.parameters) | point
        state = space.slots[: executable.progress.nhev.slot + 1].tolist()
        outcome, evaluations = state[: len(OUTCOME)], state[-3:]
        return RawResult(
            executable.algorithm, outcome, inputs.parameters, point, memory, trace, space.memory.peak, evaluations
        )


def _filled(trace: np.ndarray) -> np.ndarray:
    return trace[1 : 1 + int(trace.item(0)) * len(TRACED)].copy()
