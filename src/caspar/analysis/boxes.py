"""Expressions over boxes of their unknowns, and the splitting of those boxes."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from caspar.analysis.enclosure import IntervalEvaluator
from caspar.compiler.autodiff.stages import Derivatives
from caspar.compiler.lower.lowering import Lowering
from caspar.execution.data import Data
from caspar.ir.scalar import intervals, walk
from caspar.ir.scalar.intervals import Interval
from caspar.ir.scalar.node import REAL, building
from caspar.ir.stages import finish, stages
from caspar.model.axis import Axis
from caspar.model.expr import Expr
from caspar.model.symbols import Named, Offset
from caspar.model.traversal import replace

#: The mean-value theorem does not hold across these.
JUMPS = ("select", "sign", "floor", "ceil", "round", "floordiv", "mod", "atan2", "cast")
#: The mean-value form is used up to so many entries of the Jacobian.
MOST_DERIVATIVES = 2000


class IntervalFunction:
    """An expression, flat. Boxes are the columns of `low` and `high`, which list the entries of `arrays` in turn."""

    @building()
    def __init__(self, e: Expr, arrays: list[Named]) -> None:
        *starts, n = accumulate((x.size for x in arrays), initial=0)
        self._spans = {x: slice(start, start + x.size) for x, start in zip(arrays, starts)}
        self._lowering, self._data, step = Lowering(entrywise=True), Data({}), Offset("step", (Axis(n),))
        moved = replace([e], {x: x + step[span].reshape(x.shape) for x, span in self._spans.items()})
        (self._values,), self._jacobian = finish([self._lowering.stage([e])]), None
        every = stages([self._values])
        nodes = walk.nodes(x for stage in every for rule in stage.rules for x in rule.values)
        self.size = self._data.size(self._values.size)
        if 0 < self.size * n <= MOST_DERIVATIVES and not any(x.op in JUMPS and x.type >= REAL for x in nodes):
            derivatives = Derivatives(self._lowering.source(step), n)
            (self._jacobian,) = finish([derivatives.jacobian(self._lowering.stage(moved))])
        rows = sum(self._data.rows(rule.loops) * len(walk.nodes(rule.values)) for s in every for rule in s.rules)
        #: Roughly the operations for one box.
        self.work = max(rows, 1) * (1 + (n if self._jacobian else 0))

    def _enclosures(self, low: np.ndarray, high: np.ndarray) -> IntervalEvaluator:
        box = Interval(low, high, np.zeros(low.shape, bool))
        parts = {self._lowering.source(x): Interval(*(end[span] for end in box)) for x, span in self._spans.items()}
        return IntervalEvaluator(parts, low.shape[1], self._data)

    def at(self, points: np.ndarray) -> Interval:
        return self._enclosures(points, points).of(self._values)

    def over(self, low: np.ndarray, high: np.ndarray) -> tuple[Interval, np.ndarray | None]:
        """The values, and how much each side of each box adds to their widths, if that is known."""
        enclosures = self._enclosures(low, high)
        plain = enclosures.of(self._values)
        if self._jacobian is None:
            return plain, None
        # f(box) ⊆ f(centre) + f'(box)·(box - centre), whose excess shrinks as the square of the box.
        centre = middle(low, high)
        jacobian = enclosures.of(self._jacobian).map(lambda x: x.reshape(self.size, *low.shape))
        parts = intervals.apply("mul", [jacobian, intervals.apply("sub", [Interval(low, high), Interval.at(centre)])])
        total = at_centre = self.at(centre)
        for k in range(len(low)):
            total = intervals.apply("add", [total, Interval(*(x[:, k] for x in parts))])
        with np.errstate(all="ignore"):
            # The margin also holds the rounding of a value that is computed elsewhere in the box.
            margin, usable = 8 * (at_centre.high - at_centre.low), ~(total.doubt | plain.doubt)
            least = np.where(usable, np.fmax(plain.low, total.low - margin), plain.low)
            most = np.where(usable, np.fmin(plain.high, total.high + margin), plain.high)
            return Interval(least, most, plain.doubt), (parts.high - parts.low).max(axis=0)

    def named(self, point: np.ndarray) -> Mapping[Named, Any]:
        return {x: point[span].reshape(x.shape)[()] for x, span in self._spans.items()}


def middle(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Of a side with no end, a point that moves out geometrically."""
    with np.errstate(all="ignore"):
        below_high = np.where(np.isinf(high), 0, high - 1 - 2 * abs(high))
        open_ended = np.where(np.isinf(low), below_high, low + 1 + 2 * abs(low))
        centre = np.where(np.isinf(low) | np.isinf(high), open_ended, low / 2 + high / 2)
        return np.clip(np.nan_to_num(centre), low, high)


def halves(low: np.ndarray, high: np.ndarray, spread: np.ndarray | None, unit: np.ndarray) -> tuple[Any, Any]:
    """Each box cut across the side that matters most, or else the longest in terms of `unit`."""
    centre, boxes = middle(low, high), np.arange(low.shape[1])
    with np.errstate(all="ignore"):
        # An open side counts for less the further out it lies, or it alone would be cut for ever.
        length = (high - low) / np.maximum(unit, abs(centre) * 1e-3)
        length = np.where(np.isinf(high - low), 4 / np.log2(2 + abs(centre)), length)
        if spread is not None:
            length = np.where(np.isfinite(spread).all(0) & spread.any(0), spread, length)
    side = length.argmax(axis=0)
    left, right = high.copy(), low.copy()
    left[side, boxes] = right[side, boxes] = centre[side, boxes]
    return np.hstack([low, right]), np.hstack([left, high])
