"""The stages that list partial derivatives, with their "rows" and "columns".

Those that fill a large matrix are not listed. They are "matrix k", which lies in its array as "matrix k layout" says,
and stands wherever "matrix k rows" and "matrix k columns" place it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import linear
from caspar.ir.scalar.node import F64, ONE, Node, const
from caspar.ir.stages import Input, Loop, Rule, Source, Stage, row_count, row_number

#: The fewest entries of a matrix that is kept whole. A number of rows that is not known counts as the second.
LARGE, UNKNOWN_ROWS = 4096, 1000
#: So many columns that a formula writes out make a matrix.
LEAST_COLUMNS = 4
Group = tuple[tuple[Loop, ...], Sequence[Node]]


class Entry(NamedTuple):
    row: Node
    column: Node
    partial: Node
    #: What is read.
    source: Source


class Dense(NamedTuple):
    """Partial derivatives that form a matrix. Its row is the entry written, and its column the entry read."""

    partial: Node
    row: Loop
    column: Loop

    @staticmethod
    def of(rule: Rule, entry: Entry) -> Dense | None:
        """The rule's other loops only repeat the matrix, as the columns of W do in X @ W."""
        written, taken, varying = (set(walk.nodes([x])) for x in entry[:3])
        loops = [loop for loop in rule.loops if loop.index in varying]
        rows = [loop for loop in loops if loop.index in written and loop.index not in taken]
        columns = [loop for loop in loops if loop.index in taken and loop.index not in written]
        if rule.direction or (len(loops), len(rows), len(columns)) != (2, 1, 1):
            return None
        m, n = (loop.index.value or UNKNOWN_ROWS for loop in loops)
        return Dense(entry.partial, *rows, *columns) if m * n >= LARGE else None

    def stored(self) -> tuple[Source, list[Node]]:
        """Where it lies, which is in the model's own array if it can be; and its start, shape and strides there."""
        partial, loops = self.partial, (self.row, self.column)
        counts = [loop.count for loop in loops]
        if partial.op == "read" and isinstance(partial.value, Input) and partial.type == F64:
            strides, start = linear(partial.args[0])
            if strides.keys() == {loop.index for loop in loops} and min(strides.values()) > 0:
                return partial.value, [const(start), *counts, *(const(strides[loop.index]) for loop in loops)]
        return listed([(loops, [partial])]), [const(0), *counts, self.column.count, const(1)]


class Listing:
    def __init__(self) -> None:
        self._entries: list[tuple[tuple[Loop, ...], list[Entry]]] = []
        #: Each with its layout, and the rows and the columns of each place where it stands.
        self._matrices: list[tuple[Source, list[Node], list[Group], list[Group]]] = []

    def add(self, rule: Rule, entries: list[Entry]) -> None:
        if len(rule.loops) > 1:
            entries = self._products(rule, entries)
        elif rule.loops and not rule.direction and (rule.loops[0].index.value or UNKNOWN_ROWS) >= UNKNOWN_ROWS:
            entries = self._written_out(rule.loops[0], entries)
        self._entries.append((rule.loops, entries))

    def _products(self, rule: Rule, entries: list[Entry]) -> list[Entry]:
        """Takes those that form matrices, and returns the rest."""
        found: dict[Dense | None, list[Entry]] = {}
        for entry in entries:
            found.setdefault(Dense.of(rule, entry), []).append(entry)
        for dense, places in found.items():
            if dense:
                others = [loop for loop in rule.loops if loop not in (dense.row, dense.column)]
                rows: list[Group] = [((*others, dense.row), [x.row]) for x in places]
                self._matrices.append((*dense.stored(), rows, [((*others, dense.column), [x.column]) for x in places]))
        return found.get(None, [])

    def _written_out(self, loop: Loop, entries: list[Entry]) -> list[Entry]:
        """Many rows read the same few columns. That is a matrix; or a sum, if they also write the same entry."""
        rest, sums, by_row = list[Entry](), list[Entry](), dict[tuple[Node, Source], list[Entry]]()
        for x in entries:
            if loop.index in walk.nodes([x.column]):
                rest.append(x)
            else:
                (by_row.setdefault((x.row, x.source), []) if loop.index in walk.nodes([x.row]) else sums).append(x)
        if sums:
            places = tuple(map(const, range(len(sums))))
            totals = Stage(const(len(sums)), [Rule((loop,), places, tuple(x.partial * ONE for x in sums))])
            self._entries.append(((), [x._replace(partial=totals.read(k)) for k, x in enumerate(sums)]))
        for (row, _), own in by_row.items():
            if len(own) < LEAST_COLUMNS:
                rest += own
                continue
            matrix, n = listed([((loop,), [x.partial for x in own])]), const(len(own))
            layout = [const(0), loop.count, n, n, const(1)]
            self._matrices.append((matrix, layout, [((loop,), [row])], [((), [x.column for x in own])]))
        return rest

    def parts(self, name: str) -> dict[str, Source]:
        """`name` is that of the listed derivatives."""
        parts: dict[str, Source] = {
            "rows": listed((loops, [x.row for x in own]) for loops, own in self._entries),
            "columns": listed((loops, [x.column for x in own]) for loops, own in self._entries),
            name: listed((loops, [x.partial for x in own]) for loops, own in self._entries),
        }
        for k, (matrix, layout, rows, columns) in enumerate(self._matrices):
            parts |= {f"matrix {k}": matrix, f"matrix {k} layout": listed([((), layout)])}
            parts |= {f"matrix {k} rows": listed(rows), f"matrix {k} columns": listed(columns)}
        return parts


def listed(groups: Iterable[Group]) -> Stage:
    """The values of each group, row by row, one group after another."""
    stage = Stage(const(0), tiled=True)
    for loops, values in groups:
        if width := len(values):
            first = stage.size + row_number(loops) * width
            indices = tuple(first + k for k in range(width))
            stage.rules.append(Rule(loops, indices, tuple(x * ONE for x in values), loops))
            stage.size += row_count(loops) * width
    return stage
