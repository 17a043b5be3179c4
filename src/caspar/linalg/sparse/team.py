"""How a team goes through a plan's jobs and a front's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from caspar.ir.program.language import Var, across, current, loop, serial, team_count, teams, when
from caspar.ir.scalar.node import INT, Node, Scalar, select
from caspar.linalg.sparse.fronts import PANEL
from caspar.linalg.sparse.tables import Front, Jobs, Row


def in_registers() -> bool:
    """Whether a team is a SIMD register, as opposed to lanes that each have their own path to memory."""
    return current().lanes <= PANEL


def is_simd() -> bool:
    """Whether that register has several lanes. A GPU's thread that works alone has one, and few registers to spare."""
    return 1 < current().lanes <= PANEL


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

    def go_to(step: Scalar) -> None:
        done.set(step)
        if stop_if:
            with when((jobs.stride <= jobs.count) & (done < jobs.count) & (done % jobs.stride).eq(0)):
                done.set(select(stop_if(), jobs.count, done))

    go_to(0)
    with loop(lambda: done < jobs.count):
        with teams(jobs.teams, jobs.work) as (team, lane):
            start, stop = jobs.steps.span(jobs.count - 1 - done if backward else done.node())
            with serial(0, (stop - start - team + jobs.teams - 1) // jobs.teams) as turn:
                yield jobs.table[start + team + turn * jobs.teams], lane
        go_to(done + 1)
