"""Stages of which each row has a copy of its own, such as the layers of a network that is applied to every row."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import flatten
from caspar.ir.scalar.node import Node, const
from caspar.ir.stages import Loop, Source, Stage, sources


@dataclass(eq=False)
class Private(Stage):
    """It has a copy for each trip of some `outer` loops: the row, and for a tangent also the direction.

    Its rules may use those loops' indices. Their own loops have fixed counts, and run one after another in one lane.
    Any other stage reads it only in rules that begin with the outer loops, and gets the copy of the same trip.
    Where a lane takes its row's directions in turn, a `tiled` stage keeps the entries that it does not write again.
    """

    outer: tuple[Loop, ...] = ()

    def linearised(self, *directions: Loop, adjoint: bool = False) -> Private:
        """A stage with no rules yet, for the tangent or the adjoint."""
        operation = self.operation and self.operation.derivative(adjoint)
        return Private(self.size, operation=operation, operand=self.operand, outer=(*self.outer, *directions))


class Condensed(Stage):
    """The results of all rows, one row after another. Its one rule copies them from a private stage."""


def private_sources(roots: Iterable[Node]) -> list[Private]:
    return [source for source in sources(roots) if isinstance(source, Private)]


def private_stages(targets: Iterable[Source]) -> list[Private]:
    """Those of the targets that are private, and the private stages that they read, each after what it reads."""
    return walk.postorder([x for x in targets if isinstance(x, Private)], lambda x: private_sources(x.roots))


def roots_with_private(stage: Stage) -> list[Node]:
    """All that a stage depends on, itself or through private stages."""
    return [x for part in (stage, *private_stages(sources(stage.roots))) for x in part.roots]


def trips(loops: Iterable[Loop]) -> int:
    return math.prod(loop.index.value for loop in loops)


def trip_number(loops: Sequence[Loop]) -> Node:
    return flatten([loop.index for loop in loops], [loop.index.value for loop in loops])


def loops_in(roots: Iterable[Node], loops: Iterable[Loop]) -> tuple[Loop, ...]:
    """Those on which the roots depend."""
    used = set(walk.nodes(roots))
    return tuple(loop for loop in loops if loop.index in used)


def each_trip(roots: Sequence[Node], loops: Sequence[Loop]) -> Iterator[list[Node]]:
    """The roots at each trip, in row-major order."""
    for trip in product(*(range(loop.index.value) for loop in loops)):
        yield walk.substitute(roots, {loop.index: const(i) for loop, i in zip(loops, trip)})
