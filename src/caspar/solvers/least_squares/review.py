"""The host's part of a solve: a second look at a stop that may be a saddle or a plateau."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any

from caspar.backends.device import Device
from caspar.backends.workspace import Workspace
from caspar.compiler.bounds import Bounds
from caspar.compiler.sizing import Sized, renamed
from caspar.execution.binding import Binding
from caspar.execution.progress import Progress, Reason
from caspar.execution.unknowns import Placements
from caspar.ir.program.language import Buffer, Var
from caspar.model.constraints import Formulation

if TYPE_CHECKING:
    from caspar.solvers.least_squares.checks import SeparateCheck
    from caspar.solvers.least_squares.systems.explicit_choice import Crawl

#: Descent from beside a minimum has so many iterations to return to it.
RETURN = 50


@dataclass(eq=False)
class Review:
    problem: Formulation
    bounds: Bounds
    progress: Progress
    placements: Placements
    #: Whether the program takes in its start unchecked.
    trusts_start: bool
    #: The program sets these: whether each check is due, by name; the least change of the cost that counts; how many
    #: columns of J depend on others; and whether J is regular.
    due: dict[str, Var]
    enough: Var
    dependent: Var
    regular: Var
    #: The host sets these: whether the first step is only to move aside; whether the point was changed from outside;
    #: and whether descent has led to it.
    aside: Var
    changed: Var
    descended: Buffer
    crawl: Crawl | None
    #: How often it has had a doubt to look at.
    count: int = 0
    #: By the doubt; and with the problem at the latest sizes, if it grows.
    _checks: dict[str, SeparateCheck] = field(default_factory=dict)
    _sized: Sized | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checks": {}, "_sized": None}

    def check_start(self, start: Mapping[Any, Any], values: Mapping[Any, Any]) -> None:
        """Raise if an entry is fixed outside its bounds."""
        if self.trusts_start and any(x.fixed is not None for x in self.bounds.written):
            self.bounds.inside(start, values)

    def in_doubt(self, space: Workspace) -> bool:
        """Whether `reconsider` has anything to look at."""
        for due in self.due.values():  # it runs after every solve, and a loop is quicker than `any`
            if space.slots[due.slot]:
                return True
        return bool(self.crawl and space[self.crawl.due])

    def reconsider(self, bound: Binding, start: Mapping[Any, Any], backend: Device) -> None:
        """After each run of the program: take back a stop that is no minimum, and have it run on if it can."""
        space, progress, values = bound.space, self.progress, bound.data.values
        if self.crawl and space[self.crawl.due]:
            self.crawl.reconsider(bound)
        if not (doubts := [doubt for doubt, due in self.due.items() if space[due]]):
            return
        self.count += 1
        deadline = perf_counter() + space[progress.time_limit] - space[progress.reached]
        with space.memory.active():
            point = self.bounds.inside(start, values) | self.placements.fetch(bound, space.memory.read)
        if doubts == ["saddle"] and space[self.regular] and self._descent_returns(bound, point):
            return
        for doubt in doubts:
            lower, plateau = None, False
            check = self._check(doubt, backend, point) if perf_counter() < deadline else None
            if check and (seconds := deadline - perf_counter()) > 0:
                evidence = [space[x] for x in (self.enough, self.dependent, progress.nit)]
                twins = self._sized.twins if self._sized else {}
                lower, plateau = check.run(renamed(point, twins), values, evidence, seconds)
                lower = lower and renamed(lower, {twin: x for x, twin in twins.items()})
            if lower is not None and space[progress.nit] < space[progress.max_iter]:
                with space.memory.active():
                    self.placements.place(bound, lower)
                space[progress.reason], space[self.changed] = Reason.RUNNING, True
            elif lower is not None or plateau:
                space[progress.reason] = Reason.PLATEAU if lower is None else Reason.MAX_ITERATIONS
            elif perf_counter() >= deadline:
                space[progress.reason] = Reason.TIME_LIMIT
            else:
                continue
            return

    def _check(self, doubt: str, backend: Device, point: Mapping[Any, Any]) -> SeparateCheck:
        if self.problem.growing and not (self._sized and self._sized.fits(point)):
            self._sized, self._checks = Sized(self.problem, point), {}
        if doubt not in self._checks:
            from caspar.solvers.least_squares.checks import SeparateCheck  # it brings the compiler with it

            self._checks[doubt] = SeparateCheck(doubt, self._sized.problem if self._sized else self.problem, backend)
        return self._checks[doubt]

    def _descent_returns(self, bound: Binding, point: Mapping[Any, Any]) -> bool:
        """Whether descent from beside a solution ends at the same cost, as it would not near a saddle. That takes no
        other program than the solver's own, which is then put back as it was."""
        space, progress = bound.space, self.progress
        variables, cost, enough = space.state.copy(), space[progress.cost], space[self.enough]
        kept = {
            x: space[x] for x in (progress.tol, progress.tol_grad, progress.time_limit, progress.began, progress.sign)
        }
        kept |= {self.aside: True, progress.max_iter: RETURN}
        kept |= dict.fromkeys((progress.pause_at_row, progress.pause_at_time), math.inf)
        space.state.fill(0)
        for variable, value in kept.items():
            space[variable] = value
        space.run()
        solved = space[progress.reason] in (Reason.STATIONARY, Reason.ROUNDING) and not self.in_doubt(space)
        returned = solved and abs(space[progress.cost] - cost) <= enough + space[self.enough]
        space.state[:] = variables
        with space.memory.active():
            self.placements.place(bound, point)
            space.memory.write(space.arrays[self.descended], float(returned))
        return returned
