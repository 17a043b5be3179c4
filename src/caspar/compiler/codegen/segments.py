"""One family's part of a point: its stored numbers, its columns in the vector of steps, and how it moves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate

from caspar.compiler.codegen.kernels import Loader, Stages
from caspar.compiler.codegen.limits import BoundBuffers
from caspar.compiler.lower.retractions import StagedRetraction
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.families import Family
from caspar.execution.setup import Setup
from caspar.ir.program.language import Buffer, lanes
from caspar.ir.scalar.node import F64, FALSE, Node, const, select
from caspar.ir.stages import Loop, Rule, Source, Stage, finish

#: Loads a number for each column of a group. Making one may run kernels, so it is made outside the loop that uses it.
ByGroup = Callable[[Node], list[Node]]


class Segment:
    """Its columns start at `start`. A kernel takes them in `count` groups of `width`: here, a block at a time."""

    def __init__(self, family: Family, start: int, model: LoweredProblem, setup: Setup) -> None:
        self.family, self.start, self._model, self._setup = family, start, model, setup
        self.x, self.trial = (Buffer(name, F64, family.count * family.size) for name in ("point", "trial"))
        self.offsets = dict(zip(family.symbols, accumulate((symbol.size for symbol in family.symbols), initial=0)))
        self.count, self.width = family.count, family.dof

    @cached_property
    def limits(self) -> BoundBuffers:
        return BoundBuffers(self.family, self._model.bounds, self._setup)

    def columns(self, i: Node) -> list[Node]:
        return [self.start + i * self.width + k for k in range(self.width)]

    def entries(self, i: Node, trial: bool = False) -> list[Node]:
        return [(self.trial if trial else self.x)[i * self.family.size + k] for k in range(self.family.size)]

    def active_set(self, i: Node, gradient: Sequence[Node]) -> list[Node]:
        return self.limits.active_set(i, self.entries(i), gradient)

    def step_bounds(self, i: Node) -> list[tuple[Node, Node]]:
        """The least and the greatest step in each column of group i."""
        limits, room = self.limits, []
        for at in (i * self.width + k for k in range(self.width)):
            below, above = const(-math.inf), const(math.inf)
            if limits.lower and limits.upper:
                below, above = limits.lower[at] - self.x[at], limits.upper[at] - self.x[at]
            moves = limits.fixed[at].eq(0) if limits.fixed else True
            room.append((select(moves, below, 0.0), select(moves, above, 0.0)))
        return room

    def scales(self) -> ByGroup:
        """The size of the numbers that each column changes."""
        return lambda i: self.family.scales(self.entries(i))

    def greatest(self, value: Loader) -> ByGroup:
        """For each column, the greatest value among the columns that share its units."""
        return lambda i: self.family.greatest([value(j) for j in self.columns(i)])

    def set_trial(self, i: Node, entries: Sequence[Node]) -> None:
        for k, x in enumerate(entries):
            self.trial[i * self.family.size + k] = x

    def set_step(self, i: Node, step: Sequence[Node]) -> None:
        """Give a group its step. Once all have theirs, `retract` completes the trial point."""
        self.set_trial(i, self.limits.move(i, self.entries(i), step))

    def retract(self) -> None:
        pass


class StagedSegment(Segment):
    """Points whose retraction is too long for one template. It runs as stages, and a group is a single column."""

    def __init__(self, family: Family, start: int, model: LoweredProblem, setup: Setup) -> None:
        super().__init__(family, start, model, setup)
        assert family.manifold
        self.count, self.width = family.count * family.dof, 1
        self._step, self._stages = Buffer("step", F64, self.count), Stages(setup)
        self._retraction = StagedRetraction(family.manifold, family.blocks)
        #: The stored numbers, as the stages of `nudged` read them.
        self.source = Source(self.x.size)

    def nudged(self, offset: Source) -> Stage:
        """The stored numbers after a step of zero, which is this segment's part of `offset`."""
        return self._retraction.nudged(self.source.read, lambda j: offset.read(self.start + j))

    def active_set(self, i: Node, gradient: Sequence[Node]) -> list[Node]:
        return [~self.limits.fixed[i].eq(0) if self.limits.fixed else FALSE]

    def scales(self) -> ByGroup:
        return self._largest(lambda k: abs(self.x[k]) + 1, self.family.size)

    def greatest(self, value: Loader) -> ByGroup:
        return self._largest(lambda k: value(self.start + k), self.family.dof)

    def _largest(self, value: Loader, each: int) -> ByGroup:
        """The greatest of the values of a column's point, which has `each` of them."""
        block, k, values = Loop.over(self.family.blocks), Loop.over(each), Source(self.family.count * each)
        rule = Rule((block, k), (block.index,), (values.read(block.index * each + k.index),))
        (tops,) = self._stages.run([Stage(self.family.count, [rule], "maximum")], {values: value})
        return lambda i: [tops[i // self.family.dof]]

    def set_step(self, i: Node, step: Sequence[Node]) -> None:
        (self._step[i],) = step

    def retract(self) -> None:
        step = Source(self.count)
        stages = finish([self._retraction.moved(self.source.read, step.read)])
        (moved,) = self._stages.run(stages, {self.source: self.x.__getitem__, step: self._step.__getitem__})
        with lanes(self.x.size) as i:
            self.trial[i] = moved[i]
