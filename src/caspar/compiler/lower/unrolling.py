"""How to go over the entries of an array: which axes become loops, and which are unrolled into the template."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from caspar.ir.scalar.integers import flatten
from caspar.ir.scalar.node import Node, const
from caspar.ir.stages import Loop
from caspar.model.axis import SHORT, Axis, AxisKind, Size

#: The most entries that one row of a template yields before a further short axis becomes a loop.
WIDEST = 512


class LoopNest(NamedTuple):
    """Part of an array: for each row of the loops, the entries at these indices."""

    loops: tuple[Loop, ...]
    entries: list[tuple[Node, ...]]


def unroll_plan(axes: Sequence[Axis], leading: bool = True, width: int = 1) -> list[LoopNest]:
    """Loop nests that visit each entry once. A concatenation gets one for each piece, so no row has to choose."""
    first = next((k for k, axis in enumerate(axes) if axis.size != 1), None) if leading else None
    nests = [LoopNest((), [()])]
    for k, axis in reversed(list(enumerate(axes))):
        nests = [
            LoopNest(outer.loops + inner.loops, [i + j for i in outer.entries for j in inner.entries])
            for inner in nests
            for outer in _along(axis, k == first, width * len(inner.entries))
        ]
    return nests


def _along(axis: Axis, leading: bool, width: int) -> list[LoopNest]:
    if axis.factors:
        sizes = [factor.size for factor in axis.factors]
        nests = unroll_plan(axis.factors, leading, width)
        return [LoopNest(nest.loops, [(flatten(index, sizes),) for index in nest.entries]) for nest in nests]
    if axis.parts:
        pieces = [
            _shifted(nest, start)
            for part, start in zip(axis.parts, axis.starts)
            for nest in _along(part, leading, 1 if part.role == AxisKind.ENTRIES else width)
        ]
        unrolled = [index for nest in pieces if not nest.loops for index in nest.entries]
        return [LoopNest((), unrolled)] * bool(unrolled) + [nest for nest in pieces if nest.loops]
    length = axis.length
    if length is not None and axis.role != AxisKind.ROWS:
        short = length <= SHORT and length * width <= WIDEST and (axis.role == AxisKind.ENTRIES or not leading)
        if short or length == 1:
            return [LoopNest((), [(const(i),) for i in range(length)])]
    loop = Loop.over(axis.size)
    return [LoopNest((loop,), [(loop.index,)])]


def _shifted(nest: LoopNest, start: Size) -> LoopNest:
    return LoopNest(nest.loops, [(i + start,) for (i,) in nest.entries])


def every_entry(axes: Sequence[Axis]) -> list[tuple[Node, ...]]:
    return list(itertools.product(*[[const(i) for i in range(axis.length or 0)] for axis in axes]))
