"""Which entries of a program's buffers are copies of its inputs, read off the placements and the steps of set-up.

Inputs are numbered end to end. An entry's *origin* is the number of the input that it copies, or NONE.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from caspar.compiler.bound_steps import LoadBounds
from caspar.compiler.lower.lowering import Lowering
from caspar.execution.binding import Binding
from caspar.execution.data import Data
from caspar.execution.setup import Setup, named_in
from caspar.execution.sorting import CopyColumns
from caspar.execution.steps import Compute
from caspar.execution.unknowns import Placements
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import F64, Node
from caspar.ir.stages import Input, Precomputed, Source, Stage, finish, members_of
from caspar.model.symbols import Symbol

NONE = -1
#: For each buffer, the places in it and the inputs that they hold.
Moves = dict[Buffer, tuple[np.ndarray, np.ndarray]]


def moves(origins: Iterable[tuple[Buffer, np.ndarray]]) -> Moves:
    return {buffer: (places, own[places]) for buffer, own in origins if len(places := np.flatnonzero(own != NONE))}


class Origins:
    """With some arrays as the inputs."""

    def __init__(self, bound: Binding, inputs: Mapping[Any, np.ndarray]) -> None:
        self._bound, self._data, self._inputs = bound, Data(bound.data.values), list(inputs)
        self._starts = list(accumulate((value.size for value in inputs.values()), initial=0))
        self._numbers = {x: np.arange(*ends) for x, *ends in zip(inputs, self._starts, self._starts[1:])}
        self._of_source = cache(self._find_source)
        self._computed_with: set[Any] = set()

    def of_unknowns(self, placements: Placements) -> Iterator[tuple[Buffer, np.ndarray]]:
        for part in placements:
            yield part.buffer, self._joined(part.symbols, lambda x: x.size)

    def computed_with(self, setup: Setup) -> set[Any]:
        """The parameters that set-up does more with than copy. An export cannot take them as inputs."""
        for buffer, origins in self.of_parameters(setup):
            if buffer.type != F64:
                self._computed(origins)
        return self._computed_with

    def of_parameters(self, setup: Setup) -> Iterator[tuple[Buffer, np.ndarray]]:
        yield from ((buffer, self._of_arrays(members)) for buffer, members in setup.inputs.items())
        for step in (step for step in setup.steps if step.needs):
            match step.run:
                case Compute(buffer, source):
                    yield buffer, self._of_source(source)
                case CopyColumns(gather, columns, buffers):
                    rows = self._bound.row_orders[gather].astype(np.int64)
                    evaluate = partial(self._data.at_rows, loops=gather.loops, rows=rows)
                    yield from ((buffer, self._of_node(x, evaluate)) for buffer, x in zip(buffers, columns))
                case LoadBounds(directions, ends, bounds):
                    for buffer, side in zip(ends, (-1, 1)):
                        limits = [self._of_limits(x, bounds.pieces(x), side) for x in directions.symbols]
                        yield buffer, directions.flatten(self._bound, limits)
                case _:
                    self._computed_with |= step.needs

    def _joined(self, arrays: Sequence[Any], size: Callable[[Any], int]) -> np.ndarray:
        return np.concatenate([self._numbers[x] if x in self._numbers else np.full(size(x), NONE) for x in arrays])

    def _of_arrays(self, arrays: Sequence[Any]) -> np.ndarray:
        return self._joined(arrays, lambda x: self._data.stored(x).size)

    def _of_node(self, node: Node, evaluate: Callable[[list[Node]], list[Any]]) -> np.ndarray:
        """A copy is a read, or a choice between copies. Its index or its condition is computed with."""
        needs = named_in([node])
        if not needs or node.op not in ("read", "select"):
            self._computed_with |= needs
            return np.array(NONE, ndmin=1)
        self._computed_with |= named_in(node.args[:1])
        (where,) = evaluate([node.args[0]])
        if node.op == "select":
            return np.where(where, *(self._of_node(x, evaluate) for x in node.args[1:]))
        origins = self._of_source(node.value)
        return origins[where] if origins.size else np.full(np.shape(where), NONE)

    def _find_source(self, source: Source) -> np.ndarray:
        if isinstance(source, Input):
            return self._of_arrays(members_of(source.array))
        if isinstance(source, Precomputed):
            return self._of_source(source.stage)
        assert isinstance(source, Stage)
        if source.combine != "add" or source.recipe or any(rule.direction for rule in source.rules):
            self._computed_with |= named_in(source.roots)
            return np.full(self._data.size(source.size), NONE)
        return self._sole(self._data.size(source.size), self._summands(source), neutral=0.0)

    def _summands(self, stage: Stage) -> Iterator[Sequence[Any]]:
        for rule in stage.rules:
            self._computed_with |= named_in(rule.indices)
            for counters in self._data.grids(rule):
                evaluate = partial(self._data.evaluate, counters=counters)
                for index, value in zip(rule.indices, rule.values):
                    parts = *evaluate([index, value]), self._of_node(value, evaluate), *counters.values()
                    yield np.broadcast_arrays(*parts)[:3]

    def _of_limits(self, symbol: Symbol, pieces: Sequence[Any], side: int) -> np.ndarray:
        parts = []
        for piece in (piece for piece in pieces if piece.side in (side, 0)):
            (stage,) = finish([Lowering().stage([piece.limit])])
            limits = (flat.reshape(piece.limit.shape) for flat in (self._data.flat(stage), self._of_source(stage)))
            parts.append(np.broadcast_arrays(piece.entries, *limits))
        return self._sole(symbol.size, parts, neutral=side * np.inf).reshape(symbol.shape)

    def _sole(self, size: int, parts: Iterable[Sequence[Any]], neutral: float) -> np.ndarray:
        """Of entries that combine some (index, value, origin). An input is only copied where all else is neutral."""
        result, count, copies = np.full(size, NONE), np.zeros(size, int), []
        for index, value, origin in parts:
            np.add.at(count, index[(origin != NONE) | (value != neutral)], 1)
            copies.append((index[origin != NONE], origin[origin != NONE]))
        for index, origin in copies:
            result[index] = origin
            self._computed(origin[count[index] > 1])
        return result

    def _computed(self, origins: np.ndarray) -> None:
        owners = np.searchsorted(self._starts, origins[origins != NONE], side="right") - 1
        self._computed_with.update(self._inputs[k] for k in np.unique(owners))
