"""The step of set-up that analyses a matrix's pattern, and fills the tables that the factorisation reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from caspar.backends.cpu.native import build_ahead
from caspar.execution.binding import Binding
from caspar.linalg.sparse.analysis import analyse, as_one_front, density
from caspar.linalg.sparse.entries import sorted_entries
from caspar.linalg.sparse.minimum_degree import eliminate
from caspar.linalg.sparse.plan import Machine, plans
from caspar.linalg.sparse.tables import Jobs, Tables
from caspar.threads import in_background

#: A larger matrix stays sparse, whatever its threshold.
MOST_DENSE_ROWS = 10_000
#: A matrix with so many entries is worth a second thread.
SHARED_ENTRIES = 100_000

T = TypeVar("T")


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
    #: Above this density the whole matrix is one dense front, and no order is sought.
    threshold: float | None = None
    #: Loads the caller's own tables. It is called once, and perhaps while another thread analyses the pattern.
    meanwhile: Callable[[], None] = lambda: None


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
        judged, is_dense = dict[str, Any](), False
        if pattern.threshold is not None:
            judged["density"] = density(pattern.size, rows, columns, pattern.dense)
            is_dense = judged["density"] > pattern.threshold and pattern.size <= MOST_DENSE_ROWS
        beside = _at_once if bound.threads > 1 and len(rows) >= SHARED_ENTRIES else _in_turn
        analysis = partial(analyse, pattern.size, rows, columns, pattern.blocks, self.machine, pattern.dense)
        fronts = beside(partial(as_one_front, pattern.size) if is_dense else analysis, pattern.meanwhile)
        entries = len(rows) + len(pattern.dense) * (len(pattern.dense) + 1) // 2
        bound.set_size(
            self.tables.dense_start, int(np.argmax(fronts.order == pattern.dense.start)) if pattern.dense else 0
        )
        bound.factorised = {"rows": pattern.size, "entries": entries, "factor_entries": int(fronts.entries.sum())}
        bound.factorised |= judged

        def load_fronts() -> None:
            factor, solve, forest = plans(fronts, self.machine.with_threads(bound.threads))
            self.factor_jobs.load(bound, factor)
            self.solve_jobs.load(bound, solve)
            self.tables.load_fronts(bound, fronts, forest)

        matrix = beside(partial(sorted_entries, fronts, rows, columns, self.tables.mirrored), load_fronts)
        self.tables.load_matrix(bound, fronts, matrix, np.asarray(pattern.signs))


def _in_turn(compute: Callable[[], T], load: Callable[[], None]) -> T:
    load()
    return compute()


def _at_once(compute: Callable[[], T], load: Callable[[], None]) -> T:
    """The workspace stays with this thread."""
    build_ahead(eliminate)  # or both threads would build the library
    with in_background(compute) as task:
        load()
    return task.result
