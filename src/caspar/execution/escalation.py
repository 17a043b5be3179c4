"""A solve that goes on from where it stalls: in float64 after mixed precision, by QR after the normal equations, and
with a factorisation after conjugate gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from caspar.errors import OutOfMemory
from caspar.execution.binding import Binding
from caspar.execution.executable import Executable
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Limits, RawResult
from caspar.execution.progress import OUTCOME, TRACED, Reason
from caspar.execution.runner import Observer, Runner
from caspar.execution.watch import Interrupt


class EscalatingRunner(Runner):
    """The sturdier program is compiled only when it is needed, and the two never hold memory at once."""

    def __init__(
        self, executable: Executable, interrupt: Interrupt, in_float64: Callable[[Mapping[str, Any]], Executable]
    ) -> None:
        """`in_float64` compiles the same method with some other options."""
        super().__init__(executable, interrupt)
        self._in_float64 = in_float64
        self._sturdier: dict[float, Runner] = {}

    def finish(
        self, bound: Binding, inputs: Inputs, observer: Observer | None, verbose: bool, traces: list[np.ndarray]
    ) -> RawResult:
        began, executable = perf_counter(), self.executable
        first = super().finish(bound, inputs, observer, verbose, traces)
        reason, nit, _, initial_cost, *_ = first.outcome
        if reason not in executable.fallbacks or (reason == Reason.NOT_FINITE and inputs.has_nan()):
            return first
        if reason not in self._sturdier:
            compiled = self._in_float64(executable.fallbacks[Reason(int(reason))])
            self._sturdier[reason] = EscalatingRunner(compiled, self.interrupt, self._in_float64)
        limits = Limits._make(bound.space[getattr(executable.progress, name)] for name in Limits._fields)
        schedule = {name: x for name, x in first.memory.items() if name.startswith("graduation")}  # it goes on too
        inputs = replace(inputs, start={x: first.point[x] for x in inputs.start}, memory={**inputs.memory, **schedule})
        sturdier = self._sturdier[reason].executable
        bound.quick = False
        if not executable.code.timings:  # a profile has yet to read them
            executable.setup.binding = None
            bound.views.clear()
            bound.point = bound.memory = None
            bound.space.release()
        try:
            again = sturdier.load(inputs, limits)
        except OutOfMemory:
            return first
        sturdier.setup.binding, spent, width = None, perf_counter() - began, len(TRACED)
        again.space[sturdier.progress.nit], again.space[sturdier.progress.time_limit] = nit, limits.time_limit - spent
        raw = self._sturdier[reason].finish(again, inputs, observer, verbose, [first.trace[:-width]])
        raw.outcome[OUTCOME.index("initial_cost")] = initial_cost
        raw.trace[: len(first.trace)] = first.trace
        raw.trace[len(first.trace) + TRACED.index("seconds") :: width] += spent
        return raw._replace(peak=max(first.peak, raw.peak))
