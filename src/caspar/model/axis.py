"""An axis of an expression: its length, and what it is made of. Lowering reads this to choose loops."""

from __future__ import annotations

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any

from caspar.errors import ModelError
from caspar.ir.scalar.integers import product
from caspar.ir.scalar.node import Node, total
from caspar.ir.stages import Size as Size

#: The longest axis that counts as the entries of one thing (a pose, a state) and not as a list of things.
SHORT = 32


class AxisKind(IntEnum):
    """When axes meet in broadcasting, the greater role wins."""

    DATA = 0  # a loop where it leads, unrolled where it is short and trails
    ENTRIES = 1  # unrolled
    ROWS = 2  # a loop, however short


@dataclass(frozen=True)
class Axis:
    size: Size
    role: AxisKind = AxisKind.DATA
    parts: tuple[Axis, ...] = ()  # the pieces that were joined end to end to make it
    factors: tuple[Axis, ...] = ()  # the axes that were flattened to make it

    def __hash__(self) -> int:
        return hash(self.size)

    @property
    def length(self) -> int | None:
        return self.size if isinstance(self.size, int) else None

    def sliced(self, start: int, step: int, size: Size) -> Axis:
        if not self.parts or step != 1 or not isinstance(size, int) or self.length is None:
            return Axis(size, self.role)
        pieces, starts = [], self.starts
        for k in range(max(bisect_right(starts, start) - 1, 0), bisect_left(starts, start + size)):
            part = self.parts[k]
            low, high = max(start - starts[k], 0), min(start + size - starts[k], part.length or 0)
            if high > low:
                pieces.append(part if high - low == part.size else part.sliced(low, 1, high - low))
        return joined(pieces)

    @cached_property
    def starts(self) -> list[Any]:
        """Where each part begins: integers, if the length is known."""
        return list(accumulate([part.size for part in self.parts[:-1]], operator.add, initial=0))


def as_size(node: Node) -> Size:
    return node.value if node.op == "const" else node


@cache
def entries(size: int) -> Axis:
    return Axis(size, AxisKind.ENTRIES if size <= SHORT else AxisKind.DATA)


UNIT = entries(1)


def joined(axes: Sequence[Axis]) -> Axis:
    """The axis of a concatenation."""
    parts = tuple(part for axis in axes for part in axis.parts or [axis] if part.size != 0)
    if len(parts) == 1:
        return parts[0]
    known = [part.length for part in parts if part.length]
    size = sum(known) if len(known) == len(parts) else as_size(total(part.size for part in parts))
    if isinstance(size, int) and size <= SHORT and all(part.role == AxisKind.ENTRIES for part in parts):
        return entries(size)
    return Axis(size, parts=parts)


def flattened(axes: Sequence[Axis]) -> Axis:
    """The axis that lists the entries of several in row-major order."""
    factors = tuple(factor for axis in axes for factor in axis.factors or [axis] if factor.size != 1)
    if len(factors) < 2:
        return factors[0] if factors else UNIT
    return Axis(as_size(product(factor.size for factor in factors)), factors=factors)


def as_rows(axis: Axis) -> Axis:
    """An axis that was joined from many equal parts, as rows of such a part."""
    if axis.factors:
        return flattened([as_rows(factor) for factor in axis.factors])
    if len(axis.parts) > SHORT and all(part == axis.parts[0] for part in axis.parts):
        return flattened([Axis(len(axis.parts), AxisKind.ROWS), axis.parts[0]])
    return axis


def merge(a: Axis, b: Axis) -> Axis | None:
    """The axis that two broadcast to, or None. Row counts that are not known yet are compared at run time."""
    if a is b or b.size == 1:
        return a if a.size != 1 or a.role >= b.role else b
    if a.size == 1:
        return b
    if a.length is None or b.length is None:
        return b if a.length is None and b.length is not None else a
    if a.size != b.size:
        return None
    if a.parts and b.parts and a.starts != b.starts:
        cuts = [*sorted({*a.starts, *b.starts}), a.length]
        return joined([a.sliced(low, 1, high - low) for low, high in pairwise(cuts)])
    return max(a, b, key=lambda axis: (bool(axis.parts), bool(axis.factors), axis.role))


def shape_of(axes: Sequence[Axis]) -> tuple[int | None, ...]:
    return tuple([axis.length for axis in axes])


def broadcast(*shapes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and shape is not result:
            lead = len(result) - len(shape)
            merged = [axis for a, b in zip(result[lead:], shape) if (axis := merge(a, b))]
            if len(merged) < len(shape):
                raise ModelError(f"Shapes {' and '.join(str(shape_of(s)) for s in shapes)} do not broadcast together")
            result = (*result[:lead], *merged)
    return result
