"""SciPy's COBYLA over the compiled model. An iteration is an evaluation, and the point is the best so far."""

from __future__ import annotations

import math
from contextlib import suppress
from time import perf_counter
from typing import Any, cast

import numpy as np

from caspar.api.inputs import Inputs
from caspar.api.single import Callback, Left, Single
from caspar.api.watch import live_display
from caspar.solvers.progress import UNBOUNDED, Reason
from caspar.terms.setup import Binding

#: The first radius, relative to each unknown's size or to one. And what counts as feasible, at the least.
FIRST_RADIUS, FEASIBLE = 0.5, 1e-8


class _Stop(Exception):
    pass


class DerivativeFree(Single):
    def _finish(self, bound: Binding, inputs: Inputs, callback: Callback | None, verbose: bool) -> Left:
        bound.notes[self], search = False, _Search(self, bound)
        with live_display(verbose) as show:

            def report() -> bool:
                show(len(search.trace) - 1, np.array(search.trace[-1:]))
                nit, row = len(search.trace) - 1, np.array(search.trace[-1])
                return bool(nit and callback and callback(search.as_step(self._step, inputs, nit, row)))

            reason = search.run(report)
        values, memory = search.as_step(self._read, inputs)
        trace = np.array(search.trace if reason != Reason.CROSSED else []).reshape(-1, 5)
        (first, *_), (cost, _, radius, violation, _) = search.trace[0], search.trace[-1]
        radius = search.tol if reason == Reason.STATIONARY else radius
        return [reason, len(search.trace) - 1, cost, first, radius, violation, 0.0], values, memory, trace


class _Search:
    """Steps are in units of the start's entries."""

    def __init__(self, single: Single, bound: Binding) -> None:
        self._single, self._bound = single, bound
        self._own = cast(Any, single.compiled.method)
        space, progress, problem = bound.space, single.compiled.progress, single.origin.problem
        self.tol, self._began = max(min(space[progress.tol], FIRST_RADIUS), 1e-15), perf_counter()
        self._feasible, self.trace, self._best = max(self.tol, FEASIBLE), list[list[float]](), (math.inf, math.inf)
        sizes = [math.prod(bound.data.size(axis.size) for axis in c.gap.axes) for c in problem.constraints]
        self._equal = np.repeat([c.equality for c in problem.constraints], sizes).astype(bool)
        self._last: tuple[bytes, np.ndarray] = b"", np.zeros(0)
        self._point: list[Any] = []
        self._evaluate(np.zeros(self._own.point.columns))
        self._unit, self._below, self._above = self._room()

    def _room(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        space, parts = self._bound.space, []
        with space.memory.active():
            for segment in self._own.point.segments:
                limits, count = segment.limits, segment.family.blocks * segment.family.dof
                x = np.zeros(count) if segment.family.manifold else space.get(segment.x)
                ends = [
                    space.get(end) - x if end else x * 0 + far
                    for end, far in ((limits.lower, -np.inf), (limits.upper, np.inf))
                ]
                parts.append(
                    [np.maximum(abs(x), 1), *np.where(space.get(limits.fixed) if limits.fixed else 0, 0, ends)]
                )
        unit, below, above = np.hstack(parts)
        return np.minimum(unit, above - below), below, above

    def _evaluate(self, step: np.ndarray) -> np.ndarray:
        space = self._bound.space
        with space.memory.active():
            space.put(self._own.step, step)
            space.run()
            values = space.get(self._own.values)[: 1 + len(self._equal)]
            violation = float(np.max(np.where(self._equal, abs(values[1:]), values[1:]), initial=0))
            rank = violation if not violation <= self._feasible else 0.0, values[0]
            if not self.trace or (np.isfinite(values).all() and rank < self._best):
                self._best, self._at, self._violation = rank, step, violation
                self._point = [space.copy(segment.trial) for segment in self._own.point.segments]
        radius, sign = float(np.max(abs(step - self._at), initial=0)), self._single.origin.problem.sign
        self.trace.append(
            [sign * self._best[1], perf_counter() - self._began, radius or FIRST_RADIUS, self._violation, 0]
        )
        return values

    def as_step(self, read: Any, *args: Any) -> Any:
        """`read` sees the best point in place of the start."""
        space, segments = self._bound.space, self._own.point.segments
        with space.memory.active():
            start = [space.copy(segment.x) for segment in segments]
            for segment, x in zip(segments, self._point):
                space.put(segment.x, x)
            found = read(self._bound, *args)
            for segment, x in zip(segments, start):
                space.put(segment.x, x)
        return found

    def run(self, report: Any) -> Reason:
        from scipy import optimize  # slow to import

        space, progress, free = self._bound.space, self._single.compiled.progress, self._unit > 0
        reason = Reason(int(space[progress.reason]))
        if reason or not np.isfinite(self.trace[0]).all():
            return reason or Reason.NOT_FINITE

        def values(scaled: np.ndarray) -> np.ndarray:
            nonlocal reason
            if scaled.tobytes() != self._last[0]:
                stops = {
                    Reason.CANCELLED: report() or self._single.interrupt.reason,
                    Reason.UNBOUNDED: self._best[1] < -UNBOUNDED and not self._best[0],
                    Reason.MAX_ITERATIONS: len(self.trace) > space[progress.max_iter],
                    Reason.TIME_LIMIT: perf_counter() - self._began >= space[progress.time_limit],
                }
                if reason := next((why for why, due in stops.items() if due), Reason.RUNNING):
                    raise _Stop
                step = np.zeros(len(free))
                step[free] = scaled * self._unit[free]
                self._last = scaled.tobytes(), self._evaluate(step)
            return self._last[1]

        def slack(scaled: np.ndarray) -> np.ndarray:
            return np.r_[-values(scaled)[1:], values(scaled)[1:][self._equal]]

        settings = {
            "rhobeg": FIRST_RADIUS,
            "tol": self.tol,
            "catol": self._feasible,
            "maxiter": 2**30 // (free.sum() + 9) ** 2,
        }
        with suppress(_Stop):
            ended = (
                not free.any()
                or optimize.minimize(
                    lambda scaled: values(scaled)[0],
                    np.zeros(free.sum()),
                    method="COBYLA",
                    bounds=optimize.Bounds(*(end[free] / self._unit[free] for end in (self._below, self._above))),
                    constraints=[{"type": "ineq", "fun": slack}] * bool(len(self._equal)),
                    options=settings,
                ).success
            )
            report()
            reason = Reason.INFEASIBLE if self._best[0] else Reason.STATIONARY if ended else Reason.STALLED
        return reason
