"""A solve that goes on from where it stalls: in float64 after mixed precision, and by QR after the normal equations."""

from __future__ import annotations

from dataclasses import replace
from time import perf_counter

import numpy as np

from caspar.api.compiled import Compiled
from caspar.api.inputs import Inputs
from caspar.api.single import Callback, Left, Single
from caspar.api.verdict import Limits
from caspar.errors import OutOfMemory
from caspar.execution.progress import OUTCOME, TRACED, Reason, Role
from caspar.execution.setup import Binding
from caspar.ir.scalar.node import F64, building
from caspar.solvers.choose import method_for


class Escalating(Single):
    """The sturdier program is compiled only when it is needed, and the two never hold memory at once."""

    _precise: Single | None = None

    def _fallback(self, reason: Reason) -> Single:
        if self._precise is None:
            options = {**self.origin.options, **self.compiled.method.fallbacks[reason]}
            with building():
                method = method_for(self.origin.problem, self.origin.method, options)
            compiled = Compiled(method, self.compiled.backend, F64, Role.ATTENDED)
            self._precise = Escalating(compiled, self.origin.run_by(method), self.interrupt)
            self._precise.evaluations = self.evaluations
        return self._precise

    def go_on(
        self, bound: Binding, inputs: Inputs, callback: Callback | None, verbose: bool, traces: list[np.ndarray]
    ) -> Left:
        began, left = perf_counter(), super().go_on(bound, inputs, callback, verbose, traces)
        (reason, nit, _, initial_cost, *_), values, _, before = left
        self.finisher = self.origin
        if reason not in self.compiled.method.fallbacks:
            return left
        precise = self._fallback(Reason(int(reason)))
        limits = Limits._make(bound.space[getattr(self.compiled.progress, name)] for name in Limits._fields)
        inputs = replace(inputs, start={x: values[x] for x in inputs.start})
        compiled, bound.notes[self] = precise.compiled, False
        if not self.compiled.program.timings:  # a profile has yet to read them
            self.compiled.setup.binding = None
            bound.space.release()
        try:
            again = compiled.load(inputs, limits, self.origin.problem.sign)
        except OutOfMemory:
            return left
        compiled.setup.binding, spent = None, perf_counter() - began
        again.space[compiled.progress.nit], again.space[compiled.progress.time_limit] = nit, limits.time_limit - spent
        for counter, count in zip(compiled.progress.evaluations, self.evaluations):
            again.space[counter] = count
        outcome, values, memory, trace = precise.go_on(again, inputs, callback, verbose, [before[:-1]])
        outcome[OUTCOME.index("initial_cost")], trace[len(before) - 1] = initial_cost, before[-1]
        trace[len(before) :, TRACED.index("seconds")] += spent
        self.finisher = precise.finisher
        bound.space.memory.peak = max(bound.space.memory.peak, again.space.memory.peak)
        return outcome, values, memory, trace
