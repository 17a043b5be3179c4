"""A check of a verdict where the KKT matrix is singular to rounding.

Between two columns of a fit that differ by d, the slope is about d and the curvature d², so the cost can fall by a
share that does not depend on d. Once d² is below rounding, Newton's decrement misses that, and the matrix cannot be
told from that of a free gauge. Trials along the flat direction can: see `common/level.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from math import nan

from caspar.ir.program.language import Local, Procedure, Var, break_if, clear, lanes, loop, parallel, when
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar.node import BOOL, F64, Node, const, maximum, select, sqrt
from caspar.solvers.common.level import MARGIN, Flat, LevelTest
from caspar.solvers.common.termination import EPS, ROUNDING
from caspar.solvers.nlp.step import NewtonStep

#: A solve that leaves less than this share of its right-hand side has missed no direction.
RESOLVED = 1e-10
#: The matrix may also be singular if its inverse lengthens an irregular vector by this, in the Hessian's diagonal.
GROWTH = 1e7
#: The shift of the equilibrated matrix that gives the direction, and the steps of refinement that undo it.
SHIFT, REFINEMENTS = 1e-12, 3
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
        it, residuals, going, beside = self.it, self.residuals, Var(BOOL), Var(BOOL)
        clear(self.falls, beside)
        going.set(self.is_unresolved() | (self.newton.tolerance > 0))
        with when(~going):
            going.set(self._inverse_is_large())
        with loop(going.node):
            self._find_direction()
            self._side.set(1)
            flat = self._measure()
            least = maximum(residuals.termination.allowance(), ROUNDING_SHARE * residuals.cost_rounding())
            with when(~beside & flat.promises(least) & self._has_room(-MARGIN * least / flat.slope)):
                self.falls.set(flat.keeps_slope(self._slope_at))
            with when(~self.falls):
                self.falls.set(self._level(flat.radius, least))
            break_if(self.falls | beside | it.quadratic)
            self._differentiate_beside()
            beside.set(True)

    def _differentiate_beside(self) -> None:
        """A gauge that bends has curvature there. One that is straight has none, so it is found apart from those."""
        it, model = self.it, self.model
        with lanes(model.n) as j:
            step = irregular(j) * sqrt(self.residuals.cost_scale / (model.n * self._metric(j)))
            it.dw[j] = select(it.free(j), step, 0.0)
        it.alpha.set(1)
        it.try_step()
        model.eval_jacobian()
        model.eval_hessian(after_jacobian=True)

    def _metric(self, j: Node) -> Node:
        return maximum(self.residuals.diagonal[j], self.it.cost_unit / self.it.unit[j] ** 2)

    def _gradient(self, j: Node) -> Node:
        return self.residuals.lagrangian[j] - self.it.z_lower[j] + self.it.z_upper[j]

    def _set_rhs(self, column: Callable[[Node], Node]) -> None:
        with lanes(self.model.n) as j:
            self.newton.kkt.set_rhs(j, column(j))
        with lanes(self.model.m) as i:
            self.newton.kkt.set_rhs(self.model.n + i, const(0.0))

    def _inverse_is_large(self) -> Node:
        kkt, diagonal, greatest = self.newton.kkt, self.residuals.diagonal, Var()
        self._set_rhs(lambda j: irregular(j) * sqrt(diagonal[j]))
        self._estimate()
        clear(greatest)
        with lanes(self.model.n) as j:
            greatest.raise_to(abs(kkt.solution(j)) * sqrt(diagonal[j]))
        return ~(greatest < GROWTH)

    def _find_direction(self) -> None:
        """The step of a matrix with a slight shift. Refinement then takes out of it all that has curvature."""
        it, model, kkt, residuals, trips = self.it, self.model, self.newton.kkt, self.residuals, Var()
        self.newton.equilibrate()
        kkt.assemble()
        kkt.factorise(SHIFT)
        it.dw.assign(0.0)
        # The gradient may have lost all of a light term, so it gets some rounding of its own.
        self._set_rhs(
            lambda j: self._gradient(j) + EPS * irregular(j) * sqrt(residuals.diagonal[j] * residuals.cost_scale)
        )
        clear(trips)
        with loop():
            self._estimate()
            with lanes(model.n) as j:
                it.dw[j] -= kkt.solution(j)
            break_if(trips >= REFINEMENTS)
            trips.set(trips + 1)
            self._multiply(kkt.set_rhs)
            with parallel(model.m, model.jacobian_count) as i:
                kkt.set_rhs(model.n + i, self._along_row(i, lambda term: term))

    def _multiply(self, then: Callable[[Node, Node], None]) -> None:
        """Pass on each entry of H·dw."""
        model, dw = self.model, self.it.dw
        products = model.hessian_sums(1, lambda j, k, entry: [select(dw[k].eq(0), 0.0, entry * dw[k])])
        with parallel(model.n, model.hessian_count) as j:
            products(j, [product := Local(F64)])
            then(j, product.node())

    def _measure(self) -> Flat:
        """The multipliers of inactive rows give the Lagrangian a slope, and rounding in active ones gives the cost one.
        So the lesser counts."""
        it, residuals = self.it, self.residuals
        clear(*(sums := [Var() for _ in range(5)]))

        def add(j: Node, product: Node) -> None:
            dw, gradient, metric = it.dw[j], self._gradient(j), self._metric(j)
            terms = dw * gradient, dw * residuals.gradient[j], dw * product, metric * dw**2, gradient**2 / metric
            for total, term in zip(sums, terms):
                total.add(select(dw.eq(0), 0.0, term))

        self._multiply(add)
        a, b, curvature, squared_length, squared_gradient = (total.node() for total in sums)
        slope = select(a * b > 0, select(abs(a) < abs(b), a, b), 0.0)
        return Flat(slope, curvature, squared_length, squared_gradient, residuals.cost_scale.node())

    def _has_room(self, length: Node) -> Node:
        """Whether no bound and no inequality is met, to first order, on a step of this length."""
        it, model, blocked = self.it, self.model, Var(BOOL)
        clear(blocked)

        def is_blocked(j: Node, step: Node) -> Node:
            room = self.residuals.termination.tol * it.unit[j]
            return it.free(j) & ((it.w[j] + step < it.lower[j] - room) | (it.w[j] + step > it.upper[j] + room))

        with lanes(model.n) as j:
            blocked.raise_to(is_blocked(j, length * it.dw[j]))
        with parallel(model.constraints, model.jacobian_count) as i:
            blocked.raise_to(is_blocked(model.n + i, length * self._along_row(i, lambda term: term)))
        return ~blocked

    def _slope_at(self, length: Node) -> Node:
        """That of the Lagrangian."""
        it, model, slope = self.it, self.model, Var()
        it.alpha.set(length)
        it.try_step()
        model.eval_jacobian(alone=True)
        clear(slope)
        with parallel(model.n, model.jacobian_count) as j:
            total = Local(F64)
            with model.jacobian_columns.entries(j, model.jacobian) as (i, entry):
                total.set(total + model.weights[i] * entry)
            slope.add(select(it.dw[j].eq(0), 0.0, total * it.dw[j]))
        return slope.node()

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
