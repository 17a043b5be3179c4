"""A whole solve as one program: from a start, parameters and a memory to a point, an outcome and a new memory."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from caspar.backends.device import Device
from caspar.compiler.codegen.prologue import UNDEFINED, move_inside, stage_prologue
from caspar.execution.executable import Executable
from caspar.execution.outcome import Algorithm
from caspar.execution.progress import Progress, Reason, Role
from caspar.execution.setup import Setup
from caspar.execution.unknowns import Adjoin, EndToEnd, Placements
from caspar.ir.program.language import Buffer, Var, when
from caspar.ir.scalar.node import F64, Type, building
from caspar.solvers.choose import method_for
from caspar.solvers.common.method import Method

if TYPE_CHECKING:
    from caspar.solvers.build import Place, Recipe


@building()
def stage(recipe: Recipe, place: Place) -> Executable:
    """Choose the method and then the back end, stage the solve, and build its code."""
    method = method_for(recipe.problem, recipe.method, recipe.options)
    backend = place(method.prefers_gpu()) if callable(place) else place
    backend.admit(method.name)
    setup, program = Setup(method.model.lowering.equal_sizes), backend.program()
    with program, backend.compiling(program) as compiled:
        progress = Progress(recipe.role)
        program.host = backend.host if recipe.role is Role.ATTENDED else None
        program.timings = Buffer("timings", F64) if recipe.timed else None
        _stage_solve(method, progress, setup, backend, recipe.real)
        code = compiled()
    setup.last = Adjoin(method.placements, method.memory) if method.is_solve else None
    return Executable(
        algorithm=Algorithm(method.name, method.linear_solver, method.dtype),
        problem=method.problem,
        bounds=method.model.bounds,
        sign=recipe.problem.sign,
        defaults=method.defaults,
        prefers_gpu=method.prefers_gpu(),
        fallbacks=method.fallbacks,
        memory=method.memory,
        review=method.review,
        kept=method.kept,
        progress=progress,
        setup=setup,
        placements=method.placements,
        trials=Placements(EndToEnd(x.trial, x.family.symbols) for x in (method.point.segments if method.point else ())),
        program=program,
        backend=backend,
        code=code,
        method=method,
    )


def _stage_solve(method: Method, progress: Progress, setup: Setup, backend: Device, real: Type) -> None:
    def prepare() -> None:
        fault = Var()
        fault.set(0)
        if method.point:
            move_inside(method.point, fault, method.excess)
        method.prepare()
        progress.stop(fault.eq(UNDEFINED), Reason.NOT_FINITE)
        progress.stop(fault > 0, Reason.CROSSED)
        for measurement in (progress.cost, progress.initial_cost, progress.optimality):
            measurement.set(math.nan)

    method.stage(progress, setup, backend, real)
    with when(~progress.running() & progress.started):
        progress.settle()
        with when(~progress.reason.eq(Reason.NOT_FINITE)):  # after a bad measurement, the memory is still of use
            method.remember()
    stage_prologue(setup, lambda: ~progress.started, prepare)
