"""The files of a project: the templates with its name filled in, and what was generated."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from caspar.export.tables import Header, literal
from caspar.model.symbols import Named

Arrays = Mapping[str, Mapping[Named, np.ndarray]]
_EVERYWHERE = {
    "CMakeLists.txt": "CMakeLists.txt",
    "solver.pc.in": "@name@.pc.in",
    "solver.h": "include/@name@.h",
    "solver.hpp": "include/@name@.hpp",
    "example.cpp": "example.cpp",
    "common.h": "src/common.h",
    "data.c": "src/data.c",
}


def write(
    folder: Path,
    name: str,
    target: str,
    tables: Header,
    generated: Mapping[str, str],
    arrays: Arrays,
    expected: Any,
    with_onnx: bool,
) -> None:
    own = {"cpu.c": "src/solver.c", "unit.h": "src/unit.h"} if target == "cpu" else {"cuda.cu": "src/solver.cu"}
    own |= {"members.cu": "src/members.cu"} if "src/members.cuh" in generated else {}
    own |= {"onnx_operator.c": "src/onnx_operator.c"} if with_onnx else {}
    words = {"name": name, "NAME": name.upper(), "cuda": "ON" if target == "cuda" else "OFF"}
    sources = (path for path in (*own.values(), *generated, "src/data.c") if path.endswith((".c", ".cu")))
    words["sources"] = " ".join(path for path in sources if "onnx" not in path)
    words |= {"expected_status": str(expected.status), "expected_cost": literal(expected.cost)}
    for kind, values in arrays.items():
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
