"""Sparse rows of a few unknowns. Each row's products are written out in the code, and it stores its own part of JᵀJ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from caspar.ir.program.language import Buffer, Local, add_each, lanes, parallel, serial, size_apart
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import F64, ZERO, Node, const, total
from caspar.ir.stages import Loop, Rule, Source, Stage, row_count, row_number
from caspar.linalg.sparse.coordinates import EntryGroup
from caspar.solvers.least_squares.systems.pattern import NormalPattern
from caspar.solvers.least_squares.systems.stored_rows import Partials, Scaling


class _Part(NamedTuple):
    """What one row of a term adds: to Jᵀr and to the diagonal at each of its columns, and to JᵀJ at pairs of them."""

    loops: tuple[Loop, ...]
    columns: list[Node]
    gradient: list[Node]
    diagonal: list[Node]
    products: dict[tuple[int, int], Node]


def _part(rule: Rule, starts: Mapping[Source, Node], partials: Partials) -> _Part:
    rows = partials(rule.values)
    place = {read: k for k, read in enumerate(dict.fromkeys(read for row in rows for read in row))}
    columns = [starts[read.value] + read.args[0] for read in place]
    part = _Part(rule.loops, columns, [ZERO] * len(place), [ZERO] * len(place), {})
    for residual, row in zip(rule.values, rows):
        entries = sorted((place[read], partial) for read, partial in row.items())
        for a, x in entries:
            part.gradient[a] += x * residual
            part.diagonal[a] += x * x
        for (a, x), (b, y) in combinations(entries, 2):
            part.products[a, b] = part.products.get((a, b), ZERO) + x * y
    return part


class WrittenRows:
    """`starts` has the first column of each source, of `columns` in all. The methods take the values of `stage`."""

    def __init__(self, rules: Sequence[Rule], starts: Mapping[Source, Node], columns: int, partials: Partials) -> None:
        parts = [part for rule in rules if (part := _part(rule, starts, partials)).columns]
        self.indices = [column for part in parts for column in part.columns]
        self._singles = size_apart(total(row_count(part.loops) * len(part.columns) for part in parts))
        self.stage, self.pattern = self._lay_out(parts, columns)

    def _lay_out(self, parts: list[_Part], columns: int) -> tuple[Stage, NormalPattern]:
        """One stage holds all parts of the gradient, then those of the diagonal, then the products."""
        rules, gradient, products, single, pair = [], [], [], const(0), 2 * self._singles
        for part in parts:
            count = row_count(part.loops)
            row = row_number(part.loops)
            runs = (single, part.gradient), (single + self._singles, part.diagonal), (pair, [*part.products.values()])
            indices = tuple(start + count * k + row for start, values in runs for k in range(len(values)))
            rules.append(Rule(part.loops, indices, tuple(x for _, values in runs for x in values), part.loops))
            own, (a, b) = np.arange(width := len(part.columns)), np.array([*part.products], int).reshape(-1, 2).T
            alike = 4 * len(a) >= width * (width - 1)  # then they all take the number of the row's first entry
            where = walk.expand([*part.columns, *indices[: 1 if alike else width]])
            gradient.append(EntryGroup(part.loops, where, own, width + own * (not alike), own, single, own < 0))
            products.append(EntryGroup(part.loops, where[:width], a, b, np.arange(len(a)), pair, a != b))
            single, pair = single + count * len(part.columns), pair + count * len(part.products)
        return Stage(pair, rules, tiled=True), NormalPattern(columns, gradient, products)

    def linearize(self, values: Buffer, gradient: Buffer, diagonal: Buffer) -> None:
        with parallel(gradient.size, self._singles) as j:
            sums, parts = (Local(F64), Local(F64)), self.pattern.parts
            with serial(parts.first[j], parts.first[j + 1]) as k:
                add_each(sums, [values[parts.place[k]], values[self._singles + parts.place[k]]])
            gradient[j], diagonal[j] = sums

    def multiply(self, values: Buffer, scaled: Scaling, out: Buffer) -> None:
        """Store the products, for J with its columns `scaled`. The factorisation adds up those of one entry."""
        with lanes(self.pattern.count) as e:
            a, b, place = self.pattern.products[e]
            out[e] = scaled(a, scaled(b, values[place]))
