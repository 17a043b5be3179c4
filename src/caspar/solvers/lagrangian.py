"""General constraints for any method that keeps bounds: minimise cost + penalty, update the multipliers, and repeat.

Constraint i weighs ρ · F / sᵢ², where F and sᵢ are how much the cost and the gap change as the unknowns move by their
own size. So ρ has no units.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable

from caspar.graph.node import BOOL, F64, Node, Scalar, finite, make, maximum, minimum, select, sqrt
from caspar.program.language import Buffer, Procedure, Var, lanes, loop, when
from caspar.solvers.course import Course
from caspar.solvers.objective import Objective, as_stage
from caspar.solvers.penalty import Penalty
from caspar.solvers.progress import Progress, Reason
from caspar.solvers.termination import ROUNDING
from caspar.terms.kernels import Stages
from caspar.terms.point import Point
from caspar.terms.scales import variance
from caspar.terms.setup import Setup
from caspar.terms.stage import Source, runtime_size

#: ρ grows whenever a round has left more than the share PROGRESS of the error.
FIRST_RHO, GROWTH, MOST_RHO, PROGRESS = 10.0, 10.0, 1e20, 0.25
FIRST_TOLERANCE = 1e-3
#: Once the penalty outweighs the cost by this much, a minimum of their sum is one of the violation.
OVERWHELMING = 1e8


def with_own_stages(point: Point, setup: Setup) -> Point:
    """The same unknowns for a second user: a method may be keeping results in the buffers of the first."""
    twin = copy.copy(point)
    twin.stages = Stages(setup)
    return twin


class AugmentedLagrangian(Course):
    def __init__(self, progress: Progress, point: Point, cost: Node, penalty: Penalty, setup: Setup) -> None:
        super().__init__(progress)
        self.point = with_own_stages(point, setup)
        self.tol, self._penalty, self._cost, self._m = Var(), penalty, as_stage(cost), penalty.m
        names = "multiplier", "weight", "floor", "gap", "spread", "resolution"
        self._multiplier, self._weight, self._floor, self._gap, self._spread, self._resolution = (
            Buffer(name, F64, penalty.m) for name in names
        )
        self.memory = {"multipliers": Buffer("multipliers", F64, penalty.m)}
        setup.step(lambda bound: bound.space.put(self._floor, penalty.floors(bound.data)))
        switch, self._penalised = Source(runtime_size(1)), Buffer("penalised", F64, 1)
        setup.provide({penalty.multiplier: self._multiplier, penalty.weight: self._weight})
        setup.provide({penalty.floor: self._floor, switch: self._penalised})
        self.objective = Objective(self.point, as_stage(cost + make("gate", penalty.value(), switch.read(0))))
        self._kept = [Buffer("kept", F64, segment.x.size) for segment in point.segments]
        self._plain_cost, self._violation, self._rho, self._cost_scale = Var(), Var(), Var(), Var()
        self._last_error, self._last_broken, self._due, self._retreat = Var(), Var(), Var(BOOL), Var(BOOL)
        self._evaluate, self._survey = Procedure(self._evaluate_gaps), Procedure(self._survey_gaps)
        self._keep, self._restore = Procedure(lambda: self._copy(False)), Procedure(lambda: self._copy(True))

    def prepare(self) -> None:
        earlier, cold = self.memory["multipliers"], Var()
        cold.set(0)
        with lanes(self._m) as i:
            cold.raise_to(~finite(earlier[i]))
        with lanes(self._m) as i:
            self._multiplier[i], self._weight[i] = select(cold > 0, 0.0, maximum(earlier[i], self._floor[i])), 1.0
        self._rho.set(FIRST_RHO)
        self._due.set(True)
        self._last_error.set(math.inf)
        self._last_broken.set(math.inf)
        self.tol.set(maximum(self.progress.tol, cold * FIRST_TOLERANCE))

    def remember(self) -> None:
        with lanes(self._m) as i:
            self.memory["multipliers"][i] = self._next_multiplier(i)

    def record(self, **values: Scalar) -> None:
        self._evaluate()
        self.progress.record(**values | {"cost": self._plain_cost, "violation": self._violation})

    def run(self, minimise: Callable[[], None]) -> None:
        progress = self.progress
        self.resume()
        with loop(progress.going):
            with when(self._due):
                self._weigh()
                self._due.set(False)
            minimise()
            with when(self.ended(Reason.STATIONARY, Reason.ROUNDING, Reason.STALLED, Reason.UNBOUNDED)):
                self._judge_round()

    def _weigh(self) -> None:
        f = self.objective
        self._keep()
        self._penalised[0] = 0
        f.attempt(0)
        f.advance()
        self._penalised[0] = 1
        scale = maximum(f.swing, 0.01 * self._cost_scale)
        self._cost_scale.set(select((scale > 0) & finite(scale), scale, select(f.magnitude > 0, f.magnitude, 1.0)))
        self._evaluate()
        self._survey()
        with lanes(self._m) as i:
            self._weight[i] = self._rho * self._cost_scale / self._spread[i] ** 2

    def _judge_round(self) -> None:
        """The method has stopped. Let that stand, give another reason, or begin the next round."""
        progress, error, broken, excess, pressure, unmet = self.progress, Var(), Var(), Var(), Var(), Var()
        self._survey()
        for measurement in (error, broken, excess, pressure, unmet):
            measurement.set(0)
        with lanes(self._m) as i:
            c, spread, y = self._gap[i], self._spread[i], self._next_multiplier(i)
            slack, violation = y.eq(self._floor[i]), self._broken(i)  # if not slack, it must hold as an equality
            allowed = progress.tol * minimum(spread, 1.0) + self._resolution[i]
            error.raise_to(select(slack, self._multiplier[i] / self._weight[i], abs(c)) / spread)
            broken.raise_to(violation)
            unmet.raise_to(select(slack, 0.0, abs(c) - allowed))
            excess.raise_to(violation - progress.tol * spread - self._resolution[i])
            pressure.raise_to(abs(y) * violation)
        diverged, stalled, tight = self.ended(Reason.UNBOUNDED), self.ended(Reason.STALLED), self.tol <= progress.tol
        done = select(diverged, excess <= 0, (unmet <= 0) & tight)
        hopeless = (excess > 0) & (pressure >= OVERWHELMING * self._cost_scale) & (broken >= 0.9 * self._last_broken)
        with when(~done):
            self.begin_again()
            with when((hopeless & ~diverged) | (self._rho >= MOST_RHO)):
                progress.reason.set(select(hopeless & ~diverged & ~stalled, Reason.INFEASIBLE, Reason.STALLED))
            with when(progress.running()):
                slow = (error > PROGRESS * self._last_error) & (unmet > 0)
                self._rho.set(self._rho * select(diverged, GROWTH**2, select(slow, GROWTH, 1.0)))
                self._due.set(True)
                self._retreat.set(diverged)
                with when(~diverged):
                    self.tol.set(select(unmet <= 0, progress.tol, maximum(minimum(self.tol, error) / 10, progress.tol)))
                    self._last_error.set(error)
                    self._last_broken.set(broken)
        with when(progress.running() & self._retreat):  # the penalty was too weak to hold the cost
            self._restore()
        with when(progress.running() & ~self._retreat), lanes(self._m) as i:
            self._multiplier[i] = self._next_multiplier(i)

    def _next_multiplier(self, i: Node) -> Node:
        return maximum(self._multiplier[i] + self._weight[i] * self._gap[i], self._floor[i])

    def _broken(self, i: Node) -> Node:
        return abs(maximum(self._gap[i], self._floor[i]))

    # The model

    def _copy(self, back: bool) -> None:
        for segment, kept in zip(self.point.segments, self._kept):
            source, to = (kept, segment.x) if back else (segment.x, kept)
            with lanes(kept.size) as i:
                to[i] = source[i]

    def _evaluate_gaps(self) -> None:
        cost, gaps = self.point.evaluate([self._cost, self._penalty.gaps])
        self._plain_cost.set(cost[0])
        self._violation.set(0)
        with lanes(self._m) as i:
            self._gap[i] = gaps[i]
            self._violation.raise_to(self._broken(i))

    def _survey_gaps(self) -> None:
        """How far each gap moves with the unknowns: by their own size or by one, and by their rounding."""
        point, sizes, squares = self.point, Buffer("sizes", F64, self.point.n), Source(self.point.n)
        least, passes = Var(), Var()
        passes.set(0)
        with loop(lambda: passes < 2):
            least.set(passes)
            for segment in point.segments:
                scales = segment.scales()
                with lanes(segment.count) as i:
                    for j, size in zip(segment.columns(i), scales(i)):
                        sizes[j] = maximum(size, least) ** 2
            stage = variance(point.derivatives, point.perturbed([self._penalty.gaps])[0], squares.read)
            (moved,) = point.evaluate([stage], {squares: sizes.__getitem__})
            with lanes(self._m) as i:
                square = select(finite(moved[i]), moved[i], 0.0)
                spread = sqrt(square + self._gap[i] ** 2)
                self._resolution[i] = select(least > 0, self._resolution[i], 4 * ROUNDING * sqrt(square))
                self._spread[i] = select(spread > 0, spread, 1.0)
            passes.set(passes + 1)
