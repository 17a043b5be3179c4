"""All that the method knows of the model: three procedures, and tables of where their entries belong.

The method works on w = (step, lifted entries, slacks). The plain unknowns' part of w holds their values; a manifold's
part is a step from the current point. The procedures work at the trial point.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from caspar.graph.node import F64, INT, TRUE
from caspar.linear.sparse import Pattern
from caspar.model.constraints import Constraint
from caspar.program.language import Buffer, Procedure, Var, parallel
from caspar.terms.data import Data
from caspar.terms.kernels import Stages
from caspar.terms.lifting import Functions, Rows
from caspar.terms.point import Point
from caspar.terms.setup import Binding, Setup, found_size
from caspar.terms.sparse_derivatives import Entries
from caspar.terms.stage import Source, Stage, finish


def _tables(*names: str) -> list[Buffer]:
    return [Buffer(name, INT, given=True) for name in names]


class Model:
    def __init__(self, functions: Functions, constraints: Sequence[Constraint], setup: Setup) -> None:
        self._constraints = constraints
        self.functions, self.setup, self.point = functions, setup, Point(functions.model, setup)
        self._rows = Rows(functions, self.point)
        #: Columns: those before `plain` are plain unknowns, and those from `steps` to `n` are lifted. Rows: those from
        #: `constraints` to `m` are lifted. Then the numbers of entries in the Hessian and the Jacobian.
        self.plain, self.steps, self.n, self.constraints, self.m, self.curvatures, self.slopes = (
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
        # The Jacobian by columns, with the objective as row m; the Jacobian by rows; and the Hessian.
        self.column_first, self.column_row, self.column_place = _tables("first", "row", "place")
        self.row_first, self.slope_row, self.slope_column, self.slope_place = _tables("first", "row", "column", "place")
        self.curvature_row, self.curvature_column, self.curvature_place = _tables("row", "column", "place")
        #: Whether each row is an inequality.
        (self.inequality,) = _tables("inequality")
        setup.step(self._arrange, self.needs, structural=True)
        self.evaluate, self.differentiate, self.curve = map(Procedure, (self._values, self._first, self._second))
        self.accept = Procedure(lambda: self.point.accept(lambda: TRUE))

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
        for stage, buffer, start in zip(self._rows.lifted, lifted, self._rows.starts):
            with parallel(stage.size) as i:
                self.trial[self.steps + start + i] = buffer[i]

    def _first(self) -> None:
        (self.jacobian,) = self._run([self._jacobian.stage])

    def _second(self) -> None:
        (self.hessian,) = self._run([self._hessian.stage])

    def _arrange(self, bound: Binding) -> None:
        data, put, point = Data(bound.data.values), bound.space.put, self.point
        lifted, constraints = data.size(self._rows.lifted_count), data.size(self.functions.gaps.size)
        n, m = point.columns + lifted, constraints + lifted
        jacobian, hessian = self._jacobian.pattern(data), self._hessian.pattern(data)
        rows, columns, places = jacobian[:, np.argsort(jacobian[1], kind="stable")]
        put(self.column_first, np.searchsorted(columns, np.arange(n + 1)))
        put(self.column_row, rows)
        put(self.column_place, places)
        jacobian = jacobian[:, np.argsort(jacobian[0], kind="stable")[: np.count_nonzero(jacobian[0] < m)]]
        put(self.row_first, np.searchsorted(jacobian[0], np.arange(m + 1)))
        slopes, curvatures = (
            (self.slope_row, self.slope_column, self.slope_place),
            (self.curvature_row, self.curvature_column, self.curvature_place),
        )
        for buffer, table in zip((*slopes, *curvatures), (*jacobian, *hessian)):
            put(buffer, table)
        counts = [math.prod(data.size(axis.size) for axis in c.gap.axes) for c in self._constraints]
        put(self.inequality, np.repeat([*(not c.equality for c in self._constraints), False], [*counts, lifted]))
        plain = sum(s.family.blocks for s in point.segments if not s.family.manifold)
        sizes = {self.plain: plain, self.steps: point.columns, self.n: n, self.constraints: constraints, self.m: m}
        for size, value in (sizes | {self.curvatures: hessian.shape[1], self.slopes: jacobian.shape[1]}).items():
            bound.set_size(size, value)
        diagonal = np.arange(n + m)
        rows, columns = np.r_[diagonal, hessian[0], n + jacobian[0]], np.r_[diagonal, hessian[1], jacobian[1]]
        bound.notes[self] = Pattern(n + m, rows, columns, np.where(diagonal < n, 1, -1))

    def pattern(self, bound: Binding) -> Pattern:
        """The KKT matrix: its diagonal, then the Hessian's entries, then the Jacobian's."""
        return bound.notes.pop(self)
