"""A problem's formulas as templates, told apart by whether they move with the unknowns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from caspar.compiler.bounds import Bounds
from caspar.compiler.lower.lowering import Lowering
from caspar.errors import ModelError
from caspar.execution.setup import named_in
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import ONE, Node
from caspar.ir.stages import Precomputed, Source, Stage, finish, members_of, reread, sources, stages
from caspar.model.constraints import Formulation
from caspar.model.expr import Array, Expr
from caspar.model.symbols import Symbol


class LoweredProblem:
    """Stages that no unknown affects are left to set-up: every `Stage` that is still read does move."""

    def __init__(self, problem: Formulation, entrywise: bool = False) -> None:
        self.lowering, self.bounds = Lowering(problem.variables, entrywise), Bounds(problem)
        arrays = dict.fromkeys(self.lowering.homes.get(x, (x,))[0] for x in problem.variables)
        #: The symbol, or the bundle of symbols, that each source of unknowns holds.
        self.unknown: dict[Source, Any] = {self.lowering.source(array): array for array in arrays}
        #: The members of a bundle stand side by side.
        self.variables: list[Symbol] = [x for array in arrays for x in members_of(array)]
        self._moving: set[Source] = set(self.unknown)
        self._precomputed: dict[Source, Source] = {}

    def step(self, offset: Array) -> Source:
        """The source of a step of the unknowns. What reads it moves, so it is never left to set-up."""
        source = self.lowering.source(offset)
        self._moving.add(source)
        return source

    def scalar(self, e: Expr) -> Node:
        value = self.lowering.scalar(e)
        self._separate(stages(sources([value])))
        return self._with_data([value])[0] * ONE

    def stage(self, expressions: Sequence[Expr]) -> Stage:
        """All entries of the expressions, one after another."""
        stage = self.lowering.stage(expressions)
        self._separate(stages([stage])[:-1])
        stage.transform(self._with_data)
        return stage

    def mover(self, roots: Iterable[Node]) -> Callable[[Node], bool]:
        """A test of whether a node under the roots depends on the unknowns."""
        return walk.dependents(walk.nodes(roots), lambda x: x.op == "read" and x.value in self._moving).__contains__

    def _separate(self, order: Sequence[Stage]) -> None:
        for stage in order:
            if stage in self._moving or stage in self._precomputed:
                continue
            if self._moving.isdisjoint(sources(stage.roots)):
                self._precomputed[stage] = Precomputed(stage.size, *finish([stage]))
            else:
                self._moving.add(stage)
                stage.transform(self._with_data)

    def _with_data(self, roots: Sequence[Node]) -> list[Node]:
        for symbol in named_in(x for x in walk.nodes(roots) if x.op == "checked").intersection(self.variables):
            raise ModelError(f"An index cannot depend on the unknown {symbol.name!r}. Make it a Parameter")
        return reread(roots, lambda x: self._precomputed.get(x.value, x.value).read(x.args[0]))
