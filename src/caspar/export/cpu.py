"""A project for a processor: the units as C, and the frames of arguments that they are called with."""

from __future__ import annotations

from collections.abc import Iterator

from caspar.backends.cpu import Cpu
from caspar.backends.cpu.source import CSource
from caspar.export.image import Image, Unbuilt
from caspar.export.tables import HEADERS, TEMPLATES, Files, Header
from caspar.ir.program.language import Buffer
from caspar.ir.program.launches import Unit
from caspar.ir.scalar.node import Node

#: The default comes first. It does not depend on this machine, since the export may be for any other.
LANES = (4, 1, 8)
_INCLUDED = "scalar.h", "cpu/prelude.h", "cpu/pool.h", "cpu/simd.h", "cpu/vector_math.h", "cpu/lanes.h"
#: The units share so many files: enough to build in parallel, and few copies of the functions that they all call.
FILES = 4
#: Room for the runtime's own fields, and for alignment.
_OVERHEAD = 256


def device(lanes: int = LANES[0]) -> Unbuilt:
    return Unbuilt(lanes, None, Cpu.trips)


def sources(tables: Header, image: Image, name: str) -> Files:
    """All frames form one list of (kind, value)."""
    files: Files = {"src/solver.c": TEMPLATES / "cpu.c", "src/unit.h": TEMPLATES / "unit.h"}
    files |= {f"src/{path.rpartition('/')[2]}": HEADERS / path for path in _INCLUDED}
    codes = [CSource(unit, image.space.code.lanes, f"{name}_{k}_") for k, unit in enumerate(image.units)]
    files |= {f"src/units{k}.c": text for k, text in enumerate(_gathered(codes))}
    words, starts = list[tuple[str, int]](), dict[Unit, int]()
    for k, (unit, code) in enumerate(zip(image.units, codes)):
        starts[unit] = len(words)
        words.append(("FUNCTION", k))
        for x in code.frame:
            if isinstance(x, Unit):
                words.append(("CALLEE", starts[x]))
            else:
                assert isinstance(x, Buffer | Node), "an export calls no library"
                words.append(("ADDRESS", image.starts[x]) if isinstance(x, Buffer) else ("NUMBER", image.space.size(x)))
    tables.rows("Word", "words", words)
    functions = [f"{name}_{k}_unit" for k in range(len(starts))]
    tables.lines.append(f"Unit {', '.join(functions)};")
    tables.lines.append(f"static Unit *const functions[] = {{{', '.join(functions)}}};")
    tables.macros |= {"MAIN_FRAME": starts[image.units[-1]] + 1, "MAIN_UNIT": functions[-1]}
    tables.macros["STATIC_SIZE"] = image.bytes - image.own + 8 * (len(words) + tables.macros["MEMORY_SIZE"]) + _OVERHEAD
    return files


def _gathered(codes: list[CSource]) -> Iterator[str]:
    """The texts of files of about one length."""
    groups: list[list[CSource]] = [[] for _ in range(FILES)]
    for code in sorted(codes, key=lambda x: -len(x.functions)):
        min(groups, key=lambda group: sum(len(x.functions) for x in group)).append(code)
    for group in groups:
        definitions = dict.fromkeys(text for code in group for text in code.definitions)
        yield "\n".join(['#include "unit.h"', *definitions, *(code.functions for code in group), ""])
