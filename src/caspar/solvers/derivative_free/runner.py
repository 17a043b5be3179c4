"""SciPy's COBYLA over the compiled model. An iteration is an evaluation, and the point is the best so far."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any, cast

import numpy as np

from caspar.execution.binding import Binding
from caspar.execution.display import live_display
from caspar.execution.inputs import Inputs
from caspar.execution.outcome import RawResult
from caspar.execution.progress import Reason
from caspar.execution.runner import Observer, Runner
from caspar.solvers.derivative_free.cobyla import Cobyla
from caspar.solvers.derivative_free.direct_search import FIRST_RADIUS, DirectSearch, Evidence


class _Stop(Exception):
    """Its argument is the reason."""


class DirectSearchRunner(Runner):
    def finish(
        self, bound: Binding, inputs: Inputs, observer: Observer | None, verbose: bool, traces: list[np.ndarray]
    ) -> RawResult:
        search = _Evaluations(self, bound)
        with live_display(verbose) as show:

            def report() -> bool:
                show(nit := len(search.trace) - 1, row := np.array(search.trace[-1]))
                return bool(nit and observer and observer(search.at_best(self.at_row, inputs, nit, row)))

            reason = search.run(report)
        raw = search.at_best(self.read, inputs, np.ravel(search.trace if reason != Reason.CROSSED else []))
        (first, *_), (cost, _, optimality, violation, _) = search.trace[0], search.trace[-1]
        return raw._replace(outcome=[reason, len(search.trace) - 1, cost, first, optimality, violation, 0.0])


class _Evaluations:
    """Runs the program for a search, and keeps the trace, the limits and the best point."""

    def __init__(self, runner: Runner, bound: Binding) -> None:
        self._runner, self._bound, self._began = runner, bound, perf_counter()
        self._own, self._progress = cast(Cobyla, runner.executable.method), runner.executable.progress
        constraints = runner.executable.problem.constraints
        sizes = [bound.data.size(c.rows) for c in constraints]
        equal = np.repeat([c.equality for c in constraints], sizes).astype(bool)
        self._rows, self.trace = 1 + len(equal), list[list[float]]()
        first = self._values(np.zeros(self._own.point.columns))
        tol = max(min(bound.space[self._progress.tol], FIRST_RADIUS), 1e-15)
        with bound.space.memory.active():
            start, below, above = bound.space.get(self._own.room.buffer).reshape(3, -1)
        self._search = DirectSearch(start, below, above, equal, first, tol)
        self._record(best=True)

    def _values(self, step: np.ndarray) -> np.ndarray:
        space = self._bound.space
        with space.memory.active():
            space.put(self._own.step, step)
            space.run()
            return np.r_[space.get(self._own.values)[: self._rows], space.get(self._own.tails)[0]]

    def _record(self, best: bool) -> None:
        space, search = self._bound.space, self._search
        if best:
            with space.memory.active():
                self._point = self._runner.executable.trials.fetch(self._bound, space.memory.copy)
        cost, violation = self._runner.executable.sign * search.values[0], search.violations(search.values)
        self.trace.append([cost, perf_counter() - self._began, search.optimality(), violation.max(initial=0), 0])

    def _judge(self, evidence: Evidence) -> Reason:
        space, termination = self._bound.space, self._own.termination
        measured = termination.initial_cost, termination.cost, termination.noise, self._own.gain
        for variable, value in zip(measured, evidence):
            space[variable] = value
        space[self._own.judging] = True
        self._values(self._search.step)
        return Reason(int(space[self._progress.reason]))

    def at_best(self, read: Any, *args: Any) -> Any:
        """`read` sees the best point in place of the start."""
        bound, placements, memory = self._bound, self._runner.executable.placements, self._bound.space.memory
        with memory.active():
            start = placements.fetch(bound, memory.copy)
            placements.place(bound, self._point)
            found = read(bound, *args)
            placements.place(bound, start)
        return found

    def run(self, report: Callable[[], bool]) -> Reason:
        space, progress = self._bound.space, self._progress
        reason = Reason(int(space[progress.reason]))
        if reason or not np.isfinite(self.trace[0]).all():
            return reason or Reason.NOT_FINITE

        def evaluate(step: np.ndarray) -> np.ndarray:
            stops = {
                Reason.CANCELLED: report() or self._runner.interrupt.reason,
                Reason.MAX_ITERATIONS: len(self.trace) > space[progress.max_iter],
                Reason.TIME_LIMIT: perf_counter() - self._began >= space[progress.time_limit],
            }
            if why := next((why for why, due in stops.items() if due), None):
                raise _Stop(why)
            values = self._values(step)
            self._record(self._search.consider(step, values))
            return values

        try:
            with np.errstate(all="ignore"):
                reason = self._search.run(evaluate, self._judge)
        except _Stop as stop:
            return cast(Reason, stop.args[0])
        self.trace[-1][2] = self._search.optimality()
        report()
        return reason
