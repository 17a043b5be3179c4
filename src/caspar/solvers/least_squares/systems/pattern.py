"""Where the entries of a sparse JᵀJ lie. Set-up finds that from the data."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caspar.execution.binding import Binding
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Loop
from caspar.linalg.sparse.graph import classes, hashes
from caspar.linalg.sparse.indices import grouped
from caspar.linalg.sparse.setup import Pattern


class RowPattern(NamedTuple):
    """The columns of J that one row of a term reads, and the pairs of them that it multiplies."""

    loops: tuple[Loop, ...]
    columns: list[Node]
    pairs: list[tuple[int, int]]


class NormalPattern(NamedTuple):
    size: int
    terms: list[RowPattern]
    #: For each unknown, which parts of the gradient are its own, as sources and spans; each product's row and column.
    tables: list[Buffer]

    def load(self, bound: Binding) -> Pattern:
        singles, rows, columns, diagonal = [], [], [], np.arange(self.size)
        # Each row adds a hash to its unknowns, so those that are in the same rows end with equal sums.
        drawn, sums = 0, np.zeros(self.size, np.int64)
        for term in self.terms:
            every = np.arange(bound.data.rows(term.loops))
            singles += (own := bound.data.at_rows(term.columns, term.loops, every))
            dense = 4 * len(term.pairs) >= len(own) * (len(own) - 1)  # or else its unknowns are not alike
            for k, column in enumerate(own):
                if k == 0 or not dense:
                    marks, drawn = hashes(drawn, len(every)), drawn + len(every)
                np.add.at(sums, column, marks)
            rows += [own[a] for a, _ in term.pairs]
            columns += [own[b] for _, b in term.pairs]
        pattern = np.concatenate([*rows, diagonal]), np.concatenate([*columns, diagonal])
        by_unknown = grouped(np.concatenate([*singles, diagonal[:0]]), self.size)
        for table, values in zip(self.tables, (*by_unknown, *pattern)):
            bound.space.put(table, values)
        blocks = classes(np.where(sums == 0, diagonal, sums))
        return Pattern(self.size, *pattern, np.ones(self.size), blocks)
