"""A project for a processor: a C file for each unit, and the frames of arguments that they are called with."""

from __future__ import annotations

from typing import Any

from caspar.backends.cpu import Cpu, toolchain
from caspar.backends.cpu.source import CSource
from caspar.export.image import Image, Unbuilt
from caspar.export.tables import Header, Verbatim
from caspar.ir.program.language import Buffer
from caspar.ir.program.launches import Unit


def device() -> Unbuilt:
    return Unbuilt(toolchain.simd_lanes(), None, Cpu.trips)


def templates(generated: dict[str, str]) -> dict[str, str]:
    return {"cpu.c": "src/solver.c", "unit.h": "src/unit.h"}


def sources(tables: Header, image: Image, name: str) -> dict[str, str]:
    """All frames form one list of (kind, value)."""
    files, words, starts = {}, list[tuple[Any, ...]](), dict[Unit, int]()
    for k, unit in enumerate(image.units):
        code, starts[unit] = CSource(unit, image.units, image.space.code.lanes), len(words)
        renamed = f'#include "unit.h"\n#define unit {name}_unit{k}\n'
        files[f"src/unit{k}.c"] = renamed + code.text.replace("void run(", f"void {name}_run{k}(")
        tables.lines.append(f"void {name}_unit{k}(void), {name}_run{k}(const long long *, int);")
        words.append((Verbatim("FUNCTION"), k))
        for x in code.frame:
            kind, value = (
                ("ADDRESS", image.starts[x])
                if isinstance(x, Buffer)
                else ("CALLEE", starts[image.units[x]])
                if isinstance(x, int)
                else ("NUMBER", image.space.size(x))
            )
            words.append((Verbatim(kind), value))
    tables.rows("Word", "words", words)
    tables.lines.append(
        f"static void (*const functions[])(void) = {{{', '.join(f'{name}_unit{k}' for k in range(len(starts)))}}};"
    )
    tables.define("MAIN_FRAME", starts[image.units[-1]] + 1)
    tables.define("RUN", Verbatim(f"{name}_run{len(starts) - 1}"))
    return files
