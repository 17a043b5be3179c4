"""From a problem to an executable: choose a method and a back end, stage the method, and build its code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from caspar.backends.device import Device
from caspar.execution.escalation import EscalatingRunner
from caspar.execution.executable import Executable
from caspar.execution.progress import Role
from caspar.execution.runner import Runner
from caspar.execution.watch import Interrupt
from caspar.ir.scalar.node import F64, Type, building
from caspar.model.constraints import Formulation
from caspar.solvers.choose import method_for
from caspar.solvers.info import SolverInfo

if TYPE_CHECKING:
    from caspar.execution.batch import BatchRunner


class Recipe(NamedTuple):
    """All that a program depends on, but for its back end. `method` is a name, or the `Question` of a sensitivity."""

    problem: Formulation
    method: Any
    options: Mapping[str, Any]
    real: Type = F64
    role: Role = Role.ATTENDED
    timed: bool = False


#: A back end, or a function that picks one, given whether the problem is large enough for a GPU.
Place = Device | Callable[[bool], Device]


def build(recipe: Recipe, place: Place, check: Callable[[], None] = lambda: None) -> Executable:
    """`check` may refuse the problem before it is compiled."""
    check()
    return stage(recipe, place)


@building()
def stage(recipe: Recipe, place: Place) -> Executable:
    from caspar.solvers.common.program import compile_method

    problem, name, options, *settings = recipe
    if isinstance(name, str):
        method = method_for(problem, name, options)
    else:
        from caspar.solvers.sensitivity.method import Sensitivity

        method = Sensitivity(problem, name)
    backend = place if isinstance(place, Device) else place(method.prefers_gpu())
    return compile_method(method, problem.sign, backend, *settings)  # type: ignore[arg-type]


def runner(recipe: Recipe, executable: Executable, interrupt: Interrupt) -> Runner:
    """What runs single solves, for a recipe that names its method."""
    if recipe.method == "cobyla":
        from caspar.solvers.derivative_free.runner import DirectSearchRunner

        return DirectSearchRunner(executable, interrupt)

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

    apart = recipe.method == "cobyla" or recipe.options.get("linear_solver") == "schur"
    return BatchRunner(single, None if apart else for_members)
