"""The entries of a sparse Jacobian and of the Lagrangian's Hessian, and where each belongs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import or_

import numpy as np

from caspar.compiler.autodiff.condensed_rows import Block
from caspar.execution.setup import named_in
from caspar.execution.sparsity import EntryGroup
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.integers import flatten
from caspar.ir.scalar.like_terms import collect
from caspar.ir.scalar.node import OPS, REAL, Node, const, leaf, select
from caspar.ir.stages import Loop, Rule, Source, Stage, Stored, at_zero, reads, reread, row_count

#: A template whose derivatives would pass this many operations loops over directions instead: compile time grows
#: faster than length, and so do a GPU's spills.
LONGEST = 2500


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
        reach, unrolled, looped = _reach(outputs, inputs)
        start, count, place = self.stage.size, row_count(loops), {x: a for a, x in enumerate(inputs)}
        row = flatten([loop.index for loop in loops], [loop.count for loop in loops])
        if unrolled <= max(LONGEST, 3 * looped):
            found = {(k, place[x]): s for k, by in enumerate(derive.partials(outputs, inputs)) for x, s in by.items()}
            found = {(k, a): slope for (k, a), slope in found.items() if a <= k or not triangle}
            slots = {pair: slot for slot, pair in enumerate(found)}
            values, own_loops, stored = list(found.values()), loops, len(found)
            indices = [start + count * slot + row for slot in range(stored)]
        else:
            colours = _colours(reach, len(inputs))
            direction = Loop.over(directions := max(colours) + 1)
            seeds = {x: select(direction.index.eq(colour), 1.0, 0.0) for x, colour in zip(inputs, colours)}
            pairs = ((k, a) for k, mask in enumerate(reach) for a in _members(mask) if a <= k or not triangle)
            slots = {(k, a): k * directions + colours[a] for k, a in pairs}
            values, own_loops, stored = derive.forward(outputs, seeds), (direction, *loops), len(outputs) * directions
            indices = [start + count * (k * directions) + count * direction.index + row for k in range(len(outputs))]
        if slots:
            self.stage.rules.append(Rule(own_loops, tuple(indices), tuple(values), own_loops))
            self.stage.size += count * stored
            where = walk.expand(reread([*rows, *(x.args[0] for x in inputs)], at_zero))
            (own, other), places = np.array(list(slots)).T, np.array(list(slots.values()))
            self.groups.append(
                EntryGroup(loops, where, own, len(rows) + other, places, start, triangle & (own != other))
            )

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


def _reach(outputs: Sequence[Node], inputs: Sequence[Node]) -> tuple[list[int], int, int]:
    """The inputs on which each output depends, as bits; and roughly the operations for all slopes, and for one."""
    masks = {x: 1 << a for a, x in enumerate(inputs)}
    for node in walk.nodes(outputs):
        if node.type >= REAL and node.op in OPS and OPS[node.op].tangent is not None:
            masks[node] = reduce(or_, (masks.get(arg, 0) for arg in node.args))
    reach, looped = [masks.get(x, 0) for x in outputs], sum(map(bool, masks.values()))
    by_output = sum(map(bool, reach)) * looped
    return reach, min(by_output, sum(mask.bit_count() for mask in masks.values())), looped


def _members(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def _colours(reach: Sequence[int], inputs: int) -> list[int]:
    """A direction for each input. Inputs that no output has both of can share one."""
    neighbours = [0] * inputs
    for mask in set(reach):
        for a in _members(mask):
            neighbours[a] |= mask
    classes: list[int] = []
    colours = []
    for a, near in enumerate(neighbours):
        colours.append(next((c for c, members in enumerate(classes) if not members & near), len(classes)))
        classes += [0] * (colours[-1] == len(classes))
        classes[colours[-1]] |= 1 << a
    return colours
