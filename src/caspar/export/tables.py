"""The generated half of a project: its data, and the tables that its runtime reads. A `str` is C as it stands."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from caspar import backends
from caspar.execution.outcome import STATUS, Status
from caspar.execution.progress import Reason
from caspar.export.image import Image

TEMPLATES = Path(__file__).with_name("templates")
#: The back ends' own, some of which an export takes along.
HEADERS = Path(backends.__file__).parent
#: The data's bytes on one line: C99 promises lines of 4,095 characters, and a byte takes up to four.
ROW = 1000
#: No digit stands for itself, so an escape needs no leading zeros. A question mark could begin a trigraph.
_ESCAPES = [chr(c) if 32 <= c < 127 and chr(c) not in '"\\?01234567' else f"\\{c:o}" for c in range(256)]
#: A project's files by their paths: generated text, or a template to fill in.
Files = dict[str, str | Path]


class Header:
    """`data` is one array of bytes. The header has where things lie in it."""

    def __init__(self) -> None:
        self.data, self.lines, self.macros = bytearray(), list[str](), dict[str, Any]()

    def text(self) -> str:
        return "\n".join([*self.lines, *(f"#define {name} {literal(x)}" for name, x in self.macros.items()), ""])

    def strings(self) -> list[str]:
        """`data` in rows. C fills each up with zeros."""
        return [_string(self.data[k : k + ROW].rstrip(b"\0")) for k in range(0, len(self.data), ROW)]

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
        """The part that no solve writes is the first piece, and whole, so that it can be read where it is stored."""
        shared = np.zeros(image.own, np.uint8)
        pieces = [(0, shared)]
        for buffer, start in image.starts.items():
            array = np.ascontiguousarray(image.space.arrays[buffer]).view(np.uint8)
            if start < image.own:
                shared[start : start + len(array)] = array
            elif array.any():
                pieces.append((start, array))
        self.macros |= {f"{prefix.upper()}SHARED_AT": len(self.data), f"{prefix.upper()}BYTES": image.bytes}
        self.rows("Piece", f"{prefix}pieces", ((start, self.stored(array), len(array)) for start, array in pieces))


def literal(x: Any) -> str:
    if isinstance(x, float):
        return repr(float(x)) if math.isfinite(x) else "NAN" if math.isnan(x) else "INFINITY" if x > 0 else "-INFINITY"
    return x if isinstance(x, str) else f"{int(x)}LL"


def _string(text: bytes | bytearray) -> str:
    return f'"{text.decode("latin-1").translate(_ESCAPES)}"'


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
        names = [_string(x.name.encode(errors="replace")) for x in values]
        sizes = [value.size for value in values.values()]
        tables.rows("Named", f"{kind}_by_name", zip(names, accumulate(sizes, initial=0), sizes))
    tables.macros |= {"OWN": image.own, "STATE_PLACE": image.starts[space.code.state] - image.own}
    for name, value in image.limits._asdict().items():
        tables.macros |= {f"{name.upper()}_SLOT": getattr(progress, name).slot, f"DEFAULT_{name.upper()}": value}
    statuses = (list(Status).index(STATUS.get(reason, Status.cancelled)) for reason in Reason)
    tables.lines.append(f"static const int status_of[] = {{{', '.join(map(str, statuses))}}};")
    return tables
