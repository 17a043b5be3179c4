"""The short way through `solve`, for a small problem on the host that is solved again and again.

Parameters go straight into the program's buffers. What it leaves is copied out as one record, of which a result unpacks
only what it is asked for, and from which the next warm start is loaded.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from time import perf_counter
from typing import Any

import numpy as np

from caspar.analysis.multipliers import Multipliers
from caspar.api.compiled import Compiled
from caspar.api.origin import Origin
from caspar.api.result import ByName, Result
from caspar.api.verdict import STATUS, Limits
from caspar.arrays import as_floats
from caspar.errors import ModelError
from caspar.execution.progress import OUTCOME, TRACE_LENGTH, TRACED, Reason
from caspar.execution.setup import Binding
from caspar.execution.watch import SLICE, Interrupt
from caspar.ir.scalar.node import F64
from caspar.model.symbols import Named

#: After any other, the long way has more to do or to say.
_PLAIN_ENDS = {int(reason): STATUS[reason] for reason in STATUS if reason not in (Reason.NOT_FINITE, Reason.CROSSED)}


class ControlLoop:
    @staticmethod
    def suits(compiled: Compiled, parameters: Sequence[Named]) -> bool:
        """Whether the program takes in every parameter by itself, from one buffer."""
        held = [x for buffer, members in compiled.setup.inputs.items() if buffer.type == F64 for x in members]
        on_host = compiled.backend.gpu is compiled.backend.host is None and compiled.method.point is not None
        fixed = not compiled.setup.host_needs and all(None not in x.shape for x in parameters)
        return on_host and fixed and sorted(map(id, held)) == sorted(map(id, parameters))

    def __init__(self, compiled: Compiled, origin: Origin, interrupt: Interrupt, bound: Binding) -> None:
        self.compiled, self.origin, self.interrupt, self.bound = compiled, origin, interrupt, bound
        arrays, method, progress = bound.space.arrays, compiled.method, compiled.progress
        holders: Mapping[Any, Sequence[Any]] = {**method.unknowns, **compiled.setup.inputs}
        named = [x for members in holders.values() for x in members]
        self._views: dict[Any, np.ndarray] = {
            x: arrays[buffer][start : start + x.size].reshape(x.shape)
            for buffer, members in holders.items()
            for x, start in zip(members, accumulate((x.size for x in members), initial=0))
        }
        self._parameters = origin.problem.parameters
        names = [x.name for x in self._parameters]
        self._keys: dict[Any, Named] = {key: x for x in self._parameters for key in (x, x.name)}
        self._keys = {key: x for key, x in self._keys.items() if key is x or names.count(key) == 1}
        self._unloaded = {x: np.broadcast_to(math.nan, x.shape) for x in self._parameters}
        self._trace, self._request = arrays[progress.trace], arrays[progress.request]
        self._kept = [arrays[buffer] for buffer in (*method.memory.values(), *holders)]
        sizes = [*(len(arrays[buffer]) for buffer in method.memory.values()), *(x.size for x in named)]
        spans = [slice(start, start + size) for start, size in zip(accumulate(sizes, initial=0), sizes)]
        self._end = sum(sizes)
        memory, values = dict(zip(method.memory, spans)), zip(named, spans[len(method.memory) :])
        self.layout = _Layout(memory, [(x, span, x.shape) for x, span in values], self._end)
        carried = self._kept[: len(memory) + len(method.unknowns)]
        self._carried = [
            (x, slice(start, start + len(x))) for x, start in zip(carried, accumulate(map(len, carried), initial=0))
        ]
        self._limits: Limits | None = None

    def solve(self, params: Any, warm_start: Any, limits: Limits, began: float) -> Result | None:
        """None if it takes the long way after all."""
        compiled, bound, space = self.compiled, self.bound, self.bound.space
        bound.data.values.update(self._unloaded)  # type: ignore[attr-defined]
        if compiled.setup.binding is not bound or not (self._take(params) and self._start(warm_start)):
            return None
        if limits != self._limits:
            compiled.reset(space, limits, self.origin.problem.sign)
            space[compiled.progress.room] = space[compiled.progress.pause_at_row] = TRACE_LENGTH
            space[compiled.progress.pause_at_time] = SLICE
            self._limits, self._variables = limits, space.variables().copy()
        self._request[0] = self._trace[0] = 0
        self.interrupt.connect(self._request.fill)
        ready = perf_counter()
        outcome = space.run_from(self._variables)[: len(OUTCOME)].tolist()
        fallbacks, review = compiled.method.fallbacks, compiled.method.review
        if outcome[0] not in _PLAIN_ENDS or outcome[0] in fallbacks or (review and review.in_doubt(space)):
            return None
        record = np.concatenate([*self._kept, self._trace[1 : 1 + int(self._trace[0]) * len(TRACED)]])
        return Recorded(self.origin, self.layout, record, outcome, limits, (began, ready), space.memory.peak)

    def _take(self, params: Any) -> bool:
        """Load the parameters, if they are plainly right."""
        if params is not None and type(params) is not dict:
            return False
        given = {self._keys.get(key): value for key, value in (params or {}).items()}
        for x in self._parameters:
            value, view = given.get(x, x.value), self._views[x]
            if isinstance(value, float):
                value = np.array(value)
            elif type(value) is not np.ndarray or value.dtype.kind != "f":
                if not isinstance(value, (list, tuple, int, np.ndarray)):
                    return False
                try:
                    value = as_floats(value, x.name)
                except ModelError:
                    return False
            if value.shape != view.shape:
                return False
            view[...] = value
        return None not in given

    def _start(self, earlier: Any) -> bool:
        if (declared := getattr(earlier, "_declared", None)) and any(
            x.value is not then for x, then in declared.items()
        ):
            return False
        if type(earlier) is Recorded and earlier._layout is self.layout:
            for array, span in self._carried:
                array[...] = earlier._record[span]
            return True
        if earlier is not None and not (type(earlier) is Result and earlier._origin is self.origin):
            return False
        for x in self.compiled.method.problem.variables:
            own = earlier._values[x] if earlier else x.value if x.value is not None else None if x.manifold else 0.0
            if own is None:
                return False
            self._views[x][...] = own
        for (array, _), name in zip(self._carried, self.layout.memory):
            if earlier and earlier._memory[name].shape != array.shape:
                return False
            array[...] = earlier._memory[name] if earlier else math.nan
        return True


class _Layout:
    """Where a record has the memory and the arrays, and where its trace begins."""

    def __init__(self, memory: dict[str, slice], values: list[tuple[Named, slice, tuple[int, ...]]], end: int) -> None:
        self.memory, self.values, self.end = memory, values, end


class Recorded(Result):
    def __init__(
        self,
        origin: Origin,
        layout: _Layout,
        record: np.ndarray,
        outcome: list[float],
        limits: Limits,
        times: tuple[float, float],
        peak: int,
    ) -> None:
        self._origin, self._layout, self._record, self._outcome, self._limits = origin, layout, record, outcome, limits
        self._variables, self._times, self.memory_bytes = origin.problem.variables, (*times, perf_counter()), peak
        self.status, self.nit = _PLAIN_ENDS[int(outcome[0])], int(outcome[1])
        self.cost, self.initial_cost, self.optimality, self.violation = outcome[2:6]
        self.method, self.linear_solver = origin.method, origin.linear_solver
        self.target, self.dtype, self._declared = origin.target, origin.dtype, origin.declared()

    @cached_property
    def _values(self) -> Any:  # type: ignore[override]
        return {x: self._record[span].reshape(shape) for x, span, shape in self._layout.values}

    @cached_property
    def _memory(self) -> Any:  # type: ignore[override]
        return {name: self._record[span] for name, span in self._layout.memory.items()}

    @cached_property
    def _multipliers(self) -> Multipliers:  # type: ignore[override]
        return Multipliers(self._origin.problem, self._values, self._memory.get("multipliers", ()))

    @cached_property
    def message(self) -> str:  # type: ignore[override]
        return self._origin.message(self._outcome, self._limits, self._multipliers)

    @cached_property
    def history(self) -> ByName[np.ndarray]:  # type: ignore[override]
        return ByName(zip(TRACED, self._record[self._layout.end :].reshape(-1, len(TRACED)).T.copy()))

    @cached_property
    def seconds(self) -> ByName[float]:  # type: ignore[override]
        began, ready, ended = self._times
        return ByName(compile=self._origin.compile_seconds, setup=ready - began, solve=ended - ready)
