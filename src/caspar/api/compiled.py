"""A method, staged and built for one back end."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from caspar.api.inputs import Inputs
from caspar.api.verdict import Limits
from caspar.backends.device import Device
from caspar.backends.workspace import Workspace
from caspar.execution.progress import Progress, Reason, Role
from caspar.execution.setup import Binding, Setup
from caspar.ir.program.language import Buffer, Program
from caspar.ir.scalar.node import F64, Type, building
from caspar.solvers.common.method import Method
from caspar.solvers.common.program import stage_solve


class Compiled:
    @building()
    def __init__(self, method: Method, backend: Device, real: Type, role: Role, timed: bool = False) -> None:
        self.method, self.backend, self.setup = method, backend, Setup(method.model.lowering.equal_sizes)
        with Program(backend.lanes, backend.teams) as self.program:
            self.progress = Progress(role)
            self.program.host = backend.host if role is Role.ATTENDED else None
            self.program.timings = Buffer("timings", F64) if timed else None
            stage_solve(method, self.progress, self.setup, backend, real)
        self.code = backend.compile(self.program)
        self.module = backend.load(self.code)
        #: For the start of any unknowns that the method has added.
        self.added = {x: np.zeros(x.shape) for x in method.problem.variables}

    def bind(self, parameters: Mapping[Any, Any]) -> Binding:
        self.backend.await_caller()
        return self.setup.bind(self.module, parameters)

    def load(self, inputs: Inputs, limits: Limits, sign: int) -> Binding:
        """Make the workspace ready for a new solve that never pauses and keeps no trace."""
        bound = self.bind(inputs.parameters)
        self.reset(space := bound.space, limits, sign)
        space.arrays[self.progress.request][0] = Reason.RUNNING
        if review := self.method.review:
            review.check_start(inputs.start, bound.data.values)
        with space.memory.active():
            self.method.place(bound, self.added | inputs.start)
            for name, buffer in self.method.memory.items():
                earlier, array = inputs.memory.get(name), space.arrays[buffer]
                space.memory.write(array, earlier if earlier is not None and earlier.shape == array.shape else math.nan)
        return bound

    def reset(self, space: Workspace, limits: Limits, sign: int) -> None:
        progress = self.progress
        space.variables().fill(0)
        space[progress.max_iter], space[progress.tol], space[progress.tol_grad], space[progress.time_limit] = limits
        space[progress.sign], space[progress.pause_at_row], space[progress.pause_at_time] = sign, math.inf, math.inf
