"""Who does what, and when. A plan is a list of *steps*, one launch each, whose *jobs* go to different teams.

A job is a whole subtree if that is small, else one front, or one update of one panel of a large front. The jobs that
may run together on a front form a *task*, and tasks form a tree. A step has one level of that tree; or, where teams
can wait for one another, many levels. The arithmetic is the same however it is shared out.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from caspar.backends.cpu.native import Indices, filled, native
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
    #: Whether a team can wait within a step, until the tasks that its job needs are done.
    waits: bool = False

    def with_threads(self, count: int) -> Machine:
        return self._replace(teams=min(self.teams, count)) if self.threads else self


THREADS = Machine(teams=64, threads=True, grain=1e6, large=4e6, deep=np.inf)
WARPS = Machine(teams=2048, threads=False, grain=2e4, large=4e4, deep=64)
#: A member of a batch that has but one team takes all fronts in order.
ALONE = Machine(teams=1, threads=True, grain=np.inf, large=np.inf, deep=np.inf)


def machine_for(teams: int | None, in_registers: bool, waits: bool) -> Machine:
    if teams is None:
        return THREADS if in_registers else WARPS._replace(waits=waits)
    return ALONE if teams == 1 else WARPS._replace(teams=teams, grain=2e5, large=4e5)


class Plan(NamedTuple):
    #: Where the jobs of each step start.
    steps: Indices
    #: For each job a range of fronts, or one of panels and then one of the pivots to update them with.
    jobs: np.ndarray
    teams: int
    cost: float
    #: For each job its task, the number of jobs that that needs, and the task above it. Task 0 is above the roots.
    links: np.ndarray = np.array([[1, 0, 0]])


class _Schedule(NamedTuple):
    """The first and the last front of each small subtree, and of each front above those."""

    first: Indices
    last: Indices
    #: The level and the number of its first task, and the task above its last one.
    level: Indices
    task: Indices
    above: Indices


def depth(fronts: Fronts, machine: Machine) -> int:
    return int(_schedule(fronts, np.ones_like(fronts.parent), machine.grain).level.max()) + 1


def plans(fronts: Fronts, machine: Machine) -> tuple[Plan, Plan, Indices]:
    """One for the factorisation, one for a substitution, and the tree of fronts cut between jobs."""
    count, total, grain = len(fronts.parent), fronts.costs.sum(), machine.grain
    if machine.threads:
        grain = max(grain, min(total / (JOBS * machine.teams), LONG))

    def is_shared(steps: int) -> bool:
        return not machine.threads or total > min(4 * machine.grain * (steps + 1), LONG)

    if total > 2 * grain and (machine.teams > 1 or total > LONG) and is_shared(1):
        first, last, level, task, above = _schedule(fronts, np.ones_like(fronts.parent), grain, machine.waits)
        # The factorisation has at least as many steps as that has levels, and takes longer to plan.
        if is_shared(level.max() + 1) and is_shared(len((factor := _by_panels(fronts, machine, grain)).steps) - 1):
            forest, jobs = fronts.parent.copy(), np.stack([first, last + 1, 0 * last, 0 * last, task, above, level])
            forest[last] = count
            return factor, _plan(jobs, _between(fronts.entries, first, last), machine), forest
    every_panel, every_front = np.array([[0, fronts.panels.sum(), -PANEL, ALL]]), np.array([[0, count, 0, 0]])
    return Plan(np.arange(2), every_panel, 1, total), Plan(np.arange(2), every_front, 1, 0), fronts.parent


def _by_panels(fronts: Fronts, machine: Machine, grain: float) -> Plan:
    """Stage s of a large front updates the panels from block s on with block s - 1, and one job factorises block s."""
    panels = offsets(fronts.panels)
    split = (fronts.costs > machine.large) & (fronts.subtree_costs > grain)
    # A register tile is loaded and stored once for each block, while all threads may have to wait for one.
    block = np.clip(fronts.panels // (8 * machine.teams), *BLOCK) if machine.threads else np.ones_like(fronts.panels)
    stages = np.where(split, np.minimum(-(-fronts.pivots // (PANEL * block)) + 1, -(-fronts.panels // block)), 1)
    first, last, level, task, above = _schedule(fronts, stages, grain, machine.waits)
    whole, large = ~split[last], np.flatnonzero(split[last])
    jobs = np.stack([panels[first], panels[last + 1], 0 * last - PANEL, 0 * last + ALL, task, above, level])[:, whole]

    stage, own = ranges(0 * large, stages[last[large]]), np.repeat(large, stages[last[large]])
    rest = fronts.panels[last[own]] - (stage + 1) * block[last[own]]
    counts = np.maximum(rest, 0) + 1  # the first job of a stage has its block, and any other a panel
    number, stage, own = ranges(0 * counts, counts), stage.repeat(counts), own.repeat(counts)
    front, task = last[own], task[own] + stage
    width, count = block[front], fronts.panels[front]
    stop, until = np.minimum((stage + 1) * width + number, count), PANEL * stage * width
    start = np.where(number > 0, stop - 1, stage * width)
    ends = panels[front] + start, panels[front] + stop, until - PANEL * width, np.where(number > 0, until, ALL)
    pieces = np.stack([*ends, task, np.where(stage + 1 < stages[front], task + 1, above[own]), level[own] + stage])
    costs = _between(fronts.costs, first, last)[whole], (stop - start) * (count - start) * width * PANEL**3
    return _plan(np.concatenate([jobs, pieces], axis=1), np.concatenate(costs), machine)


def _between(costs: np.ndarray, first: Indices, last: Indices) -> np.ndarray:
    """The sum over each of some ranges of fronts."""
    before = np.append(0, costs.cumsum())
    return before[last + 1] - before[first]


def _schedule(fronts: Fronts, tasks: Indices, grain: float, waits: bool = False) -> _Schedule:
    """Each front has a chain of so many `tasks`."""
    small = np.append(fronts.subtree_costs <= grain, False)
    last = np.flatnonzero(~small[fronts.parent])
    level, task = np.zeros((2, len(small)), np.int64)
    _levels(last, fronts.parent, tasks, level, waits)
    task[last] = 1 + offsets(tasks[last])[:-1]
    first = np.where(small[last], fronts.first[last], last)
    return _Schedule(first, last, level[last], task[last], task[fronts.parent[last]])


@native
def _levels(last: Indices, parent: Indices, tasks: Indices, level: Indices, waits: int) -> None:
    """Each task's earliest level. If teams wait, it is halfway to its latest, so that long chains get ahead."""
    for front in last[0 : len(last)]:
        level[parent[front]] = max(level[parent[front]], level[front] + tasks[front])
    latest = filled(len(level), level[len(level) - 1])
    for k in range(len(last) if waits else 0):
        front = last[len(last) - 1 - k]
        latest[front] = latest[parent[front]] - tasks[front]
        level[front] = (level[front] + latest[front]) // 2


def _plan(jobs: np.ndarray, costs: np.ndarray, machine: Machine) -> Plan:
    """`jobs` has a column for each: its two ranges, its task, the task above that, and its level."""
    task, above, level = jobs[4:]
    if machine.threads:  # they take teams as they fall free, so the longest jobs go first
        order, teams = np.lexsort((-costs, level)), 2 * JOBS * machine.teams
        new = changes(level[order]) | changes(costs[order].cumsum() // (JOBS * LONG * machine.teams))
    else:
        order, teams = grouped(level, level.max() + 1)[0], machine.teams
        new = changes(costs[order].cumsum() // LONG if machine.waits else level[order])
    starts = np.append(np.flatnonzero(new), len(order))
    links = np.stack([task, np.bincount(above, minlength=task.max() + 1)[task], above])
    return Plan(starts, jobs[:4, order].T, min(teams, int(np.diff(starts).max())), costs.sum(), links[:, order].T)
