"""How a batch is solved: on which target, by which program, and in how many chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from caspar.api.batch import Together, joined, one_by_one, template_of
from caspar.api.batch_result import BatchResult, Rows
from caspar.api.compiled import Compiled
from caspar.api.inputs import Inputs
from caspar.api.result import ByName
from caspar.api.single import Single
from caspar.api.verdict import Limits
from caspar.backends.batch import Arena, Ports
from caspar.execution.progress import OUTCOME, Reason, Role
from caspar.execution.watch import progress_bar
from caspar.ir.scalar.node import F64, building
from caspar.solvers.common.method import Method

#: A callback is called after each of about so many chunks, or of more if memory is short.
WATCHED_CHUNKS = 16

#: Given a function that is to be told now and then how many members have begun, it yields what they leave, in order.
Chunks = Callable[[Callable[[int], None]], Iterator[Rows]]


class Batches:
    def __init__(self, single: Single, anew: Callable[[], Method]) -> None:
        """`anew` makes the method of `single` again, to be staged for members."""
        self.single, self.origin, self.peak, self._anew = single, single.origin, 0, anew
        self._programs: dict[Any, Together] = {}
        self._member_bytes: dict[Any, int] = {}

    def plan(self, inputs: Inputs, limits: Limits, history: bool, watched: bool) -> Chunks:
        together = self._together(inputs)

        def chunks(poll: Callable[[int], None]) -> Iterator[Rows]:
            if together is None:
                yield from one_by_one(self.single, inputs, limits._replace(time_limit=math.inf), history, poll)
                self.peak = self.single.compiled.bind(inputs[-1].parameters).space.memory.peak
            else:
                most = math.ceil(inputs.count() / WATCHED_CHUNKS) if watched else math.inf
                yield from together.chunks(inputs, limits, history, most, poll)
                self.peak = together.peak

        return chunks

    def _together(self, inputs: Inputs) -> Together | None:
        single, origin, began = self.single.compiled, self.single.origin, perf_counter()
        self.origin = origin
        apart = origin.options.get("linear_solver") == "schur" or (
            single.backend.host and origin.linear_solver == "ldlt"
        )
        if apart or single.method.prefers_gpu() or single.method.by_host:
            return None
        shapes = tuple(value.shape[value.ndim - x.ndim :] for x, value in inputs.parameters.items())
        if shapes not in self._member_bytes:
            space = single.bind(template_of(inputs, single.setup.host_needs).parameters).space
            self._member_bytes = {shapes: Arena(space, Ports((), ()), 8).bytes}
        backend = single.backend.for_batches(self._member_bytes[shapes], inputs.count())
        if (key := (backend.lanes, backend.teams)) not in self._programs:
            with building():
                method = self._anew()
            compiled = Compiled(method, backend, F64, Role.MEMBER)
            self._programs[key] = Together(compiled, origin.problem.sign, self.single.interrupt)
            origin.compile_seconds += perf_counter() - began
        together = self._programs[key]
        if not together.compiled.setup.host_needs.isdisjoint(inputs.varying):
            return None
        self.origin = origin.run_by(together.compiled.method)
        return together

    def empty(self, inputs: Inputs, limits: Limits, history: bool) -> BatchResult:
        rows: Rows = {k: np.zeros((0, *x.shape)) for k, x in enumerate(self.origin.smooth.variables)}
        rows["outcome"] = np.zeros((0, len(OUTCOME)))
        if history:
            rows["trace"] = np.zeros((0, 1))
        return BatchResult(self.origin, inputs, limits, rows, ByName(compile=0.0, setup=0.0, solve=0.0), 0)

    def collect(
        self, chunks: Chunks, inputs: Inputs, limits: Limits, callback: Any, verbose: bool, began: float
    ) -> BatchResult:
        """The time limit is for the whole batch. Members that a stop finds waiting are measured at their starts."""
        interrupt, ready, done, parts = self.single.interrupt, perf_counter(), 0, list[Rows]()

        def result(inputs: Inputs, rows: Rows) -> BatchResult:
            seconds = ByName(compile=self.origin.compile_seconds, setup=ready - began, solve=perf_counter() - ready)
            return BatchResult(self.origin, inputs, limits, rows, seconds, self.peak)

        def poll(begun: int) -> None:
            show(min(begun, count))
            if perf_counter() - ready >= limits.time_limit:
                interrupt.cancel(Reason.TIME_LIMIT)

        with progress_bar(verbose, count := inputs.count()) as show:
            poll(0)
            for rows in chunks(poll):
                parts.append(rows)
                first, done = done, done + len(rows["outcome"])
                poll(done)
                if callback and not interrupt.reason and callback(result(inputs[first:done], rows)):
                    interrupt.cancel()
        return result(inputs, joined(parts, inputs.kind and inputs.kind.gpu))
