"""Who does what, and when. A plan is a list of *steps*, one launch each, whose *jobs* go to different teams.

A job is a whole subtree if that is small, else one front, or one update of one panel of a large front. The arithmetic
is the same however it is shared out.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caspar.backends.cpu.native import Indices
from caspar.linalg.sparse.fronts import PANEL, Fronts
from caspar.linalg.sparse.indices import changes, grouped, offsets, ranges

#: The end of a job's pivots, if it takes them all.
ALL = 2**30
#: A thread gets about so many subtrees. It eliminates between so many panels of a large front at a time.
JOBS, BLOCK = 4, (4, 32)
#: A team is not given more than about this cost in one step, since only between steps can it be interrupted.
LONG = 1e9
#: A look for an interruption, which crosses the bus on a GPU, is made about once for this cost.
BRIEF = 1e8


class Machine(NamedTuple):
    """Costs are those of `fronts.cost`."""

    teams: int
    #: Whether teams are threads: one of those does well alone, and several want few, long jobs.
    threads: bool
    #: The cost of a subtree that is worth a step, and of a front that is worth a step for each block of pivots.
    grain: float
    large: float
    #: More steps than this are worth another order.
    deep: float

    def with_threads(self, count: int) -> Machine:
        return self._replace(teams=min(self.teams, count)) if self.threads else self


THREADS = Machine(teams=64, threads=True, grain=1e6, large=4e6, deep=np.inf)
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
    cost: float


def depth(fronts: Fronts, machine: Machine) -> int:
    return int(_schedule(fronts, np.ones_like(fronts.parent), machine.grain)[2].max()) + 1


def plans(fronts: Fronts, machine: Machine) -> tuple[Plan, Plan, Indices]:
    """One for the factorisation, one for a substitution, and the tree of fronts cut between jobs."""
    count, total, grain = len(fronts.parent), fronts.costs.sum(), machine.grain
    if machine.threads:
        grain = max(grain, min(total / (JOBS * machine.teams), LONG))
    if total > 2 * grain and (machine.teams > 1 or total > LONG):
        factor = _by_panels(fronts, machine, grain)
        if not machine.threads or total > min(4 * machine.grain * len(factor.steps), LONG):
            first, last, step = _schedule(fronts, np.ones_like(fronts.parent), grain)
            forest, jobs = fronts.parent.copy(), np.stack([first, last + 1, 0 * last, 0 * last], axis=1)
            forest[last] = count
            return factor, _plan(step, jobs, _between(fronts.entries, first, last), machine), forest
    every_panel, every_front = np.array([[0, fronts.panels.sum(), -PANEL, ALL]]), np.array([[0, count, 0, 0]])
    return Plan(np.arange(2), every_panel, 1, total), Plan(np.arange(2), every_front, 1, 0), fronts.parent


def _by_panels(fronts: Fronts, machine: Machine, grain: float) -> Plan:
    """Stage s of a large front updates the panels from block s on with block s - 1, and one job factorises block s."""
    split, panels = fronts.costs > machine.large, offsets(fronts.panels)
    # A register tile is loaded and stored once for each block, while all threads may have to wait for one.
    block = np.clip(fronts.panels // (8 * machine.teams), *BLOCK) if machine.threads else np.ones_like(fronts.panels)
    stages = np.where(split, np.minimum(-(-fronts.pivots // (PANEL * block)) + 1, -(-fronts.panels // block)), 1)
    first, last, step = _schedule(fronts, stages, grain)
    whole = ~split[last] | (_between(fronts.costs, fronts.first[last], last) <= grain)
    jobs = np.stack([panels[first], panels[last + 1], 0 * last - PANEL, 0 * last + ALL], axis=1)[whole]

    large = last[~whole]
    stage, front = ranges(0 * large, stages[large]), np.repeat(large, stages[large])
    rest = fronts.panels[front] - stage * block[front]
    counts = np.maximum(rest - block[front], 0) + 1  # the first job of a stage has its block, and any other a panel
    steps, number = ranges(step[~whole], stages[large]).repeat(counts), ranges(0 * counts, counts)
    stage, front = stage.repeat(counts), front.repeat(counts)
    width, count = block[front], fronts.panels[front]
    stop, until = np.minimum((stage + 1) * width + number, count), PANEL * stage * width
    start = np.where(number > 0, stop - 1, stage * width)
    ends = panels[front] + start, panels[front] + stop, until - PANEL * width, np.where(number > 0, until, ALL)
    pieces, costs = np.stack(ends, axis=1), (stop - start) * (count - start) * width * PANEL**3
    costs = np.concatenate([_between(fronts.costs, first, last)[whole], costs])
    return _plan(np.concatenate([step[whole], steps]), np.concatenate([jobs, pieces]), costs, machine)


def _between(costs: np.ndarray, first: Indices, last: Indices) -> np.ndarray:
    """The sum over each of some ranges of fronts."""
    before = np.append(0, costs.cumsum())
    return before[last + 1] - before[first]


def _schedule(fronts: Fronts, durations: Indices, grain: float) -> tuple[Indices, Indices, Indices]:
    """The first front, the last front and the first step of each small subtree, and of each front above those."""
    small = np.append(_between(fronts.costs, fronts.first, np.arange(len(durations))) <= grain, False)
    last = np.flatnonzero(~small[fronts.parent])
    durations = np.where(small[:-1], 1, durations)
    ready = [0] * len(small)
    for front, up, duration in zip(last.tolist(), fronts.parent[last].tolist(), durations[last].tolist()):
        ready[up] = max(ready[up], ready[front] + duration)
    return np.where(small[last], fronts.first[last], last), last, np.array(ready)[last]


def _plan(steps: Indices, jobs: np.ndarray, costs: np.ndarray, machine: Machine) -> Plan:
    if not machine.threads:
        order, starts = grouped(steps, steps.max() + 1)
        return Plan(starts, jobs[order], min(machine.teams, int(np.diff(starts).max())), costs.sum())
    # Threads take teams as they fall free, so the longest jobs go first.
    order = np.lexsort((-costs, steps))
    new = changes(steps[order]) | changes(costs[order].cumsum() // (JOBS * LONG * machine.teams))
    starts = np.append(np.flatnonzero(new), len(order))
    return Plan(starts, jobs[order], min(2 * JOBS * machine.teams, int(np.diff(starts).max())), costs.sum())
