"""The primal-dual point, and what is measured at it.

Each row has a slack s, so the constraints are c = scale · gap - s = 0 with bounds on w. An entry of w whose bounds are
equal is frozen, which covers equalities and fixed unknowns alike. No function is evaluated outside the bounds.
"""

from __future__ import annotations

from dataclasses import dataclass

from caspar.graph.node import BOOL, F64, Node, Scalar, finite, make, maximum, minimum, select, sqrt
from caspar.program.language import Buffer, Local, Procedure, Var, parallel, serial, when
from caspar.solvers.interior_point.cone_path import ConePath
from caspar.solvers.interior_point.model import Model

EPS, INF = 2.0**-52, float("inf")
#: A one-sided barrier gets this slope toward its bound, which keeps it bounded below.
PULL = 1e-5
#: Each bound's multiplier stays within this factor of μ / gap.
CENTRAL = 1e10
#: An inequality, but never a bound, is eased by this much, so that one with no interior (x² <= 0) gets one.
EASING = 1e-10
#: One that holds a norm is eased by this times μ besides. Were ‖a‖ <= 0 not, its multiplier would be μ / EASING.
WIDENING = 10.0


@dataclass(frozen=True)
class Side:
    """One bound of an entry of w: gap = sign · (w - limit) > 0. Where there is none, the gap is 1 and z is 0."""

    sign: int
    exists: Node
    limit: Node
    z: Buffer

    def gap(self, w: Node) -> Node:
        return select(self.exists, self.sign * (w - self.limit), 1.0)

    @property
    def least_gap(self) -> Node:
        return EPS * abs(self.limit) + 1e-100


class Values:
    """What is known of one point. `theta` is ‖c‖; `worst` and `worst_unscaled` are its largest entries."""

    def __init__(self) -> None:
        self.cost, self.barrier, self.theta, self.worst, self.worst_unscaled, self.violation = (Var() for _ in range(6))

    def copy(self, other: Values) -> None:
        for name, variable in vars(self).items():
            variable.set(getattr(other, name))


class Iterate:
    def __init__(self, model: Model, cones: ConePath) -> None:
        self.model, self.cones, self.size = model, cones, model.n + model.m
        self.lower, self.upper = (Buffer(name, F64, self.size, given=True) for name in ("lower", "upper"))
        # `gradient` is the scaled objective's, and `lagrangian` adds Jᵀy to it.
        self.w, self.dw, self.z_lower, self.z_upper, self.gradient, self.lagrangian = (
            Buffer(name, F64, self.size) for name in ("w", "dw", "z_lower", "z_upper", "gradient", "lagrangian")
        )
        self.y, self.dy, self.c, self.trial_c, self.row_scale = (
            Buffer(name, F64, model.m) for name in ("y", "dy", "c", "trial_c", "row_scale")
        )
        self.here, self.there = Values(), Values()
        self.mu, self.cost_scale, self.restoring, self.rescaling = Var(), Var(), Var(BOOL), Var()
        #: The easing of the rows that hold a norm, as `c` has it.
        self.widening = Var()
        #: The lengths of the step in w and y, and in z; and how far w is kept inside its bounds, in least gaps.
        self.alpha, self.alpha_z, self.margin = Var(), Var(), Var()
        # Set by `measure`: largest entries, sums, and the extremes of gap · z.
        self.slope, self.dual, self.reach, self.most_product, self.minus_least_product = (Var() for _ in range(5))
        self.most_y, self.sum_y, self.sum_z, self.bounds = Var(), Var(), Var(), Var()
        self.try_step, self.accept = Procedure(self._try_step), Procedure(self._accept)
        self.measure, self.rescale = Procedure(self._measure), Procedure(self._rescale)

    def free(self, j: Node) -> Node:
        return self.lower[j] < self.upper[j]

    def sides(self, j: Node) -> tuple[Side, Side]:
        lower, upper = self.lower[j], self.upper[j]
        return (
            Side(1, self.free(j) & (lower > -INF), lower, self.z_lower),
            Side(-1, self.free(j) & (upper < INF), upper, self.z_upper),
        )

    def barrier_slope(self, j: Node, w: Node) -> Node:
        low, high = (select(side.exists, PULL - 1 / side.gap(w), 0.0) for side in self.sides(j))
        return self.mu * (low - high)

    def z_step(self, side: Side, j: Node, w: Node, dw: Node) -> Node:
        z = side.z[j]
        return select(side.exists, (self.mu - z * side.sign * dw) / side.gap(w) - z, 0.0)

    def _try_step(self) -> None:
        """Evaluate w + alpha · dw."""
        model, there = self.model, self.there
        there.barrier.set(0)
        with parallel(self.size) as j:
            (low, high), alpha = self.sides(j), self.alpha.node()
            w = self.w[j] + select(alpha > 0, alpha * self.dw[j], 0.0)
            w = select(low.exists, maximum(w, low.limit + self.margin * low.least_gap), w)
            model.trial[j] = w = select(high.exists, minimum(w, high.limit - self.margin * high.least_gap), w)
            with when(low.exists | high.exists):
                pull = PULL * (select(low.exists, w, 0.0) - select(high.exists, w, 0.0))
                there.barrier.add(pull - make("log", low.gap(w) * high.gap(w)))
        with when((self.cones.count > 0) & (self.alpha > 0) & ~self.restoring):
            self.cones.bend(self.w)
        model.evaluate()
        there.cost.set(model.cost)
        self._compare(there, self.trial_c)

    def _compare(self, values: Values, residuals: Buffer) -> None:
        """The rows against their slacks, at the point last tried."""
        model = self.model
        for variable in (values.theta, values.worst, values.worst_unscaled, values.violation):
            variable.set(0)
        with parallel(model.m) as i:
            gap, scale, j = model.gaps[i], self.row_scale[i], model.n + i
            easing = select(self.cones.outer[i] > 0, self.widening * self.upper[j] / EASING, 0.0)
            residuals[i] = c = scale * gap - model.trial[j] - easing
            values.theta.add(c * c)
            values.worst.raise_to(abs(c))
            values.worst_unscaled.raise_to(abs(c + easing) / scale)
            values.violation.raise_to(select(self.free(j), gap, abs(gap)))
        values.theta.set(sqrt(values.theta))

    def due_widening(self) -> Node:
        return select(self.cones.size > 0, WIDENING * self.mu, 0.0)

    def follow_barrier(self) -> None:
        """Narrow the cones as μ falls. Restoration has a μ of its own, and works on the rows as it found them."""
        with when(~self.restoring & ~self.widening.eq(self.due_widening())):
            self.widening.set(self.due_widening())
            self._compare(self.here, self.c)

    def _accept(self) -> None:
        """Move to the point last tried."""
        model = self.model
        with parallel(self.size) as j:
            w, dw, new = self.w[j], self.dw[j], model.trial[j]
            for side in self.sides(j):
                z = side.z[j] + select(self.alpha_z > 0, self.alpha_z * self.z_step(side, j, w, dw), 0.0)
                central = self.mu / side.gap(new)
                side.z[j] = select(side.exists, minimum(maximum(z, central / CENTRAL), central * CENTRAL), 0.0)
            self.w[j] = select((j >= model.plain) & (j < model.steps), 0.0, new)
        with parallel(model.m) as i:
            self.c[i] = self.trial_c[i]
            self.y[i] += select(self.alpha > 0, select(self.restoring, 1.0, minimum(self.alpha, 1)) * self.dy[i], 0.0)
            with when(self.cones.is_curved(i) & (self.alpha > 0) & ~self.restoring):
                self.y[i] = self.z_upper[model.n + i]  # which is positive, so the row's curvature is too
        self.here.copy(self.there)

    def _measure(self) -> None:
        """The gradients and the errors, from the Jacobian. Restoration has no objective but ‖c‖, which y stands for."""
        model = self.model
        for variable in (self.slope, self.dual, self.reach, self.most_product, self.sum_y, self.sum_z, self.bounds):
            variable.set(0)
        self.most_y.set(0)
        self.minus_least_product.set(-INF)
        with parallel(model.m + 1) as i:
            model.weights[i] = select(self.restoring, 0.0, self.cost_scale)
            with when(i < model.m):
                model.weights[i] = self.y[i] * self.row_scale[i]
                self.sum_y.add(abs(self.y[i]))
                self.most_y.raise_to(abs(self.y[i]))
        with parallel(self.size, self.size + model.slopes) as j:
            gradient, total = Local(F64), Local(F64)
            with when(self.free(j) & (j < model.n)), serial(model.column_first[j], model.column_first[j + 1]) as k:
                row = model.column_row[k]
                term = model.weights[row] * model.jacobian[model.column_place[k]]
                total.set(total + term)
                gradient.set(gradient + select(row.eq(model.m), term, 0.0))
            with when(self.free(j) & (j >= model.n)):
                total.set(-self.y[j - model.n])
            self.gradient[j], self.lagrangian[j] = gradient, total
            self.slope.raise_to(abs(gradient))
            self.dual.raise_to(abs(total - self.z_lower[j] + self.z_upper[j]))
            w = self.w[j]
            self.reach.raise_to(select(j < model.steps, abs(w), 0.0))
            for side in self.sides(j):
                with when(side.exists):
                    self.most_product.raise_to((side.gap(w) - side.least_gap) * side.z[j])
                    self.minus_least_product.raise_to(-side.gap(w) * side.z[j])
                    self.sum_z.add(side.z[j])
                    self.bounds.add(1.0)

    def _rescale(self) -> None:
        """Multiply the objective, and so every multiplier, by `rescaling`."""
        self.cost_scale.set(self.cost_scale * self.rescaling)
        with parallel(self.size) as j:
            self.z_lower[j] *= self.rescaling
            self.z_upper[j] *= self.rescaling
            with when(j < self.model.m):
                self.y[j] *= self.rescaling
        self.measure()

    def dual_unit(self) -> Node:
        """Large multipliers leave a large rounding error in the Lagrangian's gradient."""
        return maximum((self.sum_y + self.sum_z) / maximum(self.model.m + self.bounds, 1) / 100, 1)

    def complementarity(self, mu: Scalar) -> Node:
        miss = maximum(maximum(self.most_product - mu, mu + self.minus_least_product), 0)
        return miss / maximum(self.sum_z / maximum(self.bounds, 1) / 100, 1)

    def is_finite(self) -> Node:
        return finite(self.here.cost + self.here.theta + self.dual)
