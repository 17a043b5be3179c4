"""A problem's rows and some outputs, as functions of steps of zero in the unknowns and in some parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caspar.compiler.autodiff.stages import Derivatives
from caspar.compiler.bounds import Piece
from caspar.compiler.codegen.point import Point
from caspar.model.axis import Axis
from caspar.model.calculus import symbol_on_manifold, tangent_of
from caspar.model.expr import Array, Expr, apply
from caspar.model.reductions import segment_sum
from caspar.model.shaping import concatenate, spread
from caspar.model.steps import Columns, columns_of, moved_by, parts_by_symbol
from caspar.model.symbols import Named, Offset, Symbol, named
from caspar.model.traversal import replace

#: Two kernels that work out one limit may round it differently.
SAME = 1e-13


def columns_in(point: Point) -> Columns:
    return columns_of([x for segment in point.segments for x in segment.offsets])


class Moved:
    """`rows` is the objective and then the gaps. With `tangents`, an output on a manifold is its step."""

    def __init__(
        self, rows: Sequence[Expr], point: Point, outputs: Sequence[Expr], parameters: Sequence[Named], tangents: bool
    ) -> None:
        model, step = point.model, Offset("step", (Axis(point.columns),))
        self._pressed = Array("pressed", (Axis(2 * point.columns),))
        offsets = {p: Offset("step", p.axes) for p in parameters}
        self._parameters: dict[Expr, Expr] = {p: p + offset for p, offset in offsets.items()}
        #: As `Conditions.pressed` holds it.
        self.pressed = model.step(self._pressed)
        self.by_unknowns = Derivatives(model.step(step), point.columns)
        self.by_parameters = [Derivatives(model.step(offset), 0) for offset in offsets.values()]
        columns = columns_in(point)
        moved, steps = self._parameters | moved_by(step, columns), parts_by_symbol(step, columns)
        for x in steps:
            if any(p in offsets for p in named(piece.limit for piece in model.bounds.pieces(x))):
                moved[x] += self._carried(x, int(columns[x].flat[0]), model.bounds.pieces(x))

        def output(e: Expr) -> Expr:
            symbol = symbol_on_manifold(e) if tangents else None
            return tangent_of(e, steps[symbol]) if symbol is not None and symbol in steps else replace([e], moved)[0]

        self.rows = model.stage(replace(rows, moved))
        self.outputs = model.stage([output(e) for e in outputs])

    def _carried(self, x: Symbol, start: int, pieces: Sequence[Piece]) -> Expr:
        """How far x goes along with the bounds that it presses on. The step is then measured from there."""
        drifts, counts = [], []
        for entries, limit, side in pieces:
            limit, at = spread(limit, tuple(map(Axis, entries.shape))).ravel(), 2 * (start + entries.ravel())
            lower, upper = (abs(self._pressed[at + k] - limit) <= SAME * abs(limit) for k in range(2))
            presses = (lower if side < 0 else upper if side > 0 else lower | upper) & (abs(limit) < math.inf)
            drifts.append(apply("select", presses, apply("drift", replace([limit], self._parameters)[0]), 0))
            counts.append(apply("select", presses, 1, 0))
        entries = np.concatenate([piece.entries.ravel() for piece in pieces])
        drift, count = (segment_sum(concatenate(parts), entries, x.size) for parts in (drifts, counts))
        return (drift / apply("maximum", count, 1)).reshape(x.shape)
