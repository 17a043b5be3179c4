"""What can be told of a model's derivatives when compiling: their entries, and which rows might be its dynamics."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from caspar.execution.data import Data
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import Node
from caspar.ir.stages import at_zero, reread
from caspar.linalg.sparse.coordinates import coordinates
from caspar.model.traversal import place_of
from caspar.solvers.nlp.kkt.model import Model

#: The fewest steps, and the most tracks.
FEWEST_STEPS, MOST_TRACKS = 4, 256
#: A summand of a row may have so many constant factors.
MOST_FACTORS = 2


class Track(NamedTuple):
    """An equality at each step, which shares unknowns with the next; and each entry's columns, unless they stay."""

    rows: np.ndarray
    columns: np.ndarray

    def is_read(self, steps_later: int) -> np.ndarray:
        middle = (len(self.rows) - 1) // 2
        return np.isin(self.columns[:, middle], self.columns[:, middle + steps_later])


class Pattern:
    """No parameter may set an index or a size. Entries are columns of (row, column, place)."""

    def __init__(self, model: Model) -> None:
        self._model, self._data, self._equalities = model, Data({}), model.equalities()
        #: For each column, the size of its symbol; and whether each row is an equality.
        self.sizes, self.equality = model.symbol_sizes(), np.zeros(self._data.size(model.row_count), bool)
        self.equality[np.concatenate(self._equalities, None)] = True

    def given(self) -> np.ndarray:
        """Whether a constraint sets each column to a number or a parameter, which freezes it."""
        given, point = np.zeros(len(self.sizes), bool), self._model.point
        for symbol, start in point.segments[0].offsets.items():
            for piece in point.model.bounds.pieces(symbol):
                given[start + piece.entries] |= piece.side == 0
        return given

    @cached_property
    def jacobian(self) -> np.ndarray:
        entries = coordinates(self._model.structure.jacobian, self._data)
        return entries[:, entries[0] < len(self.equality)]

    @cached_property
    def hessian(self) -> np.ndarray:
        return coordinates(self._model.structure.hessian, self._data)

    @cached_property
    def summands(self) -> np.ndarray:
        """The row, the column and the number of factors of each unknown that is a summand, as x is of 2·x - f(u)."""
        tables, step = [np.zeros((3, 0), np.int64)], self._model.point.offset
        for rule in self._model.rules:
            moving = walk.dependents(walk.nodes(rule.values), lambda x: x.op == "read" and x.value is step)
            if found := [(i, *x) for i, value in zip(rule.indices, rule.values) for x in _summands(value, moving)]:
                rows, inputs, factors = zip(*found)
                where = walk.expand(reread([*rows, *(x.args[0] for x in inputs)], at_zero))
                numbers = self._data.indices(where, rule.loops).reshape(2, -1)
                tables.append(np.vstack([numbers, np.repeat(factors, self._data.rows(rule.loops))]))
        return np.concatenate(tables, axis=1)

    def candidates(self) -> Iterator[list[Track]]:
        """Time may be a loop, an axis of a constraint, or the order of like ones: the longest, first or last axis."""
        seen, arrays = set(), [rows[None] for rows in self._equalities if rows.ndim]
        for tables in (list(self._rows_of_loops()), arrays, self._rows_of_like_constraints()):
            for pick in (np.argmax, lambda lengths: 0, lambda lengths: len(lengths) - 1):
                timed = (np.moveaxis(table, 1 + pick(table.shape[1:]), -1) for table in tables if table.size)
                tracks = self._tracks([table for table in timed if table.shape[-1] >= FEWEST_STEPS])
                if tracks and (key := b"".join(track.rows.tobytes() for track in tracks)) not in seen:
                    seen.add(key)
                    yield tracks

    def _rows_of_loops(self) -> Iterator[np.ndarray]:
        for group in (group for group in self._model.structure.jacobian if group.loops):
            rows = self._data.indices([group.indices[k] for k in np.unique(group.rows)], group.loops)
            rows = rows[np.append(self.equality, False)[rows[:, :1]].any(axis=1)]
            yield rows.reshape(len(rows), *(self._data.size(loop.count) for loop in group.loops))

    def _rows_of_like_constraints(self) -> list[np.ndarray]:
        """A Python loop that is too short to be re-rolled leaves them. They have one line, shape and sparsity."""
        if not FEWEST_STEPS <= len(self._equalities) <= MOST_TRACKS:
            return []
        like, widths = dict[Any, list[np.ndarray]](), np.bincount(self._keys // len(self.sizes), minlength=1)
        for rows, c in zip(self._equalities, (c for c in self._model.constraint_list if c.equality)):
            signature = place_of(c.condition), rows.shape, widths.take(rows, mode="clip").tobytes()
            like.setdefault(signature, []).append(rows.ravel())
        return [np.transpose(steps) for steps in like.values()]

    @cached_property
    def _keys(self) -> np.ndarray:
        rows, columns, _ = self.jacobian.astype(np.int64)
        return np.unique(rows * len(self.sizes) + columns)

    def _tracks(self, tables: list[np.ndarray]) -> list[Track]:
        found: dict[int, np.ndarray] = {}
        for table in sorted(tables, key=lambda table: table.shape[-1]):
            sequences = table.reshape(-1, table.shape[-1])
            sequences = sequences[np.unique(sequences[:, 0], return_index=True)[1]]
            found |= {rows[0]: rows for rows in sequences[: MOST_TRACKS + 1] if rows[0] != rows[1]}
        tracks, n = [], len(self.sizes)
        for _, rows in sorted(found.items()) if len(found) <= MOST_TRACKS else ():
            starts, stops = (self._keys.searchsorted(own.astype(np.int64) * n) for own in (rows, rows + 1))
            if not np.ptp(stops - starts):
                columns = self._keys[starts + np.arange(stops[0] - starts[0])[:, None]] % n
                tracks.append(Track(rows, columns[columns[:, 0] != columns[:, 1]]))
        return [track for track in tracks if track.is_read(1).any()]


def _summands(value: Node, moving: set[Node]) -> list[tuple[Node, int]]:
    least, pending = dict[Node, int](), [(value, 0)]
    while pending:
        x, factors = pending.pop()
        if x in moving and factors < least.get(x, MOST_FACTORS + 1):
            least[x] = factors
            if x.op in ("add", "sub", "neg", "opaque"):
                pending += [(arg, factors) for arg in x.args]
            elif x.op in ("mul", "div") and not moving.issuperset(x.args[x.op == "div" :]):
                pending += [(arg, factors + 1) for arg in x.args]
    return [(x, factors) for x, factors in least.items() if x.op == "read"]
