"""K = L D Lᵀ in a fixed order: equilibration, static pivots, and iterative refinement to make up for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from caspar.graph.node import BOOL, F64, INT, Node, const, select, sqrt
from caspar.linear.sparse import plan
from caspar.linear.sparse.analysis import analyse
from caspar.linear.sparse.factor import factorise
from caspar.linear.sparse.substitute import substitute
from caspar.linear.sparse.tables import Tables
from caspar.linear.sparse.team import Jobs, in_registers
from caspar.model.symbols import Named
from caspar.program.language import (
    Buffer,
    Local,
    Procedure,
    Var,
    across,
    lane_sum,
    lanes,
    loop,
    parallel,
    serial,
    teams,
    when,
)
from caspar.terms.setup import Binding, Setup, found_size

#: Refinement goes on this often at most, down to this relative residual, while each round leaves less than this share.
REFINEMENTS, ACCURACY, PROGRESS = 10, 1e-12, 0.9


class Pattern(NamedTuple):
    """The entries of a symmetric matrix, each in either triangle. Duplicates are summed."""

    size: int
    rows: np.ndarray
    columns: np.ndarray
    #: +1 or -1 for each row: the sign of a pivot that has to be replaced.
    signs: np.ndarray


class SparseLdl:
    """Fill `entries` in the pattern's order and call `factor`; then fill `rhs` and call `solve`, any number of times.

    `positive` and `negative` count the pivots. `residual` is the largest entry of the equilibrated residual, relative
    to that of the right-hand side. A definite matrix needs no refinement: if not `refined`, `residual` is not set.
    """

    def __init__(
        self,
        size: Node,
        count: Node,
        setup: Setup,
        pattern: Callable[[Binding], Pattern],
        needs: Iterable[Named],
        refined: bool = True,
    ) -> None:
        self.entries = Buffer("entries", F64, count)
        self.rhs, self.solution = Buffer("rhs", F64, size), Buffer("solution", F64, size)
        # A state of their own, and sizes of their own, keep the procedures' text the same in every program.
        self._state = Buffer("state", F64, 0)
        self.positive, self.negative, self.residual = (Var(type, self._state) for type in (INT, INT, F64))
        self.factor, self.solve = Procedure(self._factor), Procedure(self._solve if refined else self._substitute)
        self._size, self._count = found_size(), found_size()
        self._tables, self._factor_jobs, self._solve_jobs = Tables(), Jobs(), Jobs()
        self._scale = Buffer("scale", F64, self._size)
        self._machine = plan.THREADS if in_registers() else plan.WARPS
        setup.step(lambda bound: self._analyse(bound, pattern(bound)), needs, structural=True)

    def _analyse(self, bound: Binding, pattern: Pattern) -> None:
        rows, columns = (np.asarray(x, np.int64) for x in (pattern.rows, pattern.columns))
        fronts = analyse(pattern.size, rows, columns, self._machine)
        bound.set_size(self._size, pattern.size)
        bound.set_size(self._count, len(rows))
        self._tables.load(bound, fronts, rows, columns, np.asarray(pattern.signs))
        for jobs, chosen in zip((self._factor_jobs, self._solve_jobs), plan.plans(fronts, self._machine)):
            jobs.load(bound, chosen)

    def _row_sums(self, term: Callable[[Node], Node], then: Callable[[Node, Node], None]) -> None:
        """Add up a term over the entries of each row of the ordered matrix, and pass on the row and the sum."""
        spans = self._tables.spans
        if in_registers():
            with parallel(self._size, self._count) as i:
                total = Local(F64)
                with serial(spans.at(2 * i), spans.at(2 * i + 2)) as e:
                    total.set(total + term(e))
                then(i, total.node())
        else:
            with teams(self._size, self._count) as (i, lane):
                total = Local(F64)
                with across(lane, spans.at(2 * i), spans.at(2 * i + 2)) as e:
                    total.set(total + term(e))
                whole = lane_sum(total)
                with when(lane.eq(0)):
                    then(i, whole)

    def _factor(self) -> None:
        tables = self._tables

        def copy(e: Node) -> Node:
            tables.matrix[e] = entry = self.entries[tables.sources.at(e)]
            return abs(entry)

        def equilibrate(i: Node, total: Node) -> None:
            self._scale[i] = 1 / sqrt(select(total > 0, total, 1.0))

        self._row_sums(copy, equilibrate)
        factorise(tables, self._factor_jobs, self._scale)
        self.positive.set(0)
        self.negative.set(0)
        with lanes(tables.slots) as i:
            inverse = tables.inverses[i]
            self.positive.add(select(inverse > 0, 1.0, 0.0))
            self.negative.add(select(inverse < 0, 1.0, 0.0))

    def _substitute(self) -> None:
        order, scale, r = self._tables.order, self._scale, Buffer("r", F64, self._size)

        def store(i: Node, x: Node) -> None:
            self.solution[order.at(i)] = scale[i] * x

        with parallel(self._size) as i:
            r[i] = scale[i] * self.rhs[order.at(i)]
        substitute(self._tables, self._solve_jobs, r, store)

    def _solve(self) -> None:
        tables, scale = self._tables, self._scale
        x, r = Buffer("x", F64, self._size), Buffer("r", F64, self._size)
        start, left, rounds, going = Var(), Var(), Var(INT), Var(BOOL)

        def correct(i: Node, step: Node) -> None:
            x[i] += scale[i] * step

        def measure(i: Node, product: Node) -> None:
            r[i] = rest = scale[i] * (self.rhs[tables.order.at(i)] - product)
            left.raise_to(abs(rest))

        left.set(0)
        with parallel(self._size) as i:
            x[i] = 0.0
            measure(i, const(0.0))
        start.set(left)
        rounds.set(0)
        going.set(True)
        with loop(going.node):
            substitute(tables, self._solve_jobs, r, correct)
            left.set(0)
            self._row_sums(lambda e: tables.matrix[e] * x[tables.columns.at(e)], measure)
            relative = select(left.eq(0), 0.0, left / start)
            better = rounds.eq(0) | (relative < PROGRESS * self.residual)
            self.residual.set(select(better, relative, self.residual))
            going.set(better & (relative > ACCURACY) & (rounds < REFINEMENTS))
            rounds.set(rounds + 1)
            with when(better), parallel(self._size) as i:
                self.solution[tables.order.at(i)] = x[i]
