"""What a C++ program loads: an executable's binaries, its memory as set-up leaves it, and tables to run it by.

The file is a list of sections. Each is two int64 (the lengths of its name and of its content), the name, and the
content, both padded to 8 bytes. `include/caspar/detail/artefact.h` reads it. Like all of the cache, it is disposable.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

import caspar
from caspar.analysis.messages import verdict
from caspar.analysis.shifting import Shift
from caspar.backends.code import Module
from caspar.backends.numpy import Interpreter
from caspar.errors import ModelError
from caspar.execution.executable import Executable
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import STATUS, Limits, Status
from caspar.execution.packing import FlatLayout
from caspar.execution.progress import Reason
from caspar.execution.unknowns import EndToEnd
from caspar.export.image import Image
from caspar.model.symbols import Parameter
from caspar.solvers.build import Recipe

#: A run's entries lie side by side from this one on, unless it has a list of them.
UNLISTED = -1
#: Raise it with any change to the sections, here and in the header: a program may have been built with an older one.
LAYOUT = 1


class Artefact:
    def __init__(self, recipe: Recipe, executable: Executable, inputs: Inputs, limits: Limits) -> None:
        self._sections: dict[str, Any] = {}
        self._executable, backend = executable, executable.backend
        self._image = image = Image(recipe, _on_the_host(executable), inputs, limits, recipe.problem.parameters)
        self._sections |= backend.tables(executable.code, image.starts, image.space.size, image.bytes)
        for name, text in {"target": backend.name, **executable.algorithm._asdict()}.items():
            self.add_text(name, text)
        self.add_text("installation", caspar.__path__[0])
        self.add_numbers(layout=LAYOUT)
        self._add_progress(limits, bool(executable.problem.constraints))
        self._add_point()

    def add_text(self, name: str, text: str) -> None:
        self._sections[name] = text.encode(errors="surrogateescape")

    def add_numbers(self, **numbers: Any) -> None:
        self._sections |= {name: np.array(values, np.int64) for name, values in numbers.items()}

    def _add_progress(self, limits: Limits, constrained: bool) -> None:
        space, progress = self._image.space, self._executable.progress
        space[progress.room] = 1  # the clock runs only while there is a trace
        self._sections["state"] = space.state.copy()
        space.arrays[space.code.state][:] = 0
        self.add_numbers(
            state_place=self._image.starts[space.code.state],
            limit_slots=[getattr(progress, name).slot for name in Limits._fields],
            statuses=[list(Status).index(STATUS.get(reason, Status.cancelled)) for reason in Reason],
        )
        fields = Limits(_Field("max_iter"), _Field("tol"), limits.tol_grad, _Field("time_limit"))  # type: ignore[arg-type]
        measured = _Field("optimality"), _Field("violation") if constrained else 0.0, _Field("gradient")
        for reason in Reason:
            text = verdict(reason, fields._replace(tol_grad=np.inf), *measured, "some of the unknowns")
            self.add_text(f"message {int(reason)}", text)

    def _add_point(self) -> None:
        """The point has the method's own unknowns too. It and the memory are each one flat vector."""
        executable, starts, arrays = self._executable, self._image.starts, self._image.space.arrays
        parts = [part for part in executable.placements if isinstance(part, EndToEnd)]
        point = FlatLayout({x: x.shape for part in parts for x in part.symbols})
        memory = FlatLayout({name: arrays[x].shape for name, x in executable.memory.items()})
        self.add_numbers(
            point=_runs((starts[part.buffer], part.spans[-1][1].stop) for part in parts),
            memory=_runs((starts[x], len(arrays[x])) for x in executable.memory.values()),
            variables=[point.parts[x][0].start for x in self._image.recipe.problem.variables],
        )
        for part in parts:
            arrays[part.buffer][:] = 0
        for x in executable.memory.values():
            arrays[x][:] = 0
        self._layouts = point, memory

    def add_shift(self) -> None:
        """Where each number of the point and of the memory comes from, one stage later; if there is a horizon."""
        executable, (point, memory) = self._executable, self._layouts
        with suppress(ModelError):
            shift = Shift(executable.problem, executable.algorithm.method, self._image.inputs.parameters)
            self.add_numbers(point_shift=shift.of_point(point), memory_shift=shift.of_memory(memory))

    def add_inputs(self, inputs: Sequence[Any]) -> None:
        """Where the entries of each go. Those that set-up computes with are `built_in`: other values need it again."""
        image, runs, lists, listed = self._image, defaultdict[Any, list[Any]](list), [np.zeros(0, np.int32)], 0
        free = list(image.free)
        firsts = np.array([*accumulate((x.size for x in free), initial=0)])
        for buffer, (places, entries) in image.parameters.items():
            image.space.arrays[buffer][places] = 0  # the cache keeps no more of a user's data than it must
            owners = np.searchsorted(firsts, entries, side="right") - 1
            cuts = np.flatnonzero((np.diff(places, prepend=-2) != 1) | (np.diff(owners, prepend=-1) != 0))
            for cut, own in zip(cuts, np.split(entries - firsts[owners], cuts[1:])):
                run = [image.starts[buffer] + 8 * places[cut], len(own), own[0], UNLISTED]
                if (np.diff(own) != 1).any():
                    run[-1], listed = listed, listed + len(own)
                    lists.append(own.astype(np.int32))
                runs[free[owners[cut]]].append(run)
        used = set(image.recipe.problem.parameters)
        fixed = (not isinstance(x, Parameter) or (x in used and x not in image.free) for x in inputs)
        self._sections["entries"] = np.concatenate(lists)
        self.add_numbers(
            built_in=[k for k, is_fixed in enumerate(fixed) if is_fixed],
            input_runs=[run for x in inputs for run in runs[x]],
            first_runs=[*accumulate((len(runs[x]) for x in inputs), initial=0)],
        )

    def write(self, path: Path) -> None:
        image, sections = self._image, dict(self._sections)
        filled = [(start, array) for x, start in image.starts.items() if (array := image.space.arrays[x]).any()]
        sections["pieces"] = np.array([(start, array.nbytes) for start, array in filled], np.int64)
        sections["image"] = b"".join(array.tobytes() for _, array in filled)
        with path.open("wb") as file:
            for name, content in sections.items():
                parts = name.encode(), content if isinstance(content, bytes) else content.tobytes()
                file.write(np.array([*map(len, parts)], np.int64).tobytes())
                for part in parts:
                    file.writelines([part, bytes(-len(part) % 8)])


def _on_the_host(executable: Executable) -> Executable:
    """The same, but its set-up fills the host's memory, and nothing can run it."""
    host = Interpreter(executable.backend.memory_limit)
    twin = replace(executable, backend=host)
    twin.module = _Unloaded(executable.code, host)
    return twin


class _Unloaded(Module):
    def bind(self, space: Any) -> Any:
        return None


def _runs(spans: Iterable[tuple[int, int]]) -> list[list[int]]:
    """From (place, count) of the parts of one vector."""
    runs, entry = [], 0
    for place, count in spans:
        runs.append([place, count, entry, UNLISTED])
        entry += count
    return runs


class _Field(float):
    """Stands for a number in a message, which the program fills in."""

    name: str

    def __new__(cls, name: str) -> _Field:
        (field := super().__new__(cls, 1)).name = name
        return field

    def __format__(self, _: str) -> str:
        return f"{{{self.name}}}"
