"""The losses that stand in for truncated least squares while it is graduated.

Each row has the weight ρ'(s) = 1 up to s = a²/w, and 0 from a²·w on. At the width w = 1, that is the loss itself.
Between the two, it is a blend of ((a²w / s)ᵖ - 1) / (w²ᵖ - 1) for two powers:
- With p = ½, the pull of a far row does not depend on its distance, so a wide loss is all but convex. This is the
  surrogate of Yang, Antonante, Tzoumas and Carlone (2020), whose μ is 1 / (w - 1).
- With p = 1, the pull falls as the distance grows, so the rows that agree with the start are heard first.

The weight may also be capped at its value for s = bluntness · a²/w. That leaves the pull of the rows further out.
"""

from __future__ import annotations

from caspar.compiler.problem import LoweredProblem
from caspar.model.elementwise import log, sqrt, where
from caspar.model.expr import Array, Expr
from caspar.model.losses import graduated_in
from caspar.model.traversal import replace
from caspar.model.vectorize import in_all_rows

#: The weight ends this part short of a²·w. Any closer, and rounding could make it negative.
SHORT = 1e-5


class Surrogate:
    """An objective whose graduated losses read from the solver: the `width`, the share of p = ½, and the bluntness."""

    def __init__(self, model: LoweredProblem, objective: Expr) -> None:
        losses = graduated_in([objective], model.variables)
        shape = [Array(name, ()) for name in ("width", "convexity", "bluntness")]
        #: s / a², for all their rows.
        self.misfits = model.stage([in_all_rows(loss.args[0] / loss.args[1]) for loss in losses])
        self.width, self.convexity, self.bluntness = map(model.lowering.source, shape)
        while losses:  # one may lie within another
            (objective,) = replace([objective], {x: _widened(x.args[0], x.args[1], *shape) for x in losses})
            losses = graduated_in([objective], model.variables)
        self.objective = objective


def _widened(s: Expr, limit: Expr, w: Expr, convexity: Expr, bluntness: Expr) -> Expr:
    """ρ(s), for the limit a²."""

    def blend(by_root: Expr, by_log: Expr) -> Expr:
        return convexity * by_root / (w - 1) + (1 - convexity) * by_log / (w * w - 1)

    inner, outer = limit * (bluntness / w), limit * w
    end = limit * where(w * (1 - SHORT) > 1, w * (1 - SHORT), bluntness / w)
    capped = where(s > end, end, s)
    weight = where(bluntness > 1, blend(w / sqrt(bluntness) - 1, w * w / bluntness - 1), 1)
    by_root = 2 * sqrt(outer) * (sqrt(capped) - sqrt(inner)) - (capped - inner)
    by_log = outer * log(capped / inner) - (capped - inner)
    return where(capped > inner, weight * inner + blend(by_root, by_log), weight * capped)
