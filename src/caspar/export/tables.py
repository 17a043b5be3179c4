"""The generated half of a project: its data, and the tables that its runtime reads."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from caspar.execution.outcome import STATUS, Status
from caspar.execution.progress import Reason
from caspar.export.image import Image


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


def shared_tables(image: Image) -> Header:
    """What the runtime of every target reads."""
    tables, space, executable, problem = Header(), image.space, image.executable, image.recipe.problem
    progress, memory = executable.progress, executable.memory
    space[progress.room] = 1  # the clock runs only while there is a trace
    space.store_variables()
    tables.image("", image)
    tables.array("UNKNOWNS", image.pairs(image.unknowns))
    tables.array("PARAMETERS", image.pairs(image.parameters))
    tables.array("STATE", space.state)
    for title, values in (("X", image.start), ("P", image.free)):
        tables.array(f"FIRST_{title}", np.concatenate([[], *(value.ravel() for value in values.values())]))
    tables.rows("Span", "memory", ((image.starts[x] - image.own, len(space.arrays[x])) for x in memory.values()))
    rows = sum(space.size(constraint.rows) for constraint in problem.constraints)
    own = {"OWN": image.own, "STATE_PLACE": image.starts[space.code.state] - image.own, "MULTIPLIERS": rows}
    own["MULTIPLIERS_PLACE"] = image.starts[memory["multipliers"]] - image.own if rows else 0
    own |= {f"{x.upper()}_SLOT": getattr(progress, x).slot for x in image.limits._fields}
    own |= {f"DEFAULT_{x.upper()}": value for x, value in image.limits._asdict().items()}
    for title, value in own.items():
        tables.define(title, value)
    statuses = (list(Status).index(STATUS.get(reason, Status.cancelled)) for reason in Reason)
    tables.lines.append(f"static const int status_of[] = {{{', '.join(map(str, statuses))}}};")
    return tables
