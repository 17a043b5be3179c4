"""The step: linearise, and solve the subproblem by active sets or else by a barrier."""

from __future__ import annotations

from caspar.ir.program.language import Procedure, Var, clear, lanes, when
from caspar.ir.scalar.node import BOOL, Node, maximum, minimum, select
from caspar.solvers.nlp.kkt.system import KKTSystem
from caspar.solvers.nlp.residuals import Residuals
from caspar.solvers.nlp.sqp.active_set import ActiveSet
from caspar.solvers.nlp.sqp.predictor_corrector import PredictorCorrector
from caspar.solvers.nlp.sqp.subproblem import Subproblem

#: The price of breaking an elastic limit by one unit; and the least to which it is lowered.
HIGHEST_PRICE, LEAST_PRICE = 1e6, 30.0
#: A lowered price may rise by this factor from one iteration to the next, and by the second in all.
RISE, MOST_RISE = 1.05, 100.0


class SqpStep:
    def __init__(self, residuals: Residuals, kkt: KKTSystem) -> None:
        self.residuals, self.it, self.model = residuals, residuals.it, residuals.model
        self.qp = Subproblem(self.it, kkt)
        self._active_set = ActiveSet(self.qp)
        self._predictor_corrector = PredictorCorrector(self.qp, self._active_set.error)
        #: In units: the step's length, and the 1-norm of the gradient.
        self.length, self._gradient_norm = Var(), Var()
        #: The largest multiplier of an elastic limit, at the common price: the subproblem's, and the iterate's.
        self._pull, self._known_pull = Var(), Var()
        #: The cost's derivative along the step; and whether the iterate's active set was right, or nearly.
        self.slope, self.guessed = Var(), Var(BOOL)
        self.find, self._solve = Procedure(self._find), Procedure(self._solve_subproblem)

    def has_conflict(self) -> Node:
        return ~(self._pull < self.qp.elastic / 2)

    def is_overpriced(self) -> Node:
        """Whether some limit weighs more than all of the cost. The step then gives anything for a little less
        violation, and may go far beyond where a nonlinear model is like its linearisation."""
        return ~self.it.quadratic & (self._pull > 2 * self._fair_price())

    def _fair_price(self) -> Node:
        """It rises from sample to sample for as long as a limit needs it."""
        whole_cost = maximum(self._gradient_norm, LEAST_PRICE)
        return maximum(whole_cost, minimum(RISE * self._known_pull, MOST_RISE * whole_cost))

    def lower_price(self) -> None:
        self.qp.elastic.set(self._fair_price())
        self._solve()

    def _find(self) -> None:
        it, model = self.it, self.model
        if model.gauss_newton:
            model.eval_gauss_newton(it.y, it.cones.is_curved, it.cones.count > 0)
        else:
            self.residuals.set_weights()
            model.eval_jacobian()
            model.eval_hessian(after_jacobian=True)
        self.qp.pose()
        self.qp.elastic.set(HIGHEST_PRICE)
        self._solve()

    def _solve_subproblem(self) -> None:
        it, qp, active_set = self.it, self.qp, self._active_set
        qp.begin()
        active_set.solve()
        self.guessed.set(active_set.solved & (active_set.guesses <= 2))
        with when(~active_set.solved):
            self._predictor_corrector.solve()
            active_set.solve()  # to take out what the barrier has left
            with when(~active_set.solved):
                self._predictor_corrector.publish()
        clear(self.length, self._pull, self._known_pull, self._gradient_norm, self.slope)
        with lanes(self.model.n) as j:
            it.dw[j] = dw = qp.step[j] * it.unit[j]
            gradient = select(it.free(j), qp.gradient[j], 0.0)
            self.length.raise_to(abs(qp.step[j]))
            self.slope.add(gradient * dw)
            self._gradient_norm.add(abs(gradient) * it.unit[j] * (1 / it.cost_unit))
        with lanes(it.size) as j:
            share = qp.elastic / qp.price(j)
            self._pull.raise_to(share * abs(qp.multiplier[j]))
            self._known_pull.raise_to(share * abs(qp.guess[j]))
