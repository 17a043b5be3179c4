"""Stages written out as formulas, for a function that one thread evaluates."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import product

from caspar.errors import ModelError, ModelIndexError
from caspar.ir.implicit import Solved
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import INT, ZERO, Node, cast, const, make, maximum, minimum, select
from caspar.ir.stages import Rule, Source, Stage, at_zero, sources, stages

MOST_TERMS = 50_000


class Inlining:
    """An iteration within the function stays a stage. Its operand, among `operands`, gets one rule with no loops."""

    def __init__(self, what: str) -> None:
        self._what, self._terms = what, 0
        self._entries: dict[Source, list[Node]] = {}
        #: For an index that no set-up can check: whether it is in range.
        self._valid: dict[Node, Node] = {}
        self.operands: list[Stage] = []

    def of(self, roots: Sequence[Node]) -> list[Node]:
        for stage in stages(sources(roots)):
            if isinstance(stage, Solved) and stage.operand is not None:
                values = self._entries[operand := stage.operand.value]
                operand.rules = [Rule((), tuple(map(const, range(len(values)))), tuple(values))]
                self.operands.append(operand)
            else:
                self._run(stage)
        return self._at(roots, {})

    def _run(self, stage: Stage) -> None:
        start = ZERO if stage.combine == "add" else const(-math.inf)
        out = self._entries[stage] = [start] * self._number(stage.size)
        for rule in stage.rules:
            ranges = [range(self._number(loop.count))[:: rule.direction or 1] for loop in rule.loops]
            self._count(math.prod(map(len, ranges)))
            for trip in product(*ranges):
                found = self._at(rule.roots, {loop.index: const(i) for loop, i in zip(rule.loops, trip)})
                for index, value in zip(found, found[len(rule.indices) :]):
                    for k in self._places(index, len(out)):
                        out[k] = select(index.eq(k), make(stage.combine, out[k], value), out[k])
        if not stage.smooth:
            out[:] = [make("freeze", x) for x in out]

    def _count(self, terms: int) -> None:
        self._terms += terms
        if self._terms > MOST_TERMS:
            raise ModelError(
                f"The function of {self._what} is written out entry by entry, and its sums, products and "
                f"determinants would have over {MOST_TERMS:,} terms"
            )

    def _places(self, index: Node, size: int) -> Sequence[int]:
        """Those that an index may be."""
        if index.op == "const":
            return [index.value]
        self._count(size)
        return range(size)

    def _picked(self, entries: list[Node], index: Node) -> Node:
        value = ZERO
        for k in self._places(index, len(entries)):
            value = select(index.eq(k), entries[k], value)
        return value

    def _number(self, size: Node) -> int:
        (known,) = self._at([size], {})
        if known.op != "const":
            raise ModelError(f"The function of {self._what} cannot go over rows whose number a parameter sets")
        return int(known.value)

    def _at(self, roots: Sequence[Node], trip: Mapping[Node, Node]) -> list[Node]:
        def change(x: Node) -> Node:
            if x.op == "size" and isinstance(x.value, int):
                return const(x.value)
            if x.op == "checked":
                return self._checked(x)
            if x.op != "read":
                return trip.get(x, x)
            value = self._picked(self._entries[x.value], x.args[0]) if x.value in self._entries else at_zero(x)
            for index in walk.nodes(x.args) if self._valid else ():
                value = select(self._valid.get(index, True), value, math.nan)
            return value

        return walk.transform(roots, change)

    def _checked(self, x: Node) -> Node:
        number, size = x.args
        valid = (number >= -size) & (number < size) & number.eq(make("floor", number))
        index = cast(select(valid, select(number < 0, number + size, number), 0.0), INT)
        if valid.op != "const":
            self._valid[index := maximum(minimum(index, size - 1), 0)] = valid
        elif not valid.value:
            raise ModelIndexError(f"Index {number.value:.15g} is out of range for {x.value}")
        return index
