"""The primal-dual step. With Σ = z / distance and the slacks eliminated, it solves

    [H + Σ + δw    Jᵀ                        ] [dw]     [∇L + barrier]
    [J             -δc - 1 / (Σ_slack + δw)  ] [dy] = - [c + ...     ]

The primal regularisation δw grows until the inertia is that of a minimum on the constraints (Wächter and Biegler, 2006,
algorithm IC). Both it and the dual regularisation δc are given in the equilibrated units.
"""

from __future__ import annotations

from collections.abc import Callable

from caspar.ir.program.language import Local, Procedure, Var, break_if, clear, lanes, loop, otherwise, parallel, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, F64, Node, Scalar, make, maximum, minimum, select, sqrt
from caspar.solvers.common.termination import EPS
from caspar.solvers.nlp.kkt.system import KKTSystem
from caspar.solvers.nlp.residuals import Residuals

#: The first δw; that of a convex problem, which needs one only where the matrix is singular; and the greatest.
FIRST_REGULARISATION, CONVEX_REGULARISATION, MOST_REGULARISATION = 1e-4, 1e-10, 1e40
DUAL_REGULARISATION = 1e-8
#: Negative curvature up to this share of a row's entries may be the factorisation's rounding error.
#: That is tried for a convex problem, and for a step on which a verdict may rest.
FIRST_TOLERANCE, MOST_TOLERANCE = 1e-8, 1e-6
#: Once the backward error is below NEAR, δw begins at DAMPING times the dual residual. If minima are not isolated,
#: the steps then converge quadratically, and do not wander (Yamashita and Fukushima, 2001).
NEAR, DAMPING = 1e-4, 10.0
#: Iterative refinement aims for a relative residual of WANTED or less. A solve counts as exact within NEEDED.
WANTED, NEEDED = 1e-4, 1e-3
#: Where curvature is negative the gradient is perturbed by this share, so that symmetry traps no iterate on a ridge.
PERTURBATION = 1e-8


class NewtonStep:
    def __init__(self, residuals: Residuals, kkt: KKTSystem) -> None:
        self.residuals, self.it, self.model, self.kkt = residuals, residuals.it, residuals.model, kkt
        #: δw, and its last value that was not zero.
        self.regularisation, self.last_regularisation = Var(), Var()
        #: Restoration's own δw on the unknowns, and its δc.
        self.damping, self.elasticity = Var(), Var()
        #: To be set: whether a verdict may rest on this step, and whether it is to be taken whatever the inertia.
        self.final, self.any_inertia = Var(BOOL), Var(BOOL)
        #: Whether the step is that of the true system, solved to a measured residual.
        self.exact = Var(BOOL)
        #: The merit function's directional derivative, Newton's decrement, and the step's scaled length.
        self.slope, self.decrement, self.length = Var(), Var(), Var()
        #: By how much the step exceeds the rounding of w; and its length over that to the nearest bound of w, and of z.
        self.resolved, self.to_boundary_w, self.to_boundary_z = Var(), Var(), Var()
        self._mu, self._correction = Var(), Var()
        #: The negative curvature that the factors have let pass, as a share of a row's entries.
        self.tolerance = Var()
        self._barrier_gradient = Vector.new("barrier_gradient", self.it.size)
        self._inverse_sigma = Vector.new("inverse_sigma", self.model.m)
        self._set_diagonal, self._set_rhs = Procedure(self._stage_diagonal), Procedure(self._stage_rhs)
        self._recover, self.measure = Procedure(self._stage_recovery), Procedure(self._measure_step)
        self.equilibrate = Procedure(self._stage_scale)

    def compute(self, set_target: Callable[[], None]) -> None:
        """Find the step. Unless δw has passed MOST_REGULARISATION, it is that of a convex problem.

        `set_target` is staged once the matrix is factorised. It calls `set_target`, and may call `predict` before that.
        """
        it, kkt, delta, last = self.it, self.kkt, self.regularisation, self.last_regularisation
        tolerance, accurate = self.tolerance, Var(BOOL)
        clear(delta, tolerance, self.exact)
        with loop():
            self._set_diagonal()
            kkt.factorise(tolerance)
            break_if(~self.model.progress.running())
            # A convex problem has the right inertia, whatever rounding did to the pivots.
            with when(kkt.has_inertia | self.any_inertia | (it.convex & self.final & delta.eq(0) & (tolerance > 0))):
                set_target()
                self._set_rhs()
                kkt.solve(self._wanted(), select(delta > 0, 1.0, self._needed()))
                accurate.set(kkt.residual <= self._needed())
                self.exact.set(accurate & delta.eq(0) & self.damping.eq(0))
                break_if(accurate | (delta > 0))
            with when((it.convex | self.final) & ~kkt.has_inertia & (tolerance < MOST_TOLERANCE / 2)):
                tolerance.set(maximum(100 * tolerance, FIRST_TOLERANCE))
            with otherwise():
                first = select(last > 0, maximum(last / 3, 1e-20), FIRST_REGULARISATION)
                near = self.residuals.termination.backward_error() <= NEAR
                first = minimum(first, select(near, maximum(DAMPING * self.residuals.dual, 1e-12), first))
                growth = select((last > 0) & ~it.convex, 8.0, 100.0)
                delta.set(select(delta > 0, growth * delta, select(it.convex, CONVEX_REGULARISATION, first)))
                break_if(delta > MOST_REGULARISATION)
        last.set(select(delta > 0, delta, last))
        self._recover()

    def _noise(self) -> Node:
        """The share of the last right-hand side that is rounding error. A singular matrix cannot match that part."""
        return select(self.final, 10 * EPS / maximum(self.residuals.raw_error, EPS), 0.0)

    def _wanted(self) -> Node:
        """The equilibrated right-hand side is about √μ, and the rows must be met to less than μ."""
        forcing = minimum(WANTED, 0.1 * sqrt(self.it.mu / self.it.cost_unit))
        return maximum(select(self.residuals.bounds > 0, forcing, 1e-10), minimum(self._noise(), 0.1))

    def _needed(self) -> Node:
        return maximum(NEEDED, self._noise())

    def set_target(self, mu: Scalar, correction: Scalar = False) -> None:
        """Each distance · z is to become μ; with Mehrotra's `correction`, less the predictor's second-order term."""
        self._mu.set(mu)
        self._correction.set(correction)

    def predict(self) -> None:
        """The affine-scaling step, whose target is μ = 0."""
        self.set_target(0.0)
        self._set_rhs()
        self.kkt.estimate()
        self._recover()

    def _stage_scale(self) -> None:
        it, n = self.it, self.model.n

        def scale(j: Node) -> Node:
            column = it.unit[j] / sqrt(it.cost_unit)
            return select(j < n, select(it.free(j), column, 0.0), select(it.is_dropped(j - n), 0.0, 1 / column))

        self.kkt.equilibrate(scale)

    def _sigma(self, j: Node, regularisation: Scalar) -> Node:
        it = self.it
        low, high = (side.z[j] * side.inverse[j] for side in it.sides(j))
        return low + high + it.cost_unit * regularisation / it.unit[j] ** 2

    def _dual_regularisation(self, i: Node) -> Node:
        """δc, which leaves each row off by δc · dy, and so shrinks as y grows. The rows of lifted stages stay hard."""
        it, model = self.it, self.model
        share = sqrt(sqrt(minimum(it.mu / it.cost_unit, 1))) / maximum(self.residuals.y_norm / 1e3, 1)
        delta = select(self.regularisation > 0, DUAL_REGULARISATION * share, 0.0)
        elasticity = select(i < model.constraints, self.elasticity, 0.0)
        return (delta + elasticity) * (1 / it.cost_unit) * it.unit[model.n + i] ** 2

    def _stage_diagonal(self) -> None:
        it, model = self.it, self.model
        with lanes(model.n) as j:
            damping = select(j < model.steps, self.damping, 0.0)
            self.kkt.set_diagonal(j, self._sigma(j, self.regularisation + damping))
        with lanes(model.m) as i:
            j = model.n + i
            inverse = 1 / maximum(self._sigma(j, self.regularisation), 1e-300)
            self._inverse_sigma[i] = inverse_sigma = select(it.free(j) & ~it.is_dropped(i), inverse, 0.0)
            self.kkt.set_diagonal(j, self._dual_regularisation(i) + inverse_sigma)

    def _violation(self, i: Node) -> Node:
        """A row's residual for the right-hand side. Rounding error is left out, as redundant rows differ in it."""
        c = self.it.c[i]
        return select(self.it.restoring | (abs(c) <= self.residuals.row_noise[i]), 0.0, c)

    def _stage_rhs(self) -> None:
        """Until the step is recovered, dz holds the target of each distance · z. No distance may go below its least."""
        it, model = self.it, self.model
        with lanes(it.size) as j:
            slope = self.residuals.lagrangian[j] + self._mu * it.damping_slope(j)
            for side in it.sides(j):
                second_order = select(self._correction > 0, side.sign * it.dw[j] * side.dz[j], 0.0)
                target = maximum(self._mu, side.least_distance * side.z[j]) - second_order
                side.dz[j] = target = select(side.exists, target, 0.0)
                slope -= side.sign * target * side.inverse[j]
            self._barrier_gradient[j] = slope
            self.kkt.set_rhs(j, -slope)
        with lanes(model.m) as i:
            j = model.n + i
            self.kkt.set_rhs(j, -(self._violation(i) + self._inverse_sigma[i] * self._barrier_gradient[j]))
        with when((self.regularisation > 0) & ~it.convex), lanes(model.n) as j:
            perturbation = PERTURBATION * self.residuals.dual * it.cost_unit / it.unit[j] * make("sin", 1.0 + j)
            self.kkt.set_rhs(j, perturbation - self._barrier_gradient[j])

    def _stage_recovery(self) -> None:
        """A slack's step follows from either of its two equations. Each loses digits where the other does not."""
        it, model = self.it, self.model
        with lanes(model.n) as j:
            it.dw[j] = self.kkt.solution(j)
        with lanes(model.m) as i:
            j, inverse_sigma = model.n + i, self._inverse_sigma[i]
            it.dy[i] = dy = self.kkt.solution(j)
            by_row = self._violation(i) - self._dual_regularisation(i) * dy
            it.dw[j] = select(self._is_slack(i), by_row, inverse_sigma * (dy - self._barrier_gradient[j]))
        with parallel(model.m, model.jacobian_count) as i, when(self._is_slack(i)):
            step = Local(F64, it.dw[model.n + i])
            with model.jacobian_rows.entries(i, model.jacobian) as (k, entry):
                step.set(step + select(it.dw[k].eq(0), 0.0, entry * it.dw[k]))
            it.dw[model.n + i] = step
        self.measure()

    def _is_slack(self, i: Node) -> Node:
        return self._inverse_sigma[i] * self.it.cost_unit > self.it.unit[self.model.n + i] ** 2

    def _measure_step(self) -> None:
        it, residuals = self.it, self.residuals
        clear(self.slope, self.decrement, self.length, self.resolved, self.to_boundary_w, self.to_boundary_z)
        with lanes(it.size) as j:
            dw, residual = it.dw[j], residuals.lagrangian[j]
            slope = select(it.restoring, residual, residuals.gradient[j]) + it.mu * it.damping_slope(j)
            to_boundary_w, to_boundary_z = [], []
            for side in it.sides(j):
                z, inverse = side.z[j], side.inverse[j]
                side.dz[j] = dz = (side.dz[j] - z * side.sign * dw) * inverse - z
                slope, residual = slope - side.sign * it.mu * inverse, residual - side.sign * z
                to_boundary_w.append(-side.sign * dw * inverse)
                to_boundary_z.append(select(side.exists, -dz / z, 0.0))
            self.to_boundary_w.raise_to(maximum(*to_boundary_w))
            self.to_boundary_z.raise_to(maximum(*to_boundary_z))
            self.slope.add(slope * dw)
            self.decrement.add(residual * dw)
            self.length.raise_to(abs(dw) / it.unit[j])
            self.resolved.raise_to(abs(dw) - 10 * EPS * abs(it.w[j]))
