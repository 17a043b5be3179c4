"""The sparsity structure of a KKT system: its sizes, and tables of where the model's derivatives belong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from caspar.execution.binding import Binding
from caspar.execution.data import Data
from caspar.execution.setup import found_size
from caspar.ir.scalar.node import Node
from caspar.linalg.sparse.coordinates import EntryGroup, coordinates
from caspar.linalg.sparse.setup import Pattern
from caspar.linalg.sparse.tables import Compressed, Table


class Derivatives(NamedTuple):
    """The entries of one half of the Hessian, and of the constraints' Jacobian by rows, as from `coordinates`."""

    n: int
    m: int
    hessian: np.ndarray
    jacobian: np.ndarray
    #: Fills the tables that the KKT matrix does not depend on.
    load: Callable[[], None]


class KKTStructure:
    """For `n` columns and `m` rows. The objective is row m of the Jacobian."""

    def __init__(
        self, n: Node, m: Node, jacobian: Sequence[EntryGroup], hessian: Sequence[EntryGroup], dense: range
    ) -> None:
        #: The columns of the Hessian's dense block, which has no entries here; and where the KKT matrix has the first.
        self.dense, self.dense_start = dense, found_size()
        #: The density above which the matrix is factorised as a dense one.
        self.threshold: float | None = None
        self._n, self._m, self.jacobian, self.hessian = n, m, jacobian, hessian
        #: The numbers of entries; and one if the objective depends on no unknown, else zero.
        self.hessian_count, self.jacobian_count, self.constant_cost = found_size(), found_size(), found_size()
        #: The Jacobian by columns, with the objective; by rows, without it; and both halves of the Hessian.
        self.jacobian_columns, self.jacobian_rows, self.hessian_rows = Compressed(), Compressed(), Compressed()
        #: The objective's gradient, and the Hessian's diagonal, by columns.
        self.gradient, self.diagonal = Compressed(), Compressed()
        #: The row, the column and the place of each entry of the Jacobian by rows, and of one half of the Hessian.
        self.jacobian_entries, self.hessian_entries = Table("jacobian", 3), Table("hessian", 3)

    def load(self, bound: Binding) -> Pattern:
        """Fill the tables. Returns the KKT matrix: its diagonal, then the Hessian's entries, then the Jacobian's."""
        return self.matrix(bound, self.derivatives(bound))

    def derivatives(self, bound: Binding) -> Derivatives:
        data = Data(bound.data.values)
        n, m = data.size(self._n), data.size(self._m)
        whole, hessian = coordinates(self.jacobian, data), coordinates(self.hessian, data)
        first, columns, places = Compressed.sorted(m + 1, *whole)
        end = first[m]
        jacobian = np.array(
            [np.arange(m, dtype=np.int32).repeat(first[1:-1] - first[:-2]), columns[:end], places[:end]]
        )

        def load() -> None:
            self.jacobian_rows.put(bound, first[:-1], *jacobian[1:])
            self.jacobian_columns.load(bound, n, whole[1], whole[0], whole[2])
            self.gradient.load(bound, n, columns[end:], np.full(len(columns) - end, m), places[end:])
            bound.set_size(self.constant_cost, end == len(columns))
            on_diagonal = hessian[0] == hessian[1]
            self.diagonal.load(bound, n, *hessian.compress(on_diagonal, axis=1))
            mirrored = hessian.compress(~on_diagonal, axis=1).take([1, 0, 2], axis=0)
            self.hessian_rows.load(bound, n, *np.concatenate([hessian, mirrored], axis=1))

        return Derivatives(n, m, hessian, jacobian, load)

    def matrix(self, bound: Binding, derivatives: Derivatives, gone: int = 0) -> Pattern:
        """So many columns before the dense block may have `gone`."""
        n, m, hessian, jacobian, load_derivatives = derivatives
        dense = range(self.dense.start - gone, self.dense.stop - gone)
        bound.set_size(self.dense_start, dense.start)
        bound.set_size(self.hessian_count, hessian.shape[1])
        bound.set_size(self.jacobian_count, jacobian.shape[1])

        def load() -> None:
            load_derivatives()
            self.jacobian_entries.load(bound, *jacobian)
            self.hessian_entries.load(bound, *hessian)

        diagonal = np.arange(n + m, dtype=np.int32)
        rows = np.concatenate([diagonal, hessian[0], n + jacobian[0]])
        columns = np.concatenate([diagonal, hessian[1], jacobian[1]])
        return Pattern(n + m, rows, columns, np.where(diagonal < n, 1, -1), None, dense, self.threshold, load)
