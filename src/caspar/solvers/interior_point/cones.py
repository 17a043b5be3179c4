"""`norm(a) <= b` in a form that is smooth wherever the method goes, and that has the cone's apex on its boundary.

With a new unknown t > 0 it becomes t <= b and ‖a‖²/t <= t. Both are convex, and their barriers add up to the cone's
own, -log(t² - ‖a‖²). The multiplier of t <= b is that of the constraint as written. Likewise t stands
for a norm or an absolute value in any sum that is bounded from above.
"""

from __future__ import annotations

import numpy as np

from caspar.graph.node import select
from caspar.model.constraints import Constraint, Formulation, is_squares
from caspar.model.expr import Expr, apply
from caspar.model.monotone import UpperBounded
from caspar.model.shaping import concatenate
from caspar.model.symbols import Symbol
from caspar.model.vectorize import in_all_rows, in_rows_of
from caspar.program.language import Var, parallel
from caspar.terms.point import Point
from caspar.terms.stage import runtime_size


def _square_of_norm(e: Expr) -> Expr | None:
    if None in e.shape or any(row.attr.length is None for row in e.free):
        return None
    if e.op == "apply" and e.attr == "abs":
        return e.args[0] ** 2
    if e.op == "apply" and e.attr == "hypot":
        return e.args[0] ** 2 + e.args[1] ** 2
    if e.op == "apply" and (e.attr == "root" or (e.attr == "sqrt" and is_squares(e.args[0]))):
        return e.args[0]
    return None


class Cones:
    """`problem` is the smooth form. Its constraints are the original's, in order, and then those of the cones."""

    def __init__(self, original: Formulation) -> None:
        gaps = [c.gap for c in original.constraints if not c.equality]
        bounded = UpperBounded(gaps, lambda e: _square_of_norm(e) is not None)
        squares = {e: in_all_rows(square) for e in bounded.terms if (square := _square_of_norm(e)) is not None}
        self.problem, self._norms = original, None
        if not squares:
            return
        self._norms = apply("root", concatenate([square.ravel() for square in squares.values()]))
        self._t = Symbol("cone", self._norms.shape, lower=0)
        ends = np.cumsum([square.size for square in squares.values()]).tolist()
        t = {
            c: self._t[end - square.size : end].reshape(square.shape) for (c, square), end in zip(squares.items(), ends)
        }
        smooth = bounded.replaced({e: in_rows_of(e, t[e]) for e in t})
        constraints = [Constraint(smooth[c.gap] <= 0) if c.gap in smooth else c for c in original.constraints]
        for e, square in squares.items():  # an absolute value needs no curvature
            below = [in_all_rows(sign * e.args[0]) for sign in (1, -1)] if e.attr == "abs" else [square / t[e]]
            constraints += [Constraint(lesser <= t[e]) for lesser in below]
        self.problem = Formulation(original.objective, [*original.variables, self._t], constraints, original.bounds)

    def start(self, point: Point, warm: Var) -> None:
        """Put each t on its cone for a warm start, and else inside."""
        if self._norms is not None:
            (norms,), plain = point.evaluate([point.model.stage([self._norms])]), point.segments[0]
            with parallel(runtime_size(self._t.size)) as i:
                plain.x[plain.offsets[self._t] + i] = norms[i] + select(warm, 0.0, 1.0)
