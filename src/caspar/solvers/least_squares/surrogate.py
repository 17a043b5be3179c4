"""The losses that stand in for truncated least squares while it is graduated.

Each row has the weight ρ'(s) = 1 up to s = a²/w, and 0 from a²·w on. At the width w = 1, that is the loss itself.
Between the two, it is a blend of ((a²w / s)ᵖ - 1) / (w²ᵖ - 1) for two powers:
- With p = ½, the pull of a far row does not depend on its distance, so a wide loss is all but convex. This is the
  surrogate of Yang, Antonante, Tzoumas and Carlone (2020), whose μ is 1 / (w - 1).
- With p = 1, the pull falls as the distance grows, so the rows that agree with the start are heard first.
"""

from __future__ import annotations

from caspar.compiler.problem import LoweredProblem
from caspar.model.elementwise import log, sqrt, where
from caspar.model.expr import Array, Expr
from caspar.model.losses import graduated_in
from caspar.model.traversal import replace
from caspar.model.vectorize import in_all_rows


class Surrogate:
    """An objective whose graduated losses read two numbers from the solver: the `width`, and the share of p = ½."""

    def __init__(self, model: LoweredProblem, objective: Expr) -> None:
        losses = graduated_in([objective], model.variables)
        width, convexity = Array("width", ()), Array("convexity", ())
        #: s / a², for all their rows.
        self.misfits = model.stage([in_all_rows(loss.args[0] / loss.args[1]) for loss in losses])
        self.width, self.convexity = model.lowering.source(width), model.lowering.source(convexity)
        while losses:  # one may lie within another
            (objective,) = replace([objective], {x: _widened(x.args[0], x.args[1], width, convexity) for x in losses})
            losses = graduated_in([objective], model.variables)
        self.objective = objective


def _widened(s: Expr, limit: Expr, w: Expr, convexity: Expr) -> Expr:
    """ρ(s), for the limit a²."""
    inner, outer = limit / w, limit * w
    capped = where(s > outer, outer, s)
    by_root = (2 * sqrt(limit * w) * sqrt(capped) - limit - capped) / (w - 1)
    by_log = inner + (outer * log(capped / inner) - (capped - inner)) / (w * w - 1)
    return where(capped > inner, convexity * by_root + (1 - convexity) * by_log, capped)
