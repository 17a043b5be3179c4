"""How a team goes through a plan's jobs and a front's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from caspar.ir.program.language import (
    Buffer,
    Local,
    Var,
    across,
    as_long_as,
    barrier,
    current,
    lane_sum,
    loop,
    parallel,
    serial,
    team_count,
    teams,
    when,
)
from caspar.ir.scalar.node import BOOL, INT, TRUE, Node, Scalar, const, minimum, select
from caspar.linalg.sparse.fronts import PANEL
from caspar.linalg.sparse.tables import Front, Jobs, Row

#: A warp makes so many trips `in_groups`.
TRIPS = 4


def in_registers() -> bool:
    """Whether a team is a SIMD register, as opposed to lanes that each have their own path to memory."""
    return current().lanes <= PANEL


def is_simd() -> bool:
    """Whether that register has several lanes. A GPU's thread that works alone has one, and few registers to spare."""
    return 1 < current().lanes <= PANEL


def overlaps() -> bool:
    """Whether it is a warp with registers for many loads at once. In a batch's one kernel they are rationed."""
    return not in_registers() and current().teams is None


@contextmanager
def rows_of(front: Front, lane: Node, band: Scalar = 0, backward: bool = False) -> Iterator[Row]:
    """`across` a front's rows from some band on, for which a register needs no mask.

    A CPU fetches ahead only while addresses go one way, so it takes the bands `backward` if it takes the panels so.
    """
    if in_registers():
        with serial(band, front.bands) as b, serial(0, PANEL // current().lanes) as part:
            yield Row(band + front.bands - 1 - b if backward else b, part * current().lanes + lane)
    else:
        with serial(0, team_count(PANEL * (front.bands - band))) as trip:
            b = band + trip * (current().lanes // PANEL) + lane // PANEL
            with when(b < front.bands):
                yield Row(b, lane % PANEL)


def in_groups(
    front: Front, lane: Node, band: Scalar, work: Callable[[list[Row], list[Node]], None], backward: bool = False
) -> None:
    """As `rows_of`, but a warp makes several trips at once, so that it waits for memory but once.

    `work` is given each lane's rows, and whether they count. Those that do not may be loaded, but not stored.
    """
    if overlaps():
        height = current().lanes // PANEL
        groups = (team_count(PANEL * (front.bands - band)) + TRIPS - 2) // TRIPS  # a single trip is left over
        with serial(0, groups) as group:
            bands = [band + (group * TRIPS + k) * height + lane // PANEL for k in range(TRIPS)]
            work([Row(minimum(b, front.bands - 1), lane % PANEL) for b in bands], [b < front.bands for b in bands])
        band = minimum(band + groups * TRIPS * height, front.bands)
    with rows_of(front, lane, band, backward) as i:
        work([i], [TRUE])


@contextmanager
def scattered(lane: Node, start: Scalar, stop: Scalar) -> Iterator[Node]:
    """`across` a range that leads to scattered stores, which a CPU makes best one by one."""
    with serial(start, stop) if in_registers() else across(lane, start, stop) as index:
        yield index


@contextmanager
def each_job(
    jobs: Jobs, backward: bool = False, stop_if: Callable[[], Node] | None = None
) -> Iterator[tuple[list[Node], Node]]:
    """Yields a job and the lane. A long plan asks `stop_if` before its first step, and then every so often."""
    done = Var(INT)
    queue = _Queue(jobs, backward) if jobs.links else None

    def go_to(step: Scalar) -> None:
        done.set(step)
        if queue:
            queue.taken[0] = 0
        if stop_if:
            with when((jobs.stride <= jobs.count) & (done < jobs.count) & (done % jobs.stride).eq(0)):
                done.set(select(stop_if(), jobs.count, done))

    go_to(0)
    with loop(lambda: done < jobs.count):
        with teams(jobs.teams, jobs.work) as (team, lane):
            start, stop = jobs.steps.span(jobs.count - 1 - done if backward else done.node())
            if queue:
                with queue.jobs(start, stop, lane) as job:
                    yield jobs.table[job], lane
            else:
                with serial(0, (stop - start - team + jobs.teams - 1) // jobs.teams) as turn:
                    yield jobs.table[start + team + turn * jobs.teams], lane
        go_to(done + 1)


class _Queue:
    """Teams take the jobs of a step in order, and wait until they may begin.

    What a job waits for comes before it, and so is held by a team that is running. However few run, none is stuck.
    """

    def __init__(self, jobs: Jobs, backward: bool) -> None:
        assert jobs.links
        self._links, self._backward = jobs.links, backward
        #: For each task, how many of the jobs below it are done; or on the way back, whether it is done itself.
        self.taken, self._counts = Buffer("taken", INT, 1), Buffer("counts", INT, jobs.tasks)
        with parallel(jobs.tasks) as task:
            self._counts[task] = task.eq(0)

    @contextmanager
    def jobs(self, start: Node, stop: Node, lane: Node) -> Iterator[Node]:
        turn, going = Local(INT), Local(BOOL)

        def take() -> None:
            own = Local(INT)
            with when(lane.eq(0)):
                own.set(self.taken.atomic("add", 0, 1))
            turn.set(lane_sum(own))
            going.set(turn < stop - start)

        take()
        with as_long_as(going):
            job = stop - 1 - turn if self._backward else start + turn
            task, below, above = self._links[job]
            awaited, count, told = (above, const(1), task) if self._backward else (task, below, above)
            ready = Local(BOOL, True)
            with when(count > 0):
                ready.set(self._counts.atomic("acquire", awaited, count) >= count)
            with when(ready):
                barrier()
                yield job
                barrier()
                with when(lane.eq(0)):
                    self._counts.atomic("release", told, 1)
                take()
