"""The unknowns as one vector, and the residuals as one stage. This takes any model, however its rows are joined."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from caspar.graph.integers import flatten
from caspar.graph.node import F64, Node, const, select, total
from caspar.linear.system import System
from caspar.model.symbols import Symbol
from caspar.program.language import Buffer, parallel
from caspar.terms.chain import Derivatives
from caspar.terms.families import Family, Limits
from caspar.terms.kernels import Loader, Stages
from caspar.terms.setup import Binding, Setup
from caspar.terms.squares import LeastSquares
from caspar.terms.stage import Rule, Source, Stage, Zeros, finish, rewrite, row_count, runtime_size


class _Segment:
    """One family's part of the vector of steps, which starts at `start`."""

    def __init__(self, family: Family, start: int, setup: Setup) -> None:
        self.family, self.start, self.limits = family, start, Limits(family, setup)
        self.x, self.trial = (Buffer(name, F64, family.count * family.size) for name in ("point", "trial"))
        self.offsets = dict(zip(family.symbols, accumulate((symbol.size for symbol in family.symbols), initial=0)))

    def columns(self, i: Node) -> list[Node]:
        return [self.start + i * self.family.dof + k for k in range(self.family.dof)]

    def entries(self, i: Node) -> list[Node]:
        return [self.x[i * self.family.size + k] for k in range(self.family.size)]


class Flat(System):
    """Subclasses say how to find the gradient and the step; this moves the point and measures it."""

    def __init__(self, problem: LeastSquares, setup: Setup) -> None:
        super().__init__()
        self.problem, self.stages = problem, Stages(setup)
        groups: dict[Any, list[Symbol]] = {}
        for symbol in problem.variables:
            groups.setdefault(symbol.manifold, []).append(symbol)
        families = [Family(symbols) for symbols in groups.values()]
        *starts, self.columns = accumulate((family.blocks * family.dof for family in families), initial=0)
        self.segments = [_Segment(family, start, setup) for family, start in zip(families, starts)]
        self.n = runtime_size(self.columns)
        self.offset = Zeros(self.n)
        self.derivatives = Derivatives(self.offset, self.columns)
        terms, start, rules = problem.terms, const(0), []
        for term in terms:
            row = flatten([loop.index for loop in term.loops], [loop.count for loop in term.loops])
            indices = tuple(start + row * len(term.residuals) + k for k in range(len(term.residuals)))
            rules.append(Rule(term.loops, indices, term.residuals, term.loops))
            start += row_count(term.loops) * len(term.residuals)
        self.m = start
        (self.residuals,) = rewrite([Stage(start, rules, tiled=True)], self._perturbed())
        self.totals = Stage(
            runtime_size(2), [Rule.of(t.loops, [(const(0), t.cost), (const(1), t.magnitude)]) for t in terms]
        )
        self.cost_only = Stage(runtime_size(1), [Rule.of(t.loops, [(const(0), t.cost)]) for t in terms])

    def _homes(self) -> Iterator[tuple[Source, _Segment, int]]:
        for segment in self.segments:
            for symbol, offset in segment.offsets.items():
                yield self.problem.lowering.source(symbol), segment, offset

    def _perturbed(self) -> Callable[[Node], Node]:
        """Reads of the unknowns, moved by a step of zero."""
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

        return perturb

    def evaluate(
        self, targets: Sequence[Stage], others: Mapping[Source, Loader] | None = None, trial: bool = False
    ) -> list[Buffer]:
        """Stages at the current point, or at the step's end."""

        def loader(buffer: Buffer, offset: int) -> Loader:
            return lambda index: buffer[offset + index]

        loaders = {x: loader(segment.trial if trial else segment.x, offset) for x, segment, offset in self._homes()}
        return self.stages.run(finish(targets), loaders | dict(others or {}))

    def measure(
        self,
        totals: Buffer,
        column: Callable[[Node], tuple[Node, Node]],
        then: Callable[[Node, Node, Node, Node], None],
    ) -> None:
        """`column(j)` loads the gradient's entry and D's; `then` is given j, those two, and whether j is held."""
        self.cost.set(totals[0])
        self.magnitude.set(totals[1])
        for segment in self.segments:
            with parallel(segment.family.count) as i:
                x, columns = segment.entries(i), segment.columns(i)
                gradient, diagonal = zip(*map(column, columns))
                held = segment.limits.held(i, x, gradient)
                self.measure_gradient(gradient, diagonal, held, segment.family.scales(x))
                for j, g, d, h in zip(columns, gradient, diagonal, held):
                    then(j, select(h, 0.0, g), d, h | (d <= 0))

    @abstractmethod
    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], tuple[Node, Node]]:
        """Find the step. Returns how to load its entry j, with twice the decrease that the entry accounts for."""

    def try_step(self, interrupted: Callable[[], Node]) -> None:
        entry = self.solve(interrupted)
        for segment in self.segments:
            with parallel(segment.family.count) as i:
                step, gains = zip(*map(entry, segment.columns(i)))
                for k, x in enumerate(segment.limits.move(i, segment.entries(i), step)):
                    segment.trial[i * segment.family.size + k] = x
                self.predicted.add(0.5 * total(gains))
                self.measure_step(step)
        self.trial_cost.set(self.evaluate([self.cost_only], trial=True)[0][0])

    def move(self, stepped: Callable[[], Node]) -> None:
        for segment in self.segments:
            with parallel(segment.family.count * segment.family.size) as i:
                segment.x[i] = select(stepped(), segment.trial[i], segment.x[i])

    def load(self, bound: Binding, start: Mapping[Any, np.ndarray]) -> None:
        for segment in self.segments:
            bound.space.put(segment.x, segment.family.pack(start))

    def fetch(self, bound: Binding) -> dict[Symbol, np.ndarray]:
        return {symbol: x for s in self.segments for symbol, x in s.family.unpack(bound.space.get(s.x)).items()}
