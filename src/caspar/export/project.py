"""Export: stage the solve again for a life with no host, set it up, and write that down beside the templates."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from caspar.backends.choose import BACK_ENDS
from caspar.errors import ModelError, unknown_name, warn
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Limits
from caspar.execution.progress import Role
from caspar.export import onnx
from caspar.export.image import Image
from caspar.export.tables import Header, literal, shared_tables
from caspar.outputs import FileName, folder_aside
from caspar.solvers.build import Recipe

#: The targets of each format, the default first. Each is a module here, with `device`, `sources` and `templates`.
TARGETS = {"c": tuple(x for x in BACK_ENDS if find_spec(f"caspar.export.{x}")), "onnx": ("cpu",)}
_EVERYWHERE = {
    "CMakeLists.txt": "CMakeLists.txt",
    "solver.pc.in": "@name@.pc.in",
    "solver.h": "include/@name@.h",
    "solver.hpp": "include/@name@.hpp",
    "example.cpp": "example.cpp",
    "common.h": "src/common.h",
    "data.c": "src/data.c",
}


class Project:
    def __init__(self, recipe: Recipe, format: str, name: str, target: str | None, solver_target: str) -> None:
        if not isinstance(format, str) or format not in TARGETS:
            raise unknown_name("format", format, tuple(TARGETS))
        targets = TARGETS[format]
        target = target or (solver_target if solver_target in targets else targets[0])
        if target not in targets:
            raise unknown_name("target", target, targets)
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,40}", name):
            raise ModelError(f"`name` must be a short identifier of C; got {name!r}")
        if recipe.method == "cobyla":
            raise ModelError(f'method="{recipe.method}" runs in Python, so it cannot be exported')
        self.recipe, self.format, self.name, self.target = recipe._replace(role=Role.EXPORTED), format, name, target
        #: Values for the parameters that have none.
        self.unset = {
            x: np.zeros(x.shape) for x in recipe.problem.parameters if x.value is None and None not in x.shape
        }

    def write(self, folder: FileName, inputs: Inputs, limits: Limits, solve: Callable[..., Any]) -> None:
        """`solve` gives the result that the project's example is to check."""
        target, parameters = import_module(f"caspar.export.{self.target}"), self.recipe.problem.parameters
        image = Image(self.recipe, target.device(), inputs, limits, parameters)
        if fixed := [x.name for x in parameters if x not in image.free]:
            warn(f"Set-up works on {', '.join(map(repr, fixed))}, so the export keeps the values that they have now")
        tables = shared_tables(image)
        generated = target.sources(tables, image, self.name)
        own = target.templates(generated) | (
            {"onnx_operator.c": "src/onnx_operator.c"} if self.format == "onnx" else {}
        )
        expected = solve(params=self.unset)
        words = {"name": self.name, "NAME": self.name.upper(), "target": self.target}
        words |= {"expected_status": str(expected.status), "expected_cost": literal(expected.cost)}
        with folder_aside(folder) as aside:
            _write_files(aside, image, tables, generated, own, words)
            if self.format == "onnx":
                onnx.write(aside, self.name, image.start, image.free, self.unset)


def _write_files(
    folder: Path, image: Image, tables: Header, generated: Mapping[str, str], own: dict[str, str], words: dict[str, str]
) -> None:
    """`own` has the path for each of the target's templates, and `words` what to fill in."""
    sources = (path for path in (*own.values(), *generated, "src/data.c") if path.endswith((".c", ".cu")))
    words["sources"] = " ".join(path for path in sources if "onnx" not in path)
    for kind, values in (("unknowns", image.start), ("parameters", image.free)):
        starts = accumulate((value.size for value in values.values()), initial=0)
        tables.rows("Named", f"{kind}_by_name", ((x.name, start, values[x].size) for x, start in zip(values, starts)))
        words[kind] = str(sum(value.size for value in values.values()))
    words["multipliers"] = next(line for line in tables.lines if line.startswith("#define MULTIPLIERS ")).split()[-1]
    texts = {"src/tables.h": "\n".join([*tables.lines, ""]), **generated}
    for template, path in (_EVERYWHERE | own).items():
        text = files("caspar.export").joinpath("templates", template).read_text(encoding="utf-8")
        for word, value in words.items():
            text, path = text.replace(f"@{word}@", value), path.replace(f"@{word}@", value)
        texts[path] = text
    for path, text in texts.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")
    (folder / "src/data.bin").write_bytes(tables.data)
