"""Loop-invariant code motion among private stages: what a loop would compute again on each trip becomes a stage.

Lowering leaves tanh(W₁·x) inside the loops of the next layer, and a tangent has its slopes inside the loop over
directions.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

from caspar.ir.private import Private, private_stages, trip_number, trips
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import REAL, Node, const, remake
from caspar.ir.stages import Loop, Rule

#: These cost one. Any other operation costs `DEAR`, and so does gathering a number from each row's data.
CHEAP, DEAR = ("add", "sub", "neg", "mul", "square", "select", "opaque", "cast"), 10
#: A hoisted value may take so many entries in each row.
MOST_ENTRIES = 4096
#: A sum of so many terms under a dear operation is a layer of its own, so that no derivative has to repeat it.
LAYER = 8


def hoist(targets: Sequence[Private], differentiable: bool) -> None:
    """If the stages are to be `differentiable`, nothing leaves a branch: its slope might not be finite elsewhere."""
    hoisting = _Hoisting(differentiable)
    for stage in private_stages(targets):
        stage.rules = [hoisting.of(stage, rule) for rule in stage.rules]


class _Hoisting:
    def __init__(self, differentiable: bool) -> None:
        self._differentiable = differentiable
        #: Until derivatives are taken, even a cheap value is worth a stage, as its tangent is then hoisted with it.
        self._least_cost = 1 if differentiable else 3
        self._stored: dict[Node, Node] = {}

    def of(self, stage: Private, rule: Rule) -> Rule:
        rule = rule.with_roots([*rule.indices, *self._reused(rule.values)])
        row, *directions = stage.outer
        groups: dict[tuple[Loop, ...], list[Node]] = {}
        for node, loops in self._invariants(stage, rule):
            groups.setdefault(loops, []).append(node)
        for loops, values in groups.items():
            inner = tuple(loop for loop in loops if loop not in directions)
            count, place = trips(inner), trip_number(inner)
            indices = tuple(place + k * count for k in range(len(values)))
            outer = (row, *(loop for loop in loops if loop in directions))
            new = Private(const(count * len(values)), tiled=True, outer=outer)
            new.rules = [self.of(new, Rule(inner, indices, tuple(values), inner))]
            self._stored |= {value: new.read(index) for value, index in zip(values, indices)}
        return rule.with_roots([*rule.indices, *self._reused(rule.values)]) if groups else rule

    def _reused(self, values: Sequence[Node]) -> list[Node]:
        """With reads in place of what is stored already."""
        new = dict(self._stored)
        for node in walk.nodes(values, self._stored):
            if node not in new:
                rebuilt = remake(node, [new[arg] for arg in node.args])
                new[node] = self._stored.get(rebuilt, rebuilt)
        return [new[value] for value in values]

    def _invariants(self, stage: Private, rule: Rule) -> list[tuple[Node, tuple[Loop, ...]]]:
        """The outermost nodes that are worth storing, each with the loops on which it does depend."""
        row, *directions = stage.outer
        loops = [*directions, *(loop for loop in rule.loops if loop.index.value != 1)]
        everything, of_row = (1 << len(loops)) - 1, 1 << len(loops)
        uses = {loop.index: 1 << k for k, loop in enumerate([*loops, row])}
        uses |= {loop.index: everything for loop in rule.loops if loop not in loops}
        cost, terms, layers = dict[Node, int](), dict[Node, int](), set[Node]()
        for node in walk.nodes(rule.values):
            uses[node] = reduce(or_, (uses[arg] for arg in node.args), uses.get(node, 0))
            own = 0 if not node.args or node.type < REAL else 1 if node.op in CHEAP else DEAR
            if node.op == "read" and isinstance(node.value, Private):
                uses[node] |= everything if node.value is stage else len(node.value.outer) - 1
                own = 0
            elif node.op == "read":
                own = DEAR if uses[node] & of_row else 0
            cost[node] = min(own + sum(cost[arg] for arg in node.args), DEAR)
            terms[node] = sum(terms[arg] for arg in node.args) if node.op in ("add", "sub") else 1
            if own == DEAR and self._differentiable and rule.loops and not rule.direction:
                layers.update(arg for arg in node.args if terms[arg] >= LAYER)

        def used(node: Node) -> tuple[Loop, ...]:
            return tuple(loop for k, loop in enumerate(loops) if uses[node] >> k & 1)

        def is_worth_it(node: Node) -> bool:
            invariant = (uses[node] & everything != everything or node in layers) and node.type >= REAL
            return (
                invariant and cost[node] >= self._least_cost and trips(set(used(node)) & {*rule.loops}) <= MOST_ENTRIES
            )

        def below(node: Node) -> Sequence[Node]:
            if node.op == "read" or is_worth_it(node) or (self._differentiable and node.op == "select"):
                return ()
            return node.args[1:] if self._differentiable and node.op == "gate" else node.args

        return [(node, used(node)) for node in walk.postorder(rule.values, below) if is_worth_it(node)]
