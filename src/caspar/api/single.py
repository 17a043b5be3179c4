"""One solve: run its program, pausing for whoever watches."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from caspar.api.compiled import Compiled
from caspar.api.control_loop import ControlLoop
from caspar.api.inputs import Inputs
from caspar.api.origin import Origin
from caspar.api.result import ByName, Result, Step
from caspar.api.verdict import Limits
from caspar.execution.progress import OUTCOME, TRACE_LENGTH, TRACED, Reason
from caspar.execution.setup import Binding
from caspar.execution.watch import QUICK, SLICE, Interrupt, live_display, run_watched
from caspar.model.symbols import Named

Callback = Callable[[Step], Any]
#: What a solve leaves: its outcome, the values of all arrays, its memory, and its trace.
Left = tuple[list[float], dict[Named, Any], dict[str, Any], np.ndarray]


class Single:
    def __init__(self, compiled: Compiled, origin: Origin, interrupt: Interrupt) -> None:
        self.compiled, self.origin, self.interrupt = compiled, origin, interrupt
        #: The origin of the program that ended the latest solve.
        self.finisher = origin
        #: There is one while solves are quick.
        self.control_loop: ControlLoop | None = None
        #: `Progress.evaluations`, at the latest point that was read.
        self.evaluations = [0, 0, 0]

    def solve(self, inputs: Inputs, limits: Limits, callback: Callback | None, verbose: bool, began: float) -> Result:
        loop, self.control_loop = self.control_loop, None
        bound, ready = self.compiled.load(inputs, limits, self.origin.problem.sign), perf_counter()
        outcome, values, memory, trace = self._finish(bound, inputs, callback, verbose)
        if bound.notes[self] and loop and loop.bound is bound:
            self.control_loop = loop
        elif bound.notes[self] and ControlLoop.suits(self.compiled, self.origin.problem.parameters):
            self.control_loop = ControlLoop(self.compiled, self.origin, self.interrupt, bound)
        if not len(trace):  # the bounds are at fault: this says how
            self.compiled.method.model.bounds.inside(inputs.start, inputs.parameters)
        return self.finisher.result(
            outcome,
            values,
            memory,
            limits,
            inputs.kind,
            _declared=self.origin.declared(),
            history=ByName(zip(TRACED, trace.T)),
            seconds=ByName(compile=self.origin.compile_seconds, setup=ready - began, solve=perf_counter() - ready),
            memory_bytes=bound.space.memory.peak,
        )

    def attempt(self, inputs: Inputs, limits: Limits) -> Left:
        return self._finish(self.compiled.load(inputs, limits, self.origin.problem.sign), inputs, None, False)

    def _finish(self, bound: Binding, inputs: Inputs, callback: Callback | None, verbose: bool) -> Left:
        return self.go_on(bound, inputs, callback, verbose, [])

    def go_on(
        self, bound: Binding, inputs: Inputs, callback: Callback | None, verbose: bool, traces: list[np.ndarray]
    ) -> Left:
        """`traces` holds the iterations before the one that the program starts at."""
        space, progress, began = bound.space, self.compiled.progress, perf_counter()
        space[progress.room] = space[progress.pause_at_row] = TRACE_LENGTH
        self.interrupt.connect(space.arrays[progress.request].fill)
        if bound.notes.get(self) and not (callback or verbose):
            space[progress.pause_at_time] = SLICE
            traces.append(self._run(bound, inputs, space.run))
            space[progress.pause_at_time] = math.inf
        if not space[progress.reason]:
            self._watch(bound, inputs, traces, callback, verbose)
        bound.notes[self] = perf_counter() - began < QUICK
        trace = traces[0] if len(traces) == 1 else np.concatenate(traces)
        return space.variables()[: len(OUTCOME)].tolist(), *self._read(bound, inputs), trace

    def _run(self, bound: Binding, inputs: Inputs, run: Callable[[], None]) -> np.ndarray:
        """Run until the program stops or pauses, and return the rows that it has traced."""
        bound.space[self.compiled.progress.filled] = bound.space.arrays[self.compiled.progress.trace][0] = 0
        run()
        if review := self.compiled.method.review:
            review.reconsider(bound, inputs.start, self.compiled.backend)
        return self._traced(bound)

    def _traced(self, bound: Binding) -> np.ndarray:
        trace = bound.space.arrays[self.compiled.progress.trace]
        return trace[1 : 1 + int(trace[0]) * len(TRACED)].reshape(-1, len(TRACED)).copy("F")

    def _watch(
        self, bound: Binding, inputs: Inputs, traces: list[np.ndarray], callback: Callback | None, verbose: bool
    ) -> None:
        """Run to the end. It is one launch, unless a callback or a full trace makes it pause."""
        space, progress, rows = bound.space, self.compiled.progress, sum(map(len, traces))
        space[progress.stepwise], seen = callback is not None, int(space[progress.nit]) + 1

        def run() -> None:
            run_watched(space.run, self.interrupt.cancel, lambda: show(rows, self._traced(bound)))

        with live_display(verbose) as show:
            while space[progress.reason] == Reason.RUNNING:
                traces.append(new := self._run(bound, inputs, run))
                show(rows, new)
                rows += len(new)
                if callback and len(new) and rows > seen and callback(self._step(bound, inputs, rows - 1, new[-1])):
                    self.interrupt.cancel()

    def _step(self, bound: Binding, inputs: Inputs, nit: int, row: np.ndarray) -> Step:
        cost, _, optimality, violation, _ = row.tolist()
        return Step(
            nit=nit,
            cost=cost,
            optimality=optimality,
            violation=violation,
            _variables=self.origin.problem.variables,
            _values=self._read(bound, inputs)[0],
            _kind=inputs.kind,
            _declared=self.origin.declared(),
        )

    def _read(self, bound: Binding, inputs: Inputs) -> tuple[dict[Named, Any], dict[str, Any]]:
        """The values of all arrays, and the memory."""
        method, space = self.compiled.method, bound.space
        self.evaluations[:] = (int(space[x]) for x in self.compiled.progress.evaluations)
        read = space.memory.copy if inputs.kind else space.memory.read
        with space.memory.active():
            values: dict[Any, Any] = method.fetch(bound, read)
            memory = {name: read(space.arrays[buffer]) for name, buffer in method.memory.items()}
        if inputs.kind:
            self.compiled.backend.finish()
        if len(values) < len(inputs.start):  # nothing reads the others
            values = method.model.bounds.inside(inputs.start, inputs.parameters) | values
        return inputs.parameters | values, memory
