"""The iterations: linearise, solve the subproblem, and search along its step (Nocedal and Wright, algorithm 18.3).

With `max_iter=1` that is the real-time iteration (Diehl, Bock and Schlöder, 2005).

A Gauss-Newton step cannot tell a minimum from a saddle. So every verdict is the interior point's, which goes on from
where the steps have become short; or from where they fail, or stop making progress.
"""

from __future__ import annotations

from math import inf, nan

from caspar.execution.progress import Reason
from caspar.ir.program.language import Var, break_if, clear, loop, when
from caspar.ir.scalar.node import BOOL, Node, finite, select
from caspar.solvers.nlp.algorithm import InteriorPointLoop
from caspar.solvers.nlp.sqp.line_search import MeritSearch
from caspar.solvers.nlp.sqp.step import SqpStep
from caspar.solvers.nlp.start import Mode

#: The interior point takes over after so many steps that are no shorter than half the shortest before them.
PATIENCE = 8
#: So it does where the active set has settled, after so many steps that each keep this share of the one before.
LINEAR_STEPS, LINEAR = 3, 0.3
#: It does not take over from a failure unless it has so many iterations left.
FEW = 10


class SqpLoop:
    def __init__(self, interior: InteriorPointLoop) -> None:
        self.interior, self.it, self.progress = interior, interior.it, interior.progress
        self.step = SqpStep(interior.residuals, interior.newton.kkt)
        self.line = MeritSearch(self.step)
        self._handed_over = Var(BOOL)
        self._shortest, self._previous, self._slow_steps, self._linear_steps = (Var() for _ in range(4))

    def _is_real_time(self) -> Node:
        return self.progress.max_iter.eq(1)

    def _has_few_left(self) -> Node:
        return self.progress.max_iter - self.progress.nit < FEW

    def stage(self) -> None:
        progress = self.progress
        with when(progress.max_iter.eq(0)):
            self._handed_over.set(True)
        with when(~self._handed_over):
            progress.resume(progress.started)
        with loop(lambda: progress.going() & ~self._handed_over):
            with when(~progress.started):
                self.begin()
            self.measure()
            progress.checkpoint()
            self.take_step()
            break_if(~progress.running())
            self.consider_handing_over()
            progress.count_step()
        with when(self._handed_over):
            self.interior.stage()

    def begin(self) -> None:
        """A real-time iteration has the units of its warm start, and no verdict to prepare for."""
        it, start = self.it, self.interior.start
        with when(~self._is_real_time() | ~start.is_warm()):
            self.interior.survey()
        with when(~start.is_warm()):
            for multipliers in (it.y, it.z_lower, it.z_upper):
                multipliers.assign(0.0)
        clear(it.mu)
        self.line.begin()
        self._shortest.set(inf)
        self._previous.set(inf)
        self.progress.started.set(True)

    def measure(self) -> None:
        """The optimality is the length of the step from here; at the last point, of the step that led there."""
        it, progress, slacks, defined = self.it, self.progress, self.interior.slacks, Var(BOOL)
        defined.set(finite(it.current.cost + it.current.violation))
        with when(defined & (progress.nit < progress.max_iter)):
            with when(it.cones.count > 0):
                self.line.leave_apexes()
            self.step.find()
        slacks.measure()
        progress.record(
            cost=slacks.cost,
            violation=slacks.violation,
            optimality=select(defined, self.step.length, nan),
            damping=self.step.qp.regularisation,
        )
        progress.gradient.set(nan)
        progress.stop(~defined, Reason.NOT_FINITE)
        progress.stop(progress.nit >= progress.max_iter, Reason.MAX_ITERATIONS)

    def take_step(self) -> None:
        """Conflicting limits are left to the interior point, if it can come. If not, any finite step beats none.
        A controller with a few iterations takes whole steps, as the merit function would hold it back."""
        line = self.line
        line.unjudged.set(self._is_real_time() | (self.interior.start.is_warm() & (self.progress.max_iter < FEW)))
        line.insistent.set(self._has_few_left())
        clear(line.accepted)
        with when(line.insistent | ~self.step.has_conflict()):
            line.search()
        self.progress.stop(line.insistent & ~line.accepted, Reason.NOT_FINITE)

    def consider_handing_over(self) -> None:
        it, progress, step, line = self.it, self.progress, self.step, self.line
        self._slow_steps.set(select(step.length < self._shortest / 2, 0.0, self._slow_steps + 1))
        self._shortest.set(select(self._slow_steps.eq(0), step.length, self._shortest))
        shrinks_slowly = step.guessed & (it.alpha >= 1) & (step.length > LINEAR * self._previous)
        self._linear_steps.set(select(shrinks_slowly, self._linear_steps + 1, 0.0))
        self._previous.set(step.length)
        failed = (~line.accepted | (self._slow_steps >= PATIENCE) | line.is_short()) & ~self._has_few_left()
        linear = (self._linear_steps >= LINEAR_STEPS) & ~self._has_few_left()
        arrived = (line.is_short() | linear) & ~step.has_conflict() & ~self._is_real_time()
        with when(arrived | failed):
            self._handed_over.set(True)
            mode = select(
                arrived, Mode.HOT, select(line.accepted | self.interior.start.is_warm(), Mode.WARM, Mode.COLD)
            )
            change = abs(progress.sign * progress.initial_cost - progress.offset - it.current.cost)
            self.interior.go_on(mode, change)
