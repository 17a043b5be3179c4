"""From a problem to an executable: choose a method and a back end, stage the method, and build its code."""

from __future__ import annotations

import functools
import marshal
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import caspar
from caspar.backends import cache
from caspar.backends.device import Device
from caspar.execution import store
from caspar.execution.escalation import EscalatingRunner
from caspar.execution.executable import Executable
from caspar.execution.progress import Role
from caspar.execution.runner import Runner
from caspar.execution.watch import Interrupt
from caspar.ir.scalar.node import F64, Type, building
from caspar.model.constraints import Formulation
from caspar.model.inspection import inspected
from caspar.model.key import ModelKey
from caspar.solvers.choose import method_for
from caspar.solvers.info import SolverInfo
from caspar.solvers.sensitivity.question import Question

if TYPE_CHECKING:
    from caspar.execution.batch import BatchRunner

#: The most bytes of an executable that are worth reading back; and how many are kept for one structure of problem.
MOST_BYTES, MOST_VARIANTS = 1 << 25, 8
_AT_RUN_TIME, _SUFFIX = ("stream", "threads", "memory_limit"), ".executable"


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


@building()
def build(recipe: Recipe, place: Place, check: Callable[[], bool] = lambda: False) -> Executable:
    """From the cache if it is there. Otherwise `check` may refuse the problem, before it is staged and stored.

    The cache has an index for each structure of problem and settings. It says whether a GPU would pay, which values of
    the model any compilation has looked at, and what has been stored. Those values and the back end name an executable.
    `check` returns whether its verdict could change with the model's indices.
    """
    pick = functools.cache(place) if callable(place) else lambda large: place
    settings = {name: value for name, value in recipe.options.items() if name not in _AT_RUN_TIME}
    settings |= {"method": recipe.method, "real": recipe.real, "role": recipe.role.name, "source": _source_digest()}
    key = ModelKey(recipe.problem, settings, places=isinstance(recipe.method, Question))  # kinks go by their lines
    index, guards, stored = cache.name_for([key.digest], _SUFFIX), set[int](), list[str]()

    def name(backend: Device) -> str:
        return cache.name_for([key.digest, key.digest_of(guards), *(backend.fingerprint() or ())], _SUFFIX)

    with suppress(LookupError):
        large, guards, stored = marshal.loads(cache.read(index))
        if (backend := pick(large)).fingerprint():
            return store.loads(cache.read(name(backend)), key.objects, backend)
    with inspected() as checked:
        by_index = check()
    with inspected() as noted:
        executable = stage(recipe, pick)
    if executable.backend.fingerprint() and recipe.method != "cobyla":  # which searches with the method itself
        guards |= key.guards([*noted, *(arrays for arrays in checked if by_index or not arrays[0].integer)])
        # A very long formula of data cannot be pickled, and a cache that cannot be written has no binaries to load.
        with suppress(RecursionError, LookupError):
            if len(content := store.dumps(executable, key.objects)) <= MOST_BYTES:
                stored = list(dict.fromkeys([name(executable.backend), *stored]))
                cache.store(stored[0], content)
                cache.store(index, marshal.dumps((executable.prefers_gpu, guards, stored[:MOST_VARIANTS])))
                cache.remove(stored[MOST_VARIANTS:])
                return store.loads(content, key.objects, executable.backend)  # so a first run is like any later one
    executable.module = executable.backend.load(executable.code)
    return executable


@functools.cache
def _source_digest() -> str:
    """Caspar's own files, by size and time as Python tells its own apart; and the libraries that run the steps."""
    files = (os.path.join(folder, name) for folder, _, names in os.walk(caspar.__path__[0]) for name in names)
    states = sorted((file, os.stat(file)) for file in files if "__pycache__" not in file)
    return cache.name_for([sys.version, np.__version__, *(f"{f} {s.st_size} {s.st_mtime_ns}" for f, s in states)], "")


@building()
def stage(recipe: Recipe, place: Place) -> Executable:
    from caspar.solvers.common.program import compile_method

    problem, name, options, *settings = recipe
    if isinstance(name, str):
        method = method_for(problem, name, options)
    elif name.mode in ("jacobian", "curvature"):
        from caspar.solvers.sensitivity.partials import Partials

        method = Partials(problem, name)
    else:
        from caspar.solvers.sensitivity.method import Sensitivity

        method = Sensitivity(problem, name)
    backend = place(method.prefers_gpu()) if callable(place) else place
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
