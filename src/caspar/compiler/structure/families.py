"""The unknowns as the solver sees them: families of equal blocks, each with one way to move."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, reduce

from caspar.compiler.lower.retractions import template
from caspar.compiler.structure.squares import ASSUMED_ROWS
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.node import FALSE, ZERO, Node, finite, leaf, maximum, select
from caspar.ir.stages import members_of, runtime_size, spelled_out
from caspar.model.symbols import Symbol

#: A column this much shorter than another of its block is rounding error.
COLUMN_NOISE = 16 * 2.0**-52
#: No direction of a manifold is damped by less than this share of another with the same units.
EVENNESS = 1e-3


def assumed_size(symbol: Symbol) -> int:
    return math.prod(ASSUMED_ROWS if n is None else n for n in symbol.shape)


class Family:
    """Symbols cut into blocks of `size` stored numbers with `dof` directions.

    `entries` and `step` stand for one block and its step in the family's templates. Where a method takes `tops`, they
    are the `greatest` of its values.
    """

    def __init__(self, symbols: Sequence[Symbol], size: int = 1, blocks: int | None = None) -> None:
        """By default the blocks take up all of the symbols."""
        self.symbols: list[Symbol] = [member for array in symbols for member in members_of(array)]
        self.manifold = symbols[0].manifold
        self.size, self.dof = (self.manifold.size, self.manifold.dof) if self.manifold else (size, size)
        self.blocks = sum(map(assumed_size, symbols)) // self.size if blocks is None else blocks
        self.count = runtime_size(self.blocks)
        self.entries, self.step = [leaf() for _ in range(self.size)], [leaf() for _ in range(self.dof)]
        if self.manifold:
            self._moved = template(self.manifold, self.entries, self.step) or []
        else:
            self._moved = [x + delta for x, delta in zip(self.entries, self.step)]
        #: Whether there is no template for a step, so that `retractions.Retraction` must move the blocks.
        self.staged = not self._moved

    def moved(self, entries: Sequence[Node], step: Sequence[Node]) -> list[Node]:
        """A block after a step, in operations that can still be differentiated."""
        return walk.substitute(self._moved, dict(zip([*self.entries, *self.step], [*entries, *step], strict=True)))

    def retract(self, entries: Sequence[Node], step: Sequence[Node]) -> list[Node]:
        """`moved`, as generated code computes it. A block that does not move keeps its bits."""
        moved = walk.substitute(spelled_out(self._moved), dict(zip([*self.entries, *self.step], [*entries, *step])))
        still = sum((abs(delta) for delta in step), start=ZERO).eq(0)
        return [select(still, old, new) for old, new in zip(entries, moved)] if self.manifold else moved

    @cached_property
    def tangents(self) -> list[Node]:
        """How the entries start to move, as linear functions of `step`."""
        offset = [leaf() for _ in self.step]
        tangents = derive.forward(self.moved(self.entries, offset), dict(zip(offset, self.step)))
        return walk.substitute(tangents, dict.fromkeys(offset, ZERO))

    def scales(self, entries: Sequence[Node]) -> list[Node]:
        """For each direction, the size of the numbers that it changes: their rounding limits the step's precision."""
        if self.manifold is None:
            return [abs(x) for x in entries]
        rows = derive.Linear(self.tangents, self.step)
        sizes = rows.transpose([abs(x) for x in self.entries])
        return [abs(x) + 1 for x in spelled_out(walk.substitute(sizes, dict(zip(self.entries, entries))))]

    def zero_columns(self, diagonal: Sequence[Node], tops: Sequence[Node] = ()) -> list[Node]:
        """Which of a block's columns of J are only rounding error, given their squared norms.

        A manifold's directions are mixtures of the same entries, so one that changes nothing (a turn about the line
        that all the points are on) is left with the others' rounding. Scaled by its own norm, it would look real.
        """
        if self.manifold is None:
            return [FALSE] * self.dof
        return [(d < COLUMN_NOISE**2 * top) & finite(top) for d, top in zip(diagonal, tops or self.greatest(diagonal))]

    def metric(self, diagonal: Sequence[Node], tops: Sequence[Node] = ()) -> list[Node]:
        """A metric for steps. Without a floor, a turn that the cost barely sees would be many revolutions long."""
        if self.manifold is None:
            return list(diagonal)
        return [maximum(d, EVENNESS * top) for d, top in zip(diagonal, tops or self.greatest(diagonal))]

    def denoised(self, diagonal: Sequence[Node], tops: Sequence[Node]) -> list[Node]:
        """A Hessian's diagonal, with those entries that are only rounding error replaced by their neighbours'."""
        if self.manifold is None:
            return list(diagonal)
        return [select(d < COLUMN_NOISE * top, top, d) for d, top in zip(diagonal, tops)]

    def greatest(self, values: Sequence[Node]) -> list[Node]:
        """For each direction, the greatest value among those that move one of its entries, and so share its units."""
        movers = [set(walk.nodes([tangent])) for tangent in self.tangents]
        return [
            reduce(maximum, (x for b, x in zip(self.step, values) if any(a in m and b in m for m in movers)), own)
            for a, own in zip(self.step, values)
        ]
