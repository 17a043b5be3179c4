"""Many solves of one model: one program for all members, in chunks that fit in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from caspar.api.batch_result import Rows
from caspar.api.compiled import Compiled
from caspar.api.inputs import Inputs
from caspar.api.single import Single
from caspar.api.verdict import Limits
from caspar.arrays import library_of, on_host
from caspar.backends.batch import Batch, Ports
from caspar.errors import DeviceError
from caspar.execution.packing import join, split
from caspar.execution.progress import OUTCOME, TRACE_LENGTH, TRACED
from caspar.execution.setup import Binding
from caspar.execution.watch import Interrupt, run_watched
from caspar.ir.program.language import Buffer

#: The share of free memory that a chunk may take.
HEADROOM = 0.8


def template_of(inputs: Inputs, needs: Any = ()) -> Inputs:
    """What members share, with zeros for the rest. Parameters that set-up `needs` are those of the first member."""
    shared = inputs.changed(lambda value: value, lambda rows: np.zeros(rows.shape[1:]))
    shared.parameters |= {x: rows[0] for x, rows in inputs.varying.items() if x in needs}
    return shared


class Together:
    """Members that run side by side, each with its own copy of what the program writes."""

    def __init__(self, compiled: Compiled, sign: int, interrupt: Interrupt) -> None:
        self.compiled, self.sign, self.interrupt, self.peak = compiled, sign, interrupt, 0

    def chunks(
        self, inputs: Inputs, limits: Limits, history: bool, most: float, poll: Callable[[int], None]
    ) -> Iterator[Rows]:
        """What the members leave, at most so many at a time. `poll` is told now and then how many have begun."""
        compiled, progress, count = self.compiled, self.compiled.progress, inputs.count()
        bound = compiled.load(template_of(inputs), limits, self.sign)
        space = bound.space
        space[progress.room] = room = min(limits.max_iter + 1, TRACE_LENGTH) if history else 0
        space[progress.stepwise] = compiled.backend.stepwise
        kept = {
            buffer: len(space.arrays[buffer])
            for buffer in (*compiled.method.unknowns, *compiled.method.memory.values())
        }
        kept |= {compiled.program.state: len(OUTCOME), progress.trace: room and 1 + room * len(TRACED)}
        taken = tuple(self._varying(inputs[:0], bound, None))
        ports = Ports(taken, tuple((x, n) for x, n in kept.items() if n), progress.reason)
        with space.memory.active():
            space.store_variables()
            if ports not in bound.notes:
                bound.notes[ports] = compiled.module.bind_batch(space, ports)
            batch: Batch = bound.notes[ports]
            batch.signal(progress.request, 0)
            width = 8 * (sum(kept.values()) + sum(len(space.arrays[buffer]) for buffer in taken))
            size = int(min(count, most, HEADROOM * (space.memory.free() - batch.bytes_for(count)) / width))
        if size < 1:
            raise DeviceError(f"There is no room for one member, of {width + batch.bytes_for(1):,} bytes")
        self.interrupt.connect(lambda reason: batch.signal(progress.request, reason))
        for first in range(0, count, size):
            part = inputs[first : first + size]
            left = self._run(batch, bound, part, lambda first=first: poll(first + batch.begun()))  # type: ignore[misc]
            self.peak = space.memory.peak + size * width
            yield self._rows(left, part.count(), history)

    def _varying(self, inputs: Inputs, bound: Binding, gpu: int | None) -> dict[Buffer, Any]:
        """The buffers in which members differ, each with a function that gives its rows."""
        method, varying = self.compiled.method, inputs.varying
        values = self.compiled.added | inputs.parameters | inputs.start
        holders: dict[Buffer, Sequence[Any]] = {**self.compiled.setup.inputs, **method.unknowns}
        found: dict[Buffer, Any] = {
            buffer: partial(join, [values[x] for x in arrays], arrays, gpu)
            for buffer, arrays in holders.items()
            if len(bound.space.arrays[buffer]) and any(x in varying for x in arrays)
        }
        for name, buffer in method.memory.items():
            rows = inputs.memory.get(name)
            if rows is not None and rows.shape[1:] == bound.space.arrays[buffer].shape != (0,):
                found[buffer] = lambda rows=rows: rows
        return found

    def _run(self, batch: Batch, bound: Binding, inputs: Inputs, poll: Callable[[], None]) -> dict[Buffer, Any]:
        backend, count = self.compiled.backend, inputs.count()
        with library_of(backend.gpu) as xp:
            taken = [
                xp.ascontiguousarray(xp.asarray(rows())) for rows in self._varying(inputs, bound, backend.gpu).values()
            ]
            left = {buffer: xp.empty((count, length)) for buffer, length in batch.ports.outputs}
            backend.await_caller()
            run_watched(lambda: batch.run(count, taken, list(left.values())), self.interrupt.cancel, poll)
            return left if inputs.kind else {buffer: on_host(rows) for buffer, rows in left.items()}

    def _rows(self, left: dict[Buffer, Any], count: int, history: bool) -> Rows:
        compiled, method, nothing = self.compiled, self.compiled.method, np.zeros((count, 0))
        point = {
            x: part
            for buffer, symbols in method.unknowns.items()
            for x, part in split(left.get(buffer, nothing), symbols)
        }
        rows: Rows = {k: point[x] for k, x in enumerate(method.problem.variables)}
        rows |= {name: left.get(buffer, nothing) for name, buffer in method.memory.items()}
        return (
            rows
            | {"outcome": left[compiled.program.state]}
            | ({"trace": left[compiled.progress.trace]} if history else {})
        )


def one_by_one(
    single: Single, inputs: Inputs, limits: Limits, history: bool, poll: Callable[[int], None]
) -> Iterator[Rows]:
    """For members that each fill the device, or that each need their own set-up."""
    variables, room = single.origin.smooth.variables, min(limits.max_iter + 1, TRACE_LENGTH)
    for k in range(inputs.count()):
        poll(k)
        outcome, values, memory, trace = single.attempt(inputs[k], limits)
        rows: Rows = {number: values[x] for number, x in enumerate(variables)}
        rows.update({**memory, "outcome": np.array(outcome)}.items())
        if history:
            rows["trace"] = np.r_[min(len(trace), room), np.resize(trace, room * len(TRACED))]
        yield {key: row[None] for key, row in rows.items()}


def joined(chunks: Sequence[Rows], gpu: int | None) -> Rows:
    if len(chunks) == 1:
        return chunks[0]
    with library_of(gpu) as xp:
        return {key: xp.concatenate([xp.asarray(rows[key]) for rows in chunks]) for key in chunks[0]}
