"""The model's data and row counts in a program that is never linked again when they change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_

from caspar.execution.setup import found_size, named_in, unchecked
from caspar.ir.program.language import Buffer
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import linear
from caspar.ir.scalar.node import F64, FALSE, INT, Node, const, make, select
from caspar.ir.stages import Input, Precomputed, Source, stages
from caspar.solvers.least_squares.incremental.layout import UNCHANGED, SourceLayout


def is_count(x: Node) -> bool:
    """Whether it is the number of rows that an array has in this solve."""
    return x.op == "size" and hasattr(x.value, "per_call")


def is_in_range(checked: Node) -> Node:
    index, size = checked.args
    return (index >= -size) & (index < size) & index.eq(make("floor", index))


class Sources:
    def __init__(self) -> None:
        self.layouts: dict[Source, SourceLayout] = {}
        self.sizes: dict[Node, int] = {}
        self.counts, self.changes = Buffer("counts", INT, given=True), Buffer("changes", INT, 1, given=True)
        #: Whether any count has changed since the last intake.
        self.recounted = self.changes[0] > 0

    def count(self, size: Node) -> Node:
        """A formula of sizes, as the host has last evaluated it."""
        slot = self.sizes.setdefault(size, len(self.sizes))
        self.counts.size = const(len(self.sizes))
        return self.counts[slot]

    def load(self, read: Node) -> Node:
        return self._layout(read.value).buffer[read.args[0]]

    def _layout(self, source: Source) -> SourceLayout:
        if source not in self.layouts:
            buffer = Buffer("data", INT if source.type == INT else F64, found_size(), given=True)
            plain = isinstance(source, Input) and source.array.per_call
            own = (
                [x for stage in stages([source.stage]) for x in stage.roots] if isinstance(source, Precomputed) else []
            )
            counted = isinstance(source, Precomputed) and any(map(is_count, walk.nodes([*own, *_extents(source)])))
            needs = named_in([source.read(0)])
            self.layouts[source] = SourceLayout(source, buffer, source.array if plain else None, needs, counted)  # type: ignore[attr-defined]
            self.changes.size = const(1 + len(self.layouts))
        return self.layouts[source]

    def first_change(self, source: Source) -> Node:
        self._layout(source)
        return self.changes[1 + list(self.layouts).index(source)]

    def with_counts(self, roots: Sequence[Node]) -> list[Node]:
        return walk.transform(roots, lambda x: self.count(x) if is_count(x) else x)

    def at(self, roots: Sequence[Node], rows: Mapping[Node, Node], safe: bool = False) -> list[Node]:
        """Formulas of data at a row. If they are to be `safe`, an index that is out of range counts as 0."""

        def load(x: Node) -> Node:
            if x.op == "checked":
                return select(is_in_range(x), unchecked(x), 0) if safe else unchecked(x)
            return self.load(x) if x.op == "read" else rows.get(x, x)

        return walk.transform(self.with_counts(roots), load)

    def has_changed(self, roots: Sequence[Node], moving: set[Node]) -> Node:
        """A formula of data: whether anything that the roots load is new. What follows the unknowns is `moving`."""
        last: dict[tuple[Source, frozenset[tuple[Node, int]]], tuple[int, Node]] = {}
        tests, order = [], walk.nodes(roots)
        for x in order:
            if x.op == "read" and x.args[0] in moving:
                tests.append(self.first_change(x.value) < UNCHANGED)
            elif x.op == "read":
                atoms, offset = linear(x.args[0])
                key = x.value, frozenset(atoms.items())
                last[key] = max(last.get(key, (offset, x.args[0])), (offset, x.args[0]), key=lambda pair: pair[0])
            elif x.op == "checked":
                tests.append(self.recounted & (x.args[0] < 0))
        tests += [index >= self.first_change(source) for (source, _), (_, index) in last.items()]
        unbounded = walk.transform(roots, lambda x: x.args[0] if x.op == "checked" else x)
        return reduce(or_, tests, self.recounted if any(map(is_count, walk.nodes(unbounded))) else FALSE)


def _extents(source: Precomputed) -> list[Node]:
    own = stages([source.stage])
    return [source.size, *(loop.count for stage in own for rule in stage.rules for loop in rule.loops)]
