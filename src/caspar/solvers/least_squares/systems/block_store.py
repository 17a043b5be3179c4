"""What is stored for each block of one family."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from caspar.arrays import on_host
from caspar.backends.exchange import placed_on
from caspar.backends.memory import pieces
from caspar.compiler.bounds import Bounds
from caspar.compiler.codegen.layout import Layout
from caspar.compiler.codegen.limits import HostBoundBuffers
from caspar.compiler.structure.blocks import instantiate
from caspar.execution.packing import split
from caspar.execution.setup import Binding, Setup
from caspar.ir.program.records import Columns, records
from caspar.ir.scalar.node import F64, Node, Type, cast, dot, finite, select, total
from caspar.linalg.small_matrices import Vector, transposed
from caspar.model.symbols import Symbol


class BlockStore:
    """`x` is the point. Rows load its hoisted values: `exact` in float64, `values` in the working precision, and
    `trial` at the step's end. `direction` shares a record with `values`, as products load both. Equal fields are one.
    """

    def __init__(self, layout: Layout, real: Type, has_trial: bool, bounds: Bounds, setup: Setup) -> None:
        family, count = layout.family, layout.capacity
        self.layout, self.family, self.setup, self.limits = (
            layout,
            family,
            setup,
            HostBoundBuffers(family, bounds, setup),
        )
        width = len(family.values)
        self.values, self.direction = records("block", real, count, width, len(family.directions))
        (self.exact,) = [self.values] if real == F64 else records("exact", F64, count, width)
        hoisted = width != family.size or any(a is not b for a, b in zip(family.values, family.entries))
        (self.x,) = records("point", F64, count, family.size) if hoisted else [self.exact]
        if has_trial:
            (self.trial,) = records("trial", F64, count, width)
        self._varying = list(dict.fromkeys(x for row in family.chain for x in row if x.op != "const"))
        self._chain = Columns("chain", F64, count, len(self._varying))

    def _at(self, template: Vector, x: Vector) -> list[Node]:
        return instantiate(template, dict(zip(self.family.entries, x)), F64, self.setup)

    def hoist(self, x: Vector) -> list[Node]:
        return self._at(self.family.values, x)

    def set(self, i: Node, x: Vector) -> None:
        """Move block i to x."""
        for field, values in {self.x: x, self.exact: self.hoist(x), self.values: self.hoist(x)}.items():
            field[i] = values
        self._chain[i] = self._at(self._varying, x)

    def _slopes(self, i: Node) -> list[list[Node]]:
        loaded = dict(zip(self._varying, self._chain[i]))
        return [[loaded.get(x, x) for x in row] for row in self.family.chain]

    def chain(self, i: Node, type: Type = F64) -> list[list[Node]]:
        """The slopes of the directions by the step. One that is not finite is zero here, and shows in `pull`."""
        rows = self._slopes(i)
        return [[x if x.op == "const" else cast(select(finite(x), x, 0.0), type) for x in row] for row in rows]

    def publish(self, i: Node, step: Vector) -> None:
        self.direction[i] = [dot(row, step) for row in self.chain(i)]

    def pull(self, i: Node, weights: Vector) -> list[Node]:
        """From slopes by the directions to slopes by the step. A direction that no row takes adds no NaN."""
        return [
            total(x * w if x.op == "const" else select(w.eq(0), 0.0, x * w) for x, w in zip(column, weights)) * 1.0
            for column in transposed(self._slopes(i))
        ]

    def _columns(self, table: Any) -> Any:
        """Those of `x`, in an array of its records."""
        return table.reshape(-1, self.x.stride)[:, self.x.offset : self.x.offset + self.x.width]

    def _rows(self, bound: Binding) -> Any:
        """The record that holds each of the user's blocks, if set-up has renumbered them."""
        return bound.notes.get(self.family)

    def load(self, bound: Binding, start: Mapping[Any, Any]) -> None:
        xp, stored, rows = bound.space.memory.xp, bound.space.arrays[self.x.buffer], self._rows(bound)
        parts = [start[x].reshape(-1, self.family.size) for x in self.family.symbols]
        blocks = np.concatenate([*map(on_host, parts)]) if parts[1:] else parts[0]
        if xp is not np and bound.data.xp is np and isinstance(blocks, np.ndarray):  # too small to be worth kernels
            self._columns(table := np.zeros(len(stored)))[slice(len(blocks)) if rows is None else rows] = blocks
            return bound.space.put(self.x.buffer, table)
        for span in pieces(len(blocks), xp):
            self._columns(stored)[span if rows is None else xp.asarray(rows[span])] = placed_on(xp, blocks[span])

    def fetch(self, bound: Binding, read: Callable[..., Any]) -> dict[Symbol, Any]:
        stored, rows = bound.space.arrays[self.x.buffer], self._rows(bound)
        if bound.data.xp is not np and rows is not None:
            blocks = read(self._columns(stored), rows)
        else:
            blocks = self._columns(read(stored))[slice(self.family.blocks) if rows is None else rows]
        return dict(split(blocks.reshape(-1), self.family.symbols))
