"""Many solves of one model: one program for all members, in chunks that fit in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.backends.batch import Arena, Batch, Ports
from caspar.backends.device import Device
from caspar.backends.exchange import library_of
from caspar.errors import DeviceError
from caspar.execution.binding import Binding
from caspar.execution.executable import Executable
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Limits
from caspar.execution.packing import join, split
from caspar.execution.progress import OUTCOME, TRACE_LENGTH, TRACED
from caspar.execution.runner import Runner
from caspar.execution.watch import Interrupt, run_watched
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import REAL

#: The share of free memory that a chunk may take.
HEADROOM = 0.8
#: A callback is called after each of about so many chunks, or of more if memory is short.
WATCHED_CHUNKS = 16
#: A member is small up to so many bytes, however many others there are, as its result must not depend on that. QR has
#: no register tiles, so it gains from a lane of its own for longer.
SMALL, SMALL_FOR_QR = 32 << 10, 256 << 10

#: What members leave, a row for each: under its number among the method's unknowns, each of those; under its name, each
#: part of the memory; and "outcome" and perhaps "trace". The keys mean the same in every process.
Rows = dict[int | str, Any]
#: Given a function that is to be told now and then how many members have begun, it yields what they leave, in order.
Chunks = Callable[[Callable[[int], None]], Iterator[Rows]]


class BatchRunner:
    """Chooses between members side by side and one after another. `algorithm` and `peak` are the latest batch's."""

    def __init__(self, runner: Runner, for_members: Callable[[Device], Executable] | None) -> None:
        """`for_members` compiles the runner's method for one member among many, if it can be one."""
        self.runner, self.algorithm, self.peak = runner, runner.executable.algorithm, 0
        self._for_members = for_members
        self._programs: dict[Any, SideBySide] = {}
        self._sizes: dict[Any, tuple[int, bool]] = {}

    def plan(self, inputs: Inputs, limits: Limits, history: bool = False, watched: bool = False) -> Chunks:
        together = self._side_by_side(inputs)
        self.algorithm = (together or self.runner).executable.algorithm

        def chunks(poll: Callable[[int], None]) -> Iterator[Rows]:
            if together is None:
                yield from self._one_by_one(inputs, limits._replace(time_limit=math.inf), history, poll)
            else:
                most = math.ceil(inputs.count() / WATCHED_CHUNKS) if watched else math.inf
                yield from together.chunks(inputs, limits, history, most, poll)
                self.peak = together.peak

        return chunks

    def solve(self, inputs: Inputs, limits: Limits, history: bool = False) -> Rows:
        return joined(list(self.plan(inputs, limits, history)(lambda begun: None)), inputs.kind and inputs.kind.gpu)

    def _side_by_side(self, inputs: Inputs) -> SideBySide | None:
        single = self.runner.executable
        on_host = single.backend.host and single.algorithm.linear_solver == "ldlt"
        if self._for_members is None or single.prefers_gpu or on_host:
            return None
        shapes = tuple(value.shape[value.ndim - x.ndim :] for x, value in inputs.parameters.items())
        if shapes not in self._sizes:
            space = single.bind(template_of(inputs, single.setup.host_needs).parameters).space
            own = Arena(space, Ports((), ()), 8)
            data = sum(array.nbytes for x, array in space.arrays.items() if x not in own.starts and x.type >= REAL)
            most = SMALL_FOR_QR if single.algorithm.linear_solver == "qr" else SMALL
            self._sizes = {shapes: (own.bytes, own.bytes + data <= most)}
        backend = single.backend.for_batches(*self._sizes[shapes])
        if (key := (backend.lanes, backend.teams)) not in self._programs:
            self._programs[key] = SideBySide(self._for_members(backend), self.runner.interrupt)
        together = self._programs[key]
        return together if together.executable.setup.host_needs.isdisjoint(inputs.varying) else None

    def _one_by_one(self, inputs: Inputs, limits: Limits, history: bool, poll: Callable[[int], None]) -> Iterator[Rows]:
        """For members that each fill the device, or that each need their own set-up."""
        variables, room = self.runner.executable.problem.variables, min(limits.max_iter + 1, TRACE_LENGTH)
        added = len(variables) > len(inputs.start)  # a fallback would leave rows without those unknowns
        runner = Runner(self.runner.executable, self.runner.interrupt) if added else self.runner
        for k in range(inputs.count()):
            poll(k)
            raw = runner.solve(inputs[k], limits)
            rows: Rows = {number: raw.point[x] for number, x in enumerate(variables)}
            rows.update({**raw.memory, "outcome": np.array(raw.outcome)}.items())
            if history:
                rows["trace"] = np.r_[
                    min(len(raw.trace) // len(TRACED), room), np.resize(raw.trace, room * len(TRACED))
                ]
            self.peak = raw.peak
            yield {key: row[None] for key, row in rows.items()}


def template_of(inputs: Inputs, needs: Any = ()) -> Inputs:
    """What members share, with zeros for the rest. Parameters that set-up `needs` are those of the first member."""
    shared = inputs.changed(lambda value: value, lambda rows: np.zeros(rows.shape[1:]))
    shared.parameters |= {x: rows[0] for x, rows in inputs.varying.items() if x in needs}
    return shared


class SideBySide:
    """Members that run side by side, each with its own copy of what the program writes."""

    def __init__(self, executable: Executable, interrupt: Interrupt) -> None:
        self.executable, self.interrupt, self.peak = executable, interrupt, 0
        #: The workspace of the latest batch, and the launches that have been tied to it.
        self._space: Any = None
        self._batches: dict[Ports, Batch] = {}

    def chunks(
        self, inputs: Inputs, limits: Limits, history: bool, most: float, poll: Callable[[int], None]
    ) -> Iterator[Rows]:
        """What the members leave, at most so many at a time. `poll` is told now and then how many have begun."""
        compiled, progress, count = self.executable, self.executable.progress, inputs.count()
        bound = compiled.load(template_of(inputs), limits)
        space = bound.space
        space[progress.room] = room = min(limits.max_iter + 1, TRACE_LENGTH) if history else 0
        space[progress.stepwise] = compiled.backend.stepwise
        results = [*(part.buffer for part in compiled.placements), *compiled.memory.values()]
        kept = {buffer: len(space.arrays[buffer]) for buffer in results}
        kept |= {compiled.code.state: len(OUTCOME), progress.trace: room and 1 + room * len(TRACED)}
        taken = tuple(self._varying(inputs[:0], bound, None))
        ports = Ports(taken, tuple((x, n) for x, n in kept.items() if n), progress.reason)
        with space.memory.active():
            space.store_variables()
            if space is not self._space:
                self._space, self._batches = space, {}
            if ports not in self._batches:
                self._batches[ports] = compiled.module.bind_batch(space, ports)
            batch = self._batches[ports]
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
        unknowns, varying = {part.buffer: part.symbols for part in self.executable.placements}, inputs.varying
        values = self.executable.added | inputs.parameters | inputs.start
        holders: dict[Buffer, Sequence[Any]] = {**self.executable.setup.inputs, **unknowns}
        found: dict[Buffer, Any] = {
            buffer: partial(join, [values[x] for x in arrays], arrays, gpu)
            for buffer, arrays in holders.items()
            if len(bound.space.arrays[buffer]) and any(x in varying for x in arrays)
        }
        for name, buffer in self.executable.memory.items():
            rows = inputs.memory.get(name)
            if rows is not None and rows.shape[1:] == bound.space.arrays[buffer].shape != (0,):
                found[buffer] = lambda rows=rows: rows
        return found

    def _run(self, batch: Batch, bound: Binding, inputs: Inputs, poll: Callable[[], None]) -> dict[Buffer, Any]:
        backend, count = self.executable.backend, inputs.count()
        with library_of(backend.gpu) as xp:
            taken = [
                xp.ascontiguousarray(xp.asarray(rows())) for rows in self._varying(inputs, bound, backend.gpu).values()
            ]
            left = {buffer: xp.empty((count, length)) for buffer, length in batch.ports.outputs}
            backend.await_caller()
            run_watched(lambda: batch.run(count, taken, list(left.values())), self.interrupt.cancel, poll)
            return left if inputs.kind else {buffer: on_host(rows) for buffer, rows in left.items()}

    def _rows(self, left: dict[Buffer, Any], count: int, history: bool) -> Rows:
        compiled, nothing = self.executable, np.zeros((count, 0))
        point = {
            x: value
            for part in compiled.placements
            for x, value in split(left.get(part.buffer, nothing), part.symbols).items()
        }
        rows: Rows = {k: point[x] for k, x in enumerate(compiled.problem.variables)}
        rows |= {name: left.get(buffer, nothing) for name, buffer in self.executable.memory.items()}
        if history:
            rows["trace"] = left[compiled.progress.trace]
        return rows | {"outcome": left[compiled.code.state]}


def joined(chunks: Sequence[Rows], gpu: int | None) -> Rows:
    if len(chunks) == 1:
        return chunks[0]
    with library_of(gpu) as xp:
        return {key: xp.concatenate([xp.asarray(rows[key]) for rows in chunks]) for key in chunks[0]}
