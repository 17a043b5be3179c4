"""What is stored for each block of one family."""

from __future__ import annotations

from caspar.compiler.bounds import Bounds
from caspar.compiler.codegen.layout import Layout
from caspar.compiler.codegen.limits import HostBoundBuffers
from caspar.compiler.structure.blocks import instantiate
from caspar.execution.setup import Setup
from caspar.execution.unknowns import InRecords
from caspar.ir.program.records import Columns, records
from caspar.ir.scalar.node import F64, Node, Type, cast, dot, finite, select, total
from caspar.linalg.small_matrices import Vector, transposed


class BlockStore:
    """`x` is the point. Rows load its hoisted values: `exact` in float64, `values` in the working precision, and
    `trial` at the step's end. `direction` shares a record with `values`, as products load both. Equal fields are one.
    """

    def __init__(self, layout: Layout, real: Type, has_trial: bool, bounds: Bounds, setup: Setup) -> None:
        family, count = layout.family, layout.capacity
        self.layout, self.family, self.setup = layout, family, setup
        self.limits = HostBoundBuffers(family, bounds, setup)
        width = len(family.values)
        self.values, self.direction = records("block", real, count, width, len(family.directions))
        (self.exact,) = [self.values] if real == F64 else records("exact", F64, count, width)
        hoisted = width != family.size or any(a is not b for a, b in zip(family.values, family.entries))
        (self.x,) = records("point", F64, count, family.size) if hoisted else [self.exact]
        self.placement = InRecords(self.x, family.symbols, family.count)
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
