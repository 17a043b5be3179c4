"""The unknowns in a program: a current point, a trial point, and one vector of steps between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

from caspar.compiler.autodiff.stages import Derivatives
from caspar.compiler.codegen.kernels import Loader, Stages
from caspar.compiler.codegen.segments import Segment, StagedSegment
from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.families import Family
from caspar.execution.setup import Setup
from caspar.ir.program.language import Buffer, parallel
from caspar.ir.scalar.node import Node, select, total
from caspar.ir.stages import Source, Stage, Zeros, finish, members_of, rewrite, runtime_size, without_zeros
from caspar.model.symbols import Symbol


class Point:
    """Steps have `columns` entries (`n` at run time): plain unknowns first, then those of each manifold.

    `derivatives` differentiates by the step, at zero, any stage that has been `perturbed`.
    """

    def __init__(self, model: LoweredProblem, setup: Setup) -> None:
        self.model, self.stages = model, Stages(setup)
        groups: dict[Any, list[Symbol]] = {}
        for symbol in sorted(model.variables, key=lambda symbol: symbol.manifold is not None):
            groups.setdefault(symbol.manifold, []).append(symbol)
        families = [Family(symbols) for symbols in groups.values()]
        *starts, self.columns = accumulate((family.blocks * family.dof for family in families), initial=0)
        self.segments = [
            (StagedSegment if family.staged else Segment)(family, start, model, setup)
            for family, start in zip(families, starts)
        ]
        self._staged = [segment for segment in self.segments if isinstance(segment, StagedSegment)]
        self.n = runtime_size(self.columns)
        self.offset = Zeros(self.n)
        self.derivatives = Derivatives(self.offset, self.columns)

    def _homes(self) -> Iterator[tuple[Source, Segment, int]]:
        sources = {members_of(array)[0]: source for source, array in self.model.unknown.items()}
        for segment in self.segments:
            yield from ((sources[x], segment, offset) for x, offset in segment.offsets.items() if x in sources)

    def nudged(self) -> dict[Segment, Stage]:
        """For each segment that moves by stages, a new stage with its stored numbers after a step of zero."""
        return {segment: segment.nudged(self.offset) for segment in self._staged}

    def perturbed(self, targets: Sequence[Stage], nudged: Mapping[Segment, Stage] | None = None) -> list[Stage]:
        """Copies in which the unknowns are moved by a step of zero."""
        homes = {source: (segment, offset) for source, segment, offset in self._homes()}
        nudged = nudged or self.nudged()

        @cache
        def moved(source: Source, block: Node) -> list[Node]:
            segment, offset = homes[source]
            size = segment.family.size
            step = [self.offset.read(column) for column in segment.columns(offset // size + block)]
            return segment.family.moved([source.read(block * size + k) for k in range(size)], step)

        def perturb(read: Node) -> Node:
            if read.value not in homes:
                return read
            segment, offset = homes[read.value]
            if segment in nudged:
                return nudged[segment].read(offset + read.args[0])
            size = segment.family.size
            entries, which = moved(read.value, read.args[0] // size), read.args[0] % size
            return total(select(which.eq(k), x, 0.0) for k, x in enumerate(entries))

        return rewrite(targets, perturb)

    def loaders(self, trial: bool = False) -> dict[Source, Loader]:
        def loader(buffer: Buffer, offset: int) -> Loader:
            return lambda index: buffer[offset + index]

        homes = [*self._homes(), *((segment.source, segment, 0) for segment in self._staged)]
        return {x: loader(segment.trial if trial else segment.x, offset) for x, segment, offset in homes}

    def evaluate(
        self, targets: Sequence[Stage], others: Mapping[Source, Loader] | None = None, trial: bool = False
    ) -> list[Buffer]:
        """Stages at the current point, or at the trial point. `others` loads the solver's own vectors."""
        return self.stages.run(without_zeros(finish(targets)), self.loaders(trial) | dict(others or {}))

    def accept(self, condition: Callable[[], Node]) -> None:
        """Make the trial point the current one, if the condition holds."""
        for segment in self.segments:
            with parallel(segment.family.count * segment.family.size) as i:
                segment.x[i] = select(condition(), segment.trial[i], segment.x[i])
