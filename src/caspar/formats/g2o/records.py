"""The lines of a g2o file as arrays: one table for each tag."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from caspar.errors import FormatError
from caspar.formats.files import FileName
from caspar.formats.numbers import fault, quoted
from caspar.model.geometry import SE2, SE3

PoseGroup = type[SE2] | type[SE3]

#: The tags of each group's vertices and edges.
TAGS: dict[PoseGroup, tuple[str, str]] = {SE2: ("VERTEX_SE2", "EDGE_SE2"), SE3: ("VERTEX_SE3:QUAT", "EDGE_SE3:QUAT")}
#: These hang on the vertex before them, and take no part in the cost.
SENSORS = ("ROBOTLASER1", "ROBOTLASER2", "RAWLASER1", "RAWLASER2")
TORO = ("VERTEX2", "EDGE2", "VERTEX3", "EDGE3", "VERTEX", "EDGE", "EQUIV")


@dataclass
class TagTable:
    """The records of one tag, in the file's order."""

    file: FileName
    lines: np.ndarray  # (n,), counted from 0
    ids: np.ndarray  # (n, ids in a record)
    numbers: np.ndarray  # (n, the rest)

    def refuse(self, bad: np.ndarray, cause: str) -> None:
        """Raise for the first bad record, if there is one. `cause` may name the record's ids as {0} and {1}."""
        if bad.any():
            row = bad.argmax()
            raise FormatError(self.file, int(self.lines[row]) + 1, cause.format(*self.ids[row].tolist()))


def tables(file: FileName, lines: list[str]) -> tuple[PoseGroup, TagTable, TagTable, TagTable]:
    """The group, and the vertices, edges and fixed ids."""
    records: dict[str, dict[int, str]] = defaultdict(dict)
    for number, line in enumerate(lines):
        if words := line.partition("#")[0].split(None, 1):
            records[words[0]][number] = words[1] if len(words) > 1 else ""
    group = _group(file, {tag: next(iter(found)) + 1 for tag, found in records.items()})
    vertex, edge = TAGS[group]
    if not records[edge]:
        raise FormatError(file, len("\n".join(lines).rstrip().split("\n")), "the file has no edges: is it cut short?")
    fixed = [(number, word) for number, text in records["FIX"].items() for word in text.split() or [""]]
    return (
        group,
        _table(file, vertex, list(records[vertex].items()), 1, group.size),
        _table(file, edge, list(records[edge].items()), 2, group.size + group.dof * (group.dof + 1) // 2),
        _table(file, "FIX", fixed, 1, 0),
    )


def _group(file: FileName, first_lines: dict[str, int]) -> PoseGroup:
    if not first_lines:
        raise FormatError(file, 1, "the file is empty")
    groups = {tag: group for group, tags in TAGS.items() for tag in tags}
    first = next((tag for tag in first_lines if tag in groups), "VERTEX_SE2")
    for tag, line in first_lines.items():
        if tag in TORO:
            raise FormatError(file, line, f"{tag} is TORO's tag, which orders information differently: convert to g2o")
        if tag not in (*groups, *SENSORS, "FIX"):
            raise FormatError(file, line, f"the tag {quoted(tag)} is not supported; only {', '.join(groups)} and FIX")
        if tag in groups and groups[tag] is not groups[first]:
            raise FormatError(file, line, f"{tag} follows {first}: 2-D and 3-D poses cannot be mixed")
    return groups[first]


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
