"""A search along the step, on the ℓ₁ merit function.

The real-time iteration has no merit function. It takes the whole step, unless the equalities are then far from their
linearisation, which would leave the next sample a plan that means nothing. Then it keeps to a trust region.
"""

from __future__ import annotations

from caspar.ir.program.language import Procedure, Var, break_if, clear, lanes, loop, otherwise, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, TRUE, Node, finite, maximum, minimum, select, sqrt
from caspar.solvers.common.termination import ROUNDING
from caspar.solvers.nlp.sqp.step import SqpStep

#: The shortest share of a step that is tried; and in units, the range of a trust region's radius.
SHORTEST, RADII = 1e-3, (1e-3, 1e4)
#: A step that is not judged may leave an equality off by so many units, or by so many times what one was before.
DEFECT, GROWTH = 30.0, 1.5
#: It may break a limit on controls alone by so many units more than before, curvature aside.
OVERDRIVE = 2e-3
#: At too high a price, an equality may miss its linearisation by only this share of the step's length.
OVERPRICED_MISS = 1e-3
#: The range of the least height, in units, at which a cone is linearised.
HEIGHTS = 1e-2, 0.3


class MeritSearch:
    def __init__(self, step: SqpStep) -> None:
        self.step, self.qp, self.it, self.model = step, step.qp, step.it, step.model
        #: To be set: whether the merit function is ignored; and whether it is once it has refused every length.
        self.unjudged, self.insistent, self.accepted = Var(BOOL), Var(BOOL), Var(BOOL)
        self._penalty = Vector.new("penalty", self.model.m)
        #: Σ penalty · violation at the trial point; the merit function at the iterate, and its slope along the step.
        self._penalised, self._merit, self._slope = Var(), Var(), Var()
        #: At the trial point, in units: the most that an equality misses its linearisation, and that a bound cuts off.
        self._miss, self._cut = Var(), Var()
        #: And the most by which a limit on controls alone is further broken than it was.
        self._overdrive = Var()
        self._evaluate, self._accept, self.search = map(Procedure, (self._try_step, self._move, self._search))

    def begin(self) -> None:
        self._penalty.assign(0.0)
        clear(self.it.alpha)
        self._evaluate()
        self._accept()

    def leave_apexes(self) -> None:
        """A cone's curvature is 1/t, so a step leaves the apex only by a multiple of t. It may have to go as far as the
        equalities are broken."""
        it, height = self.it, Var()
        height.set(minimum(maximum(it.current.theta, HEIGHTS[0]), HEIGHTS[1]))
        it.cones.enter(it.w, it.unit, lambda: TRUE, height)
        clear(it.alpha)
        self._evaluate()
        self._accept()

    def is_short(self) -> Node:
        """Whether the step is so short that Newton's next one meets the tolerance."""
        return self.step.length <= sqrt(self.model.progress.tol)

    def _violation(self, i: Node, gap: Node) -> Node:
        return select(self.it.free(self.model.n + i), maximum(gap, 0), abs(gap))

    def _predicted(self, i: Node, alpha: Node | float) -> Node:
        qp, j, gap = self.qp, self.model.n + i, self.qp.gaps[i]
        return gap + alpha * select(qp.is_hard_row(j), -gap, qp.step[j] * self.qp.unit[j])

    def _try_step(self) -> None:
        """Evaluate w + alpha · dw, cut back to the bounds."""
        it, model = self.it, self.model

        def straight(j: Node) -> Node:
            radius = it.alpha * self.step.length * it.unit[j]
            step = select(self.unjudged, minimum(maximum(it.dw[j], -radius), radius), it.alpha * it.dw[j])
            return it.w[j] + select(it.alpha > 0, step, 0.0)

        clear(it.trial.violation, it.trial.theta, self._penalised, self._miss, self._cut, self._overdrive)
        with lanes(model.n) as j:
            model.trial[j] = minimum(maximum(straight(j), it.lower[j]), it.upper[j])
        with when((it.cones.count > 0) & (it.alpha > 0)):
            it.cones.bend(it.w)
        with when(it.alpha > 0), lanes(model.n) as j:
            self._cut.raise_to(abs(model.trial[j] - straight(j)) / it.unit[j])
        model.eval_values()
        it.trial.cost.set(model.cost)
        with lanes(model.m) as i:
            j, violation = model.n + i, self._violation(i, model.gaps[i])
            it.trial.violation.raise_to(violation)
            self._penalised.add(self._penalty[i] * violation)
            miss = abs(model.gaps[i] - self._predicted(i, it.alpha.node())) / it.unit[j]
            self._miss.raise_to(select(it.free(j), 0.0, miss))
            it.trial.theta.raise_to(select(it.free(j), 0.0, violation / it.unit[j]))
            planned = select(it.alpha < 1, violation, self._violation(i, self._predicted(i, 1.0)))
            worse = (planned - self._violation(i, self.qp.gaps[i])) / self.qp.unit[j]
            self._overdrive.raise_to(select(it.free(j) & ~self.qp.kkt.follows_states(j), worse, 0.0))

    def _set_penalties(self) -> None:
        """Powell's (1978) weight for each row: above its multiplier, and slow to fall."""
        it, model, qp = self.it, self.model, self.qp
        self._merit.set(it.current.cost)
        self._slope.set(self.step.slope)
        clear(self._penalised)
        with lanes(model.m) as i:
            j, violation = model.n + i, self._violation(i, qp.gaps[i])
            needed = 1.1 * abs(qp.multiplier[j]) * it.cost_unit / qp.unit[j]
            self._penalty[i] = penalty = maximum(needed, (self._penalty[i] + needed) / 2)
            self._merit.add(penalty * violation)
            self._slope.add(penalty * (self._violation(i, self._predicted(i, 1.0)) - violation))
            self._penalised.add(penalty * self._violation(i, model.gaps[i]))

    def _search(self) -> None:
        it, step = self.it, self.step
        it.alpha.set(1)
        self._evaluate()
        with when(self.insistent & step.is_overpriced() & ~(self._miss <= OVERPRICED_MISS * step.length)):
            step.lower_price()
            self._evaluate()
        with when(~self.unjudged):
            self._set_penalties()
            self._backtrack()
        with when(self.insistent & ~self.accepted):
            self._shrink()
        with when(self.accepted):
            self._accept()
        with otherwise():
            clear(it.alpha)

    def _is_finite(self) -> Node:
        return finite(self.it.trial.cost + self.it.trial.violation + self.step.length)

    def _backtrack(self) -> None:
        alpha = self.it.alpha
        with loop():
            rise, noise = self.it.trial.cost + self._penalised - self._merit, 1e3 * ROUNDING * abs(self._merit)
            falls = rise <= 1e-4 * alpha * minimum(self._slope, 0) + noise
            self.accepted.set((falls | self.is_short()) & self._is_finite())
            break_if(self.accepted | (alpha / 2 < SHORTEST))
            alpha.set(alpha / 2)
            self._evaluate()

    def _shrink(self) -> None:
        """Each entry is cut to the radius alpha · length. Where the linearised plant runs away, that leaves the first
        stages their step, and a shorter step would not."""
        it, length = self.it, self.step.length
        with when(~self.unjudged):
            self.unjudged.set(True)
            it.alpha.set(1)
            self._evaluate()
        with loop():
            allowed = maximum(GROWTH * it.current.theta, DEFECT) + 3 * self._cut
            last = ~(it.alpha * length > RADII[0])
            within = (select(it.alpha < 1, it.trial.theta, self._miss) <= allowed) & (self._overdrive <= OVERDRIVE)
            self.accepted.set(self._is_finite() & (last | within))
            break_if(self.accepted | last)
            it.alpha.set(minimum(it.alpha / 2, RADII[1] / length))
            self._evaluate()

    def _move(self) -> None:
        it, model, qp = self.it, self.model, self.qp

        def moved(old: Node, j: Node) -> Node:
            return select(it.alpha > 0, old + it.alpha * (qp.multiplier[j] * it.cost_unit / qp.unit[j] - old), old)

        with lanes(model.n) as j:
            it.w[j] = select(model.is_tangent(j), 0.0, model.trial[j])
            z = moved(it.z_upper[j] - it.z_lower[j], j)
            it.z_lower[j], it.z_upper[j] = maximum(-z, 0), maximum(z, 0)
        with lanes(model.m) as i:
            y = moved(it.y[i], model.n + i)
            it.y[i] = select(it.free(model.n + i), maximum(y, 0), y)
        it.current.copy(it.trial)
        model.accept()
