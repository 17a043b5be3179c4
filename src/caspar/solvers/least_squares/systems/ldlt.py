"""Exact steps for sparse rows, in float64: each row stores its own part of JᵀJ, and the sparse LDLᵀ adds them up."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

from caspar.compiler.structure.squares import LeastSquares
from caspar.errors import ModelError
from caspar.execution.setup import Setup, named_in
from caspar.ir.program.language import Buffer, Local, lanes, parallel, serial, size_apart, when
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import flatten
from caspar.ir.scalar.node import F64, ZERO, Node, const, select, total
from caspar.ir.stages import Loop, Rule, Stage, row_count
from caspar.linalg.sparse.placement import sparse_ldl
from caspar.linalg.sparse.tables import Table
from caspar.solvers.least_squares.systems.direct import Direct
from caspar.solvers.least_squares.systems.normal_equations import StepEntry
from caspar.solvers.least_squares.systems.pattern import NormalPattern, RowPattern


class _Part(NamedTuple):
    """What one row of a term adds: to Jᵀr and to the diagonal at each of its columns, and to JᵀJ at pairs of them."""

    loops: tuple[Loop, ...]
    columns: list[Node]
    gradient: list[Node]
    diagonal: list[Node]
    products: dict[tuple[int, int], Node]


class Ldlt(Direct):
    name, least_damping = "ldlt", 1e-14
    # A chain bends so easily that any more damping would hold back the very steps that it needs.
    first_damping = 1e-10

    def __init__(self, problem: LeastSquares, setup: Setup) -> None:
        if problem.staged:
            raise ModelError(
                'linear_solver="ldlt" needs residuals that each read a few unknowns, with no long sum or matrix '
                'product between them. Use "pcg" or "qr"'
            )
        super().__init__(problem, setup)
        self._parts = [self._part(rule) for rule in self.residuals.rules]
        # One stage holds all parts of the gradient, then those of the diagonal, then the products.
        self._singles = size_apart(total(row_count(part.loops) * len(part.columns) for part in self._parts))
        self._pairs = size_apart(total(row_count(part.loops) * len(part.products) for part in self._parts))
        self._spans, self._sources, self._rows, self._columns = map(Table, ("spans", "sources", "rows", "columns"))
        needs = named_in(column for part in self._parts for column in part.columns)
        for rule in self.residuals.rules:
            setup.check_indices(walk.expand(rule.roots), rule.loops)
        terms = [RowPattern(part.loops, walk.expand(part.columns), [*part.products]) for part in self._parts]
        tables = [table.buffer for table in (self._sources, self._spans, self._rows, self._columns)]
        pattern = NormalPattern(self.columns, terms, tables)
        self.ldl = sparse_ldl(self.n, self._pairs + self.n, setup, pattern.load, needs, definite=True)
        self.step = self.ldl.solution

    def _part(self, rule: Rule) -> _Part:
        rows = self.derivatives.partials(rule.values)
        place = {read: k for k, read in enumerate(dict.fromkeys(read for row in rows for read in row))}
        part = _Part(rule.loops, [read.args[0] for read in place], [ZERO] * len(place), [ZERO] * len(place), {})
        for residual, row in zip(rule.values, rows):
            partials = sorted((place[read], self._in_range(read.args[0], partial)) for read, partial in row.items())
            for a, x in partials:
                part.gradient[a] += x * residual
                part.diagonal[a] += x * x
            for (a, x), (b, y) in combinations(partials, 2):
                part.products[a, b] = part.products.get((a, b), ZERO) + x * y
        return part

    def _stage(self) -> Stage:
        rules, single, pair = [], const(0), 2 * self._singles
        for part in self._parts:
            count = row_count(part.loops)
            row = flatten([loop.index for loop in part.loops], [loop.count for loop in part.loops])
            runs = (single, part.gradient), (single + self._singles, part.diagonal), (pair, [*part.products.values()])
            indices = tuple(start + count * k + row for start, values in runs for k in range(len(values)))
            rules.append(Rule(part.loops, indices, tuple(x for _, values in runs for x in values), part.loops))
            single, pair = single + count * len(part.columns), pair + count * len(part.products)
        return Stage(pair, [rule for rule in rules if rule.values], tiled=True)

    def linearize(self) -> None:
        totals, self._values = self.evaluate([self.totals, self._stage()])
        gradient, self._diagonal = Buffer("gradient", F64, self.n), Buffer("diagonal", F64, self.n)
        with parallel(self.n, self._singles) as j:
            sums = Local(F64), Local(F64)
            with serial(*self._spans.span(j)) as k:
                for x, start in zip(sums, (const(0), self._singles)):
                    x.set(x + self._values[start + self._sources.at(k)])
            gradient[j], self._diagonal[j] = sums
        self.measure(totals, lambda j: (gradient[j], self._diagonal[j]), self._keep)

    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], StepEntry]:
        ldl, units = self.ldl, Buffer("units", F64, self.n)
        with when(~self.closing_in | self.tight | self._afresh):  # or else the last factor will do, in its own units
            with lanes(self._pairs) as e:
                a, b, product = self._rows.at(e), self._columns.at(e), self._values[2 * self._singles + e]
                mirrored = select(a.eq(b), 2.0, 1.0)  # a row may read one unknown twice
                ldl.entries[e] = self._scaled(a, self._scaled(b, product)) * mirrored
            with lanes(self.n) as j:
                scaled, units[j] = self._scaled(j, self._scaled(j, self._diagonal[j])), self.unit[j]
                ldl.entries[self._pairs + j] = select(self.unit[j].eq(0), 1.0, scaled + self.damping)
            ldl.factor()
        with lanes(self.n) as j:
            self.unit[j] = unit = select(self.unit[j].eq(0), 0.0, units[j])
            ldl.rhs[j] = -self.g[j] * unit
        ldl.solve()
        return self._entry
