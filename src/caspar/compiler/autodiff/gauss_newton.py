"""Rules whose Hessian is Gauss-Newton's: what is squared in them has been linearised.

Squares with a positive factor count in constraints too, as in sequential convex quadratic programming (Verschueren et
al., 2016). So a limit on a thrust's norm keeps its curvature, and an obstacle loses it.
"""

from __future__ import annotations

from collections.abc import Sequence

from caspar.compiler.structure.degree import degree
from caspar.compiler.structure.known_values import is_negative
from caspar.compiler.structure.squares import summands
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.like_terms import collect
from caspar.ir.scalar.node import ONE, Node, make, maximum, total
from caspar.ir.stages import Rule, Source, reads


class GaussNewton:
    """Terms of the cost that are no squares stay as they are. Those of other rows are dropped."""

    def __init__(self, rules: Sequence[Rule], step: Source, cost_row: Node) -> None:
        self._step, self._degree, self._has_squares = step, 0.0, False
        self.cost: list[Rule] = []
        self.constraints: list[Rule] = []
        for rule in rules:
            values = collect(rule.values)
            self._moving = walk.dependents(walk.nodes(values), lambda x: x.op == "read" and x.value is step)
            for own, is_cost in ((self.cost, True), (self.constraints, False)):
                terms = [(i, x) for i, x in zip(rule.indices, values) if (i is cost_row) == is_cost]
                kept = Rule.of(rule.loops, [(i, self._approximate(x, ONE, is_cost)) for i, x in terms], rule.apart)
                own += [kept] * bool(kept.values)

    @property
    def is_sum_of_squares(self) -> bool:
        """Whether the cost is one, but for terms that are linear or quadratic, such as a slack's."""
        return self._degree == 2 or (self._has_squares and self._degree < 2)

    def _approximate(self, value: Node, weight: Node, is_cost: bool) -> Node:
        terms = []
        for part, factor in summands(value, weight, self._moving.__contains__):
            if part not in self._moving:
                continue
            if part.op == "robust":
                s, rho = part.args
                slope = make("freeze", derive.derivative(rho, s))
                terms.append(self._approximate(s, factor * slope, is_cost))
            elif part.op == "square" and not is_negative(factor):
                terms.append((factor if is_cost else maximum(factor, 0)) * self._linear(part.args[0]) ** 2)
                self._has_squares |= is_cost
            elif is_cost and self._is_in_quadratic_form(part):
                terms.append(factor * self._linear(part.args[0]) * self._linear(part.args[1]))
                self._has_squares = True
            elif is_cost:
                terms.append(factor * part)
                self._degree = max(self._degree, degree([part], {self._step}))
        return total(terms)

    def _is_in_quadratic_form(self, x: Node) -> bool:
        """As each eᵢ · Σ Qᵢⱼ eⱼ is."""
        if x.op != "mul":
            return False
        moves = self._moving.__contains__
        a, b = ({part for part, _ in summands(arg, ONE, moves) if moves(part)} for arg in x.args)
        return bool(a and b) and (a <= b or b <= a)

    def _linear(self, residual: Node) -> Node:
        (slopes,) = derive.partials([residual], [x for x in reads([residual]) if x.value is self._step])
        return total(make("freeze", slope) * x for x, slope in slopes.items())
