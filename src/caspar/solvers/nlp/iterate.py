"""The primal-dual point, in the user's units.

Each constraint g has a slack s, so that c = g(x) - s = 0 with bounds on w = (x, s). An entry of w whose bounds are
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

#: κ_d: the coefficient of a linear term that keeps a one-sided barrier bounded below.
DAMPING = 1e-5
#: κ_Σ: each bound's multiplier stays within this factor of μ / distance.
CENTRAL = 1e10
#: An inequality is relaxed by RELAXATION · μ, both scaled; one that holds a norm by CONE_RELAXATION · μ.
RELAXATION, CONE_RELAXATION = 1e-4, 10.0


@dataclass(frozen=True)
class BoundSide:
    """One bound of an entry of w: distance = sign · (w - limit) > 0. With no bound, the distance is 1 and z is 0."""

    sign: int
    exists: Node
    limit: Node
    z: Vector
    dz: Vector
    #: 1 / distance at the current point, or zero.
    inverse: Vector

    def distance(self, w: Node) -> Node:
        return select(self.exists, self.sign * (w - self.limit), 1.0)

    @property
    def least_distance(self) -> Node:
        return select(self.exists, EPS * abs(self.limit) + 1e-150, 0.0)


def distance_downhill(sides: tuple[BoundSide, BoundSide], w: Node, derivative: Node) -> Node:
    """How far w can go against a derivative before it meets a bound."""
    low, high = (select(side.exists, side.distance(w), inf) for side in sides)
    return select(derivative > 0, low, high)


class PointValues:
    """The values at one point. `theta` is the scaled norm of c, and `violation` the largest in the user's units."""

    def __init__(self) -> None:
        self.cost, self.barrier, self.theta, self.violation = Var(), Var(), Var(), Var()

    def copy(self, other: PointValues) -> None:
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
        self.initial_unit, self.initial_cost_unit = Vector.new("first_unit", self.size), Var()
        self.x0 = Vector.new("first", model.n)
        #: The size of each row at the origin, where that is not zero.
        self.constants = Vector.new("constants", model.m)
        self.current, self.trial = PointValues(), PointValues()
        #: Whether the problem is a quadratic programme; and whether it is being solved as a convex one.
        self.quadratic, self.convex, self.restoring = Var(BOOL), Var(BOOL), Var(BOOL)
        #: The barrier parameter; and its value, in the cost's unit, when the inequalities were last relaxed.
        self.mu, self.relaxation = Var(), Var()
        #: The lengths of the step in w, y and z; and how far w is kept inside its bounds, in least distances.
        self.alpha, self.alpha_y, self.alpha_z, self.margin = Var(), Var(), Var(), Var()
        self.try_step, self.accept = Procedure(self._try_step), Procedure(self._accept)

    def free(self, j: Node) -> Node:
        return self.lower[j] < self.upper[j]

    def sides(self, j: Node) -> tuple[BoundSide, BoundSide]:
        lower, upper = self.lower[j], self.upper[j]
        return (
            BoundSide(1, self.free(j) & (lower > -inf), lower, self.z_lower, self._steps[0], self._inverses[0]),
            BoundSide(-1, self.free(j) & (upper < inf), upper, self.z_upper, self._steps[1], self._inverses[1]),
        )

    def is_dropped(self, i: Node) -> Node:
        """Whether a row's limit is infinite. Its slack then has no bound."""
        return self.upper[self.model.n + i].eq(inf)

    def damping_slope(self, j: Node) -> Node:
        """Over μ (Wächter and Biegler, 2006, section 3.7). The steps of a convex quadratic programme need none."""
        low, high = (select(side.exists & ~self.convex, DAMPING, 0.0) for side in self.sides(j))
        return (low - high) / self.initial_unit[j]

    def relax(self) -> None:
        """An inequality, but never a bound, is relaxed in proportion to μ. So one with no interior, such as x² <= 0 or
        the cone of a lifted foot, has one, and its multiplier stays finite. Success is tested without it."""
        relaxation = select(self.convex, 0.0, minimum(self.mu / self.cost_unit, 1))
        with when(~self.restoring & ~self.relaxation.eq(relaxation)):
            self.relaxation.set(relaxation)
            self._set_residuals(self.current, self.c)

    def _try_step(self) -> None:
        """Evaluate w + alpha · dw."""
        model, trial = self.model, self.trial
        trial.barrier.set(0)
        with lanes(self.size) as j:
            (low, high), alpha = self.sides(j), self.alpha.node()
            w = self.w[j] + select(alpha > 0, alpha * self.dw[j], 0.0)
            w = select(low.exists, maximum(w, low.limit + self.margin * low.least_distance), w)
            model.trial[j] = w = select(high.exists, minimum(w, high.limit - self.margin * high.least_distance), w)
            with when(~self.convex & (low.exists | high.exists)):
                gaps = low.distance(w) * high.distance(w)
                trial.barrier.add(abs(self.damping_slope(j)) * gaps - make("log", gaps))
        with when((self.cones.count > 0) & (self.alpha > 0) & ~self.restoring):
            self.cones.bend(self.w)
        model.eval_values()
        trial.cost.set(model.cost)
        self._set_residuals(trial, self.trial_c)

    def _set_residuals(self, values: PointValues, residuals: Vector) -> None:
        """The residuals c = g(x) - s and their norms, at the trial point."""
        model = self.model
        clear(values.theta, values.violation)
        with parallel(model.m) as i:
            gap, j = model.gaps[i], model.n + i
            share = select(self.cones.outer[i] > 0, CONE_RELAXATION, RELAXATION)
            relaxed = select(self.free(j) & ~self.cones.is_curved(i), share * self.relaxation * self.unit[j], 0.0)
            residuals[i] = c = select(self.is_dropped(i), 0.0, gap - model.trial[j] - relaxed)
            values.theta.add((c / self.unit[j]) ** 2)
            values.violation.raise_to(select(self.free(j), gap, abs(gap)))
        values.theta.set(sqrt(values.theta))

    def _accept(self) -> None:
        """Move to the trial point."""
        model = self.model
        with lanes(self.size) as j:
            new = model.trial[j]
            for side in self.sides(j):
                side.inverse[j] = inverse = select(side.exists, 1 / side.distance(new), 0.0)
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
