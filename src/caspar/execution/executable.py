"""What compiling leaves: code, buffers, named slots and the steps of set-up. Solves, batches and exports run it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from caspar.backends.code import Code, Module
from caspar.backends.device import Device
from caspar.execution.binding import Binding
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Algorithm, Limits
from caspar.execution.packing import FlatArrays
from caspar.execution.progress import TRACE_LENGTH, Progress, Reason, Role
from caspar.execution.setup import Setup
from caspar.execution.unknowns import Placements
from caspar.execution.watch import SLICE
from caspar.ir.program.language import Buffer


@dataclass(eq=False)
class Executable:
    algorithm: Algorithm
    #: The problem as the method takes it, which may have more unknowns and constraints than it was given; its bounds;
    #: and the sign of the user's cost.
    problem: Any
    bounds: Any
    sign: int
    #: The defaults of `max_iter` and `tol`; and whether one solve has enough work to fill a GPU.
    defaults: tuple[int, float]
    prefers_gpu: bool
    #: The reasons for stopping after which float64 may get further, with which other options.
    fallbacks: Mapping[Reason, Mapping[str, Any]]
    #: What one solve leaves for the next; NaN where it left nothing. "multipliers" is λ in cost + λ·gap.
    memory: dict[str, Buffer]
    #: The host's part of the method, if it has one: it may refuse a start, and take back a stop.
    review: Any
    #: Where a program that keeps its state between solves has it. It then has no steps of set-up.
    kept: Any
    progress: Progress
    setup: Setup
    #: Where the unknowns lie; and where the point that was tried last does, if it is kept in the same form.
    placements: Placements
    trials: Placements
    code: Code
    #: These are not stored: where it runs; and the method and the program that were staged, for reports on them.
    backend: Device
    method: Any
    program: Any

    def __post_init__(self) -> None:
        #: The start of any unknowns that the method has added.
        self.added = {x: np.broadcast_to(0.0, x.shape) for x in self.problem.variables if None not in x.shape}
        self._first_state: tuple[Any, Any] = None, None

    @cached_property
    def module(self) -> Module:
        return self.backend.load(self.code)

    def bind(self, parameters: Mapping[Any, Any]) -> Binding:
        self.backend.await_caller()
        return self.setup.bind(self.module, parameters)

    def load(self, inputs: Inputs, limits: Limits) -> Binding:
        """Get ready for a new solve. With a host, it pauses when its trace is full or SLICE has passed."""
        return self.begin(self.bind(inputs.parameters), inputs, limits)

    def begin(self, bound: Binding, inputs: Inputs, limits: Limits) -> Binding:
        """The same, once the parameters are in place."""
        space = bound.space
        if limits is not self._first_state[0] and limits != self._first_state[0]:
            self._first_state = limits, self.first_state(limits).data
        space.slots[:] = self._first_state[1]
        write, start, memory = space.memory.write, inputs.start, inputs.memory
        space.arrays[self.progress.request][0] = 0
        if self.review:
            self.review.check_start(start, bound.data.values)
        with space.memory.active():
            if type(start) is FlatArrays and bound.point is not None and start.layout is bound.point.layout:
                write(bound.point.flat, start.flat)
            else:
                self.placements.place(bound, self.added | start)
            if type(memory) is FlatArrays and memory.layout is bound.memory.layout:
                write(bound.memory.flat, memory.flat)
            else:
                for name, buffer in self.memory.items():
                    earlier, array = memory.get(name), space.arrays[buffer]
                    write(array, earlier if earlier is not None and earlier.shape == array.shape else math.nan)
        return bound

    def first_state(self, limits: Limits) -> np.ndarray:
        progress, state = self.progress, np.zeros(self.code.state.size.value)
        values = {getattr(progress, name): value for name, value in limits._asdict().items()}
        values |= {progress.sign: self.sign, progress.pause_at_row: math.inf, progress.pause_at_time: math.inf}
        if progress.role is Role.ATTENDED:
            values |= {progress.room: TRACE_LENGTH, progress.pause_at_row: TRACE_LENGTH, progress.pause_at_time: SLICE}
        state[[variable.slot for variable in values]] = list(values.values())
        return state
