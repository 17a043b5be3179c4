"""The iterations: linearise, solve the subproblem, and search along its step (Nocedal and Wright, algorithm 18.3).

With `max_iter=1` the whole step is taken, which is the real-time iteration (Diehl, Bock and Schlöder, 2005).

A Gauss-Newton step cannot tell a minimum from a saddle. So every verdict is the interior point's, which goes on from
where the steps have become short; or from where they fail, or stop making progress.
"""

from __future__ import annotations

from math import inf, nan

from caspar.execution.progress import Reason
from caspar.ir.program.language import Procedure, Var, break_if, clear, lanes, loop, otherwise, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, Node, finite, maximum, minimum, select, sqrt
from caspar.solvers.common.termination import ROUNDING
from caspar.solvers.nlp.algorithm import InteriorPointLoop
from caspar.solvers.nlp.sqp.active_set import ActiveSet
from caspar.solvers.nlp.sqp.predictor_corrector import PredictorCorrector
from caspar.solvers.nlp.sqp.subproblem import ELASTIC, Subproblem
from caspar.solvers.nlp.start import Mode

#: The shortest share of a step that is tried.
SHORTEST = 1e-3
#: The interior point takes over after so many steps that are no shorter than half the shortest before them.
PATIENCE = 8
#: So it does where the active set has settled, after so many steps that each keep this share of the one before.
LINEAR_STEPS, LINEAR = 3, 0.3
#: It does not take over from a failure unless it has so many iterations left.
FEW = 10


class SqpLoop:
    def __init__(self, interior: InteriorPointLoop, excess: Var) -> None:
        """`excess` is how far a measurement has set an unknown outside its bounds."""
        self._excess = excess
        self.interior, self.it, self.model, self.progress = interior, interior.it, interior.model, interior.progress
        self.qp = Subproblem(self.it, interior.newton.kkt)
        self._active_set = ActiveSet(self.qp)
        self._predictor_corrector = PredictorCorrector(self.qp, self._active_set.error)
        self._penalty = Vector.new("penalty", self.model.m)
        self._handed_over, self._gives_up, self._accepted, self._guessed = (Var(BOOL) for _ in range(4))
        #: Of the step, in units: its length, the shortest so far, and the largest multiplier of an elastic limit.
        self._length, self._shortest, self._pull, self._previous = (Var() for _ in range(4))
        self._slow_steps, self._linear_steps = Var(), Var()
        #: Σ penalty · violation at the trial point; the merit function at the iterate, and its slope along the step.
        self._penalised, self._merit, self._slope = Var(), Var(), Var()
        self._evaluate, self._accept = Procedure(self._try_step), Procedure(self._move)
        self._find_step, self._search = Procedure(self._solve_subproblem), Procedure(self._line_search)

    def _is_real_time(self) -> Node:
        return self.progress.max_iter.eq(1)

    def stage(self) -> None:
        progress = self.progress
        with when(progress.max_iter.eq(0) & self._excess.eq(0)):
            self._handed_over.set(True)
        with when(~self._handed_over):
            progress.resume()
            with when(progress.started):  # the host may have cancelled during a pause
                progress.stop_if_interrupted()
        with loop(lambda: progress.going() & ~self._handed_over):
            with when(~progress.started):
                self._begin()
            self._measure()
            progress.checkpoint()
            clear(self._accepted)
            with when(~self._has_conflict() | self._has_few_left() | (self._excess > 0)):
                self._search()
            break_if(~progress.running())
            self._consider_handing_over()
        with when(self._handed_over):
            self.interior.stage()

    def _begin(self) -> None:
        """A real-time iteration has the units of its warm start, and no verdict to prepare for."""
        it, start = self.it, self.interior.start
        with when(~self._is_real_time() | ~start.is_warm()):
            self.interior.survey()
        with when(~start.is_warm()):
            for multipliers in (it.y, it.z_lower, it.z_upper):
                multipliers.assign(0.0)
        self._penalty.assign(0.0)
        clear(it.alpha, it.mu)
        self._evaluate()
        self._accept()
        self._shortest.set(inf)
        self._previous.set(inf)
        self.progress.started.set(True)

    def _measure(self) -> None:
        """The optimality is the length of the step from here; at the last point, of the step that led there."""
        it, progress, slacks = self.it, self.progress, self.interior.slacks
        defined = Var(BOOL)
        defined.set(finite(it.current.cost + it.current.violation))
        with when(defined & ~self._gives_up & (progress.nit < progress.max_iter)):
            self._find_step()
        slacks.measure()
        optimality, damping = select(defined, self._length, nan), self.qp.regularisation
        violation = maximum(slacks.violation, self._excess)
        progress.record(cost=slacks.cost, violation=violation, optimality=optimality, damping=damping)
        progress.gradient.set(nan)
        progress.stop(~defined, Reason.NOT_FINITE)
        progress.stop(self._gives_up, Reason.CROSSED)
        progress.stop(progress.nit >= progress.max_iter, Reason.MAX_ITERATIONS)

    def _solve_subproblem(self) -> None:
        it, model, qp = self.it, self.model, self.qp
        if model.gauss_newton:
            model.eval_gauss_newton(it.y, it.cones.is_curved, it.cones.count > 0)
        else:
            self.interior.residuals.set_weights()
            model.eval_jacobian()
            model.eval_hessian(after_jacobian=True)
        qp.pose()
        clear(qp.regularisation)
        self._active_set.solve()
        self._guessed.set(self._active_set.solved & (self._active_set.guesses <= 2))
        with when(~self._active_set.solved):
            self._predictor_corrector.solve()
            self._active_set.solve()  # to take out what the barrier has left
            with when(~self._active_set.solved):
                self._predictor_corrector.publish()
        clear(self._length, self._pull, self._slope)
        with lanes(model.n) as j:
            it.dw[j] = dw = qp.step[j] * it.unit[j]
            self._length.raise_to(abs(qp.step[j]))
            self._slope.add(select(dw.eq(0), 0.0, qp.gradient[j] * dw))
        with lanes(it.size) as j:
            self._pull.raise_to(select(qp.price[j].eq(ELASTIC), abs(qp.multiplier[j]), 0.0))

    def _violation(self, i: Node, gap: Node) -> Node:
        return select(self.it.free(self.model.n + i), maximum(gap, 0), abs(gap))

    def _try_step(self) -> None:
        """Evaluate w + alpha · dw, cut back to the bounds."""
        it, model = self.it, self.model
        with lanes(model.n) as j:
            w = it.w[j] + select(it.alpha > 0, it.alpha * it.dw[j], 0.0)
            model.trial[j] = minimum(maximum(w, it.lower[j]), it.upper[j])
        with when((it.cones.count > 0) & (it.alpha > 0)):
            it.cones.bend(it.w)
        model.eval_values()
        it.trial.cost.set(model.cost)
        clear(it.trial.violation, self._penalised)
        with lanes(model.m) as i:
            violation = self._violation(i, model.gaps[i])
            it.trial.violation.raise_to(violation)
            self._penalised.add(self._penalty[i] * violation)

    def _set_penalties(self) -> None:
        """Powell's (1978) weight for each row: above its multiplier, and slow to fall."""
        it, model, qp = self.it, self.model, self.qp
        self._merit.set(it.current.cost)
        with lanes(model.m) as i:
            j, gap = model.n + i, model.gaps[i]
            needed = 1.1 * abs(qp.multiplier[j]) * it.cost_unit / it.unit[j]
            self._penalty[i] = penalty = maximum(needed, (self._penalty[i] + needed) / 2)
            predicted = select(qp.is_hard_row(j), 0.0, self._violation(i, gap + qp.step[j] * it.unit[j]))
            self._merit.add(penalty * self._violation(i, gap))
            self._slope.add(penalty * (predicted - self._violation(i, gap)))

    def _line_search(self) -> None:
        """On the ℓ₁ merit function. With too few iterations for the interior point, any finite step beats none."""
        it, progress, trial, any_will_do = self.it, self.progress, self.it.trial, Var(BOOL)
        any_will_do.set(self._is_real_time())
        with when(~any_will_do):
            self._set_penalties()
        it.alpha.set(1)
        with loop():
            self._evaluate()
            rise, noise = trial.cost + self._penalised - self._merit, 1e3 * ROUNDING * abs(self._merit)
            good = any_will_do | self._is_short() | (rise <= 1e-4 * it.alpha * minimum(self._slope, 0) + noise)
            self._accepted.set(good & finite(trial.cost + trial.violation + self._length))
            again = ~any_will_do & self._has_few_left() & (it.alpha / 2 < SHORTEST)
            break_if(self._accepted | ((it.alpha / 2 < SHORTEST) & ~again))
            it.alpha.set(select(again, 1.0, it.alpha / 2))
            any_will_do.set(any_will_do | again)
        with when(self._accepted):
            self._accept()
        with otherwise():
            clear(it.alpha)
            progress.stop(any_will_do, Reason.NOT_FINITE)

    def _move(self) -> None:
        it, model, qp = self.it, self.model, self.qp

        def moved(old: Node, j: Node) -> Node:
            return select(it.alpha > 0, old + it.alpha * (qp.multiplier[j] * it.cost_unit / it.unit[j] - old), old)

        with lanes(model.n) as j:
            it.w[j] = select(model.is_tangent(j), 0.0, model.trial[j])
            z = moved(it.z_upper[j] - it.z_lower[j], j)
            it.z_lower[j], it.z_upper[j] = maximum(-z, 0), maximum(z, 0)
        with lanes(model.m) as i:
            y = moved(it.y[i], model.n + i)
            it.y[i] = select(it.free(model.n + i), maximum(y, 0), y)
        it.current.copy(it.trial)
        model.accept()

    def _is_short(self) -> Node:
        """So short that Newton's next step meets the tolerance."""
        return self._length <= sqrt(self.progress.tol)

    def _has_conflict(self) -> Node:
        """The step is then far too long for its linearisation, as it pays any price for a little less violation."""
        return ~(self._pull < ELASTIC / 2)

    def _has_few_left(self) -> Node:
        return self.progress.max_iter - self.progress.nit < FEW

    def _consider_handing_over(self) -> None:
        it, progress, interior = self.it, self.progress, self.interior
        progress.count_step()
        self._slow_steps.set(select(self._length < self._shortest / 2, 0.0, self._slow_steps + 1))
        self._shortest.set(select(self._slow_steps.eq(0), self._length, self._shortest))
        same_set = self._guessed & (it.alpha >= 1)
        self._linear_steps.set(select(same_set & (self._length > LINEAR * self._previous), self._linear_steps + 1, 0.0))
        self._previous.set(self._length)
        failed = (~self._accepted | (self._slow_steps >= PATIENCE) | self._is_short()) & ~self._has_few_left()
        linear = (self._linear_steps >= LINEAR_STEPS) & ~self._has_few_left()
        arrived = (self._is_short() | linear) & ~self._has_conflict() & ~self._is_real_time()
        self._gives_up.set((arrived | failed) & (self._excess > 0))
        with when((arrived | failed) & ~self._gives_up):
            self._handed_over.set(True)
            mode = select(arrived, Mode.HOT, select(self._accepted | interior.start.is_warm(), Mode.WARM, Mode.COLD))
            interior.go_on(mode, change=abs(progress.sign * progress.initial_cost - progress.offset - it.current.cost))
