"""A check of a verdict where the KKT matrix is singular to rounding.

Between two columns of a fit that differ by d, the slope is about d and the curvature d², so the cost can fall by a
share that does not depend on d. Once d² is below rounding, Newton's decrement misses that, and the matrix cannot be
told from that of a free gauge. The cost itself can: along a gauge it is level.
"""

from __future__ import annotations

from caspar.ir.program.language import Procedure, Var, clear, lanes, loop, parallel, when
from caspar.ir.scalar.node import BOOL, Node, maximum, select
from caspar.solvers.common.termination import ROUNDING
from caspar.solvers.nlp.step import NewtonStep

#: A solve that leaves less than this share of its right-hand side has missed no direction.
RESOLVED = 1e-10
#: The shift of the equilibrated matrix for inverse iteration, and the number of those.
SHIFT, INVERSE_ITERATIONS = 1e-12, 3
#: The first trial is to lower the cost by so many times its tolerance. Each further one goes twice as far.
FALL, TRIALS = 4.0, 3
#: The estimate of the cost's rounding is generous, so trials begin at this share of it, and may fail up to the whole.
ROUNDING_SHARE = 1 / 32
#: Each fall must be within this share of what the slope predicts, as rounding error would not be.
AGREEMENT = 0.25


class ValleySearch:
    def __init__(self, newton: NewtonStep) -> None:
        self.newton, self.residuals, self.it, self.model = newton, newton.residuals, newton.it, newton.model
        #: Whether the cost falls by more than its tolerance along the direction of least curvature.
        self.falls, self.search = Var(BOOL), Procedure(self._search)
        self._slope = Var()

    def is_possible(self) -> Node:
        return ~self.newton.exact | (self.newton.kkt.residual > RESOLVED)

    def _gradient(self, j: Node) -> Node:
        return self.residuals.lagrangian[j] - self.it.z_lower[j] + self.it.z_upper[j]

    def _find_direction(self) -> None:
        """By inverse iteration from the Lagrangian's gradient, which has no part along a gauge."""
        it, model, kkt, trips, largest, terms = self.it, self.model, self.newton.kkt, Var(), Var(), Var()
        kkt.factorise(SHIFT)
        with lanes(it.size) as j:
            it.dw[j] = select(j < model.n, self._gradient(j) * it.unit[j] ** 2 / it.cost_unit, 0.0)
        largest.set(1)
        clear(trips)
        with loop(lambda: trips < INVERSE_ITERATIONS):
            trips.set(trips + 1)
            with lanes(it.size) as j:
                kkt.set_rhs(j, it.dw[j] / largest * it.cost_unit / it.unit[j] ** 2)
            kkt.estimate()
            largest.set(1e-300)
            clear(self._slope, terms)
            with lanes(model.n) as j:
                it.dw[j] = step = kkt.solution(j)
                largest.raise_to(abs(step) / it.unit[j])
                self._slope.add(step * self._gradient(j))
                terms.add(abs(step) * self.residuals.terms[j])
        self.falls.set(abs(self._slope) > ROUNDING * terms)

    def _search(self) -> None:
        it, model, termination = self.it, self.model, self.residuals.termination
        fall, rounding, trials, paid, violated = (Var() for _ in range(5))
        self._find_direction()
        rounding.set(self.residuals.cost_rounding())
        fall.set(maximum(FALL * termination.allowance(), ROUNDING_SHARE * rounding))
        with lanes(model.n) as j:
            it.dw[j] *= -fall / self._slope
        clear(trials, violated)
        it.alpha.set(1)
        with loop(lambda: self.falls & (trials < TRIALS)):
            it.try_step()
            clear(paid)
            with parallel(model.constraints) as i, when(~it.is_dropped(i)):
                j, gap = model.n + i, model.gaps[i]
                paid.add(it.y[i] * (it.trial_c[i] - it.c[i]))
                room = abs(it.c[i]) + termination.tol * it.unit[j]
                violated.raise_to(~(select(it.free(j), gap, abs(gap)) <= room))
            share = (it.current.cost - it.trial.cost) / (it.alpha * fall)
            agrees = (abs(share - 1) <= AGREEMENT) & (abs(paid) <= AGREEMENT * it.alpha * fall)
            self.falls.set((agrees | (it.alpha * fall < rounding)) & violated.eq(0))
            it.alpha.set(2 * it.alpha)
            trials.set(select(agrees, trials + 1, 0.0))
