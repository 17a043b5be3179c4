"""A family's fixed entries and bounds, in a program."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from caspar.arrays import on_host
from caspar.graph.node import F64, FALSE, INT, Node, maximum, minimum
from caspar.program.language import Buffer
from caspar.terms.bounds import Bounds
from caspar.terms.families import Family
from caspar.terms.setup import Binding, Setup


class Limits:
    """A family's fixed entries and bounds. A family with neither costs nothing.

    If set-up renumbers the blocks, it leaves their new numbers in `notes[family]`.
    """

    def __init__(self, family: Family, bounds: Bounds, setup: Setup) -> None:
        self.family, self.bounds, symbols = family, bounds, family.symbols
        self.fixed = self.lower = self.upper = None
        if any(symbol.fixed is not None for symbol in symbols):
            self.fixed = Buffer("fixed", INT, given=True)
        if any(symbol in bounds for symbol in symbols):
            self.lower, self.upper = Buffer("lower", F64, given=True), Buffer("upper", F64, given=True)
        if self.fixed or self.lower:
            setup.step(self._load, bounds.parameters)

    def _load(self, bound: Binding) -> None:
        family, number = self.family, bound.notes.get(self.family)
        lower, upper = zip(*(self.bounds.of(symbol, bound.data.values) for symbol in family.symbols))
        fixed = [False if symbol.fixed is None else symbol.fixed for symbol in family.symbols]
        for buffer, arrays in ((self.fixed, fixed), (self.lower, lower), (self.upper, upper)):
            if buffer is not None:
                shapes = ([axis.length or 0 for axis in symbol.tangent_axes] for symbol in family.symbols)
                flat = np.concatenate([np.broadcast_to(x, shape).ravel() for x, shape in zip(arrays, shapes)])
                blocks = flat.reshape(-1, family.dof)
                bound.space.put(buffer, blocks if number is None else blocks[np.argsort(on_host(number))])

    def held(self, i: Node, entries: Sequence[Node], gradient: Sequence[Node]) -> list[Node]:
        """Which directions of block i stay put: the fixed, and those at a bound that the gradient pushes against."""
        held = []
        for k, (x, slope) in enumerate(zip(entries, gradient)):
            at, stays = i * self.family.dof + k, FALSE
            if self.lower and self.upper:
                low, high = x <= self.lower[at], x >= self.upper[at]
                stays = (low & (slope >= 0)) | (high & (slope <= 0)) | (low & high)
            held.append(stays | ~self.fixed[at].eq(0) if self.fixed else stays)
        return held

    def move(self, i: Node, entries: Sequence[Node], step: Sequence[Node]) -> list[Node]:
        """Block i after a step, within its bounds."""
        family, moved = self.family, self.family.retract(entries, step)
        if self.lower and self.upper:
            at = i * family.dof
            return [minimum(maximum(x, self.lower[at + k]), self.upper[at + k]) for k, x in enumerate(moved)]
        return moved
