"""What compiling leaves: code, buffers, named slots and the steps of set-up. Solves, batches and exports run it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from caspar.backends.code import Code, Module
from caspar.backends.device import Device
from caspar.backends.workspace import Workspace
from caspar.execution.binding import Binding
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Algorithm, Limits
from caspar.execution.progress import Progress, Reason
from caspar.execution.setup import Setup
from caspar.execution.unknowns import Placements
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
    progress: Progress
    setup: Setup
    placements: Placements
    code: Code
    #: These are not stored: where it runs; and the method and the program that were staged, for reports on them.
    backend: Device
    method: Any
    program: Any

    def __post_init__(self) -> None:
        #: The start of any unknowns that the method has added.
        self.added = {x: np.broadcast_to(0.0, x.shape) for x in self.problem.variables}

    @cached_property
    def module(self) -> Module:
        return self.backend.load(self.code)

    def bind(self, parameters: Mapping[Any, Any]) -> Binding:
        self.backend.await_caller()
        return self.setup.bind(self.module, parameters)

    def load(self, inputs: Inputs, limits: Limits) -> Binding:
        """Make the workspace ready for a new solve that never pauses and keeps no trace."""
        bound = self.bind(inputs.parameters)
        self.reset(space := bound.space, limits)
        space.arrays[self.progress.request][0] = Reason.RUNNING
        if self.review:
            self.review.check_start(inputs.start, bound.data.values)
        with space.memory.active():
            self.placements.place(bound, self.added | inputs.start)
            for name, buffer in self.memory.items():
                earlier, array = inputs.memory.get(name), space.arrays[buffer]
                space.memory.write(array, earlier if earlier is not None and earlier.shape == array.shape else math.nan)
        return bound

    def fetch(self, bound: Binding, read: Callable[..., Any]) -> dict[Any, Any]:
        return self.placements.fetch(bound, read)

    def reset(self, space: Workspace, limits: Limits) -> None:
        progress = self.progress
        space.variables().fill(0)
        space[progress.max_iter], space[progress.tol], space[progress.tol_grad], space[progress.time_limit] = limits
        space[progress.sign], space[progress.pause_at_row], space[progress.pause_at_time] = (
            self.sign,
            math.inf,
            math.inf,
        )
