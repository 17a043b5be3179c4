"""The terms of the interior point's rows that factorise a large matrix.

Lifting the elimination would take n² unknowns and n³ entries. These terms keep their blocked factorisations instead,
and have a dense Jacobian and Hessian by the unknowns that they read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from caspar.compiler.autodiff.stages import Derivatives
from caspar.compiler.codegen.point import Point
from caspar.compiler.codegen.rows import fixed_count, placing_loops, position
from caspar.ir.scalar.node import ONE, Node, const
from caspar.ir.scalar.terms import products
from caspar.ir.stages import Loop, Rule, Source, Stage, Zeros, finish, members_of, rewrite, sources, stages, upstream

#: The row of a rule whose weights are inside it already.
WEIGHTED = const(-1)


def take_factorised(target: Stage) -> list[Rule]:
    """Remove such terms from a stage, and return them."""
    factorised: set[Source] = set()
    for stage in stages([target]):
        if (stage.operation and stage.operation.of.blocked) or not factorised.isdisjoint(sources(stage.roots)):
            factorised.add(stage)
    if target not in factorised:
        return []
    kept, taken = [], []
    for rule in target.rules:
        terms = [(index, term.value) for index, value in zip(rule.indices, rule.values) for term in products(value)]
        own = [term for term in terms if not factorised.isdisjoint(sources(term))]
        kept.append(Rule.of(rule.loops, [term for term in terms if term not in own], rule.apart) if own else rule)
        taken.append(Rule.of(rule.loops, own, rule.apart))
    target.rules, target.tiled = [rule for rule in kept if rule.values], False
    return [rule for rule in taken if rule.values]


class FactorisedTerms:
    """Rules with the same first or second derivatives as the terms have, whose coefficients are stages."""

    def __init__(self, rules: Sequence[Rule], point: Point) -> None:
        listed, self._rows = Stage(const(0)), list[tuple[list[Loop], Node, Node]]()
        for rule in rules:
            placing, width = placing_loops(rule), len(rule.values)
            slots = tuple(listed.size + position(placing) * width + k for k in range(width))
            listed.rules.append(replace(rule, indices=slots))
            listed.size += fixed_count(placing) * width
            self._rows += [(placing, row, slot) for row, slot in zip(rule.indices, slots)]
        self._offset, self._columns = point.offset, _columns_read(listed, point)
        step = Zeros(const(len(self._columns)))

        def shifted(read: Node) -> Node:
            return step.read(read.args[0] - self._columns.start) if read.value is point.offset else read

        (self._listed,) = rewrite(point.perturbed([listed]), shifted)
        self._derivatives = Derivatives(step, len(self._columns))

    def linear(self) -> list[Rule]:
        (jacobian,), n = finish([self._derivatives.jacobian(self._listed)]), len(self._columns)
        j = Loop.over(n)
        return [
            Rule((*loops, j), (row,), (jacobian.read(slot * n + j.index) * self._step(j),))
            for loops, row, slot in self._rows
        ]

    def quadratic(self, weight: Callable[[Node], Node]) -> Rule:
        weights = Stage(self._listed.size, [Rule.of(loops, [(slot, weight(row))]) for loops, row, slot in self._rows])
        gradient, n = self._derivatives.vjp(self._listed, weights.read), len(self._columns)
        (hessian,), i, j = finish([self._derivatives.jacobian(gradient)]), Loop.over(n), Loop.over(n)
        return Rule((i, j), (WEIGHTED,), (hessian.read(i.index * n + j.index) / 2 * self._step(i) * self._step(j),))

    def _step(self, column: Loop) -> Node:
        return self._offset.read(self._columns.start + column.index)


def unless_weighted(weight: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda row: ONE if row is WEIGHTED else weight(row)


def _columns_read(stage: Stage, point: Point) -> range:
    """From the first to the last that it may read."""
    unknown, ends = point.model.unknown, list[int]()
    symbols = {x for source in upstream([stage]) if source in unknown for x in members_of(unknown[source])}
    for segment in point.segments:
        family, first = segment.family, segment.start
        for x in symbols.intersection(segment.offsets):
            start = first + segment.offsets[x]
            ends += [first, first + family.blocks * family.dof] if family.manifold else [start, start + x.size]
    return range(min(ends), max(ends))
