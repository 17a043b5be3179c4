"""Solves on a `KeptState`."""

from __future__ import annotations

from time import perf_counter

from caspar.execution.executable import Executable
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Limits, RawResult
from caspar.execution.runner import Observer, Runner
from caspar.execution.watch import Interrupt
from caspar.linalg.sparse.incremental.fields import PANELS
from caspar.solvers.least_squares.incremental.state import KeptState

#: A factor with no more panels is so cheap that no step is local.
FEW_PANELS = 64


class IncrementalRunner(Runner):
    def __init__(self, executable: Executable, interrupt: Interrupt) -> None:
        super().__init__(executable, interrupt)
        self.state = KeptState(executable)
        self.latest: RawResult | None = None

    def solve(
        self, inputs: Inputs, limits: Limits, observer: Observer | None = None, verbose: bool = False
    ) -> RawResult:
        state, executable = self.state, self.executable
        with state.lock:
            if executable.bounds.written:
                inputs.start = executable.bounds.inside(inputs.start, inputs.parameters | inputs.start)
            bound = executable.begin(state.load(inputs.parameters | inputs.start), inputs, limits)
            bound.space[state.layout.local] = state.edited and state.forest.counters[PANELS] > FEW_PANELS
            self.ready, reviews = perf_counter(), executable.review.count
            raw = self.latest = self.finish(bound, inputs, observer, verbose, [])
            state.linearised = raw.point if executable.review.count == reviews else None
            return raw
