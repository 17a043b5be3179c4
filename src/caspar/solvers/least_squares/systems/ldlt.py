"""Exact steps for sparse rows, in float64: each row stores its own part of JᵀJ, and the sparse LDLᵀ adds them up."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from caspar.compiler.codegen.kernels import Loader
from caspar.compiler.structure.squares import LeastSquares
from caspar.errors import ModelError
from caspar.execution.setup import Setup, named_in
from caspar.ir.program.language import Buffer, Local, lanes, parallel, serial, size_apart, when
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import flatten
from caspar.ir.scalar.node import F64, ZERO, Node, const, select, total
from caspar.ir.stages import Loop, Rule, Stage, row_count
from caspar.linalg.sparse.coordinates import EntryGroup
from caspar.linalg.sparse.placement import sparse_ldl
from caspar.solvers.least_squares.systems.condensed import (
    MOST_SUMS,
    condensed_residuals,
    few_sums,
    formulas_under,
    linearised,
)
from caspar.solvers.least_squares.systems.direct import Direct
from caspar.solvers.least_squares.systems.long_sums import LongSums
from caspar.solvers.least_squares.systems.normal_equations import StepEntry
from caspar.solvers.least_squares.systems.pattern import NormalPattern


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
        condensed = condensed_residuals(problem) if problem.staged else None
        if problem.staged and not condensed and few_sums(problem) is None:
            raise ModelError(
                f'linear_solver="ldlt" needs residuals that each read a few unknowns, with at most {MOST_SUMS} long '
                'sums or entries of matrix products between them. Use "pcg" or "qr"'
            )
        super().__init__(problem, setup)
        rules = (linearised(condensed, self.point) if condensed else self.residuals).rules
        sums = [] if condensed else [*filter(self.derivatives.is_active, formulas_under(self.residuals.roots))]
        self._sums = LongSums(self.point, sums) if sums else None
        self._size = self._sums.size if self._sums else self.n
        self.unit = Buffer("unit", F64, self._size)
        parts = [part for part in map(self._part, rules) if part.columns]
        for rule in rules:
            setup.check_indices(walk.expand(rule.roots), rule.loops)
        self._singles = size_apart(total(row_count(part.loops) * len(part.columns) for part in parts))
        self._stage, self._pattern = self._lay_out(parts)
        needs = named_in(column for part in parts for column in part.columns)
        self.ldl = sparse_ldl(self._size, self._pattern.count + self._size, setup, self._pattern.load, needs, True)
        self.step = self.ldl.solution

    def _part(self, rule: Rule) -> _Part:
        rows = self.derivatives.partials(rule.values)
        place = {read: k for k, read in enumerate(dict.fromkeys(read for row in rows for read in row))}
        part = _Part(rule.loops, [*map(self._column, place)], [ZERO] * len(place), [ZERO] * len(place), {})
        for residual, row in zip(rule.values, rows):
            partials = sorted((place[read], self._entry_of(read, partial)) for read, partial in row.items())
            for a, x in partials:
                part.gradient[a] += x * residual
                part.diagonal[a] += x * x
            for (a, x), (b, y) in combinations(partials, 2):
                part.products[a, b] = part.products.get((a, b), ZERO) + x * y
        return part

    def _column(self, read: Node) -> Node:
        return read.args[0] + (self._sums.starts.get(read.value, 0) if self._sums else 0)

    def _entry_of(self, read: Node, partial: Node) -> Node:
        return self._in_range(read.args[0], partial) if read.value is self.point.offset else partial

    def _lay_out(self, parts: list[_Part]) -> tuple[Stage, NormalPattern]:
        """One stage holds all parts of the gradient, then those of the diagonal, then the products."""
        rules, gradient, products, single, pair = [], [], [], const(0), 2 * self._singles
        for part in parts:
            count = row_count(part.loops)
            row = flatten([loop.index for loop in part.loops], [loop.count for loop in part.loops])
            runs = (single, part.gradient), (single + self._singles, part.diagonal), (pair, [*part.products.values()])
            indices = tuple(start + count * k + row for start, values in runs for k in range(len(values)))
            rules.append(Rule(part.loops, indices, tuple(x for _, values in runs for x in values), part.loops))
            own, (a, b) = np.arange(width := len(part.columns)), np.array([*part.products], int).reshape(-1, 2).T
            alike = 4 * len(a) >= width * (width - 1)  # then they all take the number of the row's first entry
            where = walk.expand([*part.columns, *indices[: 1 if alike else width]])
            gradient.append(EntryGroup(part.loops, where, own, width + own * (not alike), own, single, own < 0))
            products.append(EntryGroup(part.loops, where[:width], a, b, np.arange(len(a)), pair, a != b))
            single, pair = single + count * len(part.columns), pair + count * len(part.products)
        columns = self.columns + (self._sums.count if self._sums else 0)
        return Stage(pair, rules, tiled=True), NormalPattern(columns, gradient, products)

    def linearize(self) -> None:
        totals, self._values = self.evaluate([self.totals, self._stage])
        gradient, self._diagonal = Buffer("gradient", F64, self._size), Buffer("diagonal", F64, self._size)
        with parallel(self._size, self._singles) as j:
            sums, parts = (Local(F64), Local(F64)), self._pattern.parts
            with serial(parts.first[j], parts.first[j + 1]) as k:
                for x, start in zip(sums, (const(0), self._singles)):
                    x.set(x + self._values[start + parts.place[k]])
            gradient[j], self._diagonal[j] = sums
        diagonal: Loader = self._diagonal.__getitem__
        if self._sums:
            diagonal = self._sums.linearize(self.evaluate, self._scales, self.unit, gradient, self._diagonal)
        self.measure(totals, lambda j: (gradient[j], diagonal(j)), self._keep)

    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], StepEntry]:
        ldl, count, units = self.ldl, self._pattern.count, Buffer("units", F64, self.n)
        ldl.interrupted = interrupted
        with when(~self.closing_in | self.tight | self._afresh):  # or else the last factor will do, in its own units
            with lanes(count) as e:
                a, b, place = self._pattern.products[e]
                ldl.entries[e] = self._scaled(a, self._scaled(b, self._values[place]))
            with lanes(self.n) as j:
                scaled, units[j] = self._scaled(j, self._scaled(j, self._diagonal[j])), self.unit[j]
                ldl.entries[count + j] = select(self.unit[j].eq(0), 1.0, scaled + self.damping)
            if self._sums:
                with lanes(self._size - self.n) as k:
                    ldl.entries[count + self.n + k] = 1 + self.least_damping
            ldl.factor()
            if self._sums:
                self._sums.factorise(ldl, units, self._diagonal)
        with lanes(self.n) as j:
            self.unit[j] = unit = select(self.unit[j].eq(0), 0.0, units[j])
            ldl.rhs[j] = -self.g[j] * unit
        if self._sums:
            self._sums.solve(ldl)
        else:
            ldl.solve()
        return self._entry
