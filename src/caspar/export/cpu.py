"""A project for a processor: a C file for each unit, and the frames of arguments that they are called with."""

from __future__ import annotations

from caspar.backends.cpu import Cpu, toolchain
from caspar.backends.cpu.source import CSource
from caspar.export.image import Image, Unbuilt
from caspar.export.tables import TEMPLATES, Files, Header
from caspar.ir.program.language import Buffer
from caspar.ir.program.launches import Unit
from caspar.ir.scalar.node import Node


def device() -> Unbuilt:
    return Unbuilt(toolchain.simd_lanes(), None, Cpu.trips)


def sources(tables: Header, image: Image, name: str) -> Files:
    """All frames form one list of (kind, value)."""
    files: Files = {"src/solver.c": TEMPLATES / "cpu.c", "src/unit.h": TEMPLATES / "unit.h"}
    words, starts = list[tuple[str, int]](), dict[Unit, int]()
    for k, unit in enumerate(image.units):
        code, starts[unit] = CSource(unit, image.space.code.lanes), len(words)
        renamed = f'#include "unit.h"\n#define unit {name}_unit{k}\n'
        files[f"src/unit{k}.c"] = renamed + code.text.replace("void run(", f"void {name}_run{k}(")
        tables.lines.append(f"void {name}_unit{k}(void), {name}_run{k}(const long long *, int);")
        words.append(("FUNCTION", k))
        for x in code.frame:
            if isinstance(x, Unit):
                words.append(("CALLEE", starts[x]))
            else:
                assert isinstance(x, Buffer | Node), "an export calls no library"
                words.append(("ADDRESS", image.starts[x]) if isinstance(x, Buffer) else ("NUMBER", image.space.size(x)))
    tables.rows("Word", "words", words)
    functions = ", ".join(f"{name}_unit{k}" for k in range(len(starts)))
    tables.lines.append(f"static void (*const functions[])(void) = {{{functions}}};")
    tables.macros |= {"MAIN_FRAME": starts[image.units[-1]] + 1, "RUN": f"{name}_run{len(starts) - 1}"}
    return files
