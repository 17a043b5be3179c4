"""Exact steps for sparse rows, in float64, by the sparse LDLᵀ of JᵀJ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from caspar.compiler.codegen.kernels import Loader
from caspar.compiler.structure.squares import LeastSquares
from caspar.errors import ModelError
from caspar.execution.setup import Setup, named_in
from caspar.ir.program.language import Buffer, lanes, when
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F64, Node, const, select
from caspar.ir.stages import Rule, Source, Stage, sources
from caspar.linalg.sparse.placement import sparse_ldl
from caspar.solvers.least_squares.systems.condensed import condensed_residuals, linearised
from caspar.solvers.least_squares.systems.direct import Direct
from caspar.solvers.least_squares.systems.joins import Joins, is_wide, joins_of
from caspar.solvers.least_squares.systems.long_sums import LongSums
from caspar.solvers.least_squares.systems.normal_equations import StepEntry
from caspar.solvers.least_squares.systems.stored_rows import Levels, StoredRows
from caspar.solvers.least_squares.systems.written_rows import WrittenRows


class Ldlt(Direct):
    """The matrix lists the products of the written rows, then the diagonal, then the entries of the stored rows."""

    name, least_damping = "ldlt", 1e-14
    # A chain bends so easily that any more damping would hold back the very steps that it needs.
    first_damping = 1e-10

    def __init__(self, problem: LeastSquares, setup: Setup) -> None:
        condensed = condensed_residuals(problem) if problem.staged else None
        super().__init__(problem, setup)
        rules = (linearised(condensed, self.point) if condensed else self.residuals).rules
        if problem.moves_by_stages or not (joins := Joins([], []) if condensed else joins_of(rules)):
            raise ModelError(
                'linear_solver="ldlt" needs residuals that each depend on a few unknowns, with no running sum, '
                'recurrence or large solve between them. Use "pcg" or "qr"'
            )
        self._sums = LongSums(self.point, joins.sums) if joins.sums else None
        self._size, columns = (self._sums.size, self._sums.columns) if self._sums else (self.n, self.columns)
        self.unit = Buffer("unit", F64, self._size)
        for rule in (*rules, *(rule for stage in joins.chained for rule in stage.rules)):
            setup.check_indices(walk.expand(rule.roots), rule.loops)
        starts: dict[Source, Node] = {self.point.offset: const(0)} | (self._sums.starts if self._sums else {})
        stored, written = list[Rule](), list[Rule]()
        for rule in rules:
            is_chained = any(x in joins.chained for x in sources(rule.values))
            (stored if is_chained or (not condensed and is_wide(rule, starts)) else written).append(rule)
        self._written, self._stored = WrittenRows(written, starts, columns, self._partials), None
        indices, count = self._written.indices, self._written.pattern.count + self._size
        if stored:
            self._stored_residuals = Stage(self.m, stored)
            levels = Levels([*joins.chained, self._stored_residuals], starts, self._size, self._partials)
            self._stored = StoredRows(levels, self._size)
            indices, count = [*indices, *levels.indices], count + self._stored.count
        own = self._written.pattern.load
        pattern = partial(self._stored.beside, own) if self._stored else own
        self.ldl = sparse_ldl(self._size, count, setup, pattern, named_in(indices), definite=True)
        self.step = self.ldl.solution

    def _partials(self, values: Sequence[Node]) -> list[dict[Node, Node]]:
        return [
            {read: self._in_range(read.args[0], x) if read.value is self.point.offset else x for read, x in row.items()}
            for row in self.derivatives.partials(values)
        ]

    def linearize(self) -> None:
        stored = [self._stored.levels.stage, self._stored_residuals] if self._stored else []
        totals, self._values, *others = self.evaluate([self.totals, self._written.stage, *stored])
        gradient, self._diagonal = Buffer("gradient", F64, self._size), Buffer("diagonal", F64, self._size)
        self._written.linearize(self._values, gradient, self._diagonal)
        if self._stored:
            self._stored.linearize(others[0], others[1], gradient, self._diagonal)
        diagonal: Loader = self._diagonal.__getitem__
        if self._sums:
            diagonal = self._sums.linearize(self.evaluate, self._scales, self.unit, gradient, self._diagonal)
        self.measure(totals, lambda j: (gradient[j], diagonal(j)), self._keep)

    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], StepEntry]:
        ldl, units = self.ldl, Buffer("units", F64, self.n)
        ldl.interrupted = interrupted
        with when(~self.closing_in | self.tight | self._afresh):  # or else the last factor will do, in its own units
            self._factorise(units)
        with lanes(self.n) as j:
            self.unit[j] = unit = select(self.unit[j].eq(0), 0.0, units[j])
            ldl.rhs[j] = -self.g[j] * unit
        if self._sums:
            self._sums.solve(ldl)
        else:
            ldl.solve()
        return self._entry

    def is_singular(self) -> Node:
        return self._is_damping(self.ldl.inverse_of_least_pivot())

    def _factorise(self, units: Buffer) -> None:
        ldl, count = self.ldl, self._written.pattern.count
        self._written.multiply(self._values, self._scaled, ldl.entries)
        with lanes(self.n) as j:
            scaled, units[j] = self._scaled(j, self._scaled(j, self._diagonal[j])), self.unit[j]
            ldl.entries[count + j] = select(self.unit[j].eq(0), 1.0, scaled + self.damping)
        if self._sums:
            with lanes(self._size - self.n) as k:
                ldl.entries[count + self.n + k] = 1 + self.least_damping
        if self._stored:
            self._stored.multiply(self._scaled, ldl.entries, count + self._size)
        ldl.factor()
        if self._sums:
            self._sums.factorise(ldl, units, self._diagonal)
