"""Solving with the factors: up the tree of fronts with L, then down it with D Lᵀ.

Each front has its own piece of a work vector. Every lane solves a panel's small triangle for itself, and the lanes
share the rows below it. A column that is no pivot has 1/D = 0, so it changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

from caspar.ir.program.language import Buffer, Local, barrier, lane_sum, serial, when
from caspar.ir.scalar.node import F64, TRUE, Node, Scalar, dot, minimum, select
from caspar.linalg.sparse.fronts import PANEL
from caspar.linalg.sparse.panel import Storage
from caspar.linalg.sparse.tables import Front, Jobs, Row, Tables
from caspar.linalg.sparse.team import each_job, in_groups, in_registers, scattered


def substitute(tables: Tables, jobs: Jobs, rhs: Callable[[Node], Node], found: Callable[[Node, Node], None]) -> None:
    """`rhs` loads a row of the ordered system, and `found` is given each row with its entry of the solution."""
    work = Buffer("work", F64, tables.slots)
    with each_job(jobs) as ((first, last, _, _), lane), serial(first, last) as number:
        front = tables.front(number)
        with scattered(lane, 0, PANEL * front.bands) as i:
            total = Local(F64)
            with when(i < front.pivots):
                total.set(rhs(front.start + i))
            _add_contributions(tables, work, front.slot + i, total)
            work[front.slot + i] = total
        barrier()
        with serial(0, front.panels) as panel:
            forward(tables, work, front.slot, front, panel, lane)

    with each_job(jobs, backward=True) as ((first, last, _, _), lane), serial(0, last - first) as turn:
        front = tables.front(last - 1 - turn)
        with scattered(lane, 0, front.border) as i:
            work[front.slot + front.pivots + i] = work[front.parent_slot + tables.in_parent.at(front.border_start + i)]
        barrier()
        with serial(0, front.panels) as panel:
            _backward(tables, work, front, front.panels - 1 - panel, lane)
        with scattered(lane, 0, front.pivots) as i:
            found(front.start + i, work[front.slot + i])


def _add_contributions(tables: Tables, work: Buffer, slot: Node, total: Local) -> None:
    """A front may have hundreds of children. A GPU's lane loads from several at once, so that it waits but once."""
    (first, last), group = tables.contribution_spans.span(slot), 1 if in_registers() else 4
    with serial(0, (last - first + group - 1) // group) as turn:
        places = [first + turn * group + j for j in range(group)]
        for k, x in [(k, work[tables.contributions.at(minimum(k, last - 1))]) for k in places]:
            total.set(total + select(k < last, x, 0.0))


def _store(work: Buffer, start: Node, entries: list[Node]) -> None:
    barrier()  # every lane has read what it now overwrites
    for j, entry in enumerate(entries):
        work[start + j] = entry


def forward(storage: Storage, work: Buffer, slot: Scalar, front: Front, panel: Node, lane: Node) -> None:
    """With one panel of L, on the front's rows in `work` from `slot` on."""
    factors, columns, start = storage.factors, front.kept_columns(panel), slot + PANEL * panel
    entries, divided = [work[start + j] for j in range(PANEL)], []
    for k, column in enumerate(columns):
        divided.append(entries[k] * storage.inverses[front.slot + PANEL * panel + k])
        for j in range(k + 1, PANEL):
            entries[j] -= factors[column + PANEL * PANEL * panel + j] * divided[k]
    _store(work, start, entries)

    def subtract(rows: list[Row], count: list[Node]) -> None:
        rests = [work[slot + i.number] - dot([factors[column + i.kept] for column in columns], divided) for i in rows]
        for i, counts, rest in zip(rows, count, [Local(F64, rest) for rest in rests]):
            with nullcontext() if counts is TRUE else when(counts):
                work[slot + i.number] = rest

    in_groups(front, lane, panel + 1, subtract)
    barrier()


def _backward(tables: Tables, work: Buffer, front: Front, panel: Node, lane: Node) -> None:
    factors, columns, start = tables.factors, front.kept_columns(panel), front.slot + PANEL * panel
    known = [Local(F64) for _ in columns]

    def add(rows: list[Row], count: list[Node]) -> None:
        for i, counts in zip(rows, count):
            x = select(counts, work[front.slot + i.number], 0.0)
            for column, part in zip(columns[::-1], known[::-1]):
                part.set(part + factors[column + i.kept] * x)

    in_groups(front, lane, panel + 1, add, backward=True)
    entries = [work[start + j] for j in range(PANEL)]
    for k in reversed(range(PANEL)):
        rest = entries[k] - lane_sum(known[k])
        for j in range(PANEL - 1, k, -1):
            rest -= factors[columns[k] + PANEL * PANEL * panel + j] * entries[j]
        entries[k] = select(PANEL * panel + k < front.pivots, rest * tables.inverses[start + k], entries[k])
    _store(work, start, entries)
    barrier()
