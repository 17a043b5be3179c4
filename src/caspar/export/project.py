"""Export: stage the solve again for a life with no host, set it up, and write that down beside the templates."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from caspar.backends.choose import BACK_ENDS
from caspar.errors import ModelError, unknown_name, warn
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import Limits
from caspar.execution.progress import Role
from caspar.export import cpu, onnx
from caspar.export.image import Image
from caspar.export.tables import HEADERS, ROW, TEMPLATES, Files, literal, shared_tables
from caspar.export.warm_start import add_warm_start
from caspar.outputs import FileName, folder_aside
from caspar.solvers.build import Recipe
from caspar.solvers.staging import stage

_IN_C = tuple(x for x in BACK_ENDS if x != "webgpu" and find_spec(f"caspar.export.{x}"))
#: The targets of each format, the default first. Each is a module here, with `device`, and `sources` or else `write`.
TARGETS = {"c": _IN_C, "onnx": ("cpu",), "webgpu": ("webgpu",)}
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
    def __init__(
        self, recipe: Recipe, format: str, name: str, target: str | None, solver_target: str, lanes: int | None = None
    ) -> None:
        if not isinstance(format, str) or format not in TARGETS:
            raise unknown_name("format", format, tuple(TARGETS))
        targets = TARGETS[format]
        target = target or (solver_target if solver_target in targets else targets[0])
        if target not in targets:
            raise unknown_name("target", target, targets)
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,40}", name):
            raise ModelError(f"`name` must be a short identifier of C; got {name!r}")
        if lanes is not None and (target != "cpu" or type(lanes) is not int or lanes not in cpu.LANES):
            raise ModelError(f'`lanes` must be 1, 4 or 8, and is only for the target "cpu"; got {lanes!r}')
        if recipe.runs_in_python:
            raise ModelError(f'method="{recipe.method}" runs in Python, so it cannot be exported')
        self.recipe, self.format, self.name, self.target = recipe._replace(role=Role.EXPORTED), format, name, target
        self.device = cpu.device(lanes) if lanes else import_module(f"caspar.export.{target}").device()
        #: Values for the parameters that have none.
        self.unset = {
            x: np.zeros(x.shape) for x in recipe.problem.parameters if x.value is None and None not in x.shape
        }

    def write(self, folder: FileName, inputs: Inputs, limits: Limits, solve: Callable[..., Any]) -> None:
        """`solve` gives the result that the project's example is to check."""
        target, parameters = import_module(f"caspar.export.{self.target}"), self.recipe.problem.parameters
        image = Image(self.recipe, stage(self.recipe, self.device), inputs, limits, parameters)
        if fixed := [x.name for x in parameters if x not in image.free]:
            warn(f"Set-up works on {', '.join(map(repr, fixed))}, so the export keeps the values that they have now")
        if self.format == "webgpu":
            return target.write(folder, self.name, image)
        tables = shared_tables(image)
        add_warm_start(tables, image)
        files: Files = {path: TEMPLATES / template for template, path in _EVERYWHERE.items()}
        files["src/platform.h"] = HEADERS / "cpu/platform.h"
        files |= target.sources(tables, image, self.name)
        files["src/tables.h"], expected = tables.text(), solve(params=self.unset)
        words = {"name": self.name, "NAME": self.name.upper(), "target": self.target}
        words |= {"expected_status": str(expected.status), "expected_cost": literal(expected.cost)}
        words |= {"unknowns": str(tables.macros["FIRST_X_COUNT"]), "parameters": str(tables.macros["FIRST_P_COUNT"])}
        words["multipliers"] = literal(tables.macros["MULTIPLIERS"])
        words |= {"on_cpu": f"{self.target == 'cpu':d}", "lanes": str(self.device.lanes)}
        words["bytes"], strings = str(tables.macros.get("STATIC_SIZE", 0)), tables.strings()
        words |= {"shape": f"[{len(strings)}][{ROW}]", "strings": ",\n".join(strings)}
        words["sources"] = " ".join(path for path in files if path.endswith((".c", ".cu")))
        if self.format == "onnx":
            files["src/onnx_operator.c"] = TEMPLATES / "onnx_operator.c"

        def filled(text: str) -> str:
            return re.sub(r"@(\w+)@", lambda found: words.get(found[1], found[0]), text)

        with folder_aside(folder) as aside:
            for path, content in files.items():
                text = filled(content.read_text(encoding="utf-8")) if isinstance(content, Path) else content
                (file := aside / filled(path)).parent.mkdir(exist_ok=True)
                file.write_text(text, encoding="utf-8")
            if self.format == "onnx":
                onnx.write(aside, self.name, image.start, image.free, self.unset)
