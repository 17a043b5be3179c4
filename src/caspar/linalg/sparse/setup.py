"""The step of set-up that analyses a matrix's pattern, and fills the tables that the factorisation reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from caspar.execution.binding import Binding
from caspar.linalg.sparse.analysis import analyse
from caspar.linalg.sparse.plan import Machine, plans
from caspar.linalg.sparse.tables import Jobs, Tables


class Pattern(NamedTuple):
    """The entries of a symmetric matrix, each in either triangle. Duplicates are summed."""

    size: int
    rows: np.ndarray
    columns: np.ndarray
    #: +1 or -1 for each row: the sign of a pivot that has to be replaced.
    signs: np.ndarray
    #: Perhaps a number for each row, the same for rows that have the same pattern. It saves searching for those.
    blocks: np.ndarray | None = None
    #: The rows of the dense block, if the matrix has one. Its entries are not listed.
    dense: range = range(0)


@dataclass
class LdlSetup:
    pattern: Callable[[Binding], Pattern]
    machine: Machine
    tables: Tables
    factor_jobs: Jobs
    solve_jobs: Jobs

    def __call__(self, bound: Binding) -> None:
        pattern = self.pattern(bound)
        rows, columns = (np.ascontiguousarray(x, np.int32) for x in (pattern.rows, pattern.columns))
        fronts = analyse(pattern.size, rows, columns, pattern.blocks, self.machine, pattern.dense)
        entries = len(rows) + len(pattern.dense) * (len(pattern.dense) + 1) // 2
        bound.set_size(
            self.tables.dense_start, int(np.argmax(fronts.order == pattern.dense.start)) if pattern.dense else 0
        )
        bound.factorised = {"rows": pattern.size, "entries": entries, "factor_entries": int(fronts.entries.sum())}
        factor, solve, forest = plans(fronts, self.machine.with_threads(bound.threads))
        self.factor_jobs.load(bound, factor)
        self.solve_jobs.load(bound, solve)
        self.tables.load_fronts(bound, fronts, forest)
        self.tables.load_matrix(bound, fronts, rows, columns, np.asarray(pattern.signs))
