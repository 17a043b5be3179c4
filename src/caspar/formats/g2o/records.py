"""The lines of a g2o file as arrays: one table for each tag."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from caspar.errors import FormatError
from caspar.formats.files import FileName
from caspar.formats.g2o.tags import EDGES, GROUPS, OFFSETS, SCANS, TORO, VERTICES, PoseGroup, sizes
from caspar.formats.numbers import fault, quoted


@dataclass
class TagTable:
    """The records of one tag, in the file's order."""

    file: FileName
    lines: np.ndarray  # (n,), counted from 0
    ids: np.ndarray  # (n, ids in a record)
    numbers: np.ndarray  # (n, the rest)

    def refuse(self, bad: np.ndarray, cause: str) -> None:
        """Raise for the first bad record, if there is one. `cause` may name the record's ids as {0}, {1} and so on."""
        if bad.any():
            row = bad.argmax()
            raise FormatError(self.file, int(self.lines[row]) + 1, cause.format(*self.ids[row].tolist()))


def tables(file: FileName, lines: list[str]) -> tuple[PoseGroup, dict[str, TagTable]]:
    """The group, and a table for each of its tags and for FIX, though the file may have no such record."""
    records: dict[str, dict[int, str]] = defaultdict(dict)
    for number, line in enumerate(lines):
        if words := line.partition("#")[0].split(None, 1):
            records[words[0]][number] = words[1] if len(words) > 1 else ""
    group = _group(file, {tag: next(iter(found)) + 1 for tag, found in records.items()})
    own = (tag for tag in GROUPS if GROUPS[tag] is group)
    found = {tag: _table(file, tag, list(records[tag].items()), *_layout(tag)) for tag in own}
    fixed = [(number, word) for number, text in records["FIX"].items() for word in text.split() or [""]]
    return group, found | {"FIX": _table(file, "FIX", fixed, 1, 0)}


def _layout(tag: str) -> tuple[int, int]:
    """How many ids a record has, and how many numbers after them."""
    if tag in EDGES:
        group, kind, offsets = EDGES[tag]
        size, dof = sizes(group, kind.measures)
        return len(kind.joins) + offsets, size + dof * (dof + 1) // 2
    return 1, GROUPS[tag].size if tag in OFFSETS.values() else sizes(*VERTICES[tag])[0]


def _group(file: FileName, first_lines: dict[str, int]) -> PoseGroup:
    if not first_lines:
        raise FormatError(file, 1, "the file is empty")
    first = next((tag for tag in first_lines if tag in GROUPS), "VERTEX_SE2")
    for tag, line in first_lines.items():
        if tag in TORO:
            raise FormatError(file, line, f"{tag} is TORO's tag, which orders information differently: convert to g2o")
        if tag not in (*GROUPS, *SCANS, "FIX"):
            raise FormatError(file, line, f"the tag {quoted(tag)} is not supported; only {', '.join(GROUPS)} and FIX")
        if tag in GROUPS and GROUPS[tag] is not GROUPS[first]:
            raise FormatError(file, line, f"{tag} follows {first}: 2-D and 3-D records cannot be mixed")
    return GROUPS[first]


def _table(file: FileName, tag: str, records: list[tuple[int, str]], ids: int, numbers: int) -> TagTable:
    layout = np.dtype([("ids", np.uint64, (ids,)), ("numbers", np.float64, (numbers,))])
    texts = [text or "?" for _, text in records]  # loadtxt would skip an empty one
    try:
        rows = np.loadtxt(texts, layout, comments=None, ndmin=1) if texts else np.empty(0, layout)
    except ValueError:
        faults = ((line, _fault(tag, text.split(), ids, numbers)) for line, text in records)
        line, cause = next(((k, cause) for k, cause in faults if cause), (records[0][0], f"cannot read {tag} records"))
        raise FormatError(file, line + 1, cause) from None
    table = TagTable(file, np.array([line for line, _ in records], int), rows["ids"], rows["numbers"])
    table.refuse(~np.isfinite(table.numbers).all(axis=1), f"this {tag} has a value that is not a finite number")
    return table


def _fault(tag: str, words: list[str], ids: int, numbers: int) -> str | None:
    for word in words[:ids]:
        if not (word.isascii() and word.isdigit() and len(word) <= 20 and int(word) < 2**64):
            return f"{quoted(word)} is not an id: a whole number from 0 to 2^64 - 1"
    for word in words[ids:]:
        if cause := fault(word):
            return f"{quoted(word)} {cause}"
    if len(words) != ids + numbers:
        return f"{tag} needs {ids + numbers} values, and this one has {len(words)}"
    return None
