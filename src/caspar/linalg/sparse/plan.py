"""Who does what, and when. A plan is a list of *steps*, one launch each, whose *jobs* go to different teams.

A job is a whole subtree if that is small, else one front, or one update of one panel of a large front. The arithmetic
is the same however it is shared out.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caspar.backends.cpu.native import Indices
from caspar.linalg.sparse.fronts import PANEL, Fronts
from caspar.linalg.sparse.indices import grouped, offsets, ranges

#: The end of a job's pivots, if it takes them all.
ALL = 2**30


class Machine(NamedTuple):
    """Costs are those of `fronts.cost`."""

    teams: int
    #: Whether teams are threads: one of those does well alone, and several want few, long jobs.
    threads: bool
    #: The cost of a subtree that is worth a step, and of a front that is worth a step for each panel.
    grain: float
    large: float
    #: More steps than this are worth another order.
    deep: float


THREADS = Machine(teams=16, threads=True, grain=2e6, large=2e7, deep=np.inf)
WARPS = Machine(teams=2048, threads=False, grain=2e4, large=4e4, deep=64)
#: A member of a batch that has but one team takes all fronts in order.
ALONE = Machine(teams=1, threads=True, grain=np.inf, large=np.inf, deep=np.inf)


def machine_for(teams: int | None, in_registers: bool) -> Machine:
    if teams is None:
        return THREADS if in_registers else WARPS
    return ALONE if teams == 1 else WARPS._replace(teams=teams, grain=2e5, large=4e5)


class Plan(NamedTuple):
    #: Where the jobs of each step start.
    steps: Indices
    #: For each job a range of fronts, or one of panels and then one of the pivots to update them with.
    jobs: np.ndarray
    teams: int


def depth(fronts: Fronts, machine: Machine) -> int:
    return int(_schedule(fronts, np.ones_like(fronts.parent), machine.grain)[2].max()) + 1


def plans(fronts: Fronts, machine: Machine) -> tuple[Plan, Plan, Indices]:
    """One for the factorisation, one for a substitution, and the tree of fronts cut between jobs."""
    count, total = len(fronts.parent), fronts.costs.sum()
    grain = max(machine.grain, total / (4 * machine.teams) if machine.threads else 0)
    if total > 2 * grain:
        factor = _by_panels(fronts, machine, grain)
        if not machine.threads or total > 4 * machine.grain * len(factor.steps):
            first, last, step = _schedule(fronts, np.ones_like(fronts.parent), grain)
            forest = fronts.parent.copy()
            forest[last] = count
            return factor, _plan(step, np.stack([first, last + 1, 0 * last, 0 * last], axis=1), machine), forest
    every_panel, every_front = np.array([[0, fronts.panels.sum(), -PANEL, ALL]]), np.array([[0, count, 0, 0]])
    return Plan(np.arange(2), every_panel, 1), Plan(np.arange(2), every_front, 1), fronts.parent


def _by_panels(fronts: Fronts, machine: Machine, grain: float) -> Plan:
    """Stage s of a large front updates the panels from s on with panel s - 1, and then factorises panel s."""
    split, panels = fronts.costs > max(machine.large, grain), offsets(fronts.panels)
    stages = np.where(split, np.minimum((fronts.pivots + PANEL - 1) // PANEL + 1, fronts.panels), 1)
    first, last, step = _schedule(fronts, stages, grain)
    whole, large = ~split[last], last[split[last]]
    jobs = np.stack([panels[first], panels[last + 1], 0 * last - PANEL, 0 * last + ALL], axis=1)[whole]

    stage, front = ranges(0 * large, stages[large]), np.repeat(large, stages[large])
    widths = fronts.panels[front] - stage
    panel, until = ranges(panels[front] + stage, widths), np.repeat(stage * PANEL, widths)
    pieces = np.stack([panel, panel + 1, until - PANEL, until], axis=1)
    steps = np.repeat(ranges(step[~whole], stages[large]), widths)
    return _plan(np.concatenate([step[whole], steps]), np.concatenate([jobs, pieces]), machine)


def _schedule(fronts: Fronts, durations: Indices, grain: float) -> tuple[Indices, Indices, Indices]:
    """The first front, the last front and the first step of each small subtree, and of each front above those."""
    before = np.append(0, fronts.costs.cumsum())  # a subtree is a range of fronts
    small = np.append(before[1:] - before[fronts.first] <= grain, False)
    last = np.flatnonzero(~small[fronts.parent])
    ready = [0] * len(small)
    for front, up, duration in zip(last.tolist(), fronts.parent[last].tolist(), durations[last].tolist()):
        ready[up] = max(ready[up], ready[front] + duration)
    return np.where(small[last], fronts.first[last], last), last, np.array(ready)[last]


def _plan(steps: Indices, jobs: np.ndarray, machine: Machine) -> Plan:
    order, starts = grouped(steps, steps.max() + 1)
    return Plan(starts, jobs[order], min(machine.teams, int(np.diff(starts).max())))
