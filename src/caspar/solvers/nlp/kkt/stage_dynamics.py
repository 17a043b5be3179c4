"""The rows with a pivot, E d + F w = c, in the form that the Riccati recursion takes: d = G w + g."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from caspar.ir.program.language import Buffer, lanes, serial
from caspar.ir.program.matrices import Matrix
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import F64, Node, const
from caspar.linalg.dense import lane_lu
from caspar.linalg.riccati import Riccati
from caspar.solvers.nlp.kkt.model import Model
from caspar.solvers.nlp.kkt.stage_layout import StageLayout
from caspar.solvers.nlp.kkt.stage_tables import Records, Sums


class ExplicitDynamics:
    """E is diagonal, as with a Runge-Kutta step."""

    def __init__(self, model: Model, layout: StageLayout, riccati: Riccati) -> None:
        self.model, self.riccati, self._factor = model, riccati, Vector.new("factor", model.m)
        (rows, _, places), (k, a, i), nw = layout.dynamics, layout.in_dynamics(), layout.width
        self._pivots = Sums(model.setup, places[i >= nw], rows[i >= nw])
        targets = riccati.dynamics.place(k, a, i), riccati.transposed.place(k, i, a), rows
        self._entries = Sums(model.setup, places[i < nw], *(x[i < nw] for x in targets))
        k, a, i = layout.copies()
        self._copies = Records(model.setup, riccati.dynamics.place(k, a, i), riccati.transposed.place(k, i, a))
        rows, k, a = _pivot_rows(layout)
        offset = riccati.rhs.place(k, 0, nw + layout.dependents + a)
        self._rows = Records(model.setup, rows, offset, riccati.solution.place(k + 1, 2, a))

    def assemble(self, scale: Callable[[Node], Node]) -> None:
        G, transposed = self.riccati.dynamics.buffer, self.riccati.transposed.buffer
        for entry, i in self._pivots.each(self.model.jacobian):
            self._factor[i] = 1 / entry
        for entry, place, mirror, i in self._entries.each(self.model.jacobian):
            G[place] = transposed[mirror] = -entry * self._factor[i]
        for place, mirror in self._copies:
            G[place] = transposed[mirror] = 1.0

    def set_offsets(self, rhs: Callable[[Node], Node]) -> None:
        for i, place, _ in self._rows:
            self.riccati.rhs.buffer[place] = rhs(i) * self._factor[i]

    def recover(self, store: Callable[[Node, Node], None]) -> None:
        """The multipliers."""
        for i, _, place in self._rows:
            store(i, self.riccati.solution.buffer[place] * self._factor[i])


class ImplicitDynamics:
    """E is factorised with partial pivoting, in a lane for each stage: for collocation, trapezoids or a manifold."""

    def __init__(self, model: Model, layout: StageLayout, riccati: Riccati) -> None:
        self.model, self.riccati, self._factor = model, riccati, Vector.new("factor", model.m)
        self._nw, self._nd, count = layout.width, layout.dependents, layout.horizon.count
        self._matrix = Buffer("implicit", F64, riccati.count * (self._nd * (self._nw + self._nd)))
        self._swaps, self._vector = (Buffer(name, F64, riccati.count * self._nd) for name in ("swaps", "vector"))

        def place(k: np.ndarray, a: np.ndarray, i: np.ndarray) -> np.ndarray:
            return (a * (self._nw + self._nd) + i) * count + k

        self._entries = Sums(model.setup, layout.dynamics[2], place(*layout.in_dynamics()), layout.dynamics[0])
        k, a = layout.unused(dependents=True)
        ones, copies = place(k, a, self._nw + a), place(*layout.copies())
        self._constants = Records(model.setup, np.r_[ones, copies], np.repeat([1, -1], [len(ones), len(copies)]))
        rows, k, a = _pivot_rows(layout)
        self._rows = Records(model.setup, rows, a * count + k)

    def _of_stage(self, k: Node) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        """F, E, the swaps and the vector."""
        nw, nd, count = self._nw, self._nd, self.riccati.count
        rows = Matrix(self._matrix, const(nd), const(nw + nd), count * (nw + nd), count, k)
        swaps, vector = (Matrix(x, const(nd), const(1), count, const(0), k) for x in (self._swaps, self._vector))
        return rows.block(0, 0, nd, nw), rows.block(0, nw, nd, nd), swaps, vector

    def assemble(self, scale: Callable[[Node], Node]) -> None:
        """The rows are equilibrated, so that the choice of pivots does not depend on units."""
        riccati = self.riccati
        Vector.of(self._matrix).assign(0.0)
        self._factor.assign(Vector(self.model.m, scale))
        for place, value in self._constants:
            self._matrix[place] = value
        for entry, place, i in self._entries.each(self.model.jacobian):
            self._matrix[place] = entry * self._factor[i]
        with lanes(riccati.count, riccati.count * self._nd**2) as k:
            F, E, swaps, _ = self._of_stage(k)
            lane_lu.factorise(E, swaps)
            lane_lu.solve(E, swaps, F, transposed=False)
            with serial(0, self._nd) as a, serial(0, self._nw) as i:
                riccati.dynamics[k, a, i] = riccati.transposed[k, i, a] = -F[a, i]

    def set_offsets(self, rhs: Callable[[Node], Node]) -> None:
        Vector.of(self._vector).assign(0.0)
        for i, place in self._rows:
            self._vector[place] = rhs(i) * self._factor[i]
        with lanes(self.riccati.count) as k:
            _, E, swaps, vector = self._of_stage(k)
            lane_lu.solve(E, swaps, vector, transposed=False)
            with serial(0, self._nd) as a:
                self.riccati.rhs[k, 0, self._nw + self._nd + a] = vector[a, 0]

    def recover(self, store: Callable[[Node, Node], None]) -> None:
        with lanes(self.riccati.count) as k:
            _, E, swaps, vector = self._of_stage(k)
            with serial(0, self._nd) as a:
                vector[a, 0] = self.riccati.solution[k + 1, 2, a]
            lane_lu.solve(E, swaps, vector, transposed=True)
        for i, place in self._rows:
            store(i, self._vector[place] * self._factor[i])


def _pivot_rows(layout: StageLayout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With the stage and the slot of each."""
    rows = np.flatnonzero(layout.horizon.pivot >= 0)
    pivots = layout.horizon.pivot[rows]
    return rows, layout.horizon.first[pivots], layout.dependent(pivots)
