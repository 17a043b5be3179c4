"""A quadratic with a dense Hessian, such as x·(S x) or ‖A x - b‖², in the cost or in one constraint.

As sparse rows it would need several numbers in tables for each entry of the matrix. And with A x lifted, each
factorisation would form AᵀA anew. Here its value and gradient are left to the model's own stages, and its Hessian is
one matrix, which is found once.
"""

from __future__ import annotations

from dataclasses import replace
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


class _Product(NamedTuple):
    """Entry i of a stage is a constant plus Σⱼ coefficient(i, j) · x[j]."""

    span: Span
    i: Node
    j: Node
    coefficient: Node

    def at(self, i: Node, j: Node) -> Node:
        return walk.substitute([self.coefficient], {self.i: i, self.j: j})[0]


class DenseQuadratic:
    """It takes over the rules that it can, which must all add to the cost or to one `row`, and read one `span`."""

    def __init__(self, model: LoweredProblem, squares: bool) -> None:
        self._model, self._squares, self.value = model, squares, Stage(runtime_size(1))
        self.is_cost, self.row, self.span = True, const(0), Span(Source(const(0)), 0, 0)
        #: Whether the Hessian is some AᵀA, and so has the square of A's condition number.
        self.has_squares = False

    def afresh(self) -> DenseQuadratic:
        return DenseQuadratic(self._model, self._squares)

    def take(self, rule: Rule, is_cost: bool) -> bool:
        """A rule Σᵢ q(y[i], x[i]), where y is a dense product with x. Only with `squares` may q be curved in y."""
        if (
            len(rule.loops) != 1
            or [x.op for x in rule.indices] != ["const"]
            or degree(rule.values, self._model.unknown) != 2
        ):
            return False
        (loop,), (row,), moving = rule.loops, rule.indices, self._moving(rule)
        products = [x for x in moving if isinstance(x.value, Stage)]
        if len(products) != 1 or products[0].args[0] is not loop.index:
            return False
        (y,), others = products, [x for x in moving if x not in products]
        if not (product := self._product(y.value, loop)):
            return False
        span = product.span
        if any(_span_of(x, loop) != span for x in others) or (
            self.value.rules and (is_cost, row, span) != (self.is_cost, self.row, self.span)
        ):
            return False
        (slopes,) = derive.partials(rule.values, moving)
        by_y, *by_x = derive.partials([slopes.get(x, ZERO) for x in (y, *others)], moving)
        square = by_y.get(y, ZERO)
        if not is_number(square, 0) and not (self._squares and loop.index.value >= span.length):
            return False
        if not self.value.rules:
            self.is_cost, self.row, self.span = is_cost, row, span
            self.hessian = Stage(runtime_size(span.length**2))
        self.value.add(Rule(rule.loops, (const(0),), rule.values))
        self.has_squares |= not is_number(square, 0)

        def at(curvature: Node, i: Loop) -> Node:
            return walk.substitute([curvature], {loop.index: i.index})[0]

        i, j, k, n = Loop.over(loop.index.value), Loop.over(span.length), Loop.over(span.length), span.length
        entry, gram = j.index * n + k.index, product.at(i.index, j.index) * product.at(i.index, k.index)
        self.hessian.add(Rule.of((j, k, i), [(entry, at(square, i) * gram)]))
        for x, own in zip(others, by_x):
            halves = (at(own.get(y, ZERO), a) * product.at(a.index, b.index) for a, b in ((j, k), (k, j)))
            self.hessian.add(Rule.of((j, k), [(entry, half) for half in halves]))
            self.hessian.add(Rule.of((j,), [(j.index * (n + 1), at(own.get(x, ZERO), j))]))
        return True

    def placed(self, point: Point, values: Stage) -> tuple[int, Node, Stage, Rule]:
        """Its first column; its row of `values`, whose last is the cost; those with it added; and its tangent."""
        symbol = members_of(self._model.unknown[self.span.source])[0]
        start, j = point.segments[0].offsets[symbol] + self.span.first, Loop.over(self.span.length)
        row = values.size - 1 if self.is_cost else self.row
        added = Stage(values.size, [*values.rules, *(replace(rule, indices=(row,)) for rule in self.value.rules)])
        gradient = point.derivatives.vjp(point.perturbed([self.value])[0], lambda _: ONE)
        return (
            start,
            row,
            added,
            Rule((j,), (row,), (gradient.read(start + j.index) * point.offset.read(start + j.index),)),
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
