"""The KKT matrix without the columns of slacks that have a bound, one row and no curvature.

Such a column has a pivot d > 0 and one entry a. Eliminating it adds a²/d to its row's diagonal, and makes no fill. For
a sum of absolute values that removes over half of the matrix.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from caspar.execution.binding import Binding
from caspar.execution.setup import found_size
from caspar.ir.program.language import Local, Procedure, Var, parallel, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import F64, INT, Node, Scalar, maximum, select
from caspar.linalg.sparse.setup import Pattern
from caspar.linalg.sparse.tables import Compressed, Table
from caspar.solvers.nlp.kkt.augmented import AugmentedSystem
from caspar.solvers.nlp.kkt.model import Model
from caspar.solvers.nlp.kkt.structure import Derivatives, KKTStructure
from caspar.solvers.nlp.kkt.system import KKTSystem


class Condensation:
    """Set-up's part. Of the `bounded` ranges of columns, it finds those that can go."""

    def __init__(self, structure: KKTStructure, bounded: list[range]) -> None:
        self._structure, self._bounded = structure, bounded
        #: The number of columns that stay, and which they are; and for each row, the entries of those that go.
        self.n, self.kept, self.gone = found_size(), Table("kept"), Compressed()

    def load(self, bound: Binding) -> Pattern:
        n, m, hessian, jacobian, load = self._structure.derivatives(bound)
        goes = np.zeros(n, bool)
        for columns in self._bounded:
            goes[columns.start : columns.stop] = True
        goes &= np.bincount(jacobian[1], minlength=n) == 1
        dense = self._structure.dense
        goes[hessian[:2]] = goes[dense.start : dense.stop] = False
        number, gone = np.cumsum(~goes, dtype=np.int32) - 1, goes[jacobian[1]]
        self.gone.load(bound, m, *jacobian.compress(gone, axis=1))
        self.kept.load(bound, kept := np.flatnonzero(~goes))
        bound.set_size(self.n, len(kept))
        hessian, jacobian = hessian.copy(), jacobian.compress(~gone, axis=1)
        hessian[:2], jacobian[1] = number[hessian[:2]], number[jacobian[1]]
        rest = Derivatives(len(kept), m, hessian, jacobian, load)
        return self._structure.matrix(bound, rest, int(goes[: dense.start].sum()))


class CondensedSystem(KKTSystem):
    def __init__(self, model: Model, bounded: list[range]) -> None:
        self.model, self._tables = model, Condensation(model.structure, bounded)
        rest = self._rest = AugmentedSystem(model, self._tables.n, self._tables.load)
        self.has_inertia, self.residual, self._with_jacobian = rest.has_inertia, rest.residual, Var()
        names = "scale", "diagonal", "rhs", "solution"
        self._scale, self._diagonal, self._rhs, self._solution = (Vector.new(x, model.n + model.m) for x in names)
        self._condense_diagonal, self._condense_rhs = Procedure(self._stage_diagonal), Procedure(self._stage_rhs)
        self._expand = Procedure(self._stage_solution)

    def equilibrate(self, scale: Callable[[Node], Node]) -> None:
        n, kept = self._tables.n, self._tables.kept
        with parallel(self._scale.size) as j:
            self._scale[j] = scale(j)

        def of_rest(k: Node) -> Node:
            j = Local(INT, k - n + self.model.n)
            with when(k < n):
                j.set(kept.at(k))
            return self._scale[j.node()]

        self._rest.equilibrate(of_rest)

    def assemble(self, hessian: Scalar = True, jacobian: Scalar = True) -> None:
        self._with_jacobian.set(jacobian)
        self._rest.assemble(hessian, jacobian)

    def set_diagonal(self, j: Node, value: Node) -> None:
        self._diagonal[j] = value

    def factorise(self, tolerance: Scalar = 0.0) -> None:
        self._condense_diagonal()
        self._rest.factorise(tolerance)

    def set_rhs(self, j: Node, value: Node) -> None:
        self._rhs[j] = value

    def solve(self, wanted: Scalar, needed: Scalar) -> None:
        self._condense_rhs()
        self._rest.solve(wanted, needed)
        self._expand()

    def solution(self, j: Node) -> Node:
        return self._solution[j]

    @contextmanager
    def _columns_of(self, i: Node) -> Iterator[tuple[Node, Node, Node]]:
        """Yields each column that is eliminated into a row, its entry, and 1/d; which is zero if it is left out."""
        with self._tables.gone.entries(i, self.model.jacobian) as (j, entry):
            takes_part = (self._scale[j] > 0) & (self._diagonal[j] > 0)
            entry = select((self._with_jacobian > 0) & (self._scale[self.model.n + i] > 0), entry, 0.0)
            yield j, entry, select(takes_part, 1 / maximum(self._diagonal[j], 1e-300), 0.0)

    def _condense(self, vector: Vector, store: Callable[[Node, Node], None], term: Callable[..., Node]) -> None:
        n = self._tables.n
        with parallel(n) as k:
            store(k, vector[self._tables.kept.at(k)])
        with parallel(self.model.m) as i:
            total = Local(F64, vector[self.model.n + i])
            with self._columns_of(i) as column:
                total.set(total + term(*column))
            store(n + i, total.node())

    def _stage_diagonal(self) -> None:
        self._condense(self._diagonal, self._rest.set_diagonal, lambda j, entry, inverse: entry * entry * inverse)

    def _stage_rhs(self) -> None:
        self._condense(self._rhs, self._rest.set_rhs, lambda j, entry, inverse: -entry * inverse * self._rhs[j])

    def _stage_solution(self) -> None:
        """A column with a small pivot would magnify the solve's error. So the row's own equation gives its step."""
        model, n, x = self.model, self._tables.n, self._solution
        with parallel(n) as k:
            x[self._tables.kept.at(k)] = self._rest.solution(k)
        with parallel(model.m, model.jacobian_count) as i:
            row, loosest, its_entry = model.n + i, Local(INT, -1), Local(F64)
            x[row] = dy = self._rest.solution(n + i)
            most = Local(F64, maximum(self._diagonal[row], 1 / self._scale[row] ** 2))
            with self._columns_of(i) as (j, entry, inverse):
                x[j] = (self._rhs[j] - entry * dy) * inverse
                with when(entry * entry * inverse > most):
                    most.set(entry * entry * inverse)
                    loosest.set(j)
                    its_entry.set(entry)
            with when(loosest >= 0):
                rest = Local(F64, self._rhs[row] + self._diagonal[row] * dy)
                with model.jacobian_rows.entries(i, model.jacobian) as (k, entry):
                    rest.set(rest - select(k.eq(loosest) | x[k].eq(0), 0.0, entry * x[k]))
                x[loosest.node()] = rest / its_entry
