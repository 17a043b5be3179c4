"""The generated half of a project: its data, and the tables that its runtime reads. A `str` is C as it stands."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from caspar.execution.outcome import STATUS, Status
from caspar.execution.progress import Reason
from caspar.export.image import Image

TEMPLATES = Path(__file__).with_name("templates")
#: A project's files by their paths: generated text, or a template to fill in.
Files = dict[str, str | Path]


class Header:
    """`data` is one file that is linked in. The header has where things lie in it."""

    def __init__(self) -> None:
        self.data, self.lines, self.macros = bytearray(), list[str](), dict[str, Any]()

    def text(self) -> str:
        return "\n".join([*self.lines, *(f"#define {name} {literal(x)}" for name, x in self.macros.items()), ""])

    def stored(self, array: np.ndarray) -> int:
        start = len(self.data)
        self.data += np.ascontiguousarray(array).tobytes() + bytes(-array.nbytes % 16)
        return start

    def array(self, name: str, array: np.ndarray) -> None:
        self.macros |= {f"{name}_AT": self.stored(array), f"{name}_COUNT": len(array)}

    def rows(self, kind: str, name: str, rows: Iterable[Sequence[Any]]) -> None:
        texts = [f"  {{{', '.join(map(literal, row))}}}," for row in rows]
        self.lines += [f"static const {kind} {name}[] = {{", *texts, "  {0}};"]
        self.macros[f"{name.upper()}_COUNT"] = len(texts)

    def image(self, prefix: str, image: Image) -> None:
        arrays = image.space.arrays
        filled = ((start, arrays[x]) for x, start in image.starts.items() if arrays[x].any())
        self.rows("Piece", f"{prefix}pieces", ((start, self.stored(array), array.nbytes) for start, array in filled))
        self.macros[f"{prefix.upper()}BYTES"] = image.bytes


def literal(x: Any) -> str:
    if isinstance(x, float):
        return repr(float(x)) if math.isfinite(x) else "NAN" if math.isnan(x) else "INFINITY" if x > 0 else "-INFINITY"
    return x if isinstance(x, str) else f"{int(x)}LL"


def _string(text: str) -> str:
    safe = (chr(c) if chr(c).isalnum() and c < 128 else f"\\{c:03o}" for c in text.encode(errors="replace"))
    return f'"{"".join(safe)}"'


def shared_tables(image: Image) -> Header:
    """What the runtime of every target reads."""
    tables, space, progress = Header(), image.space, image.executable.progress
    space[progress.room] = 1  # the clock runs only while there is a trace
    space.store_variables()
    tables.image("", image)
    tables.array("UNKNOWNS", image.pairs(image.unknowns))
    tables.array("PARAMETERS", image.pairs(image.parameters))
    tables.array("STATE", space.state)
    for letter, kind, values in (("X", "unknowns", image.start), ("P", "parameters", image.free)):
        tables.array(f"FIRST_{letter}", np.concatenate([[], *(value.ravel() for value in values.values())]))
        names, sizes = [_string(x.name) for x in values], [value.size for value in values.values()]
        tables.rows("Named", f"{kind}_by_name", zip(names, accumulate(sizes, initial=0), sizes))
    tables.macros |= {"OWN": image.own, "STATE_PLACE": image.starts[space.code.state] - image.own}
    for name, value in image.limits._asdict().items():
        tables.macros |= {f"{name.upper()}_SLOT": getattr(progress, name).slot, f"DEFAULT_{name.upper()}": value}
    statuses = (list(Status).index(STATUS.get(reason, Status.cancelled)) for reason in Reason)
    tables.lines.append(f"static const int status_of[] = {{{', '.join(map(str, statuses))}}};")
    return tables
