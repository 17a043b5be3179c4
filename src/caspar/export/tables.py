"""The generated half of a project: its data, and the tables that its runtime reads."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from caspar.backends.batch import Arena
from caspar.backends.cpu.source import CSource
from caspar.backends.cuda import BLOCK, grid_of
from caspar.backends.cuda.source import source_of
from caspar.export.image import Image, Moves
from caspar.ir.program.language import Buffer
from caspar.ir.program.launches import Kernel, Launch, Repeat, Unit


class Header:
    """`data` is one file that is linked in. The header has where things lie in it."""

    def __init__(self) -> None:
        self.data, self.lines = bytearray(), list[str]()

    def define(self, name: str, value: Any) -> None:
        self.lines.append(f"#define {name} {literal(value)}")

    def stored(self, array: np.ndarray) -> int:
        start = len(self.data)
        self.data += np.ascontiguousarray(array).tobytes() + bytes(-array.nbytes % 16)
        return start

    def array(self, name: str, array: np.ndarray) -> None:
        self.define(f"{name}_AT", self.stored(array))
        self.define(f"{name}_COUNT", len(array))

    def rows(self, kind: str, name: str, rows: Iterable[Sequence[Any]]) -> None:
        texts = [f"  {{{', '.join(map(literal, row))}}}," for row in rows]
        self.lines += [
            f"static const {kind} {name}[] = {{",
            *texts,
            "  {0}};",
            f"#define {name.upper()}_COUNT {len(texts)}",
        ]

    def image(self, prefix: str, image: Image) -> None:
        arrays = image.space.arrays
        filled = [
            (start, self.stored(arrays[x]), arrays[x].nbytes) for x, start in image.starts.items() if arrays[x].any()
        ]
        self.rows("Piece", f"{prefix}pieces", filled)
        self.define(f"{prefix.upper()}BYTES", image.bytes)


class Code(str):
    """Text that is C, and no string."""


def literal(x: Any) -> str:
    if isinstance(x, str):
        safe = (chr(c) if chr(c).isalnum() and c < 128 else f"\\{c:03o}" for c in x.encode(errors="replace"))
        return x if isinstance(x, Code) else f'"{"".join(safe)}"'
    if isinstance(x, float):
        return repr(float(x)) if math.isfinite(x) else "NAN" if math.isnan(x) else "INFINITY" if x > 0 else "-INFINITY"
    return f"{int(x)}LL"


def for_cpu(tables: Header, image: Image, name: str, lanes: int) -> dict[str, str]:
    """The sources. All frames form one list of (kind, value)."""
    files, words, starts = {}, list[tuple[Any, ...]](), dict[Unit, int]()
    for k, unit in enumerate(image.units):
        code, starts[unit] = CSource(unit, lanes), len(words)
        renamed = f'#include "unit.h"\n#define unit {name}_unit{k}\n'
        files[f"src/unit{k}.c"] = renamed + code.text.replace("void run(", f"void {name}_run{k}(")
        tables.lines.append(f"void {name}_unit{k}(void), {name}_run{k}(const long long *, int);")
        words.append((Code("FUNCTION"), k))
        for x in code.frame:
            kind, value = (
                ("ADDRESS", image.starts[x])
                if isinstance(x, Buffer)
                else ("CALLEE", starts[x])
                if isinstance(x, Unit)
                else ("NUMBER", image.space.size(x))
            )
            words.append((Code(kind), value))
    tables.rows("Word", "words", words)
    tables.lines.append(
        f"static void (*const functions[])(void) = {{{', '.join(f'{name}_unit{k}' for k in range(len(starts)))}}};"
    )
    tables.define("MAIN_FRAME", starts[image.units[-1]] + 1)
    tables.define("RUN", Code(f"{name}_run{len(starts) - 1}"))
    return files


def for_gpu(tables: Header, image: Image) -> str:
    """The kernels' source. The graph is a list of steps: a kernel with its arguments, or a repeat with its length."""
    kernels, size = {k: n for n, k in enumerate(k for unit in image.units for k in unit.kernels)}, image.space.size
    steps, words, handles = list[list[Any]](), list[tuple[Any, ...]](), list[Repeat]()
    grids = {kernel: grid_of(kernel, size, BLOCK) for kernel in kernels}

    def call(unit: Unit) -> None:
        repeats = [part for part in unit.parts if isinstance(part, Repeat)]
        own = {repeat.number: len(handles) + k for k, repeat in enumerate(repeats)}
        handles.extend(repeats)
        add(unit.launches, own)

    def add(launches: Sequence[Launch], own: Mapping[int, int]) -> None:
        for launch in launches:
            if isinstance(launch, Unit):
                call(launch)
            elif isinstance(launch, Repeat):
                at = len(steps)
                steps.append([Code("ONCE" if launch.once else "REPEAT"), 0, 0, 0, own[launch.number]])
                add(launch.body, own)
                steps[at].append(len(steps) - at - 1)
            else:
                first = len(words)
                words.extend(arguments(launch, own))
                function, block = Code(f"(const void *)kernel{kernels[launch]}"), BLOCK if launch.loop else 1
                steps.append([Code("LAUNCH"), function, grids[launch], block, first, len(words) - first])

    def arguments(kernel: Kernel, own: Mapping[int, int]) -> Iterable[tuple[Any, ...]]:
        yield from ((Code("ADDRESS"), image.starts[buffer]) for buffer in kernel.buffers)
        yield from (
            (Code("NUMBER"), n) for n in (*map(size, kernel.sizes), size(kernel.loop.count) if kernel.loop else 0)
        )
        yield from ((Code("ADDRESS"), image.bytes + offset) for offset in (8, 0))
        yield from ((Code("HANDLE"), own[number]) for number in kernel.signals)

    call(image.units[-1])
    tables.rows("Step", "steps", steps)
    tables.rows("Word", "words", words)
    tables.define("HANDLES", len(handles))
    tables.define("SCRATCH_BYTES", 8 + 8 * max(len(kernel.totals) * grid for kernel, grid in grids.items()))
    return private(source_of(list(kernels), BLOCK))


def private(source: str) -> str:
    """So that two exported solvers can be linked into one program."""
    return source.replace('extern "C" __global__', "static __global__").replace(
        "__constant__ struct", "static __constant__ struct"
    )


def ports(moves: Moves, arena: Arena) -> list[tuple[int, int, int]]:
    """Runs of (byte in a member's arena, length, entry of its vector)."""
    runs: list[tuple[int, int, int]] = []
    for buffer, (places, entries) in moves.items():
        cuts = np.flatnonzero((np.diff(places, prepend=-9) != 1) | (np.diff(entries, prepend=-9) != 1))
        runs += zip(arena.starts[buffer] + 8 * places[cuts], np.diff(cuts, append=len(places)), entries[cuts])
    return runs
