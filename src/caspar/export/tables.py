"""The generated half of a project: its data, and the tables that its runtime reads."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from caspar.backends.batch import Arena
from caspar.backends.cpu.source import CSource
from caspar.backends.cuda.launch_tree import BLOCK, ConditionalNode, KernelNode
from caspar.backends.cuda.source import launch_tree, source_of
from caspar.export.image import Image, Moves
from caspar.ir.program.language import Buffer
from caspar.ir.program.launches import Unit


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


class Verbatim(str):
    """Text that is C, and no string."""


def literal(x: Any) -> str:
    if isinstance(x, str):
        safe = (chr(c) if chr(c).isalnum() and c < 128 else f"\\{c:03o}" for c in x.encode(errors="replace"))
        return x if isinstance(x, Verbatim) else f'"{"".join(safe)}"'
    if isinstance(x, float):
        return repr(float(x)) if math.isfinite(x) else "NAN" if math.isnan(x) else "INFINITY" if x > 0 else "-INFINITY"
    return f"{int(x)}LL"


def for_cpu(tables: Header, image: Image, name: str, lanes: int) -> dict[str, str]:
    """The sources. All frames form one list of (kind, value)."""
    files, words, starts = {}, list[tuple[Any, ...]](), dict[Unit, int]()
    for k, unit in enumerate(image.units):
        code, starts[unit] = CSource(unit, image.units, lanes), len(words)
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


def for_gpu(tables: Header, image: Image) -> str:
    """The kernels' source. The tree becomes steps: a kernel with its arguments, or a repeat with its length."""
    tree, size = launch_tree(image.units), image.space.size
    steps, words = list[list[Any]](), list[tuple[Any, ...]]()

    def add(nodes: Sequence[KernelNode | ConditionalNode]) -> None:
        for node in nodes:
            if isinstance(node, ConditionalNode):
                at = len(steps)
                steps.append([Verbatim("ONCE" if node.once else "REPEAT"), 0, 0, 0, node.handle])
                add(node.body)
                steps[at].append(len(steps) - at - 1)
                continue
            kernel, first = tree.kernels[node.kernel], len(words)
            words.extend((Verbatim("ADDRESS"), image.starts[buffer]) for buffer in kernel.buffers)
            words.extend((Verbatim("NUMBER"), number) for number in kernel.numbers(size))
            words.extend((Verbatim("ADDRESS"), image.bytes + offset) for offset in (8, 0))
            words.extend((Verbatim("HANDLE"), handle) for handle in node.handles)
            function = Verbatim(f"(const void *)kernel{node.kernel}")
            steps.append([Verbatim("LAUNCH"), function, *kernel.shape(size, BLOCK), first, len(words) - first])

    add(tree.nodes)
    tables.rows("Step", "steps", steps)
    tables.rows("Word", "words", words)
    tables.define("HANDLES", tree.handles)
    tables.define("SCRATCH_BYTES", 8 * tree.scratch_length(size, BLOCK))
    return private(source_of([kernel for unit in image.units for kernel in unit.kernels], BLOCK))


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
