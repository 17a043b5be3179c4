"""A family's blocks in an incremental program: which have moved, their columns of J, and their steps."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_

from caspar.compiler.bounds import Bounds
from caspar.compiler.codegen.limits import BoundBuffers
from caspar.compiler.structure.blocks import Blocks
from caspar.execution.setup import found_size
from caspar.ir.program.language import Buffer, Local, Var, as_long_as, lanes, parallel, when
from caspar.ir.scalar.node import BOOL, F64, INT, Node, const, finite, select, total
from caspar.linalg.sparse.incremental import fields
from caspar.linalg.sparse.incremental.factor import KeptFactor
from caspar.model.expr import Expr
from caspar.model.symbols import named
from caspar.solvers.least_squares.incremental.layout import FamilyLayout
from caspar.solvers.least_squares.incremental.sources import Sources
from caspar.solvers.least_squares.systems.system import Column, System


class KeptColumns:
    """For all families, by column: Jᵀr, and the diagonal of JᵀJ. By vertex: whether it has moved since its rows were
    evaluated, or is about to; and the update whose slots it has added up, unless one of those has changed."""

    def __init__(self, factor: KeptFactor) -> None:
        self.factor = factor
        self.gradient, self.diagonal = (Buffer(name, F64, factor.columns) for name in ("gradient", "diagonal"))
        self.moved, self.summed = (Buffer(name, INT, factor.columns) for name in ("moved", "summed"))
        #: How many have moved.
        self.moves = Var()

    def field(self, vertex: Node, field: int) -> Node:
        return self.factor.tables.vertices[fields.VERTEX * vertex + field]


class KeptLimits(BoundBuffers):
    """The host loads them all, and moves the start within them."""

    def __init__(self, family: Blocks, bounds: Bounds, columns: Node) -> None:
        self.family, symbols = family, family.symbols
        self.fixed = Buffer("fixed", INT, columns, given=True) if any(x.fixed is not None for x in symbols) else None
        bounded = any(x in bounds for x in symbols)
        self.lower, self.upper = (
            Buffer(name, F64, columns, given=True) if bounded else None for name in ("lower", "upper")
        )
        self.needs = [*named(x.fixed for x in symbols if isinstance(x.fixed, Expr)), *bounds.parameters * bounded]


class KeptBlocks:
    def __init__(self, family: Blocks, start: Node, bounds: Bounds, sources: Sources, columns: KeptColumns) -> None:
        self.family, self.start, self._columns, self.capacity = family, start, columns, found_size()
        entries = total(math.prod(axis.size for axis in x.axes) for x in family.symbols)
        self.count = sources.count(entries // family.size)
        #: The point, the trial point, and where the rows were evaluated.
        self.x, self.trial, self._evaluated = (
            Buffer(name, F64, self.capacity * family.size) for name in ("point", "trial", "evaluated")
        )
        self.limits = KeptLimits(family, bounds, self.capacity * family.dof)

    def layout(self) -> FamilyLayout:
        family, limits = self.family, self.limits
        own = (limits.fixed, limits.lower, limits.upper), limits.needs
        return FamilyLayout(family.symbols, family.size, family.dof, self.capacity, self.start, *own)

    def vertex(self, i: Node) -> Node:
        return self.start + i * self.family.dof

    def entries(self, buffer: Buffer, i: Node) -> list[Node]:
        return [buffer[i * self.family.size + k] for k in range(self.family.size)]

    def _put(self, buffer: Buffer, i: Node, entries: list[Node]) -> None:
        for k, x in enumerate(entries):
            buffer[i * self.family.size + k] = x

    @contextmanager
    def _each(self) -> Iterator[Node]:
        with lanes(self.capacity, const(1)) as i, when(i < self.count):
            yield i

    def _note_move(self, i: Node, old: list[Node], new: list[Node]) -> Node:
        self._columns.moved[self.vertex(i)] = moved = reduce(or_, (~a.eq(b) for a, b in zip(old, new)))
        self._columns.moves.add(moved)
        return moved

    def find_moves(self) -> None:
        with parallel(self.capacity, 1) as i, when(i < self.count):
            entries = self.entries(self.x, i)
            with when(self._note_move(i, self.entries(self._evaluated, i), entries)):
                self._put(self._evaluated, i, entries)

    def add_up(self) -> None:
        """The gradient and the diagonal of each block whose rows have changed."""
        columns, dof, factor = self._columns, self.family.dof, self._columns.factor
        with parallel(self.capacity, 1) as i, when(i < self.count):
            vertex = self.vertex(i)
            with when(~columns.summed[vertex].eq(columns.field(vertex, fields.CHANGED))):
                sums, slot = [Local(F64) for _ in range(2 * dof)], Local(INT, columns.field(vertex, fields.HEAD))
                with as_long_as(going := Local(BOOL, slot >= 0)):
                    owner, at, following = (factor.tables.slots[fields.SLOT * slot + k] for k in range(fields.SLOT))
                    width = factor.tables.elements[fields.ELEMENT * owner + fields.WIDTH]
                    for k, x in enumerate(sums):
                        x.set(x + factor.numbers[at + k // dof * width + k % dof])
                    slot.set(following)
                    going.set(following >= 0)
                for k in range(dof):
                    columns.gradient[vertex + k], columns.diagonal[vertex + k] = sums[k], sums[dof + k]
                columns.summed[vertex] = columns.field(vertex, fields.CHANGED)

    def measure(self, system: System) -> None:
        """Blocks that no row reads are left out."""
        columns, family, metric = self._columns, self.family, self._columns.factor.metric
        with self._each() as i, when(columns.field(vertex := self.vertex(i), fields.HEAD) >= 0):
            entries, own = self.entries(self.x, i), [vertex + k for k in range(family.dof)]
            gradient, diagonal = ([x[j] for j in own] for x in (columns.gradient, columns.diagonal))
            active = [*map(or_, self.limits.active_set(i, entries, gradient), family.zero_columns(diagonal))]
            measured = [*map(Column, gradient, diagonal, active, family.scales(entries))]
            if system.nonlinearity.saturates and not family.manifold:
                system.watch_columns(self.capacity, i, measured)
            system.measure_columns(measured, bool(family.manifold))
            new = [
                select(c.active | (c.squared_norm <= 0), math.inf, d) for c, d in zip(measured, family.metric(diagonal))
            ]
            old = [metric[j] for j in own]
            with when(reduce(or_, (~a.eq(b) for a, b in zip(old, new)))):
                columns.factor.outdate(columns.field(vertex, fields.FRONT))
                for j, d in zip(own, new):
                    metric[j] = d

    def try_step(self, system: System, share: Var, whole: Var) -> None:
        """The trial point after a `share` of the step. Unless that is `whole`, a block with none stays as it is."""
        columns, factor = self._columns, self._columns.factor
        with self._each() as i:
            own, entries = [self.vertex(i) + k for k in range(self.family.dof)], self.entries(self.x, i)
            step = [share * factor.step[j] for j in own]
            self._put(self.trial, i, entries)
            columns.moved[own[0]] = 0
            with when((columns.field(own[0], fields.HEAD) >= 0) & reduce(or_, (~x.eq(0) for x in step), whole.node())):
                metric = [factor.metric[j] for j in own]
                units = [select(finite(d), 1 / d**0.5, 0.0) for d in metric]
                moved = self.limits.move(i, entries, [*map(system.perturbed, own, step, units)])
                self._put(self.trial, i, moved)
                self._note_move(i, entries, moved)
                square = total(select(finite(d), d * x * x, 0.0) for d, x in zip(metric, step))
                slope = total(select(finite(d), columns.gradient[j] * x, 0.0) for d, j, x in zip(metric, own, step))
                system.predicted.add(0.5 * system.damping * square - (1 - share / 2) * slope)
                system.measure_step(step, square, system.damping.node(), const(True))

    def exchange_points(self) -> None:
        """A second move so undoes the first."""
        with lanes(self.x.size, const(1)) as k, when(k < self.count * self.family.size):
            self.x[k], self.trial[k] = self.trial[k], self.x[k]
