"""Graduated non-convexity: minimise ever narrower surrogates of a loss, each from where the last one ended.

No one family of surrogates serves all problems. A convex one forgets a bad start, but lets false loop closures fold a
supple map; a local one keeps the map's shape, but cannot close a loop that has drifted far. So there are several
descents, each from the best point so far, and the loss itself judges between them. Only a final one gives a verdict.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from caspar.compiler.codegen.prologue import move_inside
from caspar.execution.progress import Progress, Reason
from caspar.execution.setup import Setup
from caspar.ir.program.language import Buffer, Procedure, Var, clear, lanes, loop, otherwise, when
from caspar.ir.scalar.node import (
    BOOL,
    F64,
    ONE,
    ZERO,
    Node,
    Scalar,
    cast,
    const,
    finite,
    make,
    maximum,
    minimum,
    select,
    total,
)
from caspar.ir.stages import Stage
from caspar.solvers.common.lagrangian import with_own_stages
from caspar.solvers.common.outer_loop import OuterLoop
from caspar.solvers.least_squares.surrogate import Surrogate
from caspar.solvers.least_squares.systems.system import System

#: Each level divides the width by this. The first is no wider than can be squared.
NARROWING, WIDEST = 2.0, 1e100
#: A level ends with a step that gains less than this part of its cost.
SETTLED = 1e-3
#: Measurements that differ by less than this part are of the same point and data.
SAME = 1e-9
#: How the method may end a level by itself.
_ENDS = Reason.STATIONARY, Reason.ROUNDING, Reason.STALLED, Reason.PLATEAU, Reason.ILL_CONDITIONED


class Descent(NamedTuple):
    #: The convex surrogate's share in the blend.
    convexity: float
    #: The first width over the greatest s / a². The convex part pulls the farthest row with 1 - 1/√margin of its most.
    margin: float
    #: The most steps in a level.
    steps: int
    #: The least steps in the first level, unless it converges. Damped steps gain little, however far the minimum is.
    opening: int = 0
    #: The weight may be level up to this part of a²·w.
    core: float = 0


#: In turn. The final descent, of the loss itself, comes after them.
DESCENTS = Descent(0, 2, 2), Descent(0.1, 2, 2), Descent(1, 256, 10, 30, 1 / 256)
FINAL = len(DESCENTS)


class Graduation(OuterLoop):
    """The costs that it records are those of the loss itself. A surrogate's optimality says nothing, so it is NaN."""

    def __init__(self, progress: Progress, system: System, surrogate: Surrogate, cost: Stage, setup: Setup) -> None:
        super().__init__(progress)
        self._system, point = system, system.point
        assert point
        self._point, self._surrogate, self._cost_stage = with_own_stages(point, setup), surrogate, cost
        shape = surrogate.width, surrogate.convexity, surrogate.bluntness
        self._shape = {source: Buffer("shape", F64, 1) for source in shape}
        setup.provide(self._shape)
        self._descent, self._width, self._bluntness = Var(), Var(), Var()
        #: At the current point: the cost, the greatest and a typical s / a², and how many rows are rejected.
        self._cost, self._worst, self._typical, self._rejected = Var(), Var(), Var(), Var()
        #: How many rejections have been through a graduation. A final descent that ends with more calls for another.
        self._examined = Var()
        #: The surrogate's cost, the steps that have lowered it, and how many the level must have.
        self._level_cost, self._steps, self._least_steps = Var(), Var(), Var()
        #: Whether a level has ended; and whether the next begins at the same point, which makes no iteration.
        self._due, self._narrowed = Var(BOOL), Var(BOOL)
        *self._starts, size = accumulate((segment.x.size for segment in point.segments), initial=const(0))
        self._best, self._best_cost = Buffer("best", F64, size), Var()
        self.memory = {"graduation": Buffer("graduation", F64, 6), "graduation point": self._best}
        self._measure, self._keep = Procedure(self._measure_point), Procedure(lambda: self._copy(swap=False))
        self._swap = Procedure(lambda: self._copy(swap=True))

    def prepare(self) -> None:
        """A warm start goes on with a graduation that was cut short, unless the point or the data have changed."""
        self._measure()
        descent, width, examined, cost, worst, owed = (self.memory["graduation"][k] for k in range(6))
        same = (abs(self._cost - cost) <= SAME * abs(cost)) & (abs(self._worst - worst) <= SAME * worst)
        midway = same & (descent < FINAL) & finite(self._best[0])
        self._descent.set(select(midway, descent, FINAL))
        self._width.set(select(midway, width, 1.0))
        self._least_steps.set(select(midway, owed, 0.0))
        self._examined.set(examined)
        self._best_cost.set(select(midway, self._cost, math.inf))
        with when(~self._is_final()):
            self._swap()
        with when(~finite(self.memory["graduation"][0])):
            self._examined.set(0)
            self._begin_descent(0)
        clear(self._narrowed)
        self._begin_level()

    def remember(self) -> None:
        """A solve that is cut short ends at the best point, and leaves the one that it had reached in the memory."""
        progress = self.progress
        with when(~self._is_final()):
            self._swap()
            self._measure()
        progress.cost.set(progress.sign * (progress.offset + self._cost))
        examined = select(self._is_final(), minimum(self._examined, self._rejected), self._examined)
        owed = maximum(self._least_steps - self._steps, 0.0)
        for k, value in enumerate([self._descent, self._width, examined, self._cost, self._worst, owed]):
            self.memory["graduation"][k] = value

    def run(self, minimise: Callable[[], None]) -> None:
        progress = self.progress
        self.resume()
        with loop(progress.going):
            with when(self._due):  # not before a pause, at which the host reads the point that was recorded
                self._next_level()
            self._shape[self._surrogate.width][0] = self._width
            self._shape[self._surrogate.convexity][0] = self._setting("convexity")
            self._shape[self._surrogate.bluntness][0] = self._bluntness
            minimise()
            self._due.set(super().ended(*_ENDS) & ~self._is_last())
            progress.reason.set(select(self._due, Reason.RUNNING, progress.reason))

    def ended(self, *reasons: Reason) -> Node:
        return super().ended(*reasons) & self._is_last()

    def continues(self) -> Node:
        return self._narrowed.node()

    def begun(self) -> None:
        self.changed.set(self.changed & ~self._narrowed)
        super().begun()

    def record(self, **values: Scalar) -> None:
        progress, cost = self.progress, Var()
        cost.set(values["cost"])
        with when(~self._narrowed):
            self._measure()
            self._cost.set(select(self._is_final(), cost, self._cost))
            self._keep_if_best()
            # A graduation that goes on was started from its best point.
            shown = select(progress.nit.eq(0) & (self._best_cost < self._cost), self._best_cost, self._cost)
            optimality = select(self._is_final(), values["optimality"], math.nan)
            progress.record(**values | {"cost": shown, "optimality": optimality})
        gain = self._level_cost - cost
        self._steps.set(self._steps + select(gain > 0, 1, 0))
        enough = (gain < SETTLED * cost) | (self._steps >= self._setting("steps"))
        settled = (gain > 0) & enough & (self._steps >= self._least_steps)
        progress.stop(settled & ~self._is_final(), Reason.STALLED)
        self._level_cost.set(cost)
        self._narrowed.set(False)

    def _setting(self, name: str) -> Node:
        """A field of the present descent, or 0 in the final one."""
        return ZERO + total(select(self._descent.eq(k), float(getattr(x, name)), 0.0) for k, x in enumerate(DESCENTS))

    def _is_final(self) -> Node:
        return self._descent.eq(FINAL)

    def _is_last(self) -> Node:
        return self._is_final() & (self._rejected <= self._examined)

    def _next_level(self) -> None:
        self._narrowed.set(self._width > 1)
        with when(self._narrowed):
            self._width.set(maximum(self._width / NARROWING, 1.0))
            self._least_steps.set(0)
        with otherwise():
            with when(self._best_cost < self._cost):
                self._swap()
                self._keep()
                self._measure()
            following = select(self._is_final(), 0, self._descent + 1)
            self._begin_descent(select(self._rejected > 0, following, FINAL))
            if self._system.direct:  # the weights change by many orders, so the D that it keeps would damp every step
                self._system.forget()
        self._begin_level()
        self.begin_again()

    def _begin_descent(self, descent: Scalar) -> None:
        """At first, every row has some weight."""
        self._descent.set(descent)
        self._least_steps.set(self._setting("opening"))
        width = self._worst * self._setting("margin")
        self._width.set(select(self._is_final(), 1.0, minimum(maximum(width, 1.0), WIDEST)))
        self._examined.set(select(self._is_final(), math.inf, self._examined))

    def _begin_level(self) -> None:
        clear(self._due, self._steps)
        # Rows that fit exactly would outweigh all others, and pin the point. So those that fit better than is typical
        # weigh the same. A core as wide as the worst row would let one wild reading throw the point away.
        core = minimum(self._setting("core") * self._width, self._typical)
        self._bluntness.set(maximum(core * self._width, 1.0))
        self._level_cost.set(math.nan)

    def _keep_if_best(self) -> None:
        with when(self._cost <= self._best_cost):
            self._best_cost.set(self._cost)
            self._keep()

    # The model

    def _copy(self, swap: bool) -> None:
        for segment, start in zip(self._point.segments, self._starts):
            with lanes(segment.x.size) as i:
                current = segment.x[i]
                if swap:
                    segment.x[i] = self._best[start + i]
                self._best[start + i] = current
        if swap:  # a point from an earlier solve may have had other bounds
            move_inside(self._point, Var())

    def _measure_point(self) -> None:
        surrogate = self._surrogate
        unwidened = {
            surrogate.width: lambda _: ONE,
            surrogate.convexity: lambda _: ZERO,
            surrogate.bluntness: lambda _: ONE,
        }
        cost, misfits = self._point.evaluate([self._cost_stage, surrogate.misfits], unwidened)
        self._cost.set(cost[0])
        clear(self._worst, self._rejected, self._typical)
        with lanes(surrogate.misfits.size) as i:
            self._worst.raise_to(misfits[i])
            self._rejected.add(select(misfits[i] > 1, 1.0, 0.0))
            self._typical.add(make("log", minimum(1 + misfits[i], WIDEST)))  # for the geometric mean
        self._typical.set(make("exp", self._typical / maximum(cast(surrogate.misfits.size, F64), 1.0)))
