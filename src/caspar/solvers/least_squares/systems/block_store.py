"""What is stored for each block of one family, and how rows load it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from caspar.compiler.bounds import Bounds
from caspar.compiler.codegen.layout import Layout, VisitedRow
from caspar.compiler.codegen.limits import HostBoundBuffers
from caspar.compiler.structure.blocks import Blocks, LinearisedRow, Slot, instantiate
from caspar.execution.setup import Setup
from caspar.execution.unknowns import InRecords
from caspar.ir.program.records import Columns, Field, records
from caspar.ir.scalar.node import F64, Node, Type, cast, dot, finite, select, total
from caspar.linalg.small_matrices import Vector, transposed


class BlockStore:
    """`x` is the point. Rows load its hoisted values: `exact` in float64, `values` in the working precision, and
    `trial` at the step's end. `direction` shares a record with `values`, as products load both. Equal fields are one.
    """

    def __init__(self, layout: Layout, real: Type, has_trial: bool, bounds: Bounds, setup: Setup) -> None:
        family, count = layout.family, layout.capacity
        self.layout, self.family, self.setup = layout, family, setup
        self.limits = HostBoundBuffers(family, bounds, setup, family.strips)
        width = len(family.values)
        self.values, self.direction = records("block", real, count, width, len(family.directions))
        (self.exact,) = [self.values] if real == F64 else records("exact", F64, count, width)
        hoisted = width != family.size or any(a is not b for a, b in zip(family.values, family.entries))
        (self.x,) = records("point", F64, count, family.size) if hoisted else [self.exact]
        self.placement = InRecords(self.x, family.strips, family.count)
        self.fields: dict[str, Field | Columns] = {"exact": self.exact, "values": self.values}
        self.fields["direction"] = self.direction
        if has_trial:
            (self.fields["trial"],) = records("trial", F64, count, width)
        self._varying = list(dict.fromkeys(x for row in family.chain for x in row if x.op != "const"))
        self._chain = self.fields["chain"] = Columns("chain", F64, count, len(self._varying))

    def _at(self, template: Vector, x: Vector) -> list[Node]:
        return instantiate(template, dict(zip(self.family.entries, x)), F64, self.setup)

    def hoist(self, x: Vector) -> list[Node]:
        return self._at(self.family.values, x)

    def set(self, i: Node, x: Vector) -> None:
        """Move block i to x."""
        for field, values in {self.x: x, self.exact: self.hoist(x), self.values: self.hoist(x)}.items():
            field[i] = values
        self._chain[i] = self._at(self._varying, x)

    def _slopes(self, stored: Vector) -> list[list[Node]]:
        loaded = dict(zip(self._varying, stored))
        return [[loaded.get(x, x) for x in row] for row in self.family.chain]

    def chain(self, stored: Vector, type: Type = F64) -> list[list[Node]]:
        """The slopes of the directions by the step. One that is not finite is zero here, and shows in `pull`."""
        rows = self._slopes(stored)
        return [[x if x.op == "const" else cast(select(finite(x), x, 0.0), type) for x in row] for row in rows]

    def publish(self, i: Node, step: Vector) -> None:
        self.direction[i] = [dot(row, step) for row in self.chain(self._chain[i])]

    def pull(self, i: Node, weights: Vector) -> list[Node]:
        """From slopes by the directions to slopes by the step. A direction that no row takes adds no NaN."""
        return [
            total(x * w if x.op == "const" else select(w.eq(0), 0.0, x * w) for x, w in zip(column, weights)) * 1.0
            for column in transposed(self._slopes(self._chain[i]))
        ]


class StoredRow:
    """A row of a visit. The fields of the visited block are given, as they are loaded once for all its rows."""

    def __init__(self, place: VisitedRow, own: Mapping[str, Vector], stores: Mapping[Blocks, BlockStore]) -> None:
        self.place, self.slot, self.own, self._stores = place, place.visit.slot, own, stores
        self._loaded = {(field, self.slot): values for field, values in own.items()}

    def _load(self, field: str, slot: Slot) -> Vector:
        if (field, slot) not in self._loaded:
            self._loaded[field, slot] = self._stores[slot.family].fields[field][self.place.block(slot)]
        return self._loaded[field, slot]

    def at(self, field: str, type: Type = F64, own: Vector = ()) -> LinearisedRow:
        """At a field of its blocks; or with the visited one at `own`, if that is given."""
        values = {slot: own if own and slot is self.slot else self._load(field, slot) for slot in self.slot.term.slots}
        return LinearisedRow(self.slot.term, values, self.place.data, type, self._stores[self.slot.family].setup)

    def directions(self, slots: Iterable[Slot]) -> dict[Slot, Vector]:
        return {slot: self._load("direction", slot) for slot in slots}
