"""Sparse rows that are wide, or that read stages such as a sparse product. J is stored, and tables drive the products.

The Jacobian of each stage is that of its own rules times those of the stages that they read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from caspar.compiler.autodiff.sparse_derivatives import Entries
from caspar.execution.binding import Binding
from caspar.execution.data import Data
from caspar.execution.setup import found_size
from caspar.ir.program.language import Buffer, Local, add_each, lanes, parallel, serial
from caspar.ir.scalar.node import F64, INT, Node, select
from caspar.ir.stages import Source, Stage
from caspar.linalg.sparse.coordinates import EntryGroup, coordinates
from caspar.linalg.sparse.products import Chain, Gram, pair_count
from caspar.linalg.sparse.setup import Pattern
from caspar.linalg.sparse.tables import Table

#: For each value of a rule, its partial derivative by each read.
Partials = Callable[[Sequence[Node]], Sequence[Mapping[Node, Node]]]
#: A number that belongs to column j, in other units.
Scaling = Callable[[Node, Node], Node]


class Level(NamedTuple):
    size: Node
    groups: list[EntryGroup]


class Levels:
    """The entries of each stage's own Jacobian, whose values `stage` holds. The last stage is that of the residuals.

    `starts` has the first column of each source that is none of them, and `columns` counts those.
    """

    def __init__(
        self, chained: Iterable[Stage], starts: Mapping[Source, Node], columns: Node, partials: Partials
    ) -> None:
        entries, self.levels, starts = Entries(), list[Level](), dict(starts)
        for stage in chained:
            first = len(entries.groups)
            for rule in stage.rules:
                found = [(k, read, x) for k, row in enumerate(partials(rule.values)) for read, x in row.items()]
                read_columns = [starts[read.value] + read.args[0] for _, read, _ in found]
                slopes = {(k, a): x for a, (k, _, x) in enumerate(found)}
                entries.add_slopes(rule.loops, rule.indices, read_columns, slopes)
            self.levels.append(Level(stage.size, entries.groups[first:]))
            starts[stage], columns = columns, columns + stage.size
        self.stage = entries.stage

    @property
    def indices(self) -> list[Node]:
        return [index for level in self.levels for group in level.groups for index in group.indices]

    def listed(self, data: Data) -> list[tuple[int, np.ndarray]]:
        """For each stage, its size and the coordinates of its entries."""
        return [(data.size(size), coordinates(groups, data)) for size, groups in self.levels]


class StoredRows:
    """Their part of Jᵀr and of JᵀJ, over `size` columns. `count` is that of its entries above the diagonal."""

    def __init__(self, levels: Levels, size: Node) -> None:
        self.levels, self._size = levels, size
        self.count, self._products = found_size(), found_size()
        #: For each stage, the number of its entries, and the tables of `Terms`.
        self._terms = [(found_size(), Table("first"), Table("terms", 2)) for _ in levels.levels]
        #: All Jacobians lie end to end, after the identity. J is the last.
        self._start, self._entries = sum((x[0] for x in self._terms[:-1]), size), self._terms[-1][0]
        self._jacobians = Buffer("jacobians", F64, self._start + self._entries)
        self._columns, self._by_column, self._targets = Table("columns"), Table("by_column", 3), Table("targets")
        self._first, self._starts, self._first_product = Table("first"), Table("starts"), Table("first_product")

    def beside(self, others: Callable[[Binding], Pattern], bound: Binding) -> Pattern:
        """The pattern of the other rows, and then these entries."""
        pattern = others(bound)
        rows, columns = map(np.append, (pattern.rows, pattern.columns), self._load(bound))
        return pattern._replace(rows=rows, columns=columns, blocks=None)

    def _load(self, bound: Binding) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row and the column of each entry."""
        chain = Chain(bound.data.size(self._size))
        for (count, first, terms), (size, entries) in zip(self._terms, self.levels.listed(bound.data)):
            found = chain.extend(size, *entries)
            bound.set_size(count, len(found.first) - 1)
            first.load(bound, found.first)
            terms.load(bound, found.places, found.earlier)
        starts, columns = chain.latest()
        bound.space.memory.expect(4 * pair_count(starts))
        gram = Gram(chain.size, starts, columns)
        bound.set_size(self.count, len(gram.pattern[0]))
        bound.set_size(self._products, len(gram.targets))
        self._by_column.load(bound, gram.entries, gram.rows, gram.ends)
        tables = self._columns, self._targets, self._first, self._starts, self._first_product
        for table, values in zip(tables, (columns, gram.targets, gram.first, gram.starts, gram.first_product)):
            table.load(bound, values)
        return gram.pattern

    def linearize(self, partials: Buffer, residuals: Buffer, gradient: Buffer, diagonal: Buffer) -> None:
        """Find J from the values of the levels' stage, and add to the gradient and the diagonal."""
        jacobians, start = self._jacobians, self._size
        with lanes(self._size) as j:
            jacobians[j] = 1.0
        for count, first, terms in self._terms:
            with parallel(count) as e:
                entry = Local(F64)
                with serial(*first.span(e)) as k:
                    place, earlier = terms[k]
                    a, b = partials[place], jacobians[earlier]
                    entry.set(entry + select(a.eq(0) | b.eq(0), 0.0, a * b))  # a branch not taken may have NaN
                jacobians[start + e] = entry
            start += count
        with parallel(self._size, self._entries) as j:
            sums = Local(F64, gradient[j]), Local(F64, diagonal[j])
            with serial(*self._first.span(j)) as k:
                e, row, _ = self._by_column[k]
                add_each(sums, [(x := jacobians[self._start + e]) * residuals[row], x * x])
            gradient[j], diagonal[j] = sums

    def multiply(self, scaled: Scaling, out: Buffer, start: Node) -> None:
        """Store the entries from `start` on, for J with its columns `scaled`."""
        values = Buffer("scaled", F64, self._entries)
        with lanes(self._entries) as e:
            values[e] = scaled(self._columns.at(e), self._jacobians[self._start + e])
        with parallel(self._size, self._products) as a:
            with serial(*self._starts.span(a)) as k:
                out[start + k] = 0.0
            product = Local(INT, self._first_product.at(a))
            with serial(*self._first.span(a)) as k:
                e, _, end = self._by_column[k]
                x = Local(F64, values[e])
                with serial(e + 1, end) as f:
                    at = start + self._targets.at(product + f - e - 1)
                    out[at] = out[at] + x * values[f]
                product.set(product + end - e - 1)
