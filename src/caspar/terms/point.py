"""The unknowns in a program: a current point, a trial point, and one vector of steps between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

from caspar.graph.node import F64, Node, select, total
from caspar.model.rolling.bundles import members_of
from caspar.model.symbols import Symbol
from caspar.program.language import Buffer, parallel
from caspar.terms.chain import Derivatives
from caspar.terms.families import Family
from caspar.terms.kernels import Loader, Stages
from caspar.terms.limits import Limits
from caspar.terms.lowered import Lowered
from caspar.terms.setup import Setup
from caspar.terms.stage import Source, Stage, Zeros, finish, rewrite, runtime_size


class Segment:
    """One family's part of the vector of steps, which starts at `start`."""

    def __init__(self, family: Family, start: int, model: Lowered, setup: Setup) -> None:
        self.family, self.start, self._model, self._setup = family, start, model, setup
        self.x, self.trial = (Buffer(name, F64, family.count * family.size) for name in ("point", "trial"))
        self.offsets = dict(zip(family.symbols, accumulate((symbol.size for symbol in family.symbols), initial=0)))

    @cached_property
    def limits(self) -> Limits:
        return Limits(self.family, self._model.bounds, self._setup)

    def columns(self, i: Node) -> list[Node]:
        return [self.start + i * self.family.dof + k for k in range(self.family.dof)]

    def entries(self, i: Node, trial: bool = False) -> list[Node]:
        return [(self.trial if trial else self.x)[i * self.family.size + k] for k in range(self.family.size)]

    def set_trial(self, i: Node, entries: Sequence[Node]) -> None:
        for k, x in enumerate(entries):
            self.trial[i * self.family.size + k] = x


class Point:
    """Steps have `columns` entries (`n` at run time): plain unknowns first, then those of each manifold.

    `derivatives` differentiates by the step, at zero, any stage that has been `perturbed`.
    """

    def __init__(self, model: Lowered, setup: Setup) -> None:
        self.model, self.stages = model, Stages(setup)
        groups: dict[Any, list[Symbol]] = {}
        for symbol in sorted(model.variables, key=lambda symbol: symbol.manifold is not None):
            groups.setdefault(symbol.manifold, []).append(symbol)
        families = [Family(symbols) for symbols in groups.values()]
        *starts, self.columns = accumulate((family.blocks * family.dof for family in families), initial=0)
        self.segments = [Segment(family, start, model, setup) for family, start in zip(families, starts)]
        self.n = runtime_size(self.columns)
        self.offset = Zeros(self.n)
        self.derivatives = Derivatives(self.offset, self.columns)

    def _homes(self) -> Iterator[tuple[Source, Segment, int]]:
        sources = {members_of(array)[0]: source for source, array in self.model.unknown.items()}
        for segment in self.segments:
            yield from ((sources[x], segment, offset) for x, offset in segment.offsets.items() if x in sources)

    def perturbed(self, targets: Sequence[Stage]) -> list[Stage]:
        """Copies in which the unknowns are moved by a step of zero."""
        homes = {source: (segment, offset) for source, segment, offset in self._homes()}

        @cache
        def moved(source: Source, block: Node) -> list[Node]:
            segment, offset = homes[source]
            size = segment.family.size
            step = [self.offset.read(column) for column in segment.columns(offset // size + block)]
            return segment.family.moved([source.read(block * size + k) for k in range(size)], step)

        def perturb(read: Node) -> Node:
            if read.value not in homes:
                return read
            size = homes[read.value][0].family.size
            entries, which = moved(read.value, read.args[0] // size), read.args[0] % size
            return total(select(which.eq(k), x, 0.0) for k, x in enumerate(entries))

        return rewrite(targets, perturb)

    def loaders(self, trial: bool = False) -> dict[Source, Loader]:
        def loader(buffer: Buffer, offset: int) -> Loader:
            return lambda index: buffer[offset + index]

        return {x: loader(segment.trial if trial else segment.x, offset) for x, segment, offset in self._homes()}

    def evaluate(
        self, targets: Sequence[Stage], others: Mapping[Source, Loader] | None = None, trial: bool = False
    ) -> list[Buffer]:
        """Stages at the current point, or at the trial point. `others` loads the solver's own vectors."""
        return self.stages.run(finish(targets), self.loaders(trial) | dict(others or {}))

    def accept(self, condition: Callable[[], Node]) -> None:
        """Make the trial point the current one, if the condition holds."""
        for segment in self.segments:
            with parallel(segment.family.count * segment.family.size) as i:
                segment.x[i] = select(condition(), segment.trial[i], segment.x[i])
