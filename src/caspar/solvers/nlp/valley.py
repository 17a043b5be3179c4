"""A check of a verdict where the KKT matrix is singular to rounding.

Between two columns of a fit that differ by d, the slope is about d and the curvature d², so the cost can fall by a
share that does not depend on d. Once d² is below rounding, Newton's decrement misses that, and the matrix cannot be
told from that of a free gauge. The cost itself can: along a gauge it is level.
"""

from __future__ import annotations

from collections.abc import Callable
from math import nan

from caspar.ir.program.language import Local, Procedure, Var, clear, lanes, loop, parallel, when
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar.node import BOOL, F64, Node, maximum, minimum, select, sqrt
from caspar.solvers.common.level import LevelTest
from caspar.solvers.common.termination import EPS, ROUNDING
from caspar.solvers.nlp.step import NewtonStep

#: A solve that leaves less than this share of its right-hand side has missed no direction.
RESOLVED = 1e-10
#: The matrix may also be singular if its inverse lengthens an irregular vector by this, in the Hessian's diagonal.
GROWTH = 1e7
#: The shift of the equilibrated matrix for inverse iteration, and the number of those.
SHIFT, INVERSE_ITERATIONS = 1e-12, 3
#: The estimate of the cost's rounding is generous, so a fall of this share of it is looked into.
ROUNDING_SHARE = 1 / 32
#: At most this share of a fall may be bought with the constraints' tolerance.
BOUGHT = 0.25


class ValleySearch:
    def __init__(self, newton: NewtonStep) -> None:
        self.newton, self.residuals, self.it, self.model = newton, newton.residuals, newton.it, newton.model
        #: Whether the cost falls by more than its tolerance along the direction of least curvature.
        self.falls, self.search = Var(BOOL), Procedure(self._search)
        self._level, self._estimate = LevelTest(self._fall), Procedure(newton.kkt.estimate)
        self._side = Var()

    def is_unresolved(self) -> Node:
        return ~self.newton.exact | (self.newton.kkt.residual > RESOLVED)

    def _search(self) -> None:
        residuals, termination, singular, squared_length = self.residuals, self.residuals.termination, Var(BOOL), Var()
        self.falls.set(False)
        singular.set(self.is_unresolved())
        with when(~singular):
            singular.set(self._inverse_is_large())
        with when(singular):
            self._find_direction()
            self._side.set(1)
            clear(squared_length)
            with lanes(self.model.n) as j:
                squared_length.add(self._metric(j) * self.it.dw[j] ** 2)
            least = maximum(termination.allowance(), ROUNDING_SHARE * residuals.cost_rounding())
            self.falls.set(self._level(sqrt(residuals.cost_scale / squared_length), least))

    def _metric(self, j: Node) -> Node:
        return maximum(self.residuals.diagonal[j], self.it.cost_unit / self.it.unit[j] ** 2)

    def _inverse_is_large(self) -> Node:
        kkt, diagonal, greatest = self.newton.kkt, self.residuals.diagonal, Var()
        with lanes(self.it.size) as j:
            kkt.set_rhs(j, select(j < self.model.n, irregular(j) * sqrt(diagonal[minimum(j, self.model.n - 1)]), 0.0))
        self._estimate()
        clear(greatest)
        with lanes(self.model.n) as j:
            greatest.raise_to(abs(kkt.solution(j)) * sqrt(diagonal[j]))
        return ~(greatest < GROWTH)

    def _find_direction(self) -> None:
        """By inverse iteration from the Lagrangian's gradient, which has no more than rounding along a gauge."""
        it, model, kkt, residuals, trips, largest = self.it, self.model, self.newton.kkt, self.residuals, Var(), Var()
        kkt.factorise(SHIFT)
        it.dw.assign(0.0)
        with lanes(model.n) as j:
            rounding = EPS * sqrt(residuals.diagonal[j] * residuals.cost_scale) * irregular(j)
            gradient = residuals.lagrangian[j] - it.z_lower[j] + it.z_upper[j] + rounding
            it.dw[j] = gradient * it.unit[j] ** 2 / it.cost_unit
        largest.set(1)
        clear(trips)
        with loop(lambda: trips < INVERSE_ITERATIONS):
            trips.set(trips + 1)
            with lanes(it.size) as j:
                kkt.set_rhs(j, it.dw[j] / largest * it.cost_unit / it.unit[j] ** 2)
            self._estimate()
            largest.set(1e-300)
            with lanes(model.n) as j:
                it.dw[j] = step = kkt.solution(j)
                largest.raise_to(abs(step) / it.unit[j])
        self._remove_curvature()

    def _remove_curvature(self) -> None:
        """The shift has bent the direction by about its own size. A step of refinement leaves only rounding."""
        it, model, kkt = self.it, self.model, self.newton.kkt
        products = model.hessian_sums(1, lambda j, k, entry: [select(it.dw[k].eq(0), 0.0, entry * it.dw[k])])
        with parallel(model.n, model.hessian_count) as j:
            products(j, [product := Local(F64)])
            kkt.set_rhs(j, product.node())
        with parallel(model.m, model.jacobian_count) as i:
            kkt.set_rhs(model.n + i, self._along_row(i, lambda term: term))
        self._estimate()
        with lanes(model.n) as j:
            it.dw[j] -= kkt.solution(j)

    def _along_row(self, i: Node, function: Callable[[Node], Node]) -> Node:
        """The sum of a function of each term of J·dw."""
        dw, total = self.it.dw, Local(F64)
        with self.model.jacobian_rows.entries(i, self.model.jacobian) as (k, entry):
            total.set(total + select(dw[k].eq(0), 0.0, function(entry * dw[k])))
        return total.node()

    def _fall(self, length: Node) -> Node:
        """That of the Lagrangian, as rounding moves the active rows too. NaN, if they have moved by more."""
        it, model, termination = self.it, self.model, self.residuals.termination
        paid, blur, violated = Var(), Var(), Var()
        with when(length * self._side < 0):  # a step has no negative length
            it.dw.assign(it.dw * -1.0)
        self._side.set(length)
        it.alpha.set(abs(length))
        it.try_step()
        clear(paid, blur, violated)
        with parallel(model.constraints, model.jacobian_count) as i, when(~it.is_dropped(i)):
            j, gap, rounding = model.n + i, model.gaps[i], ROUNDING * it.alpha * self._along_row(i, abs)
            paid.add(it.y[i] * (it.trial_c[i] - it.c[i]))
            blur.add(abs(it.y[i]) * rounding)
            room = abs(it.c[i]) + termination.tol * it.unit[j] + rounding
            violated.raise_to(~(select(it.free(j), gap, abs(gap)) <= room))
        fall = it.current.cost - it.trial.cost - paid
        return select(violated.eq(0) & ((abs(paid) <= BOUGHT * fall + blur) | ~termination.matters(fall)), fall, nan)
