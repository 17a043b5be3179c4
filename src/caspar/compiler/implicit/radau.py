"""Radau IIA collocation, as in Hairer and Wanner, "Solving Ordinary Differential Equations II", section IV.8.

With s stages it has the order 2s - 1. The simplified Newton iteration for the stages' increments Z splits, along the
eigenvectors of the tableau's inverse, into one real system and some complex ones. The derivatives have the same
matrices, and are iterated order by order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from caspar.compiler.implicit.row import Row, Slice, each
from caspar.compiler.implicit.tolerances import Tolerances
from caspar.ir.program.language import Local, as_long_as, serial, when
from caspar.ir.program.matrices import Matrix
from caspar.ir.scalar.node import BOOL, F64, INT, ZERO, Node, dot, finite, maximum, select
from caspar.linalg.dense import lane_lu
from caspar.model.collocation import points_of

STAGES, ITERATIONS = 5, 10
#: Newton's iteration may leave this part of the tolerance.
LEFT = 3e-3
#: The last step's polynomial is the guess for a step of up to so many times its length.
REACH = 3.0


class Tableau(NamedTuple):
    nodes: list[float]
    inverse: list[list[float]]
    #: The real one, and one of each complex pair; the real form of their vectors, and its inverse.
    eigenvalues: list[complex]
    vectors: list[list[float]]
    coordinates: list[list[float]]
    #: The weights of Z/h in the error's estimate.
    error: list[float]


@cache
def tableau() -> Tableau:
    s, powers = STAGES, np.arange(STAGES)
    nodes = points_of("radau", s)
    vandermonde = nodes[:, None] ** powers
    inverse = vandermonde @ np.linalg.inv(vandermonde * nodes[:, None] / (powers + 1))
    values, vectors = np.linalg.eig(inverse)
    real, *pairs = np.argsort(values.imag)[s // 2 :]
    basis = np.column_stack(
        [vectors[:, real].real, *(x for k in pairs for x in (vectors[:, k].real, -vectors[:, k].imag))]
    )
    error = np.linalg.solve(vandermonde.T, -np.eye(s)[0]) @ inverse
    arrays = nodes, inverse, values[[real, *pairs]], basis, np.linalg.inv(basis), error
    return Tableau(*(x.tolist() for x in arrays))


class _System(NamedTuple):
    """(λ/h - J)·w = r. If λ is complex, real and imaginary parts alternate, and its `width` is 2."""

    eigenvalue: complex
    width: int
    matrix: Matrix
    swaps: Matrix
    right: Slice


class Radau:
    exponent = STAGES + 1

    def __init__(self, row: Row, y: Slice, new: Slice, error: Slice, tolerances: Tolerances) -> None:
        self._row, self._y, self._new, self._error, self._tolerances = row, y, new, error, tolerances
        self._tableau, self._jacobian = tableau(), self._square(row.n)
        self._z, self._last_z = ([row.allocate(row.size) for _ in range(STAGES)] for _ in range(2))
        #: At the step's start, and at each stage.
        self._states, self._rates = (row.allocate((STAGES + 1) * row.size) for _ in range(2))
        self._last_h, self._systems = Local(F64), list[_System]()
        for value in self._tableau.eigenvalues:
            width = 2 if self._systems else 1
            swaps = row.allocate(width * row.n).by_columns(width * row.n, 1)
            self._systems.append(
                _System(value, width, self._square(width * row.n), swaps, row.allocate(width * row.size))
            )

    def _square(self, n: int) -> Matrix:
        return self._row.allocate(n * n).by_columns(n, n).T

    def forget(self) -> None:
        self._last_h.set(0)

    def restart(self) -> None:
        """The last step is only a guess, so it may stay."""

    def response(self, i: Node, h: Node) -> Node:
        """A fast mode forgets. The Jacobian is the last step's."""
        return 1 / (1 / abs(h) + abs(self._jacobian[i, i]))

    def attempt(self, h: Node, time: Callable[[Node], Node]) -> Node:
        row, solved = self._row, Local(BOOL, True)
        self._factorise(h, time(ZERO))
        self._guess(h)
        for order in range(row.order + 1):
            with when(solved):
                solved.set(self._iterate(order, h, time))
        with when(solved):  # an embedded formula, filtered so that stiff modes count for no more than their size
            with serial(0, row.size) as k:
                self._error[k] = self._rates[k] + dot(self._tableau.error, (z[k] for z in self._z)) * (1 / h)
            real = self._systems[0]
            lane_lu.solve(real.matrix, real.swaps, self._error.by_columns(row.n, row.size // row.n), False)
        return solved.node()

    def accept(self, h: Node) -> None:
        self._last_h.set(h)
        with serial(0, self._row.size) as k:
            for last, z in zip(self._last_z, self._z):
                last[k] = z[k]

    def _factorise(self, h: Node, now: Node) -> None:
        n = self._row.n
        self._row.linearise(self._jacobian, self._y, now)
        for value, width, matrix, swaps, _ in self._systems:
            shift = [[value.real, -value.imag], [value.imag, value.real]]
            with serial(0, n) as i, serial(0, n) as j:
                slope = self._jacobian[i, j]
                for p, q in np.ndindex(width, width):
                    diagonal = select(i.eq(j), shift[p][q] / h, 0.0)
                    matrix[width * i + p, width * j + q] = diagonal - select(finite(slope) & (p == q), slope, 0.0)
            lane_lu.factorise(matrix, swaps, sparse=True)

    def _guess(self, h: Node) -> None:
        nodes, stretch = [0.0, *self._tableau.nodes], h / self._last_h
        usable = (stretch > 0) & (stretch <= REACH)

        def lagrange(x: Node, own: float) -> Node:
            return math.prod(((x - c) * (1 / (own - c)) for c in nodes if c != own), start=ZERO + 1)

        weights = [[lagrange(1 + c * stretch, own) for own in nodes[1:]] for c in nodes[1:]]
        with serial(0, self._row.size) as k:
            last, self._states[k] = [z[k] for z in self._last_z], self._y[k]
            self._set(k, [select(usable, dot(own, last) - last[-1], 0.0) for own in weights])

    def _set(self, k: Node, increments: Sequence[Node]) -> None:
        y = self._y[k]
        for stage, (z, value) in enumerate(zip(self._z, increments), 1):
            z[k], self._states[stage * self._row.size + k] = value, y + value
        self._new[k] = y + increments[-1]

    def _iterate(self, order: int, h: Node, time: Callable[[Node], Node]) -> Node:
        """Returns whether it has converged."""
        row, own = self._row, range(order, order + 1)
        going, converged, count, last = Local(BOOL, True), Local(BOOL, False), Local(INT), Local(F64, math.nan)
        with as_long_as(going):
            with serial(select(count > 0, 1, 0), STAGES + 1) as stage:
                part = sum((select(stage.eq(k), c, 0.0) for k, c in enumerate(self._tableau.nodes, 1)), ZERO)
                row.evaluate(own, self._rates.after(stage * row.size), self._states.after(stage * row.size), time(part))
            self._correct(row.of_order(order), h)
            change = self._tolerances.ratio(own, self._error, self._y, self._new, share=LEFT)
            rate = change / last
            converged.set((change <= select(count > 0, 1.0, LEFT)) | (rate * change <= 1 - rate))
            count.set(count + 1)
            going.set(~converged & finite(change) & (count < ITERATIONS) & ((count < 3) | (rate < 0.8)))
            last.set(change)
        return converged.node()

    def _correct(self, entries: range, h: Node) -> None:
        """One Newton step. `error` gets the greatest change of each entry."""
        row, table = self._row, self._tableau
        places = [(system.right, system.width, p) for system in self._systems for p in range(system.width)]
        with each(entries) as k:
            z = [x[k] for x in self._z]
            defects = [self._rates[s * row.size + k] - dot(own, z) * (1 / h) for s, own in enumerate(table.inverse, 1)]
            for (right, width, p), own in zip(places, table.coordinates):
                right[width * k + p] = dot(own, defects)
        for _, width, matrix, swaps, right in self._systems:
            columns = right.after(width * entries.start).by_columns(width * row.n, len(entries) // row.n)
            lane_lu.solve(matrix, swaps, columns, False)
        with each(entries) as k:
            solved = [right[width * k + p] for right, width, p in places]
            changes = [dot(own, solved) for own in table.vectors]
            self._error[k] = reduce(maximum, map(abs, changes))
            self._set(k, [z[k] + change for z, change in zip(self._z, changes)])
