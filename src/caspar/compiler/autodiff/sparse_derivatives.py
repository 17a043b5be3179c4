"""The entries of a sparse Jacobian and of the Lagrangian's Hessian, and where each belongs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from operator import or_

import numpy as np

from caspar.compiler.autodiff.condensed_rows import Block
from caspar.execution.setup import named_in
from caspar.ir.program.language import current
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.like_terms import collect
from caspar.ir.scalar.node import Node, const, has_tangent, is_number, leaf, select
from caspar.ir.stages import Loop, Rule, Source, Stage, Stored, at_zero, reads, reread, row_count, row_number
from caspar.linalg.sparse.coordinates import EntryGroup

#: A template whose derivatives would pass this many operations loops over directions instead. That repeats the values
#: and knows no zeros, so it runs up to ten times as long; but it compiles sooner, and spills less on a GPU.
LONGEST = 2500
#: A CPU compiles long code in pieces. So with many rows, a Jacobian and a Hessian may there be so many times longer.
ON_A_CPU, MANY_ROWS, SIMD_LANES = (10, 4), 8, (4, 8)


class Entries:
    """`stage` computes the values, and `groups` place them. Entries that fall on one place are to be added up."""

    def __init__(self) -> None:
        self.stage = Stage(const(0), tiled=True)
        self.groups: list[EntryGroup] = []

    @classmethod
    def of_jacobian(cls, rules: Sequence[Rule], step: Source) -> Entries:
        entries = cls()
        for rule in rules:
            values = collect(rule.values)
            entries._add(rule.loops, rule.indices, values, _inputs(values, step), triangle=False)
        return entries

    @classmethod
    def of_hessian(cls, rules: Sequence[Rule], step: Source, weight: Callable[[Node], Node]) -> Entries:
        """One triangle of Σ weight(row) · ∇² row."""
        entries = cls()
        for rule in rules:
            values = collect(rule.values)
            seeds = {x: leaf() for x in _inputs(values, step)}
            linear = derive.Linear(derive.forward(values, seeds), list(seeds.values()))
            gradient = linear.transpose([weight(row) for row in rule.indices])
            entries._add(rule.loops, [x.args[0] for x in seeds], gradient, list(seeds), triangle=True)
        return entries

    def _add(
        self, loops: tuple[Loop, ...], rows: Sequence[Node], outputs: list[Node], inputs: list[Node], triangle: bool
    ) -> None:
        """The slopes of the outputs by the inputs: each written out, or one direction a trip of a further loop."""
        reach, columns = _Reach(outputs, inputs, triangle), [x.args[0] for x in inputs]
        if min(reach.forward, reach.reverse) <= max(_longest(loops, triangle), 3 * reach.active):
            self.add_slopes(loops, rows, columns, _written_out(outputs, inputs, reach), triangle)
            return
        colours = reach.colours()
        direction = Loop.over(directions := max(colours.values()) + 1)
        seeds = {inputs[a]: select(direction.index.eq(colour), 1.0, 0.0) for a, colour in colours.items()}
        slots = {(k, a): k * directions + colours[a] for k, a in reach.pairs}
        self._store(loops, rows, columns, slots, derive.forward(outputs, seeds), triangle, direction)

    def add_slopes(
        self,
        loops: tuple[Loop, ...],
        rows: Sequence[Node],
        columns: Sequence[Node],
        slopes: Mapping[tuple[int, int], Node],
        triangle: bool = False,
    ) -> None:
        """Formulas that are written out, each under its place among the rows and among the columns."""
        if slopes:
            slots = {pair: slot for slot, pair in enumerate(slopes)}
            self._store(loops, rows, columns, slots, [*slopes.values()], triangle)

    def _store(
        self,
        loops: tuple[Loop, ...],
        rows: Sequence[Node],
        columns: Sequence[Node],
        slots: Mapping[tuple[int, int], int],
        values: Sequence[Node],
        triangle: bool,
        direction: Loop | None = None,
    ) -> None:
        """Each value takes one slot, or one for each trip of a loop over directions."""
        start, count, row = self.stage.size, row_count(loops), row_number(loops)
        own_loops = (direction, *loops) if direction else loops
        width, trip = (direction.index.value, direction.index) if direction else (1, 0)
        indices = tuple(start + count * (k * width) + count * trip + row for k in range(len(values)))
        self.stage.rules.append(Rule(own_loops, indices, tuple(values), own_loops))
        self.stage.size += count * (len(values) * width)
        where = walk.expand(reread([*rows, *columns], at_zero))
        (own, other), places = np.array(list(slots)).T, np.array(list(slots.values()))
        self.groups.append(EntryGroup(loops, where, own, len(rows) + other, places, start, triangle & (own != other)))

    def add_block(self, block: Block, rows: Sequence[Node], values: Source) -> None:
        """That of a condensed row, whose `values` have been computed before."""
        if not block.nonzeros:
            return
        start, width = self.stage.size, len(block.columns)
        loop = Loop.over(block.loop.count * (len(rows) * width))
        self.stage.add(Rule((loop,), (start + loop.index,), (values.read(block.place(0, 0) + loop.index),), (loop,)))
        self.stage.size += loop.count
        where = walk.expand(reread([*rows, *block.columns], at_zero))
        own, other, mirrored = np.array(block.nonzeros).T
        places = own * width + other
        self.groups.append(EntryGroup((block.loop,), where, own, len(rows) + other, places, start, mirrored > 0))

    @property
    def needs(self) -> set[Stored]:
        """The parameters on which the pattern depends."""
        return named_in(x for group in self.groups for x in group.indices)


def _inputs(values: Sequence[Node], step: Source) -> list[Node]:
    return [read for read in reads(values) if read.value is step]


def _longest(loops: Sequence[Loop], is_hessian: bool) -> int:
    many_rows = math.prod(loop.index.value or MANY_ROWS for loop in loops) >= MANY_ROWS
    return LONGEST * (ON_A_CPU[is_hessian] if many_rows and current().lanes in SIMD_LANES else 1)


def _written_out(outputs: list[Node], inputs: list[Node], reach: _Reach) -> dict[tuple[int, int], Node]:
    """The slope of output k by input a, unless it is zero. Only a long template is worth a choice of mode."""
    if reach.forward <= LONGEST or reach.reverse < reach.forward:
        place = {x: a for a, x in enumerate(inputs)}
        found = {(k, place[x]): s for k, by in enumerate(derive.partials(outputs, inputs)) for x, s in by.items()}
        return {(k, a): slope for (k, a), slope in found.items() if a <= k or not reach.triangle}
    seeds = {x: leaf() for x in inputs}
    columns = derive.Linear(derive.forward(outputs, seeds), list(seeds.values())).columns()
    return {(k, a): columns[a][k] for k, a in reach.pairs if not is_number(columns[a][k], 0)}


class _Reach:
    """Which outputs depend on which inputs, and roughly how many operations all slopes take in each mode."""

    def __init__(self, outputs: Sequence[Node], inputs: Sequence[Node], triangle: bool) -> None:
        order = [x for x in walk.nodes(outputs) if has_tangent(x)]
        below, above = {x: 1 << a for a, x in enumerate(inputs)}, {x: 1 << k for k, x in enumerate(outputs)}
        for node in order:
            below[node] = reduce(or_, (below.get(arg, 0) for arg in node.args))
        for node in reversed(order):
            for arg in node.args:
                above[arg] = above.get(arg, 0) | above.get(node, 0)
        active = [x for x, mask in below.items() if mask]
        self.triangle, self.active = triangle, len(active)
        self.forward, self.reverse = (sum(masks.get(x, 0).bit_count() for x in active) for masks in (below, above))
        #: The inputs of each output, as bits.
        self._masks = [below.get(x, 0) for x in outputs]

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """(output, input), input by input.

        Of an entry and its mirror image, the one in the fuller column is taken, so that other columns need no sweep.
        """
        pairs = sorted(((k, a) for k, mask in enumerate(self._masks) for a in _members(mask)), key=lambda x: x[::-1])
        rank = [(-mask.bit_count(), k) for k, mask in enumerate(self._masks)]
        return [(k, a) for k, a in pairs if not self.triangle or rank[a] <= rank[k]]

    def colours(self) -> dict[int, int]:
        """A direction for each input of the pairs. Two can share one if neither disturbs an output of the other's."""
        neighbours: dict[int, int] = {}
        for k, a in self.pairs:
            neighbours[a] = neighbours.get(a, 0) | self._masks[k]
        classes: list[tuple[int, int]] = []  # the members of each, and their neighbours
        colours = {}
        for a, near in neighbours.items():
            free = (c for c, (members, around) in enumerate(classes) if not (members & near or around >> a & 1))
            colours[a] = colour = next(free, len(classes))
            classes += [(0, 0)] * (colour == len(classes))
            classes[colour] = classes[colour][0] | 1 << a, classes[colour][1] | near
        return colours


def _members(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1
