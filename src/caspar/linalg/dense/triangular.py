"""Solves with a triangular matrix."""

from __future__ import annotations

from caspar.ir.program.language import Local, across, barrier, call, lane_sum, lanes, serial, teams, when
from caspar.ir.program.matrices import Matrix, Trsm
from caspar.ir.scalar.node import F64, Node, const
from caspar.linalg.dense import estimate, suits_library

#: Up to so many columns, each has a team. Past that, each has a lane.
FEW_COLUMNS = 4


def trsm(t: Matrix, b: Matrix, lower: bool = True, unit: bool = False) -> None:
    """b = t⁻¹·b, where t is the lower or the upper triangle. If it is `unit`, its diagonal counts as ones."""
    n = t.rows
    if suits_library(n, n, n):  # as its factorisation does
        return call(Trsm(b, t, lower, unit))

    def known(k: Node) -> tuple[Node, Node]:
        return (const(0), k) if lower else (k + 1, n)

    if estimate(b.columns) > FEW_COLUMNS:
        with lanes(b.columns, n * n * b.columns // 2) as j, serial(0, n) as step:
            i = step if lower else n - 1 - step
            rest = Local(F64, b[i, j])
            with serial(*known(i)) as k:
                rest.set(rest - t[i, k] * b[k, j])
            b[i, j] = rest if unit else rest / t[i, i]
        return None
    with teams(b.columns, n * n * b.columns // 2) as (j, lane), serial(0, n) as step:
        i, taken = step if lower else n - 1 - step, Local(F64)
        with across(lane, *known(i)) as k:
            taken.set(taken + t[i, k] * b[k, j])
        total = lane_sum(taken)
        with when(lane.eq(0)):
            b[i, j] = b[i, j] - total if unit else (b[i, j] - total) / t[i, i]
        barrier()
    return None
