"""The table of data that a regression's cost reads, a row for each observation."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from caspar.compiler.autodiff.convexity import is_composed
from caspar.compiler.codegen.passes import LEAST_ENTRIES, large_matrices
from caspar.compiler.codegen.rows import count
from caspar.ir.scalar import walk
from caspar.ir.stages import Input, Loop, Precomputed, Source, Stage, reads, stages
from caspar.model.axis import SHORT

#: A table whose columns are written out needs so many of them, and so many rows for each unknown.
LEAST_COLUMNS, ROWS_PER_UNKNOWN = 4, 100


class Table(NamedTuple):
    rows: Loop
    columns: int
    #: Whether the formula names each column, where it would loop over many.
    written_out: bool = False

    @property
    def entries(self) -> int:
        return count([self.rows]) * self.columns


def table_of(cost: Stage, unknowns: Container[Source], n: int) -> Table | None:
    """The largest, if it is large. There are n unknowns.

    Few columns are written out, as the data of any other fit are. They count only where the cost may be convex.
    """
    data = Input | Precomputed
    tables = [Table(rows, count([j])) for source, rows, j in large_matrices([cost]) if isinstance(source, data)]
    order = stages([cost])
    if not tables and n <= 2 * SHORT and all(type(stage) is Stage and not stage.operation for stage in order):
        for rule in (rule for stage in order for rule in stage.rules if len(rule.loops) == 1):
            (rows,) = rule.loops
            own = [x for x in reads(rule.values) if isinstance(x.value, data) and x.value not in unknowns]
            table = Table(rows, sum(rows.index in walk.nodes(x.args) for x in own), written_out=True)
            large = table.entries >= LEAST_ENTRIES and count([rows]) >= ROWS_PER_UNKNOWN * n
            tables += [table] * (large and table.columns >= LEAST_COLUMNS and is_composed(cost, unknowns))
    return max(tables, key=lambda table: table.entries, default=None)
