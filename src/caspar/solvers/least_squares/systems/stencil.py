"""Conjugate gradients on a grid. Rows read unknowns at affine places, so no table is needed.

Each block of unknowns works out which rows read it, by inverting those places, and adds up its own part of JᵀJ·v in one
pass. Only the entries of J that are not constants are stored.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from caspar.compiler.codegen.rows import one_to_one
from caspar.compiler.structure.squares import LeastSquares
from caspar.ir.private import trip_number
from caspar.ir.program.language import Buffer, Local, Var, add_each, parallel, when
from caspar.ir.scalar import walk
from caspar.ir.scalar.integers import linear
from caspar.ir.scalar.node import F64, ZERO, Node, select, total
from caspar.ir.stages import Loop, Rule, Stage, reads, runtime_size
from caspar.linalg.small_matrices import lower_pairs
from caspar.solvers.least_squares.systems.matrix_free import MatrixFree

#: The most unknowns in a block, and the most reads of unknowns in all terms.
LARGEST_BLOCK, MOST_READS = 6, 200


def is_stencil(problem: LeastSquares) -> bool:
    if problem.staged or any(x.manifold for x in problem.variables):
        return False
    found = [
        (x.args[0], term.loops) for term in problem.terms for x in reads(term.residuals) if x.value in problem.unknown
    ]
    return 0 < len(found) <= MOST_READS and all(
        set(linear(index)[0]) == {loop.index for loop in loops}
        and all(loop.index.value for loop in loops)
        and (not loops or one_to_one([index], loops))
        for index, loops in found
    )


class _Term(NamedTuple):
    rule: Rule
    #: For each residual, by column: its entry of J if that is a constant, and else the start of its stored values.
    partials: list[dict[Node, Node | int]]


class Stencil(MatrixFree):
    def _find_blocks(self) -> int:
        self._terms, self._stored = self._differentiate()
        columns = (column for term in self._terms for row in term.partials for column in row)
        width = math.gcd(self.columns, *(c for column in columns for c in linear(column)[0].values()))
        return width if width <= LARGEST_BLOCK else 1

    def _differentiate(self) -> tuple[list[_Term], Stage]:
        terms, rules, start = [], [], 0
        for rule in self.residuals.rules:
            places: dict[Node, int] = {}
            count, rows = math.prod(loop.index.value for loop in rule.loops), self.derivatives.partials(rule.values)
            for partial in (partial for row in rows for partial in row.values() if partial.op != "const"):
                places.setdefault(partial, start + count * len(places))
            terms.append(_Term(rule, [{x.args[0]: places.get(s, s) for x, s in row.items()} for row in rows]))
            rules.append(
                Rule(
                    rule.loops, tuple(at + trip_number(rule.loops) for at in places.values()), tuple(places), rule.loops
                )
            )
            start += count * len(places)
        return terms, Stage(runtime_size(start), [rule for rule in rules if rule.values], tiled=True)

    def _rows_of(self, block: Node) -> Iterator[tuple[Node, dict[Node, Node], list[Node]]]:
        """Each residual that reads a block: its place, its partials by column, and those by the block's entries."""
        for rule, rows in self._terms:
            for own in dict.fromkeys(column // self.part.dof for row in rows for column in row):
                at, inside = _inverse(own, block, rule.loops)
                with when(inside):
                    for index, row in zip(rule.indices, rows):
                        if any(column // self.part.dof is own for column in row):
                            place, number, *columns = walk.substitute([index, trip_number(rule.loops), *row], at)
                            partials = [x if isinstance(x, Node) else self._jacobian[x + number] for x in row.values()]
                            by_column = dict(zip(row, partials))
                            local = [by_column.get(own * self.part.dof + k, ZERO) for k in range(self.part.dof)]
                            yield place, dict(zip(columns, partials)), local

    def linearize(self) -> None:
        part, width, pairs = self.part, self.part.dof, lower_pairs(self.part.dof)
        totals, r, self._jacobian = self.point.evaluate([self.totals, self.residuals, self._stored])
        gradient = Buffer("gradient", F64, self.n)
        with parallel(part.count, 8 * self.n) as i:
            sums = [Local(F64) for _ in range(width + len(pairs))]
            for place, _, local in self._rows_of(i):
                add_each(sums, [*(x * r[place] for x in local), *(local[a] * local[b] for a, b in pairs)])
            part.factor[i] = sums[width:]
            for k in range(width):
                gradient[i * width + k] = sums[k]
        self.measure_blocks(totals, gradient.__getitem__, part.factor.__getitem__)

    def _multiply(self) -> None:
        with parallel(self.part.count, 8 * self.n) as i:
            sums = [Local(F64) for _ in range(self.part.dof)]
            for _, partials, local in self._rows_of(i):
                jv = total(partial * self._at(self.part.z, column) for column, partial in partials.items())
                add_each(sums, [x * jv for x in local])
            self.cg.receive(self.part, i, [x.node() for x in sums])

    def _least_curvature(self) -> Node:
        """What the residuals that read one unknown alone give each."""
        if not any(len(row) == 1 for term in self._terms for row in term.partials):
            return ZERO
        part, inverse = self.part, Var()
        inverse.set(1)
        with when(self.tight), parallel(part.count, 8 * self.n) as i:
            sums = [Local(F64) for _ in range(self.part.dof)]
            for _, partials, local in self._rows_of(i):
                if len(partials) == 1:
                    add_each(sums, [x * x for x in local])
            for shift, own in zip(part.shift[i], sums):
                inverse.raise_to(select(shift > 0, shift / (self.damping * own), 0.0))
        return 1 / inverse


def _inverse(place: Node, value: Node, loops: Sequence[Loop]) -> tuple[dict[Node, Node], Node]:
    """The row in which an affine place has a value, as the digits of a mixed-radix number; and whether there is one."""
    strides, first = linear(place)
    lowest = first + sum(stride * (index.value - 1) for index, stride in strides.items() if stride < 0)
    rest, row = value - lowest, {}
    inside = rest >= 0
    for index in sorted(strides, key=lambda index: -abs(strides[index])):
        digit = rest // abs(strides[index])
        rest, inside = rest - digit * abs(strides[index]), inside & (digit < index.value)
        row[index] = digit if strides[index] > 0 else index.value - 1 - digit
    return row, inside & rest.eq(0)
