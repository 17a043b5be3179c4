"""From a recipe to an executable, which is in the cache or else is staged and put there."""

from __future__ import annotations

import functools
import marshal
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

import caspar
from caspar.backends import cache
from caspar.backends.device import Device
from caspar.execution import store
from caspar.execution.executable import Executable
from caspar.execution.progress import Role
from caspar.ir.scalar.node import F64, Type, building
from caspar.model.constraints import Formulation
from caspar.model.inspection import inspected
from caspar.model.key import ModelKey
from caspar.solvers.sensitivity.question import Question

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

    @property
    def runs_in_python(self) -> bool:
        """Whether the host searches with the staged method itself, so that it cannot be stored, batched or exported."""
        return self.method == "cobyla"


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
        ingredients = [key.digest, key.digest_of(guards), *(backend.fingerprint() or ())]
        return cache.name_for(ingredients, _SUFFIX, backend.built_by())

    with suppress(LookupError):
        large, guards, stored = marshal.loads(cache.read(index))
        if (backend := pick(large)).fingerprint():
            return store.loads(cache.read(name(backend)), key.objects, backend)
    from caspar.solvers.staging import stage

    with inspected() as checked:
        by_index = check()
    with inspected() as noted:
        executable = stage(recipe, pick)
    if executable.backend.fingerprint() and not recipe.runs_in_python:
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
