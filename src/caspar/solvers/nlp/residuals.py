"""The KKT residuals: scaled, for the algorithm's decisions, and as backward errors, for the convergence test.

The backward error is that of Oettli and Prager (1964): each equation's residual over the sum of the absolute values of
its terms. That does not depend on units. Where all terms vanish together, a small share of the scale replaces them, as
in Arioli, Demmel and Duff (1989).
"""

from __future__ import annotations

from math import inf

from caspar.ir.program.language import Local, Procedure, Var, clear, lanes, parallel
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import F64, Node, Scalar, finite, maximum, minimum, select, sqrt
from caspar.linalg.sparse.block import RowSums
from caspar.solvers.common.termination import EPS, ROUNDING, Termination, ratio
from caspar.solvers.nlp.iterate import Iterate, distance_downhill

#: Those shares, for an entry of the gradient and for a constraint.
GRADIENT_FLOOR, ROW_FLOOR = 1e-6, 1e-4
#: At a success no row's violation exceeds OWN_UNITS · tol in the user's units, unless it is ROUNDINGS roundings.
OWN_UNITS, ROUNDINGS = 100.0, 500
#: A violation that is attributed to errors in the data may change the cost by so many times its tolerance.
DATA_ERROR_COST = 100.0


def _or_zero(total: Local) -> Node:
    """A frozen unknown may have infinite derivatives."""
    return select(finite(total), total, 0.0)


class Residuals:
    def __init__(self, it: Iterate, termination: Termination) -> None:
        self.it, self.model, self.termination, n, m = it, it.model, termination, it.model.n, it.model.m
        #: The objective's gradient, and the Lagrangian's without the bounds.
        self.gradient, self.lagrangian = Vector.new("gradient", it.size), Vector.new("lagrangian", it.size)
        #: For each column: Σ |J y| with the objective's term, Σ |H x|, and |H| on the diagonal.
        self.terms, self._hessian_terms, self.diagonal = (Vector.new(name, n) for name in ("terms", "hx", "diagonal"))
        #: For each row: Σ |J x|, and the size below which c is noise.
        self.row_terms, self.row_noise = Vector.new("row_terms", m), Vector.new("row_noise", m)
        self._sizes = Vector.new("sizes", n)
        #: The largest entries of the dual and the primal residual, in units and beyond rounding; and of y, in units.
        self.dual, self.primal, self.y_norm = Var(), Var(), Var()
        #: The number of bounds; and the sum, the greatest and minus the least of distance · z.
        self.bounds, self._products, self._most_product, self._minus_least_product = Var(), Var(), Var(), Var()
        self._y_sum = Var()
        #: The error in the cost without Newton's decrement: complementarity + |yᵀc|.
        self.duality_gap = Var()
        #: The backward errors; and the greater of the two as it is with no allowance for rounding.
        self.stationarity, self.feasibility, self.raw_error = Var(), Var(), Var()
        #: An upper bound on the violation, rounding included, in the initial scaling.
        self.violation_bound = Var()
        #: Σ |g x| and Σ |H| x²; and the largest entry of the Lagrangian's gradient in the user's units.
        self.linear_extent, self.quadratic_extent, self.gradient_norm = Var(), Var(), Var()
        #: Σ |g (x - x₀)|: the change in the cost if no terms cancelled.
        self.gross_change = Var()
        #: To be set: the size of the cost, and the backward error of a row that is attributed to the data.
        self.cost_scale, self.data_error = Var(), Var()
        self.set_weights, self.measure = Procedure(self._set_weights), Procedure(self._measure)

    def _set_weights(self) -> None:
        """Set the weights of the Hessian. Restoration has no objective but ‖c‖, which y stands for."""
        it, model = self.it, self.model
        Vector.of(model.weights, model.m).assign(it.y)
        model.weights[model.m] = select(it.restoring, 0.0, 1.0)

    def _measure(self) -> None:
        it, model = self.it, self.model
        clear(self.dual, self.primal, self.y_norm, self._y_sum, self.bounds, self._products, self._most_product)
        clear(self.duality_gap, self.stationarity, self.feasibility, self.raw_error, self.violation_bound)
        clear(self.gross_change, self.linear_extent, self.quadratic_extent, self.gradient_norm)
        self._minus_least_product.set(-inf)
        with lanes(model.n) as j:
            self._sizes[j] = abs(it.w[j]) + model.manifold_sizes[j]
        curvatures = model.hessian_sums(2, lambda j, k, x: [abs(x) * self._sizes[k], select(k.eq(j), x, 0.0)])
        with parallel(model.n, model.jacobian_count + model.hessian_count) as j:
            self._add_up_column(j, curvatures)
        with parallel(model.m, model.jacobian_count) as i:
            total = Local(F64)
            with model.jacobian_rows.entries(i, model.jacobian) as (k, derivative):
                total.set(total + abs(derivative) * self._sizes[k])
            self.row_terms[i] = _or_zero(total)
        with lanes(model.n) as j:
            free, size = it.free(j), self._sizes[j]
            self.gross_change.add(abs(self.gradient[j] * (it.w[j] - it.x0[j])))
            self.linear_extent.add(abs(self.gradient[j]) * size)
            self.quadratic_extent.add(select(free, self._hessian_terms[j] * size, 0.0))
            # √(H f) is the most that the terms inside the gradient of a sum of squares add up to.
            terms = self.terms[j] + sqrt(self.diagonal[j]) * sqrt(self.cost_scale)
            # A rotation that changes nothing still has rounding error in its derivative, from terms that cancel.
            terms += select(model.is_tangent(j), minimum(self.cost_scale, it.cost_unit) / it.unit[j], 0.0)
            # Other unknowns may have set the cost's unit, so an unknown's own curvature is the better guide.
            curvature = self.diagonal[j] * it.unit[j]
            own = select(it.convex | (curvature * it.unit[j] <= ROUNDING * self.cost_scale), inf, curvature)
            x_norm = select(it.quadratic & ~it.restoring, size, 0.0)
            residual = self._measure_stationarity(j, self.lagrangian[j], terms, self._hessian_terms[j], own, x_norm)
            self.gradient_norm.raise_to(residual)
        with lanes(model.m) as i:
            j, y = model.n + i, it.y[i]
            self._measure_row(i)
            self.gradient[j] = 0.0
            self._measure_stationarity(j, select(it.free(j), -y, 0.0), abs(y), 0.0, inf, 0.0)

    def _add_up_column(self, j: Node, add_curvatures: RowSums) -> None:
        model, free = self.model, self.it.free(j)
        gradient, total, terms, curved, diagonal = (Local(F64) for _ in range(5))
        with model.jacobian_columns.entries(j, model.jacobian) as (i, derivative):
            term = model.weights[i] * derivative
            total.set(total + term)
            terms.set(terms + abs(term))
            gradient.set(gradient + select(i.eq(model.m), term, 0.0))
        add_curvatures(j, [curved, diagonal])
        for vector, value in ((self.gradient, gradient), (self.lagrangian, total), (self.terms, terms)):
            vector[j] = select(free, value, 0.0)
        self._hessian_terms[j], self.diagonal[j] = _or_zero(curved), abs(_or_zero(diagonal))

    def _measure_stationarity(
        self, j: Node, derivative: Node, terms: Node, hessian_terms: Scalar, most: Scalar, x_norm: Scalar
    ) -> Node:
        """Returns the residual. What a bound's multiplier could take up is no error, but adds to the gap."""
        it, sides, w, termination = self.it, self.it.sides(j), self.it.w[j], self.termination
        (z_low, z_high), (low, high) = (side.z[j] for side in sides), (side.distance(w) for side in sides)
        residual, per_unit = abs(derivative - z_low + z_high), it.unit[j] * (1 / it.cost_unit)
        # Noise in the right-hand side would hide what a solve leaves of the rest.
        self.lagrangian[j] = select(residual <= ROUNDING * terms, z_low - z_high, derivative)
        error = maximum(residual - ROUNDING * (terms + hessian_terms), 0)
        inverse = 1 / maximum(terms + z_low + z_high + GRADIENT_FLOOR * minimum(1 / per_unit, most), 1e-300)
        distance = distance_downhill(sides, w, derivative)
        absorbed = (error * inverse > termination.tol) & (error * distance <= termination.allowance())
        self.stationarity.raise_to(select(absorbed, 0.0, error * inverse))
        self.raw_error.raise_to(residual * inverse)
        self.dual.raise_to(error * per_unit)
        products = low * z_low, high * z_high
        excess = [maximum(gap - 2 * side.least_distance, 0) * side.z[j] for side, gap in zip(sides, (low, high))]
        # As in the duality gap: between columns that are nearly parallel, a small residual allows a long step.
        far = maximum(error - ROUNDINGS * EPS * (terms + hessian_terms), 0) * x_norm
        self.duality_gap.add(select(absorbed, error * distance, far) + excess[0] + excess[1])
        self.bounds.add(select(sides[0].exists, 1.0, 0.0) + select(sides[1].exists, 1.0, 0.0))
        self._products.add(products[0] + products[1])
        self._most_product.raise_to(maximum(*excess))
        self._minus_least_product.raise_to(-minimum(*(select(s.exists, p, inf) for s, p in zip(sides, products))))
        return residual

    def _measure_row(self, i: Node) -> None:
        it, j, terms = self.it, self.model.n + i, self.row_terms[i]
        gap, slack = select(it.is_dropped(i), 0.0, self.model.gaps[i]), abs(it.w[j])
        y, c, unit = abs(it.y[i]), abs(it.c[i]), it.unit[j]
        # The constant of a linear row may be what rounding left of a zero.
        constant = select(it.quadratic & (it.constants[i] < 1e2 * ROUNDING * minimum(unit, 1)), inf, it.constants[i])
        rounding, floored = 2 * ROUNDING * (terms + slack), terms + minimum(ROW_FLOOR * unit, constant)
        # The terms grow with the distance from the origin, and the unit does not.
        size = maximum(minimum(minimum(unit, floored), OWN_UNITS), terms * (ROUNDINGS * EPS / self.termination.tol))
        violated = select(it.free(j), gap, abs(gap))
        self.feasibility.raise_to(ratio(maximum(violated - rounding, 0), size))
        self.violation_bound.raise_to((violated + ROUNDING * terms) / it.initial_unit[j])
        self.raw_error.raise_to(c / (terms + slack + GRADIENT_FLOOR * unit))
        self.primal.raise_to(maximum(c - rounding, 0) * (1 / unit))
        # At a cusp the multiplier is so large that even this little would move the cost.
        affordable = select(it.quadratic, inf, DATA_ERROR_COST * self.termination.allowance() / maximum(y, 1e-300))
        data_error = minimum(self.data_error * minimum(unit, floored), affordable)
        self.row_noise[i] = maximum(EPS * (terms + slack), data_error)
        self.duality_gap.add(select(it.restoring, 0.0, y * maximum(abs(gap) - slack - rounding - data_error, 0)))
        self.y_norm.raise_to(y * unit * (1 / it.cost_unit))
        self._y_sum.add(y * unit * (1 / it.cost_unit))

    def cost_rounding(self) -> Node:
        """An estimate, which counts what may cancel inside the cost. The convergence test never uses it."""
        it, termination = self.it, self.termination
        inside = sqrt(self.cost_scale) * sqrt(self.quadratic_extent) + minimum(it.cost_unit, termination.change())
        return 10 * EPS * (abs(it.current.cost) + self.linear_extent + inside) + termination.noise

    def mean_product(self) -> Node:
        return self._products / maximum(self.bounds, 1)

    def infeasibility(self) -> Node:
        """Primal and dual, as a cost. Large multipliers scale the dual residual down (Wächter and Biegler, eq. 5)."""
        it, scale = self.it, maximum(self._y_sum / maximum(self.model.m, 1) / 100, 1)
        return maximum(self.dual / scale, select(it.restoring, 0.0, self.primal)) * it.cost_unit

    def barrier_error(self) -> Node:
        """Of the barrier problem, as a cost."""
        off_path = maximum(self._most_product - self.it.mu, self.it.mu + self._minus_least_product)
        return maximum(self.infeasibility(), off_path)
