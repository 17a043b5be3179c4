"""A search along the step, on the ℓ₁ merit function.

The real-time iteration has no merit function. It takes the whole step, unless the equalities are then far from their
linearisation, which would leave the next sample a plan that means nothing.
"""

from __future__ import annotations

from caspar.ir.program.language import Procedure, Var, break_if, clear, lanes, loop, otherwise, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, Node, finite, maximum, minimum, select, sqrt
from caspar.solvers.common.termination import ROUNDING
from caspar.solvers.nlp.sqp.step import SqpStep

#: The shortest share of a step that is tried.
SHORTEST = 1e-3
#: An equality may miss its linearisation by this share of the step's length; or at too high a price, by the second.
MISS, OVERPRICED_MISS = 0.5, 1e-3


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
        self._evaluate, self._accept, self.search = map(Procedure, (self._try_step, self._move, self._search))

    def begin(self) -> None:
        self._penalty.assign(0.0)
        clear(self.it.alpha)
        self._evaluate()
        self._accept()

    def is_short(self) -> Node:
        """Whether the step is so short that Newton's next one meets the tolerance."""
        return self.step.length <= sqrt(self.model.progress.tol)

    def _violation(self, i: Node, gap: Node) -> Node:
        return select(self.it.free(self.model.n + i), maximum(gap, 0), abs(gap))

    def _predicted(self, i: Node, alpha: Node | float) -> Node:
        qp, j, gap = self.qp, self.model.n + i, self.qp.gaps[i]
        return gap + alpha * select(qp.is_hard_row(j), -gap, qp.step[j] * self.it.unit[j])

    def _try_step(self) -> None:
        """Evaluate w + alpha · dw, cut back to the bounds."""
        it, model = self.it, self.model
        clear(it.trial.violation, self._penalised, self._miss, self._cut)
        with lanes(model.n) as j:
            w = it.w[j] + select(it.alpha > 0, it.alpha * it.dw[j], 0.0)
            model.trial[j] = inside = minimum(maximum(w, it.lower[j]), it.upper[j])
            self._cut.raise_to(abs(inside - w) / it.unit[j])
        with when((it.cones.count > 0) & (it.alpha > 0)):
            it.cones.bend(it.w)
        model.eval_values()
        it.trial.cost.set(model.cost)
        with lanes(model.m) as i:
            j, violation = model.n + i, self._violation(i, model.gaps[i])
            it.trial.violation.raise_to(violation)
            self._penalised.add(self._penalty[i] * violation)
            miss = abs(model.gaps[i] - self._predicted(i, it.alpha.node())) / it.unit[j]
            self._miss.raise_to(select(it.free(j), 0.0, miss))

    def _set_penalties(self) -> None:
        """Powell's (1978) weight for each row: above its multiplier, and slow to fall."""
        it, model, qp = self.it, self.model, self.qp
        self._merit.set(it.current.cost)
        self._slope.set(self.step.slope)
        clear(self._penalised)
        with lanes(model.m) as i:
            j, violation = model.n + i, self._violation(i, qp.gaps[i])
            needed = 1.1 * abs(qp.multiplier[j]) * it.cost_unit / it.unit[j]
            self._penalty[i] = penalty = maximum(needed, (self._penalty[i] + needed) / 2)
            self._merit.add(penalty * violation)
            self._slope.add(penalty * (self._violation(i, self._predicted(i, 1.0)) - violation))
            self._penalised.add(penalty * self._violation(i, model.gaps[i]))

    def _search(self) -> None:
        it, step, trial = self.it, self.step, self.it.trial
        it.alpha.set(1)
        self._evaluate()
        with when(self.insistent & step.is_overpriced() & ~(self._miss <= OVERPRICED_MISS * step.length)):
            step.lower_price()
            self._evaluate()
        with when(~self.unjudged):
            self._set_penalties()
        with loop():
            rise, noise = trial.cost + self._penalised - self._merit, 1e3 * ROUNDING * abs(self._merit)
            falls = rise <= 1e-4 * it.alpha * minimum(self._slope, 0) + noise
            last = it.alpha / 2 < SHORTEST
            is_like = last | (self._miss <= MISS * it.alpha * step.length + 3 * self._cut)
            good = select(self.unjudged, is_like, falls) | self.is_short()
            self.accepted.set(good & finite(trial.cost + trial.violation + step.length))
            break_if(self.accepted | (last & (self.unjudged | ~self.insistent)))
            again = it.alpha / 2 < SHORTEST
            it.alpha.set(select(again, 1.0, it.alpha / 2))
            self.unjudged.set(self.unjudged | again)
            self._evaluate()
        with when(self.accepted):
            self._accept()
        with otherwise():
            clear(it.alpha)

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
