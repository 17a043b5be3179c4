"""The quadratic programme of one iteration, in units.

Each unknown and each row has a step e with limits on it, and a multiplier λ. The dynamics and the bounds of controls
are hard. All else is *elastic*: it may be broken at a price, so there is a step even if the linearised rows conflict.

Both of its solvers come down to one linear system, in which λ = offset + stiffness · e.
"""

from __future__ import annotations

from math import inf

from caspar.ir.program.language import Local, Procedure, Var, clear, lanes, parallel, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, F64, Node, maximum, minimum, select, sqrt
from caspar.solvers.nlp.iterate import Iterate
from caspar.solvers.nlp.kkt.system import KKTSystem

#: The price of breaking a hard limit by one unit.
HARD = 1e30
#: The price of a limit on controls alone, as on their rates. It is an actuator's, so it gives last.
ACTUATOR = 1e8
#: The stiffness of a limit that holds, and of none.
STIFFEST, LOOSEST = 1e9, 1e-30
#: Controls that the cost leaves free must not drift. Each is damped by this share of its curvature, or else of a unit.
DAMPING = 1e-8
#: A row keeps at least this share of its unit.
FLATTEST = 1e-6
#: A cone's height keeps this share of its value, as the apex has no derivatives.
HEIGHT_KEPT = 1e-6


class Subproblem:
    def __init__(self, it: Iterate, kkt: KKTSystem) -> None:
        self.it, self.model, self.kkt = it, it.model, kkt
        names = "lower", "upper", "offset", "stiffness", "step", "multiplier"
        #: `step` and `multiplier` are the solution of the linear system, and in the end of the programme.
        self.lower, self.upper, self.offset, self.stiffness, self.step, self.multiplier = (
            Vector.new(name, it.size) for name in names
        )
        #: The multipliers and the gaps of the iterate.
        self.guess, self.gaps = Vector.new("guess", it.size), Vector.new("gaps", it.model.m)
        #: To be set: the price of breaking an elastic limit by one unit.
        self.elastic = Var()
        self.gradient, self._per_unit = Vector.new("gradient", it.model.n), Vector.new("per_unit", it.size)
        #: The iterate's units; but a row's is no more than what its unknowns' make it, so that prices mean the same.
        self.unit = Vector.new("unit", it.size)
        self._damping = Vector.new("damping", it.model.n)
        #: What is added to the Hessian's diagonal where it is not convex.
        self.regularisation, self.has_inertia = Var(), Var(BOOL)
        self.pose, self.factorise, self.solve = map(Procedure, (self._pose, self._factorise, self._solve))

    def is_hard_row(self, j: Node) -> Node:
        return self.kkt.is_paired(j) | (j >= self.model.n + self.model.constraints)

    def price(self, j: Node) -> Node:
        is_elastic = select(j < self.model.n, self.kkt.is_paired(j), ~self.is_hard_row(j))
        return select(is_elastic, select(self.kkt.follows_states(j), self.elastic, ACTUATOR), HARD)

    def begin(self) -> None:
        clear(self.regularisation)
        with lanes(self.it.size) as j:
            self.step[j], self.multiplier[j] = 0.0, self.guess[j]

    def _pose(self) -> None:
        """With the derivatives evaluated."""
        it, model, kkt = self.it, self.model, self.kkt
        with parallel(model.n) as j:
            self.gradient[j] = model.structure.gradient.sum(j, model.jacobian)
            self._damping[j] = model.structure.diagonal.sum(j, model.hessian)
            multiplier = Local(F64, it.z_upper[j] - it.z_lower[j])
            missing = kkt.is_paired(j) & ~it.free(j) & multiplier.eq(0)  # the interior point has none for these
            with when(missing), model.jacobian_columns.entries(j, model.jacobian) as (i, entry):
                multiplier.set(multiplier - entry * select(i < model.m, it.y[minimum(i, model.m - 1)], 1.0))
            self.guess[j] = multiplier
        self.unit.assign(it.unit)
        with parallel(model.m) as i, when(~self.is_hard_row(j := model.n + i)):
            largest = Local(F64, FLATTEST * it.unit[j])
            with model.jacobian_rows.entries(i, model.jacobian) as (k, entry):
                largest.set(maximum(largest, select(it.free(k), abs(entry) * it.unit[k], 0.0)))
            self.unit[j] = minimum(largest, it.unit[j])
        with lanes(model.n) as j:
            self._per_unit[j] = per_unit = 1 / self.unit[j]
            w, takes_part = it.w[j], it.free(j) | kkt.is_paired(j)
            is_height = (j >= it.cones.column) & (j < it.cones.column + it.cones.count)
            lower = select(is_height, maximum(it.lower[j], HEIGHT_KEPT * w), it.lower[j])
            self.lower[j] = select(takes_part, (lower - w) * per_unit, -inf)
            self.upper[j] = select(takes_part, (it.upper[j] - w) * per_unit, inf)
            curvature = self._damping[j] * self.unit[j] ** 2 * (1 / it.cost_unit)
            self._damping[j] = select(
                kkt.is_paired(j), 0.0, DAMPING * select(curvature > 0, minimum(curvature, 1), 1.0)
            )
            self.guess[j] *= self.unit[j] * (1 / it.cost_unit)
        with lanes(model.m) as i:
            j = model.n + i
            self._per_unit[j] = per_unit = 1 / self.unit[j]
            self.gaps[i] = gap = model.gaps[i]
            hard, limit = self.is_hard_row(j), -gap * per_unit
            self.lower[j], self.upper[j] = select(hard | it.free(j), -inf, limit), select(hard, inf, limit)
            self.guess[j] = it.y[i] * self.unit[j] * (1 / it.cost_unit)

        def scale(j: Node) -> Node:
            root = sqrt(it.cost_unit)
            column = select(it.free(j) | kkt.is_paired(j), self.unit[j] * (1 / root), 0.0)
            return select(j < model.n, column, root * self._per_unit[j])

        kkt.equilibrate(scale)
        kkt.assemble()

    def _factorise(self) -> None:
        it, model, kkt = self.it, self.model, self.kkt
        with lanes(model.n) as j:
            diagonal = self.stiffness[j] + self.regularisation + self._damping[j]
            kkt.set_diagonal(j, diagonal * it.cost_unit * self._per_unit[j] ** 2)
        with lanes(model.m) as i:
            j = model.n + i
            give = self.unit[j] ** 2 / (it.cost_unit * maximum(self.stiffness[j], LOOSEST))
            kkt.set_diagonal(j, select(self.is_hard_row(j), 0.0, give))
        kkt.factorise()
        self.has_inertia.set(kkt.has_inertia)

    def _solve(self) -> None:
        it, model, kkt = self.it, self.model, self.kkt
        with lanes(model.n) as j:
            kkt.set_rhs(j, -self.gradient[j] - self.offset[j] * it.cost_unit * self._per_unit[j])
        with lanes(model.m) as i:
            j = model.n + i
            elastic = self.offset[j] * self.unit[j] / maximum(self.stiffness[j], LOOSEST)
            kkt.set_rhs(j, -select(self.is_hard_row(j), self.gaps[i], elastic))
        kkt.solve(select(kkt.needs_refinement(), 1e-12, inf), 1e-3)
        with lanes(model.n) as j:
            self.step[j] = step = kkt.solution(j) * self._per_unit[j]
            self.multiplier[j] = self.offset[j] + self.stiffness[j] * step
        with lanes(model.m) as i:
            j = model.n + i
            self.multiplier[j] = kkt.solution(j) * self.unit[j] * (1 / it.cost_unit)
        with parallel(model.m) as i, when(~self.is_hard_row(j := model.n + i)):
            change = Local(F64)
            with model.jacobian_rows.entries(i, model.jacobian) as (k, entry):
                change.set(change + select(self.step[k].eq(0), 0.0, entry * self.step[k] * self.unit[k]))
            self.step[j] = change * self._per_unit[j]
