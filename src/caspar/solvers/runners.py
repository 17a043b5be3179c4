"""What runs an executable: for single solves, and for batches. Each builds any further executable that it needs."""

from __future__ import annotations

from collections.abc import Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any

from caspar.backends.device import Device
from caspar.execution.escalation import EscalatingRunner
from caspar.execution.executable import Executable
from caspar.execution.progress import Role
from caspar.execution.runner import Runner
from caspar.execution.watch import Interrupt
from caspar.ir.scalar.node import F64
from caspar.solvers.build import Recipe, build
from caspar.solvers.info import SolverInfo

if TYPE_CHECKING:
    from caspar.execution.batch import BatchRunner


def runner(recipe: Recipe, executable: Executable, interrupt: Interrupt) -> Runner:
    """What runs single solves, for a recipe that names its method."""
    if recipe.runs_in_python:
        from caspar.solvers.derivative_free.runner import DirectSearchRunner

        return DirectSearchRunner(executable, interrupt)

    if executable.kept:
        from caspar.solvers.least_squares.incremental.runner import IncrementalRunner

        return IncrementalRunner(executable, interrupt)

    def in_float64(options: Mapping[str, Any]) -> Executable:
        return build(recipe._replace(options={**recipe.options, **options}, real=F64), backend)

    backend = executable.backend
    return (
        EscalatingRunner(executable, interrupt, in_float64) if executable.fallbacks else Runner(executable, interrupt)
    )


def batch_runner(recipe: Recipe, single: Runner, info: SolverInfo) -> BatchRunner:
    from caspar.execution.batch import BatchRunner

    def for_members(backend: Device) -> Executable:
        began, executable = perf_counter(), build(recipe._replace(real=F64, role=Role.MEMBER), backend)
        info.compile_seconds += perf_counter() - began
        return executable

    apart = recipe.runs_in_python or recipe.options.get("linear_solver") == "schur"
    return BatchRunner(single, None if apart else for_members)
