"""The steps of set-up that load a family's fixed entries and bounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from caspar.arrays import on_host
from caspar.compiler.bounds import Bounds, Piece, fixed_mask, tightest
from caspar.execution.binding import Binding
from caspar.execution.steps import put_groups
from caspar.execution.unknowns import Strip, blocks_in
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import Node
from caspar.model.symbols import Symbol


class Directions(NamedTuple):
    """The directions in which the symbols of a family move. The family is known by its count."""

    symbols: Sequence[Symbol]
    family: Node
    #: How set-up makes blocks of them, if it does.
    strips: Sequence[Strip] = ()

    def flatten(self, bound: Binding, arrays: Sequence[Any]) -> np.ndarray:
        """A number for each direction, in the program's order, given an array for each symbol."""
        shapes = ([axis.length or 0 for axis in symbol.tangent_axes] for symbol in self.symbols)
        full = [np.full(shape, x).ravel() for x, shape in zip(arrays, shapes)]
        if not self.strips:
            return np.concatenate(full)
        blocks, number = blocks_in(self.strips, dict(zip(self.symbols, full))), bound.renumberings.get(self.family)
        return (blocks if number is None else blocks[np.argsort(on_host(number))]).ravel()


class LoadFixed(NamedTuple):
    directions: Directions
    buffer: Buffer

    def __call__(self, bound: Binding) -> None:
        masks = [fixed_mask(x, bound.data.values) for x in self.directions.symbols]
        bound.space.put(self.buffer, self.directions.flatten(bound, masks))


class LoadConstantBounds(NamedTuple):
    directions: Directions
    #: The lower and the upper.
    ends: Sequence[Buffer]
    pieces: Mapping[Symbol, Sequence[Piece]]

    def __call__(self, bound: Binding) -> None:
        for buffer, arrays in zip(self.ends, zip(*(tightest(x, self.pieces[x], {}) for x in self.directions.symbols))):
            bound.space.put(buffer, self.directions.flatten(bound, arrays))


class LoadBounds(NamedTuple):
    """Those that depend on parameters too."""

    directions: Directions
    ends: Sequence[Buffer]
    bounds: Bounds

    def __call__(self, bound: Binding) -> None:
        limits = (self.bounds.of(x, bound.data.values) for x in self.directions.symbols)
        for buffer, arrays in zip(self.ends, zip(*limits)):
            bound.space.put(buffer, self.directions.flatten(bound, arrays))


class GroupLimits(NamedTuple):
    """List the limits on each entry of a family, below, above and equal, by their places among those of the pieces."""

    first: Buffer
    place: Buffer
    pieces: Sequence[Piece]
    family: Node

    def __call__(self, bound: Binding) -> None:
        entries = np.concatenate([piece.entries.ravel() for piece in self.pieces])
        sides = np.repeat([piece.side for piece in self.pieces], [piece.entries.size for piece in self.pieces])
        places = [np.flatnonzero(sides <= 0), np.flatnonzero(sides >= 0), np.flatnonzero(sides == 0)]
        slots = np.concatenate([3 * entries[own] + k for k, own in enumerate(places)])
        put_groups(bound, self.first, self.place, slots, np.concatenate(places), 3 * bound.data.size(self.family))
