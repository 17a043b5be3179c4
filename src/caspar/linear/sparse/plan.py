"""Who does what, and when. A plan is a list of *steps*, one launch each, whose *jobs* go to different teams.

A job is a whole subtree if that is small, else one front, or one update of one panel of a large front. The arithmetic
is the same however it is shared out.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caspar.linear.sparse.fronts import PANEL, Fronts, find_fronts
from caspar.linear.sparse.indices import Indices, grouped, offsets, ranges
from caspar.linear.sparse.ordering import Graph, compressed, minimum_degree, nested_dissection
from caspar.linear.sparse.tree import subtree_sums

#: The end of a job's pivots, if it takes them all.
ALL = 2**30


class Machine(NamedTuple):
    """Costs are those of `fronts.cost`."""

    teams: int
    #: What is worth a step, and the front that is worth a step for each panel.
    grain: float
    large: float
    #: How much of an edge's share of the factorisation, and how many levels, make it worth trying nested dissection.
    heavy: float
    deep: float


THREADS = Machine(teams=16, grain=2e6, large=2e7, heavy=20_000, deep=np.inf)
WARPS = Machine(teams=2048, grain=2e4, large=4e4, heavy=20_000, deep=64)


class Plan(NamedTuple):
    #: Where the jobs of each step start.
    steps: Indices
    #: For each job a range of fronts, or of panels and then of the pivots to update them with.
    jobs: np.ndarray
    teams: int


def analyse(size: int, rows: Indices, columns: Indices, machine: Machine) -> Fronts:
    """By minimum degree, unless that leaves much work or a high tree, and nested dissection does better."""
    graph, vertex_of_row = compressed(Graph.of(rows, columns, np.ones(size, np.int64)))
    fronts = find_fronts(graph, vertex_of_row, minimum_degree)
    deep = machine.deep < len(fronts.parent) and machine.deep < _steps(fronts, machine)
    if deep or fronts.costs.sum() > machine.heavy * (len(graph.high) + graph.size):
        other = find_fronts(graph, vertex_of_row, nested_dissection)
        return min(fronts, other, key=lambda f: _steps(f, machine) if deep else f.costs.sum())
    return fronts


def _steps(fronts: Fronts, machine: Machine) -> int:
    return int(_schedule(fronts, np.ones_like(fronts.parent), machine.grain)[1].max())


def _schedule(fronts: Fronts, durations: Indices, grain: float) -> tuple[Indices, Indices, Indices]:
    """The last front of each job, its first step, and its first front."""
    small = np.append(subtree_sums(fronts.first, fronts.costs) <= grain, False)
    last = np.flatnonzero(~small[fronts.parent])
    ready = [0] * len(small)
    for front, up, duration in zip(last.tolist(), fronts.parent[last].tolist(), durations[last].tolist()):
        ready[up] = max(ready[up], ready[front] + duration)
    return last, np.array(ready)[last], np.where(small[last], fronts.first[last], last)


def _plan(steps: Indices, jobs: list[Indices], machine: Machine) -> Plan:
    order, starts = grouped(steps, 0)
    return Plan(starts, np.stack(jobs, axis=1)[order], min(machine.teams, int(np.diff(starts).max())))


def plans(fronts: Fronts, machine: Machine) -> tuple[Plan, Plan]:
    """For the factorisation, and for a substitution."""
    count, total, panels = len(fronts.parent), fronts.costs.sum(), offsets(fronts.panels)
    grain = max(machine.grain, total / (4 * machine.teams))
    alone = [Plan(np.arange(2), np.array([[0, end, -PANEL, ALL]]), 1) for end in (panels[-1], count)]
    if total <= 2 * grain:
        return alone[0], alone[1]

    # Stage s of a large front updates the panels from s on with panel s - 1, and then factorises panel s.
    split = fronts.costs > max(machine.large, grain if machine is THREADS else 0)
    if machine is WARPS:
        grain = machine.grain
    stages = np.where(split, np.minimum((fronts.pivots + PANEL - 1) // PANEL + 1, fronts.panels), 1)
    last, step, first = _schedule(fronts, stages, grain)
    whole, large = ~split[last], last[split[last]]
    stage, front = ranges(0 * large, stages[large]), np.repeat(large, stages[large])
    widths = fronts.panels[front] - stage
    panel, upto = ranges(panels[front] + stage, widths), np.repeat(stage * PANEL, widths)
    early = np.repeat(np.repeat(step[~whole], stages[large]) + stage, widths)
    columns = [
        (panels[first[whole]], panel),
        (panels[last[whole] + 1], panel + 1),
        (np.full(whole.sum(), -PANEL), upto - PANEL),
        (np.full(whole.sum(), ALL), upto),
    ]
    factor = _plan(np.concatenate([step[whole], early]), [np.concatenate(pair) for pair in columns], machine)
    if machine is THREADS and total < 4 * machine.grain * len(factor.steps):
        return alone[0], alone[1]
    last, step, first = _schedule(fronts, np.ones_like(stages), grain)
    return factor, _plan(step, [first, last + 1, 0 * last, 0 * last], machine)
