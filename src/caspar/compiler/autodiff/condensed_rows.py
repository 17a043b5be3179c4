"""The dense blocks of the Jacobian and of the Hessian that belong to a condensed row.

The row's inputs are the entries of the step that its private stages read. Forward mode gives one column of a block for
each trip of a loop over directions: of the results for the Jacobian, and of their weighted gradient for the Hessian.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from caspar.ir.private import Private, each_trip, loops_in, private_sources, private_stages, trips
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.integers import bounds, flatten
from caspar.ir.scalar.like_terms import collect
from caspar.ir.scalar.node import INT, ONE, OPS, REAL, ZERO, Node, cast, const, leaf, select
from caspar.ir.stages import Loop, Precomputed, Rule, Source, Stage, Zeros, reads, reread, sources

#: A reverse sweep through a longer template stores its results, so that it is written out once for all their stages.
SHORT_TEMPLATE = 50


class Block(NamedTuple):
    """`tangent` holds one column for each direction. Its entries belong to `rows`, and the directions to `columns`."""

    tangent: Private
    rows: Sequence[Node]
    columns: Sequence[Node]
    #: The entries and directions at which it can be nonzero; and whether each stands for its mirror image too.
    nonzeros: list[tuple[int, int, bool]]


class CondensedRow:
    """`copies` are the rules that add the entries of a `Condensed` stage to rows."""

    def __init__(self, condensed: Stage, copies: Sequence[Rule], step: Source) -> None:
        (self._results,) = private_sources(condensed.roots)
        (self.row,), self._copies = self._results.outer, copies
        #: The row to which each result is added, and the column of each input.
        self.rows: list[Node] = [const(0)] * self._results.size.value
        for rule in copies:
            for trip in each_trip([*rule.indices, *self._slots(rule)], rule.loops[1:]):
                for index, slot in zip(trip, trip[len(rule.indices) :]):
                    self.rows[slot.value] = index
        self._inputs = Zeros(const(0))
        self.columns = self._number_inputs(step)

    def jacobian(self) -> Block:
        reach, count = self._reach(self._results), len(self.columns)
        entries = [(k, a, False) for k, mask in enumerate(reach) for a in range(count) if mask >> a & 1]
        return Block(self._tangent(self._results, range(count)), self.rows, self.columns, entries)

    def hessian(self, weight: Callable[[Node], Node]) -> Block:
        """One triangle of Σ weight(row) · ∇² row. An entry needs a direction for only one of its two inputs."""
        gradient = self._gradient(weight)
        reach = self._reach(gradient)
        pairs = [(a, b) for a, mask in enumerate(reach) for b in range(a + 1) if mask >> b & reach[b] >> a & 1]
        chosen = {a for a, b in pairs if a == b}
        for a, b in pairs:
            chosen |= {b} if chosen.isdisjoint((a, b)) else set()
        direction = {a: d for d, a in enumerate(sorted(chosen))}
        entries = [(a, direction[b], a != b) if b in chosen else (b, direction[a], True) for a, b in pairs]
        columns = [self.columns[a] for a in direction]
        return Block(self._tangent(gradient, list(direction)), self.columns, columns, entries)

    def _slots(self, copy: Rule) -> list[Node]:
        return walk.substitute([read.args[0] for read in copy.values], {self.row.index: const(0)})

    def _number_inputs(self, step: Source) -> list[Node]:
        """Have the private stages read a step of their own, with an entry for each input. Returns their columns."""
        numbers: dict[Node, int] = {}
        for stage in private_stages([self._results]):
            for k, rule in enumerate(stage.rules):

                def renumber(read: Node, rule: Rule = rule, smooth: bool = stage.smooth) -> Node:
                    if read.value is not step or not smooth:
                        return ZERO if read.value is step else read
                    loops = loops_in(read.args, rule.loops)
                    found = [numbers.setdefault(column, len(numbers)) for (column,) in each_trip(read.args, loops)]
                    return self._inputs.read(_looked_up(found, loops))

                stage.rules[k] = rule.with_roots([*rule.indices, *reread(rule.values, renumber)])
        self._inputs.size = const(len(numbers))
        return list(numbers)

    def _active(self, target: Private) -> list[Private]:
        """The stages that depend on the inputs, and the target."""
        active: dict[Source, None] = {self._inputs: None}
        for stage in private_stages([target]):
            if stage is target or (stage.smooth and not active.keys().isdisjoint(sources(stage.roots))):
                active[stage] = None
        return [stage for stage in active if isinstance(stage, Private)]

    def _tangent(self, target: Private, inputs: Sequence[int]) -> Private:
        direction = Loop.over(len(inputs))
        moved = _looked_up(inputs, [direction])
        tangents = {x: Private(x.size, tiled=x.tiled, outer=(self.row, direction)) for x in self._active(target)}
        seeds: dict[Source, Callable[[Node], Node]] = {x: tangent.read for x, tangent in tangents.items()}
        seeds[self._inputs] = lambda a: select(a.eq(moved), 1.0, 0.0)
        for stage, tangent in tangents.items():
            for rule in stage.rules:
                values = collect(rule.values)
                given = {x: seeds[x.value](x.args[0]) for x in reads(values) if x.value in seeds}
                slopes = derive.forward(values, given)
                if stage.tiled:
                    tangent.add(replace(rule, values=tuple(slopes)))
                else:
                    tangent.add(Rule.of(rule.loops, zip(rule.indices, slopes), rule.apart, rule.direction))
        return tangents[target]

    def _gradient(self, weight: Callable[[Node], Node]) -> Private:
        active, outer = self._active(self._results), (self.row,)
        adjoints: dict[Source, Private] = {x: Private(x.size, outer=outer) for x in (self._inputs, *active)}
        for rule in self._copies:
            adjoints[self._results].add(Rule.of(rule.loops[1:], zip(self._slots(rule), map(weight, rule.indices))))
        for stage in reversed(active):
            for rule in reversed(stage.rules):
                values = collect(rule.values)
                seeds = {x: leaf() for x in reads(values) if x.value in adjoints}
                linear = derive.Linear(derive.forward(values, seeds), list(seeds.values()))
                pulled = linear.transpose([adjoints[stage].read(index) for index in rule.indices])
                receivers = dict.fromkeys(x.value for x in seeds)
                if len(receivers) > 1 and not rule.direction and len(walk.nodes(pulled)) > SHORT_TEMPLATE:
                    pulled = pulled if len(rule.loops) > 1 else _stored(pulled, rule.loops, outer)
                for source in receivers:
                    sent = [(x.args[0], value) for x, value in zip(seeds, pulled) if x.value is source]
                    adjoints[source].add(Rule.of(rule.loops, sent, rule.apart, -rule.direction * (source is stage)))
        return adjoints[self._inputs]

    def _reach(self, target: Private) -> list[int]:
        """The inputs on which each entry may depend, as bits. An index in a loop stands for all of its range."""
        reach: dict[Source, list[int]] = {self._inputs: [1 << a for a in range(len(self.columns))]}
        for stage in self._active(target):
            own = reach[stage] = [0] * stage.size.value
            for rule in stage.rules:
                masks: dict[Node, int] = {}
                for x in walk.nodes(rule.values):
                    if x.op == "read" and x.value in reach:
                        masks[x] = reduce(or_, reach[x.value][_span(x.args[0])], 0)
                    elif x.type >= REAL and x.op in OPS and OPS[x.op].tangent is not None:
                        masks[x] = reduce(or_, (masks.get(arg, 0) for arg in x.args))
                for index, value in zip(rule.indices, rule.values):
                    own[_span(index)] = [mask | masks.get(value, 0) for mask in own[_span(index)]]
                if rule.direction:
                    own[:] = [reduce(or_, own)] * len(own)
        return reach[target]


def _span(index: Node) -> slice:
    low, high = bounds(index)
    return slice(int(max(low, 0)), int(min(high, 2**31)) + 1)


def _looked_up(numbers: Sequence[int], loops: Sequence[Loop]) -> Node:
    """The number for each trip of the loops."""
    trip = flatten([loop.index for loop in loops], [loop.index.value for loop in loops])
    first, stride = numbers[0] if numbers else 0, numbers[1] - numbers[0] if len(numbers) > 1 else 0
    if all(number == first + stride * k for k, number in enumerate(numbers)):
        return trip * stride + first
    rule = Rule((), tuple(map(const, range(len(numbers)))), tuple(ONE * number for number in numbers))
    size = const(len(numbers))
    return cast(Precomputed(size, Stage(size, [rule], tiled=True)).read(trip), INT)


def _stored(values: Sequence[Node], loops: tuple[Loop, ...], outer: tuple[Loop, ...]) -> list[Node]:
    """Reads of a new stage that holds the values."""
    trip = flatten([loop.index for loop in loops], [loop.index.value for loop in loops])
    indices = tuple(trip + k * trips(loops) for k in range(len(values)))
    stage = Private(const(len(values) * trips(loops)), [Rule(loops, indices, tuple(values))], tiled=True, outer=outer)
    return [ZERO if value is ZERO else stage.read(index) for value, index in zip(values, indices)]
