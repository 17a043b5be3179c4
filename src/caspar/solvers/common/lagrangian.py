"""General constraints for any method that keeps bounds: minimise cost + penalty, update the multipliers, and repeat.

This is the bound-constrained Lagrangian method (Nocedal and Wright, section 17.4). Constraint i weighs ρ · F / sᵢ²,
where F and sᵢ are the scales of the cost and of the gap. So ρ has no units.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable

from caspar.compiler.codegen.kernels import Stages
from caspar.compiler.codegen.point import Point
from caspar.execution.progress import Progress, Reason
from caspar.execution.setup import Setup
from caspar.ir.program.language import Buffer, Procedure, Var, clear, lanes, loop, otherwise, when
from caspar.ir.scalar.node import BOOL, F64, INT, Node, Scalar, finite, make, maximum, minimum, select
from caspar.ir.stages import Source, runtime_size
from caspar.solvers.common.equilibration import MOST_TIGHTENING, Equilibration
from caspar.solvers.common.objective import Objective, as_stage
from caspar.solvers.common.outer_loop import OuterLoop
from caspar.solvers.common.penalty import Penalty
from caspar.solvers.common.second_order import SecondOrderTest
from caspar.solvers.common.termination import ROUNDING, Termination, ratio

#: ρ grows whenever a round has left more than the share PROGRESS of the error.
FIRST_RHO, GROWTH, MOST_RHO, PROGRESS = 10.0, 10.0, 1e20, 0.25
FIRST_TOLERANCE = 1e-3
#: Once the penalty outweighs the cost by this much, the point is tested as a minimum of the violation alone. No more
#: than the share after it may be left to gain there.
OVERWHELMING, LEAST_VIOLATION = 1e8, 1e-8
#: From this ρ on, a row that is still broken by over so many times its variation weighs as if it were no further off.
STUBBORN_RHO, FAR_OFF = 1e4, 1e3
#: A round is cut short once the cost has fallen by so many of its scales, as it may along a curve.
RUNAWAY = 1e20
#: The rounding of an overwhelming penalty can hide the cost's slope. So the first answer under one is tried at this ρ.
RELAXED_RHO = 1e3
#: Where multipliers grow without bound, so does the effect of the rows' rounding. It excuses this share of the cost.
MOST_EXCUSED = 1e-7


def with_own_stages(point: Point, setup: Setup) -> Point:
    """The same unknowns for a second user: a method may be keeping results in the buffers of the first."""
    twin = copy.copy(point)
    twin.stages = Stages(setup, operations=point.stages.operations)
    return twin


class AugmentedLagrangian(OuterLoop):
    def __init__(self, progress: Progress, point: Point, cost: Node, penalty: Penalty, setup: Setup) -> None:
        super().__init__(progress)
        self.point = with_own_stages(point, setup)
        self.tol, self._penalty, self._cost, self._m = Var(), penalty, as_stage(cost), penalty.m
        self._multiplier, self._weight, self._floor, self._gap = (
            Buffer(name, F64, penalty.m) for name in ("multiplier", "weight", "floor", "gap")
        )
        self.memory = {"multipliers": Buffer("multipliers", F64, penalty.m)}
        setup.step(penalty.floors(self._floor))
        counts, self._counts = Source(runtime_size(2)), Buffer("counts", F64, 2)
        setup.provide({penalty.multiplier: self._multiplier, penalty.weight: self._weight})
        setup.provide({penalty.floor: self._floor, counts: self._counts})
        parts = make("gate", cost, counts.read(0)) + make("gate", penalty.value(), counts.read(1))
        self.objective = Objective(self.point, as_stage(parts), progress)
        self.second_order, self._termination = SecondOrderTest(self.objective, progress), Termination(progress)
        self._scales = Equilibration(self.objective, self.point, penalty.gaps, penalty.m)
        self._kept = [Buffer("kept", F64, segment.x.size) for segment in point.segments]
        self._plain_cost, self._violation, self._rho, self._cost_scale = Var(), Var(), Var(), Var()
        # The greatest over the rows, after a round: the distance from its fixed point, by the scale; and the
        # violation, by the tolerance.
        self._error, self._excess = Var(), Var()
        self._last_error, self._last_violation = Var(), Var()
        #: A ray has been found that keeps the constraints. With a feasible point, that proves the cost unbounded.
        self._has_ray = Var(BOOL)
        self._lowest, self._relaxed = Var(), Var(BOOL)
        self._evaluate, self._survey = Procedure(self._evaluate_gaps), Procedure(self._measure_scales)
        self._keep, self._restore = Procedure(lambda: self._copy(False)), Procedure(lambda: self._copy(True))

    def prepare(self) -> None:
        earlier, cold = self.memory["multipliers"], Var()
        clear(cold, self._has_ray, self._relaxed, self._cost_scale)
        with lanes(self._m) as i:
            cold.raise_to(~finite(earlier[i]))
        with lanes(self._m) as i:
            self._multiplier[i], self._weight[i] = select(cold > 0, 0.0, maximum(earlier[i], self._floor[i])), 1.0
        self._rho.set(FIRST_RHO)
        self._last_error.set(math.inf)
        self._last_violation.set(math.inf)
        self._scales.begin()
        self.tol.set(maximum(self.progress.tol, cold * FIRST_TOLERANCE))

    def remember(self) -> None:
        with lanes(self._m) as i:
            self.memory["multipliers"][i] = self._next_multiplier(i)

    def record(self, **values: Scalar) -> None:
        self._evaluate()
        self.progress.record(**values | {"cost": self._plain_cost, "violation": self._violation})
        self.progress.stop(self._plain_cost < self._lowest, Reason.UNBOUNDED)

    def run(self, minimise: Callable[[], None]) -> None:
        progress = self.progress
        self.resume()
        with when(~progress.started & progress.running()):
            self._survey()
            self._termination.begin(self._plain_cost)
            self._weigh()
        with loop(progress.going):
            minimise()
            with when(self.ended(Reason.UNBOUNDED)):
                self._judge_ray()
            with when(self.ended(Reason.STATIONARY, Reason.ROUNDING, Reason.STALLED, Reason.PLATEAU)):
                self._judge_round()

    def _weigh(self) -> None:
        """Set up the next round."""
        self._keep()
        scale = select(self._scales.cost > 0, maximum(self._scales.cost, 0.01 * self._cost_scale), self._cost_scale)
        self._cost_scale.set(select(scale > 0, scale, select(self._plain_cost.eq(0), 1.0, abs(self._plain_cost))))
        self._lowest.set(self._plain_cost - RUNAWAY * self._cost_scale)
        with lanes(self._m) as i:
            row, variation = self._scales.row[i], self._scales.variation[i]
            stubborn = (self._rho >= STUBBORN_RHO) & (variation > 0) & (self._violation_of(i) > 0)
            scale_of_row = select(stubborn, minimum(row, FAR_OFF * variation), row)
            self._weight[i] = self._rho * self._cost_scale / scale_of_row**2
        self._count(cost=~self._has_ray, penalty=True)

    def _judge_ray(self) -> None:
        """The penalised cost has run off. Either that keeps the constraints, or the penalty was too weak."""
        scales, broken, on_ray = self._scales, Var(), Var(BOOL)
        on_ray.set(self._plain_cost >= self._lowest)
        self.point.accept(on_ray.node)
        self._survey()
        clear(broken)
        with lanes(self._m) as i:
            broken.raise_to(~(self._violation_of(i) <= scales.tolerance(i, self.progress.tol)))
        self._has_ray.set(on_ray & broken.eq(0))
        with when(self._has_ray), lanes(self._m) as i:
            self._multiplier[i] = 0.0
        with when(on_ray | (broken > 0)):
            self._rho.set(self._rho * GROWTH**2)
            self._restore()
            self._survey()
        self._weigh()
        self.begin_again()
        self.progress.stop(self._rho >= MOST_RHO, Reason.STALLED)

    def _judge_round(self) -> None:
        """The method has stopped. Give a verdict, or begin the next round."""
        progress, termination, inner, cost_error, met = self.progress, self._termination, Var(INT), Var(), Var(BOOL)
        inner.set(progress.reason)
        progress.reason.set(Reason.RUNNING)
        self._survey()
        self._measure_round(cost_error)
        progress.stop(self._has_ray & (self._excess <= 1), Reason.UNBOUNDED)
        met.set((termination.feasibility <= progress.tol) & ~termination.matters(cost_error) & ~self._has_ray)
        with when(met & (self._rho >= OVERWHELMING) & ~self._relaxed):
            self._rho.set(RELAXED_RHO)
            self._relaxed.set(True)
        with otherwise(), when(met & (self.tol <= progress.tol)):
            at_floor = inner.eq(Reason.ROUNDING)
            termination.conclude(cost_error, inner.eq(Reason.STATIONARY) | at_floor, at_floor)
            progress.stop(True, select(inner.eq(Reason.PLATEAU), Reason.PLATEAU, Reason.STALLED))
        overwhelmed = self._has_ray | (self._rho >= OVERWHELMING)
        with when(
            progress.running() & (self._excess > 1) & overwhelmed & (self._violation >= 0.9 * self._last_violation)
        ):
            self._test_infeasibility()
        progress.stop(self._rho >= MOST_RHO, Reason.STALLED)
        with when(progress.running()):
            self.begin_again()
        with when(progress.running()):
            self._next_round(met)

    def _measure_round(self, cost_error: Var) -> None:
        """The error in the cost is |λᵀc|. A row with a force on it must hold as an equality."""
        progress, termination, scales, noise = self.progress, self._termination, self._scales, Var()
        clear(self._error, self._excess, termination.feasibility, cost_error, noise)
        with lanes(self._m) as i:
            y, violation, allowed = self._next_multiplier(i), self._violation_of(i), scales.tolerance(i, progress.tol)
            slack = y.eq(self._floor[i])
            off = select(slack, 0.0, abs(self._gap[i]))
            self._error.raise_to(select(slack, self._multiplier[i] / self._weight[i], off) / scales.row[i])
            self._excess.raise_to(ratio(violation, allowed))
            termination.feasibility.raise_to(progress.tol * ratio(off, allowed))
            cost_error.add(select(scales.cost > 0, abs(y) * off, 0.0))
            noise.add(abs(y) * (scales.resolution[i] + ROUNDING * abs(y) / self._weight[i]))
        termination.stationarity.set(progress.optimality)
        termination.observe(self._plain_cost, scales.unconstrained_decrease, self.objective.noise())
        excused = minimum(noise, MOST_EXCUSED * maximum(termination.change(), scales.unconstrained_decrease))
        # A cost that ends at zero is known no better than its fall.
        termination.noise.set(termination.noise + excused + ROUNDING * minimum(scales.cost, termination.change()))

    def _test_infeasibility(self) -> None:
        """The certificate: with no cost, the weighted violation is at a minimum, far above its rounding error."""
        f, second_order, kept = self.objective, self.second_order, Buffer("kept_multiplier", F64, self._m)
        with lanes(self._m) as i:
            kept[i], self._multiplier[i] = self._multiplier[i], 0.0
        self._count(cost=False, penalty=True)
        f.attempt(0)
        f.advance()
        second_order(LEAST_VIOLATION * f.cost)
        least = ~second_order.found & (second_order.decrement <= maximum(LEAST_VIOLATION * f.cost, second_order.noise))
        stationary = f.decrement <= maximum(LEAST_VIOLATION**1.5 * f.cost, ROUNDING**2 * f.extent)
        self.progress.stop(least & stationary & (f.cost > 100 * second_order.noise), Reason.INFEASIBLE)
        with lanes(self._m) as i:
            self._multiplier[i] = kept[i]

    def _next_round(self, met: Var) -> None:
        tol = self.progress.tol
        with lanes(self._m) as i:
            self._multiplier[i] = select(self._has_ray, 0.0, self._next_multiplier(i))
        with when(met):
            self.tol.set(tol)
        with otherwise():
            slow = self._error > PROGRESS * self._last_error
            least = select(slow & (self.tol <= tol), MOST_TIGHTENING * tol, minimum(tol, self.tol))
            self._rho.set(self._rho * select(slow, GROWTH, 1.0))
            self.tol.set(maximum(minimum(self.tol, self._error) / 10, least))
        self._last_error.set(self._error)
        self._last_violation.set(self._violation)
        self._weigh()

    def _next_multiplier(self, i: Node) -> Node:
        return maximum(self._multiplier[i] + self._weight[i] * self._gap[i], self._floor[i])

    def _violation_of(self, i: Node) -> Node:
        return abs(maximum(self._gap[i], self._floor[i]))

    # The model

    def _count(self, cost: Scalar, penalty: Scalar) -> None:
        """Which parts the objective has."""
        self._counts[0], self._counts[1] = cost, penalty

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
            self._violation.raise_to(self._violation_of(i))

    def _measure_scales(self) -> None:
        f = self.objective
        self._count(cost=True, penalty=False)
        f.attempt(0)
        f.advance()
        f.calibrate()
        self._scales.measure()
        self._evaluate()
