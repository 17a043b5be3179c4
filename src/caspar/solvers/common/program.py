"""A whole solve as one program: from a start, parameters and a memory to a point, an outcome and a new memory."""

from __future__ import annotations

import math

from caspar.backends.device import Device
from caspar.compiler.codegen.prologue import UNDEFINED, move_inside, stage_prologue
from caspar.execution.progress import Progress, Reason
from caspar.execution.setup import Setup
from caspar.ir.program.language import Var, when
from caspar.ir.scalar.node import Type
from caspar.solvers.common.method import Method


def stage_solve(method: Method, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
    def prepare() -> None:
        fault = Var()
        fault.set(0)
        if method.point:
            move_inside(method.point, fault)
        method.prepare()
        progress.stop(fault.eq(UNDEFINED), Reason.NOT_FINITE)
        progress.stop(fault > 0, Reason.CROSSED)
        for measurement in (progress.cost, progress.initial_cost, progress.optimality):
            measurement.set(math.nan)

    method.stage(progress, setup, backend, real)
    with when(~progress.running() & progress.started):
        method.remember()
        progress.settle()
    stage_prologue(setup, lambda: ~progress.started, prepare)
