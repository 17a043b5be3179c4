"""The dense blocks of the Jacobian and of the Hessian that belong to a condensed row.

The row's inputs are the entries of the step that its private stages read. Each trip of a loop over them gives a column
of both blocks by forward mode: the tangent of the results, and that of their weighted gradient.

The second is linear in the tangent R of each stage's adjoint. Passing R back through the stage's rules adds Tᵀ·R to the
column, where T is the stage's Jacobian. For a layer of a network, that product is cheaper than the layer is.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from caspar.ir.private import Private, each_trip, loops_in, private_sources, private_stages, trip_number, trips
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.integers import bounds, counter
from caspar.ir.scalar.like_terms import collect
from caspar.ir.scalar.node import INT, ONE, ZERO, Node, Scalar, cast, const, has_tangent, leaf, select
from caspar.ir.stages import Loop, Precomputed, Rule, Source, Stage, Zeros, reads, reread, sources

#: A reverse sweep through a longer template stores its results, so that it is written out once for all their stages.
SHORT_TEMPLATE = 50
#: A term of Tᵀ·R costs as much as so many of a layer's, as T is not in the first cache. So many sums run at once.
PRODUCT_COST, GROUP = 2.5, 3


class Block(NamedTuple):
    """A matrix for each trip of a loop. Its entries lie one after another in `values`, each for all trips."""

    loop: Loop
    columns: Sequence[Node]
    #: The entries that can be nonzero; and whether each stands for its mirror image too.
    nonzeros: list[tuple[int, int, bool]]
    values: Stage
    #: Its first row among those in `values`.
    top: int

    def entry(self, i: Scalar, j: Scalar, trip: Scalar) -> Node:
        return self.values.read(self.place(i, j) + trip)

    def place(self, i: Scalar, j: Scalar) -> Node:
        return self.loop.count * ((const(self.top) + i) * len(self.columns) + j)


class CondensedRow:
    """The private stages under `condensed` are changed, so that they no longer read the `step`."""

    def __init__(self, condensed: Stage, step: Source) -> None:
        (self._results,) = private_sources(condensed.roots)
        (self.row,), self._inputs = self._results.outer, Zeros(const(0))
        self._columns = self._number_inputs(step)
        self._direction = Loop.over(len(self._columns))

    def jacobian(self) -> Block:
        return self._jacobian(self._results, self._stacked([self._tangents([self._results], ())[self._results]]))

    def jacobian_values(self, copies: Sequence[Rule]) -> Stage:
        """Those of the first block of `jacobian_and_hessian`, in the same places."""
        _, results = self._by_row(copies)
        return self._stacked([self._tangents([results], ())[results]])

    def jacobian_and_hessian(
        self, copies: Sequence[Rule], weight: Callable[[Node], Node], in_turn: bool
    ) -> tuple[list[Node], Block, Block]:
        """The rows to which the `copies` add results, their Jacobian, and one triangle of Σ weight(row) · ∇² row.

        Only if the directions are taken `in_turn` may one use the tangents of those before it.
        """
        adjoints, (rows, results) = self._adjoints(copies, weight), self._by_row(copies)
        m, p = len(rows), len(self._columns)
        gradient = adjoints.pop(self._inputs)
        ends = {adjoint: x for x, adjoint in adjoints.items() if in_turn and self._is_dear(x)}
        tangents = self._tangents([results, gradient], ends)
        tangents[gradient].size += -p % GROUP
        for adjoint, stage in ends.items():
            if adjoint in tangents and stage in tangents:
                tangents[gradient].add(self._product(tangents[stage], tangents[adjoint]))
        values, reach = self._stacked([tangents[results], tangents[gradient]]), self._reach(gradient)
        nonzeros = [(a, b, a != b) for b in range(p) for a in range(b + 1) if reach[a] >> b & reach[b] >> a & 1]
        return rows, self._jacobian(results, values), Block(self.row, self._columns, nonzeros, values, m)

    def _by_row(self, copies: Sequence[Rule]) -> tuple[list[Node], Private]:
        """The distinct rows, and the sum of the results for each."""
        rows = [const(0)] * self._results.size.value
        for rule in copies:
            for trip in each_trip([*rule.indices, *self._slots(rule)], rule.loops[1:]):
                for index, slot in zip(trip, trip[len(rule.indices) :]):
                    rows[slot.value] = index
        numbers = {row: k for k, row in enumerate(dict.fromkeys(rows))}
        if len(numbers) == len(rows):
            return rows, self._results
        sums = Rule.of((), [(const(numbers[row]), self._results.read(k)) for k, row in enumerate(rows)])
        return list(numbers), Private(const(len(numbers)), [sums], outer=(self.row,))

    def _jacobian(self, results: Private, values: Stage) -> Block:
        reach, inputs = self._reach(results), range(len(self._columns))
        nonzeros = [(k, a, False) for k, mask in enumerate(reach) for a in inputs if mask >> a & 1]
        return Block(self.row, self._columns, nonzeros, values, 0)

    def _stacked(self, tangents: Sequence[Private]) -> Stage:
        """The tangents in all directions, as the rows of a `Block`."""
        outer, count, p = (self.row, self._direction), self.row.count, len(self._columns)
        column = Private(const(0), tiled=True, outer=outer)
        for tangent in tangents:
            loop = Loop.over(tangent.size.value)
            column.add(Rule((loop,), (column.size + loop.index,), (tangent.read(loop.index),)))
            column.size += tangent.size
        loops = (*outer, entry := Loop.over(column.size.value))
        index = count * (entry.index * p + self._direction.index) + self.row.index
        rule = Rule(loops, (index,), (column.read(entry.index),), loops)
        return Stage(count * (column.size * p), [rule] * bool(p), tiled=True)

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

    def _active(self, *targets: Private) -> list[Private]:
        """The stages that depend on the inputs, and the targets."""
        active: dict[Source, None] = {self._inputs: None}
        for stage in private_stages(targets):
            if stage in targets or (stage.smooth and not active.keys().isdisjoint(sources(stage.roots))):
                active[stage] = None
        return [stage for stage in active if isinstance(stage, Private)]

    def _tangents(self, targets: Sequence[Private], ends: Container[Source]) -> dict[Source, Private]:
        """Of the targets, and of the stages under them unless those are zero. The tangents of `ends` go no further."""
        direction, tangents = self._direction, dict[Source, Private]()
        seeds: dict[Source, Callable[[Node], Node]] = {self._inputs: lambda a: select(a.eq(direction.index), 1.0, 0.0)}
        for stage in self._active(*targets):
            tangent = stage.linearised(direction)
            tangent.tiled = stage.tiled
            seeds |= {} if stage in ends else {stage: tangent.read}
            for rule in stage.rules:
                values = collect(rule.values)
                given = {x: seeds[x.value](x.args[0]) for x in reads(values) if x.value in seeds}
                slopes = derive.forward(values, given)
                if stage.tiled:
                    tangent.add(replace(rule, values=tuple(slopes)))
                else:
                    tangent.add(Rule.of(rule.loops, zip(rule.indices, slopes), rule.apart, rule.direction))
            if stage in targets or any(x is not ZERO for rule in tangent.rules for x in rule.values):
                tangents[stage] = tangent
            else:
                seeds.pop(stage, None)
        return tangents

    def _is_dear(self, stage: Source) -> bool:
        """Whether a sweep through its rules costs more than a product with half of its Jacobian."""
        assert isinstance(stage, Private)
        if any(rule.direction for rule in stage.rules):
            return False
        work = sum(trips(rule.loops) * len(rule.values) * _most_reads(rule) for rule in stage.rules if rule.loops)
        return work > PRODUCT_COST * stage.size.value * self._inputs.size.value / 2

    def _product(self, tangent: Private, weights: Private) -> Rule:
        """The weights times the tangent in each direction so far."""
        direction, width = self._direction.index, tangent.size.value
        groups, k = -(-self._inputs.size.value // GROUP), Loop.over(width)
        kept = Private(const(groups * GROUP * width), tiled=True, outer=tangent.outer)
        kept.add(Rule((k,), (direction * width + k.index,), (tangent.read(k.index),)))
        group = Loop(counter(groups), direction // GROUP + 1)
        earlier = [group.index * GROUP + a for a in range(GROUP)]
        return Rule(
            (group, k), tuple(earlier), tuple(kept.read(a * width + k.index) * weights.read(k.index) for a in earlier)
        )

    def _adjoints(self, copies: Sequence[Rule], weight: Callable[[Node], Node]) -> dict[Source, Private]:
        active, outer = self._active(self._results), (self.row,)
        adjoints: dict[Source, Private] = {x: x.linearised(adjoint=True) for x in active}
        adjoints[self._inputs] = Private(self._inputs.size, outer=outer)
        for rule in copies:
            adjoints[self._results].add(Rule.of(rule.loops[1:], zip(self._slots(rule), map(weight, rule.indices))))
        for stage in reversed(active):
            for rule in reversed(stage.rules):
                values = collect(rule.values)
                seeds = {x: leaf() for x in reads(values) if x.value in adjoints}
                linear = derive.Linear(derive.forward(values, seeds), list(seeds.values()))
                pulled = linear.transpose([adjoints[stage].read(index) for index in rule.indices])
                receivers = dict.fromkeys(x.value for x in seeds)
                if len(receivers) > 1 and not rule.loops and len(walk.nodes(pulled)) > SHORT_TEMPLATE:
                    pulled = _stored(pulled, outer)
                for source in receivers:
                    sent = [(x.args[0], value) for x, value in zip(seeds, pulled) if x.value is source]
                    adjoints[source].add(Rule.of(rule.loops, sent, rule.apart, -rule.direction * (source is stage)))
        return adjoints

    def _reach(self, target: Private) -> list[int]:
        """The inputs on which each entry may depend, as bits. An index in a loop stands for all of its range."""
        reach: dict[Source, list[int]] = {self._inputs: [1 << a for a in range(self._inputs.size.value)]}
        for stage in self._active(target):
            own = reach[stage] = [0] * stage.size.value
            for rule in stage.rules:
                masks: dict[Node, int] = {}
                for x in walk.nodes(rule.values):
                    if x.op == "read" and x.value in reach:
                        masks[x] = reduce(or_, reach[x.value][_span(x.args[0])], 0)
                    elif has_tangent(x):
                        masks[x] = reduce(or_, (masks.get(arg, 0) for arg in x.args))
                for index, value in zip(rule.indices, rule.values):
                    own[_span(index)] = [mask | masks.get(value, 0) for mask in own[_span(index)]]
                if rule.direction:
                    own[:] = [reduce(or_, own)] * len(own)
            if stage.operation:
                own[:] = [reduce(or_, own)] * len(own)
        return reach[target]


def _most_reads(rule: Rule) -> int:
    """Of private stages, by one value."""
    return sum(isinstance(x.value, Private) for x in reads(rule.values[:1]))


def _span(index: Node) -> slice:
    low, high = bounds(index)
    return slice(int(max(low, 0)), int(min(high, 2**31)) + 1)


def _looked_up(numbers: Sequence[int], loops: Sequence[Loop]) -> Node:
    """The number for each trip of the loops."""
    trip = trip_number(loops)
    first, stride = numbers[0] if numbers else 0, numbers[1] - numbers[0] if len(numbers) > 1 else 0
    if all(number == first + stride * k for k, number in enumerate(numbers)):
        return trip * stride + first
    rule = Rule((), tuple(map(const, range(len(numbers)))), tuple(ONE * number for number in numbers))
    size = const(len(numbers))
    return cast(Precomputed(size, Stage(size, [rule], tiled=True)).read(trip), INT)


def _stored(values: Sequence[Node], outer: tuple[Loop, ...]) -> list[Node]:
    """Reads of a new stage that holds the values."""
    indices = tuple(map(const, range(len(values))))
    stage = Private(const(len(values)), [Rule((), indices, tuple(values))], tiled=True, outer=outer)
    return [ZERO if value is ZERO else stage.read(index) for value, index in zip(values, indices)]
