"""The primal-dual point, in the user's units.

Each row has a slack s, so the constraints are c = gap - s = 0 with bounds on w = (x, s). An entry of w whose bounds are
equal is frozen, which covers equalities and fixed unknowns alike. No function is evaluated outside the bounds.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from caspar.ir.program.language import Buffer, Procedure, Var, clear, lanes, parallel, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, F64, Node, make, maximum, minimum, select, sqrt
from caspar.solvers.common.termination import EPS
from caspar.solvers.nlp.cone_path import ConePath
from caspar.solvers.nlp.kkt.model import Model

#: A one-sided barrier gets this slope toward its bound, which keeps it bounded below.
DAMPING = 1e-5
#: Each bound's multiplier stays within this factor of μ / gap.
CENTRAL = 1e10
#: An inequality is eased by this times μ, both in units; and one that holds a norm by that.
EASING, CONE_EASING = 1e-4, 10.0


@dataclass(frozen=True)
class Side:
    """One bound of an entry of w: gap = sign · (w - limit) > 0. Where there is none, the gap is 1 and z is 0."""

    sign: int
    exists: Node
    limit: Node
    z: Vector
    dz: Vector
    #: 1 / gap at the current point, or zero.
    inverse: Vector

    def gap(self, w: Node) -> Node:
        return select(self.exists, self.sign * (w - self.limit), 1.0)

    @property
    def least_gap(self) -> Node:
        return select(self.exists, EPS * abs(self.limit) + 1e-150, 0.0)


class Values:
    """What is known of one point. `theta` is the norm of c in the rows' units, and `violation` is the user's."""

    def __init__(self) -> None:
        self.cost, self.barrier, self.theta, self.violation = Var(), Var(), Var(), Var()

    def copy(self, other: Values) -> None:
        for name, variable in vars(self).items():
            variable.set(getattr(other, name))


class Iterate:
    def __init__(self, model: Model, cones: ConePath) -> None:
        self.model, self.cones, self.size = model, cones, model.n + model.m
        self.lower, self.upper = (Buffer(name, F64, self.size, given=True) for name in ("lower", "upper"))
        self.w, self.dw, self.z_lower, self.z_upper = (Vector.new(name, self.size) for name in ("w", "dw", "z", "z"))
        self._steps, self._inverses = ([Vector.new(name, self.size) for _ in range(2)] for name in ("dz", "inverse"))
        self.y, self.dy, self.c, self.trial_c = (Vector.new(name, model.m) for name in ("y", "dy", "c", "trial_c"))
        #: The typical size of each entry of w, and of the cost: see `scaling`.
        self.unit, self.cost_unit = Vector.new("unit", self.size), Var()
        #: Those units as they were at the start; and the unknowns there.
        self.first_unit, self.first_cost_unit = Vector.new("first_unit", self.size), Var()
        self.first = Vector.new("first", model.n)
        #: The size of each row at the origin, where that is not zero.
        self.constants = Vector.new("constants", model.m)
        self.current, self.trial = Values(), Values()
        #: Whether the problem is a quadratic programme; and whether it is being solved as a convex one.
        self.quadratic, self.convex, self.restoring = Var(BOOL), Var(BOOL), Var(BOOL)
        #: The barrier parameter; and its value, in the cost's unit, when the inequalities were last eased.
        self.mu, self.easing = Var(), Var()
        #: The lengths of the step in w, y and z; and how far w is kept inside its bounds, in least gaps.
        self.alpha, self.alpha_y, self.alpha_z, self.margin = Var(), Var(), Var(), Var()
        self.try_step, self.accept = Procedure(self._try_step), Procedure(self._accept)

    def free(self, j: Node) -> Node:
        return self.lower[j] < self.upper[j]

    def sides(self, j: Node) -> tuple[Side, Side]:
        lower, upper = self.lower[j], self.upper[j]
        return (
            Side(1, self.free(j) & (lower > -inf), lower, self.z_lower, self._steps[0], self._inverses[0]),
            Side(-1, self.free(j) & (upper < inf), upper, self.z_upper, self._steps[1], self._inverses[1]),
        )

    def is_dropped(self, i: Node) -> Node:
        """Whether a row's limit is infinite. Its slack then has no bound."""
        return self.upper[self.model.n + i].eq(inf)

    def damping_slope(self, j: Node) -> Node:
        """Over μ (Wächter and Biegler, 2006, section 3.7). The steps of a convex quadratic programme need none."""
        low, high = (select(side.exists & ~self.convex, DAMPING, 0.0) for side in self.sides(j))
        return (low - high) / self.first_unit[j]

    def ease(self) -> None:
        """An inequality, but never a bound, is eased in proportion to μ. So one with no interior, such as x² <= 0 or
        the cone of a lifted foot, has one, and its multiplier stays finite. Success is judged on the row as written."""
        easing = select(self.convex, 0.0, minimum(self.mu / self.cost_unit, 1))
        with when(~self.restoring & ~self.easing.eq(easing)):
            self.easing.set(easing)
            self._compare(self.current, self.c)

    def _try_step(self) -> None:
        """Evaluate w + alpha · dw."""
        model, trial = self.model, self.trial
        trial.barrier.set(0)
        with lanes(self.size) as j:
            (low, high), alpha = self.sides(j), self.alpha.node()
            w = self.w[j] + select(alpha > 0, alpha * self.dw[j], 0.0)
            w = select(low.exists, maximum(w, low.limit + self.margin * low.least_gap), w)
            model.trial[j] = w = select(high.exists, minimum(w, high.limit - self.margin * high.least_gap), w)
            with when(~self.convex & (low.exists | high.exists)):
                gaps = low.gap(w) * high.gap(w)
                trial.barrier.add(abs(self.damping_slope(j)) * gaps - make("log", gaps))
        with when((self.cones.count > 0) & (self.alpha > 0) & ~self.restoring):
            self.cones.bend(self.w)
        model.eval_values()
        trial.cost.set(model.cost)
        self._compare(trial, self.trial_c)

    def _compare(self, values: Values, residuals: Vector) -> None:
        """The rows against their slacks, at the point last tried."""
        model = self.model
        clear(values.theta, values.violation)
        with parallel(model.m) as i:
            gap, j = model.gaps[i], model.n + i
            share = select(self.cones.outer[i] > 0, CONE_EASING, EASING)
            eased = select(self.free(j) & ~self.cones.is_curved(i), share * self.easing * self.unit[j], 0.0)
            residuals[i] = c = select(self.is_dropped(i), 0.0, gap - model.trial[j] - eased)
            values.theta.add((c / self.unit[j]) ** 2)
            values.violation.raise_to(select(self.free(j), gap, abs(gap)))
        values.theta.set(sqrt(values.theta))

    def _accept(self) -> None:
        """Move to the point last tried."""
        model = self.model
        with lanes(self.size) as j:
            new = model.trial[j]
            for side in self.sides(j):
                side.inverse[j] = inverse = select(side.exists, 1 / side.gap(new), 0.0)
                z, central = side.z[j] + select(self.alpha_z > 0, self.alpha_z * side.dz[j], 0.0), self.mu * inverse
                near_path = minimum(maximum(z, central * (1 / CENTRAL)), central * CENTRAL)
                side.z[j] = select(side.exists, select(self.convex, z, near_path), 0.0)
            self.w[j] = select(model.is_tangent(j), 0.0, new)
        with lanes(model.m) as i:
            y = self.y[i] + select(self.alpha_y > 0, self.alpha_y * self.dy[i], 0.0)
            curved = self.cones.is_curved(i) & (self.alpha > 0) & ~self.restoring
            # z is positive, so the curvature of a cone's row is too.
            self.c[i], self.y[i] = self.trial_c[i], select(curved, self.z_upper[model.n + i], y)
        self.current.copy(self.trial)

    def reevaluate(self) -> None:
        """Take w as it stands, after it or the units have changed."""
        clear(self.alpha, self.alpha_y, self.alpha_z)
        self.try_step()
        self.accept()
