"""All that a KKT system knows of the model: three procedures, and tables of where their entries belong.

A method works on w = (step, lifted entries, slacks). The plain unknowns' part of w holds their values; a manifold's
part is a step from the current point. The procedures work at the trial point.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from caspar.compiler.autodiff.sparse_derivatives import Entries
from caspar.compiler.codegen.kernels import Stages
from caspar.compiler.codegen.point import Point
from caspar.compiler.structure.lifting import Functions, Rows
from caspar.execution.data import Data
from caspar.execution.progress import Progress
from caspar.execution.setup import Binding, Setup, found_size
from caspar.ir.program.language import Buffer, Procedure, Var, parallel, serial
from caspar.ir.scalar.node import F64, INT, TRUE, Node
from caspar.ir.stages import Source, Stage, finish
from caspar.linalg.sparse.indices import grouped
from caspar.linalg.sparse.setup import Pattern
from caspar.linalg.sparse.tables import Table
from caspar.model.constraints import Constraint


class Compressed:
    """A sparse matrix by rows or by columns: each entry's other index, and its place among the model's values."""

    def __init__(self) -> None:
        self.first, self.other, self.place = (Buffer(name, INT, given=True) for name in ("first", "other", "place"))

    def load(self, bound: Binding, count: int, own: np.ndarray, other: np.ndarray, place: np.ndarray) -> np.ndarray:
        """Returns the order in which it keeps the entries."""
        order, first = grouped(own, count)
        for buffer, table in ((self.first, first), (self.other, other[order]), (self.place, place[order])):
            bound.space.put(buffer, table)
        return order

    def width(self, i: Node) -> Node:
        return self.first[i + 1] - self.first[i]

    @contextmanager
    def entries(self, i: Node, values: Buffer) -> Iterator[tuple[Node, Node]]:
        """Yields the other index and the value of each entry of a row or column."""
        with serial(self.first[i], self.first[i + 1]) as k:
            yield self.other[k], values[self.place[k]]


class Model:
    def __init__(
        self, functions: Functions, constraints: Sequence[Constraint], setup: Setup, progress: Progress
    ) -> None:
        self._constraints, self._progress = constraints, progress
        self.functions, self.setup, self.point = functions, setup, Point(functions.model, setup)
        self._rows = Rows(functions, self.point)
        #: Columns: those before `plain` are plain unknowns, and those from `steps` to `n` are lifted. Rows: those from
        #: `constraints` to `m` are lifted. Then the numbers of entries in the Hessian and the Jacobian.
        self.plain, self.steps, self.n, self.constraints, self.m, self.hessian_count, self.jacobian_count = (
            found_size() for _ in range(7)
        )
        self.trial, self.cost = Buffer("trial", F64, self.n + self.m), Var()
        #: The weight of each row in the Hessian, and last the objective's.
        self.weights, weights = Buffer("weights", F64, self.m + 1), Source(self.m + 1)
        self._loaders = self.point.loaders(trial=True) | {
            weights: self.weights.__getitem__,
            self._rows.entries: lambda i: self.trial[self.steps + i],
        }
        self._jacobian = Entries.of_jacobian(self._rows.rules, self.point.offset)
        self._hessian = Entries.of_hessian(self._rows.rules, self.point.offset, weights.read)
        self.needs = self._jacobian.needs | self._hessian.needs
        #: The Jacobian by columns, with the objective as row m; by rows, without it; and both halves of the Hessian.
        self.jacobian_columns, self.jacobian_rows, self.hessian_rows = Compressed(), Compressed(), Compressed()
        #: The row, the column and the place of each entry of the Jacobian by rows, and of one half of the Hessian.
        self.jacobian_entries, self.hessian_entries = Table("jacobian", 3), Table("hessian", 3)
        self.inequality = Buffer("inequality", INT, given=True)
        #: For each column of a manifold, the size of the numbers that it changes. Zero for the others.
        self.manifold_sizes = Buffer("sizes", F64, self.n)
        #: One if the objective depends on no unknown, else zero.
        self.constant_cost = found_size()
        setup.step(self._arrange, self.needs, structural=True)
        self.eval_values, self.eval_jacobian = Procedure(self._values), Procedure(self._first)
        self.eval_hessian = Procedure(self._second)
        self.accept = Procedure(lambda: self.point.accept(lambda: TRUE))

    def is_tangent(self, j: Node) -> Node:
        """Whether a column is a step on a manifold."""
        return (j >= self.plain) & (j < self.steps)

    def _run(self, targets: list[Stage]) -> list[Buffer]:
        return Stages(self.setup).run(finish(targets), self._loaders)

    def _values(self) -> None:
        """The cost and the gaps. Lifted entries are set to what their stages give, so their rows always hold."""
        for segment in self.point.segments:
            with parallel(segment.count) as i:
                (segment.set_step if segment.family.manifold else segment.set_trial)(
                    i, [self.trial[j] for j in segment.columns(i)]
                )
            segment.retract()
        self.gaps, *lifted = self._run([self._rows.values, *self._rows.lifted])
        self.cost.set(self.gaps[self.m])
        self._progress.count(self._progress.nfev)
        for stage, buffer, start in zip(self._rows.lifted, lifted, self._rows.starts):
            with parallel(stage.size) as i:
                self.trial[self.steps + start + i] = buffer[i]

    def _first(self) -> None:
        (self.jacobian,) = self._run([self._jacobian.stage])
        self._progress.count(self._progress.njev)
        for segment in self.point.segments:
            if segment.family.manifold:
                scales = segment.scales()
                with parallel(segment.count) as i:
                    for j, size in zip(segment.columns(i), scales(i)):
                        self.manifold_sizes[j] = size

    def _second(self) -> None:
        (self.hessian,) = self._run([self._hessian.stage])
        self._progress.count(self._progress.nhev)

    def _arrange(self, bound: Binding) -> None:
        data, put, point = Data(bound.data.values), bound.space.put, self.point
        lifted, constraints = data.size(self._rows.lifted_count), data.size(self.functions.gaps.size)
        n, m = point.columns + lifted, constraints + lifted
        jacobian, hessian = self._jacobian.pattern(data), self._hessian.pattern(data)
        self.jacobian_columns.load(bound, n, jacobian[1], jacobian[0], jacobian[2])
        bound.set_size(self.constant_cost, not (jacobian[0] == m).any())
        jacobian = jacobian[:, jacobian[0] < m]
        jacobian = jacobian[:, self.jacobian_rows.load(bound, m, *jacobian)]
        self.hessian_rows.load(bound, n, *np.c_[hessian, hessian[:, hessian[0] != hessian[1]][[1, 0, 2]]])
        self.jacobian_entries.load(bound, *jacobian)
        self.hessian_entries.load(bound, *hessian)
        counts = [math.prod(data.size(axis.size) for axis in c.gap.axes) for c in self._constraints]
        put(self.inequality, np.repeat([*(not c.equality for c in self._constraints), False], [*counts, lifted]))
        plain = sum(s.family.blocks for s in point.segments if not s.family.manifold)
        sizes = {self.plain: plain, self.steps: point.columns, self.n: n, self.constraints: constraints, self.m: m}
        for size, value in (
            sizes | {self.hessian_count: hessian.shape[1], self.jacobian_count: jacobian.shape[1]}
        ).items():
            bound.set_size(size, value)
        diagonal = np.arange(n + m)
        rows, columns = np.r_[diagonal, hessian[0], n + jacobian[0]], np.r_[diagonal, hessian[1], jacobian[1]]
        bound.notes[self] = Pattern(n + m, rows, columns, np.where(diagonal < n, 1, -1))

    def pattern(self, bound: Binding) -> Pattern:
        """The KKT matrix: its diagonal, then the Hessian's entries, then the Jacobian's."""
        return bound.notes.pop(self)
