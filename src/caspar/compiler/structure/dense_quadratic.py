"""A quadratic with a dense Hessian, such as x·(S x) or ‖A x - b‖², in the cost, a constraint or a lifted sum.

As sparse rows it would need several numbers in tables for each entry of the matrix. And with A x lifted, each
factorisation would form AᵀA anew. Here its value and gradient are left to the model's own stages, and its Hessian is
one matrix, which is found once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from caspar.compiler.codegen.point import Point
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.degree import degree
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.integers import linear
from caspar.ir.scalar.node import ONE, ZERO, Node, const, is_number
from caspar.ir.stages import Loop, Rule, Source, Stage, members_of, reads, runtime_size, sources

#: With fewer unknowns the tables cost less than compiling the method's code for a dense block.
FEWEST = 100


class Span(NamedTuple):
    """Consecutive entries of one array of unknowns."""

    source: Source
    first: int
    length: int


class Home(NamedTuple):
    stage: Stage
    entry: Node
    span: Span


class _Product(NamedTuple):
    """Entry i of a stage is a constant plus Σⱼ coefficient(i, j) · x[j]."""

    span: Span
    i: Node
    j: Node
    coefficient: Node

    def at(self, i: Node, j: Node) -> Node:
        return walk.substitute([self.coefficient], {self.i: i, self.j: j})[0]


class DenseQuadratic:
    """It takes over the rules that it can. All must add to one entry of one stage, and read one span of unknowns.

    Their sum is `value`. In their place the stage reads that from `total`, through which no derivative passes.
    """

    def __init__(self, model: LoweredProblem, squares: bool) -> None:
        self._model, self._squares = model, squares
        self.value, self.total = Stage(runtime_size(1)), Source(runtime_size(1))
        self.home: Home | None = None
        #: Whether the Hessian is some AᵀA, and so has the square of A's condition number.
        self.has_squares = False

    def afresh(self) -> DenseQuadratic:
        return DenseQuadratic(self._model, self._squares)

    def take_from(self, stage: Stage) -> None:
        is_first, rules = self.home is None, [rule for rule in stage.rules if not self._take(stage, rule)]
        if is_first and self.home:
            rules.append(Rule((), (self.home.entry,), (self.total.read(0),)))
        stage.rules, stage.tiled = rules, stage.tiled and rules == stage.rules

    def _take(self, stage: Stage, rule: Rule) -> bool:
        """A rule Σᵢ q(y[i], x[i]), where y is a dense product with x. Only with `squares` may q be curved in y."""
        is_sum = len(rule.loops) == 1 and [x.op for x in rule.indices] == ["const"]
        if not is_sum or degree(rule.values, self._model.unknown) != 2:
            return False
        (loop,), moving = rule.loops, self._moving(rule)
        products = [x for x in moving if isinstance(x.value, Stage)]
        if len(products) != 1 or products[0].args[0] is not loop.index:
            return False
        (y,), others = products, [x for x in moving if x not in products]
        if not (product := self._product(y.value, loop)):
            return False
        home, n = Home(stage, rule.indices[0], product.span), product.span.length
        if any(_span_of(x, loop) != product.span for x in others) or self.home not in (None, home):
            return False
        (slopes,) = derive.partials(rule.values, moving)
        by_y, *by_x = derive.partials([slopes.get(x, ZERO) for x in (y, *others)], moving)
        has_squares = not is_number(square := by_y.get(y, ZERO), 0)
        if has_squares and not (self._squares and loop.index.value >= n):
            return False
        if not self.home:
            self.home, self.hessian = home, Stage(runtime_size(n * n))
        self.value.add(Rule(rule.loops, (const(0),), rule.values))
        self.has_squares |= has_squares

        def at(curvature: Node, i: Loop) -> Node:
            return walk.substitute([curvature], {loop.index: i.index})[0]

        i, j, k = Loop.over(loop.index.value), Loop.over(n), Loop.over(n)
        entry, gram = j.index * n + k.index, product.at(i.index, j.index) * product.at(i.index, k.index)
        if has_squares:
            self.hessian.add(Rule.of((j, k, i), [(entry, at(square, i) * gram)]))
        for x, own in zip(others, by_x):
            halves = (at(own.get(y, ZERO), a) * product.at(a.index, b.index) for a, b in ((j, k), (k, j)))
            self.hessian.add(Rule.of((j, k), [(entry, half) for half in halves]))
            self.hessian.add(Rule.of((j,), [(j.index * (n + 1), at(own.get(x, ZERO), j))]))
        return True

    def columns(self, point: Point) -> range:
        assert self.home
        source, first, length = self.home.span
        start = point.segments[0].offsets[members_of(self._model.unknown[source])[0]] + first
        return range(start, start + length)

    def tangent(self, point: Point, rows: Sequence[Rule]) -> Rule:
        """A rule with its first derivatives and no others, for that one of the rows which has its value."""
        (row,) = (i for rule in rows for i, x in zip(rule.indices, rule.values) if self.total in sources([x]))
        gradient = point.derivatives.vjp(point.perturbed([self.value])[0], lambda _: ONE)
        j = Loop.over(len(columns := self.columns(point)))
        return Rule(
            (j,), (row,), (gradient.read(columns.start + j.index) * point.offset.read(columns.start + j.index),)
        )

    def _moving(self, rule: Rule) -> list[Node]:
        return [x for x in reads(rule.values) if isinstance(x.value, Stage) or x.value in self._model.unknown]

    def _product(self, stage: Stage, rows: Loop) -> _Product | None:
        moving = [rule for rule in stage.rules if self._moving(rule)]
        if not stage.smooth or len(moving) != 1 or any(isinstance(x, Stage) for x in sources(moving[0].roots)):
            return None
        (rule,), unknown = moving, self._model.unknown
        if len(rule.loops) != 2 or len(rule.values) != 1 or len(own := self._moving(rule)) != 1:
            return None
        i, j = rule.loops if rule.indices[0] is rule.loops[0].index else rule.loops[::-1]
        span = _span_of(own[0], j)
        if rule.indices[0] is not i.index or i.index.value is None or i.index.value != rows.index.value:
            return None
        if (
            not span
            or span.length < FEWEST
            or members_of(unknown[span.source])[0].manifold
            or degree(rule.values, unknown) != 1
        ):
            return None
        return _Product(span, i.index, j.index, derive.partials(rule.values, own)[0].get(own[0], ZERO))


def _span_of(read: Node, loop: Loop) -> Span | None:
    atoms, first = linear(read.args[0])
    return Span(read.value, first, loop.index.value) if atoms == {loop.index: 1} and loop.index.value else None
