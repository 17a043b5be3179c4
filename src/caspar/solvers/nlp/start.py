"""The first iterate: equilibrated, inside the bounds, and near the central path."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from math import inf

from caspar.execution.progress import Reason
from caspar.ir.program.language import Local, Procedure, Var, break_if, clear, lanes, loop, otherwise, parallel, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, F64, INT, ONE, Node, Scalar, finite, make, maximum, minimum, select, sqrt
from caspar.solvers.common.termination import EPS
from caspar.solvers.nlp.iterate import PointValues
from caspar.solvers.nlp.scaling import NO_DISTANCE, WIDE, Scaling
from caspar.solvers.nlp.step import NewtonStep


class Mode(IntEnum):
    """Ways to start. When one fails, the next is tried."""

    #: From an earlier solution, with its multipliers and units: right at it, or further inside the bounds.
    HOT = 0
    WARM = 1
    COLD = 2
    #: From the first point again, with a barrier that only falls and a narrow funnel.
    CAUTIOUS = 3
    #: From where that failed, in units that are found anew there.
    RESCALED = 4


#: μ, and the distance from a bound, both in units: for each of the first three modes, and for Mehrotra's start.
HOT, WARM, COLD, CONVEX = (1e-10, 1e-7), (1e-4, 1e-2), (0.1, 0.1), (1.0, 1.0)
#: A solve that is cut short leaves the next this share of its μ; or more, up to BLOCKED, if its last step was short.
CARRIED, BLOCKED = 0.1, 1e-2
#: Inequalities' multipliers start at this, in units. With zero, the first Hessian would know nothing of them.
FIRST_MULTIPLIER = 0.1
#: In units, a start is moved HAIR off any kink, and up to OFFSETS times by OFFSET off a pole.
HAIR, OFFSET, OFFSETS = 1e-7, 0.01, 2
#: If scaled multipliers exceed LARGE_MULTIPLIER, the cost's unit is raised until they are RESCALED_MULTIPLIER.
LARGE_MULTIPLIER, RESCALED_MULTIPLIER = 1e3, 10.0
#: The units are too large if one of the first EARLY steps needs a δw above EXCESSIVE.
EARLY, EXCESSIVE = 6, 1e6
#: As shares of a row of the Hessian: the negative curvature that counts as none, and the least that AᵀA must have.
CONVEXITY, MARGIN = 1e-7, 1e-8


class Start:
    def __init__(self, newton: NewtonStep, scaling: Scaling) -> None:
        self.newton, self.it, self.model, self.scaling = newton, newton.it, newton.model, scaling
        self.residuals = newton.residuals
        self.mode, self._has_units, self._cost_rescaled = Var(INT), Var(BOOL), Var(BOOL)
        self.has_kinks = Var(BOOL)
        #: To be set: the μ, in units, that a solve which was cut short has left. Zero after any other.
        self.carried = Var()
        #: Whether this warm start is put on the central path, and not right at an earlier solution.
        self.centred = Var(BOOL)
        #: The values at the point that the user gave.
        self.given = PointValues()
        self._distance, self._push = Var(), Procedure(self._push_inside)

    def is_warm(self) -> Node:
        return self.mode <= Mode.WARM

    def stage(self) -> None:
        """w is loaded, and for a warm start so are y, z and the units."""
        it, model, newton = self.it, self.model, self.newton
        clear(it.alpha, it.alpha_y, it.alpha_z, it.restoring, it.convex, it.relaxation)
        clear(newton.regularisation, newton.last_regularisation)
        with when(~self.is_warm()):
            it.y.assign(0.0)
        with when(~self.residuals.termination.progress.started):
            self._find_constants()
        it.try_step()
        self.given.copy(it.trial)
        it.margin.set(1)
        with when(~self.is_warm() | it.quadratic):
            newton.residuals.set_weights()
            model.eval_jacobian()
            model.eval_hessian(after_jacobian=True)
        self._drop_what_is_unused()
        self._find_units()
        with when(it.quadratic & (self.mode < Mode.CAUTIOUS)):
            (
                self._test_conditioning
                if model.functions.dense and model.functions.dense.has_squares
                else self._test_convexity
            )()
        self._raise_carried_barrier()
        mu, distance = (
            select(self.is_warm(), select(self.mode.eq(Mode.HOT), hot, warm), select(it.convex, convex, cold))
            for hot, warm, cold, convex in zip(HOT, WARM, COLD, CONVEX)
        )
        self.centred.set(self.mode.eq(Mode.WARM) | (self.carried > 0))
        mu = select(self.carried > 0, self.carried, mu)
        it.mu.set(mu * it.cost_unit)
        it.relaxation.set(select(it.convex, 0.0, mu))
        self._distance.set(select(self.centred, sqrt(mu), distance))
        clear(self.carried)
        with when(it.cones.size > 0):
            it.cones.enter(it.w, it.unit, self.is_warm, self._distance)
        self._leave_singularities()
        self._set_slacks_and_multipliers()
        it.reevaluate()

    def _raise_carried_barrier(self) -> None:
        """A controller's problem has changed since. Limits are then seen in time only under a μ of about the square of
        the violation, which is how far the step must go."""
        it, model, violation = self.it, self.model, Var()
        with when(self.carried > 0):
            clear(violation)
            with lanes(model.m) as i:
                gap, j = model.gaps[i], model.n + i
                violation.raise_to(select(it.free(j), gap, abs(gap)) / it.unit[j])
            self.carried.set(maximum(maximum(self.carried, EPS), minimum(violation**2, WARM[0])))
            self.mode.set(select(self.carried >= WARM[0], Mode.WARM, self.mode))

    def to_carry(self, lost: Scalar) -> Node:
        """The next solve's `carried`. A method that has taken its steps with no barrier leaves none."""
        it, reason = self.it, self.model.progress.reason
        cut = reason.eq(Reason.MAX_ITERATIONS) | reason.eq(Reason.TIME_LIMIT) | reason.eq(Reason.CANCELLED)
        blocked = select(self.model.progress.nit > 0, BLOCKED * (1 - minimum(it.alpha, it.alpha_z)) ** 2, 0.0)
        own = minimum(maximum(CARRIED * it.mu / it.cost_unit, blocked), COLD[0])
        return select(lost, BLOCKED, select(cut & (it.mu > 0), own, 0.0))

    def _find_constants(self) -> None:
        """The constraints' values at the origin. They distinguish x·y = 1e-14 from x·y = 0 before the iterates can."""
        it, model = self.it, self.model
        with lanes(model.n) as j:
            model.trial[j] = minimum(maximum(it.lower[j], 0), it.upper[j])
        model.eval_values()
        with lanes(model.m) as i:
            it.constants[i] = select(abs(model.gaps[i]) > NO_DISTANCE, abs(model.gaps[i]), inf)

    def _drop_what_is_unused(self) -> None:
        """A row with an infinite limit loses its bound. An unknown that nothing reads is frozen, or the barrier would
        drive it away from its own."""
        it, model, dependence = self.it, self.model, self._dependence()
        with parallel(it.size, model.jacobian_count) as j:
            with when(j < model.n):
                is_read, responds = dependence(j)
                with when(~select(it.quadratic, responds, is_read)):
                    it.lower[j] = it.upper[j] = it.w[j]
            with otherwise(), when(it.free(j) & model.gaps[j - model.n].eq(-inf)):
                it.upper[j] = inf

    def _dependence(self) -> Callable[[Node], tuple[Node, Node]]:
        """For a loop: whether an unknown has entries in the Jacobian or the Hessian, and whether one is not zero."""
        model = self.model
        add_row = model.hessian_sums(2, lambda _, k, x: [ONE, select(x.eq(0), 0.0, 1.0)])

        def of_column(j: Node) -> tuple[Node, Node]:
            entries, nonzero = Local(F64), Local(F64)
            with model.jacobian_columns.entries(j, model.jacobian) as (_, entry):
                entries.set(1)
                nonzero.set(select(entry.eq(0), nonzero, 1.0))
            add_row(j, [entries, nonzero])
            return entries > 0, nonzero > 0

        return of_column

    def _find_units(self) -> None:
        """The distances at a later point say little, so the first units are kept until all else has failed."""
        it = self.it
        self.scaling.by_distance.set(it.quadratic | self.mode.eq(Mode.RESCALED))
        with when(~self._has_units | self.mode.eq(Mode.RESCALED)):
            with when(~self.is_warm()):
                self.scaling.find()
            it.x0.assign(Vector(self.model.n, it.w.__getitem__))
            it.initial_unit.assign(it.unit)
            it.initial_cost_unit.set(it.cost_unit)
            self._has_units.set(~self.is_warm())
        with otherwise(), when(~self.is_warm()):
            it.unit.assign(it.initial_unit)
            it.cost_unit.set(it.initial_cost_unit)
        self.newton.equilibrate()

    def _test_convexity(self) -> None:
        """A Hessian that is diagonally dominant needs no factorisation to tell."""
        it, model, kkt, deficit = self.it, self.model, self.newton.kkt, Var()
        deficit.set(0)
        add_row = model.hessian_sums(1, lambda j, k, x: [select(k.eq(j), x, select(it.free(k), -abs(x), 0.0))])
        with parallel(model.n, model.hessian_count) as j, when(it.free(j)):
            excess = Local(F64)
            add_row(j, [excess])
            deficit.raise_to(-excess)
        it.convex.set(deficit <= 0)
        with when(~it.convex):
            kkt.assemble(jacobian=False)
            with lanes(it.size) as j:
                kkt.set_diagonal(j, select(j < model.n, 0.0, it.unit[j] ** 2 / it.cost_unit))
            kkt.factorise(CONVEXITY)
            it.convex.set(kkt.has_inertia)

    def _test_conditioning(self) -> None:
        """A Hessian AᵀA has lost the digits of A's small singular values, and with them what a verdict rests on. So its
        block must be positive definite with a margin, or else the solve is left to the lifted form."""
        it, model, kkt = self.it, self.model, self.newton.kkt
        assert model.dense
        kkt.assemble(jacobian=False)
        add_row = model.hessian_sums(1, lambda _, k, x: [select(it.free(k), abs(x) * it.unit[k], 0.0)])
        with parallel(it.size, model.hessian_count) as j:
            size = Local(F64)
            with when(model.dense.has(j)):
                add_row(j, [size])
            lowered = -(CONVEXITY + MARGIN) * size / it.unit[j]
            kkt.set_diagonal(j, select(j < model.n, lowered, it.unit[j] ** 2 / it.cost_unit))
        kkt.factorise(CONVEXITY)
        it.convex.set(kkt.has_inertia)
        model.progress.stop(~it.convex, Reason.ILL_CONDITIONED)

    def _inside(self, j: Node, w: Node, distance: Scalar, share: Scalar) -> Node:
        """So far from each bound, but by no more than a share of the range between the two."""
        it, (low, high) = self.it, self.it.sides(j)
        room = minimum(distance, share * (high.limit - low.limit))
        w = select(low.exists, maximum(w, low.limit + room), w)
        return select(it.free(j), select(high.exists, minimum(w, high.limit - room), w), low.limit)

    def _push_inside(self) -> None:
        """On the central path distance · z = μ, so a limit that bears a large multiplier is left only a little."""
        it = self.it
        with lanes(it.size) as j:
            distance, z = self._distance * it.unit[j], maximum(it.z_lower[j], it.z_upper[j])
            distance = select(self.centred & (distance * z > it.mu), it.mu / z, distance)
            it.w[j] = self._inside(j, it.w[j], distance, minimum(self._distance, 0.5))

    def _leave_singularities(self) -> None:
        """Derivatives may be finite and still hide the way down: on a kink, as for cos‖x‖ at zero, or where the first
        two vanish, as for x·y·z."""
        it, model, tries, total = self.it, self.model, Var(), Var()
        with when(~it.quadratic & ~self.is_warm()):
            dependence = self._dependence()
            with parallel(model.plain, model.jacobian_count) as j:
                is_read, responds = dependence(j)
                it.w[j] += select(is_read & (self.has_kinks | ~responds), HAIR * it.unit[j] * make("sin", 1.0 + j), 0.0)
        tries.set(0)
        with loop():
            self._push()
            it.try_step()
            break_if(it.quadratic | (tries >= OFFSETS))
            model.eval_jacobian()
            total.set(it.trial.cost + it.trial.theta)
            with (
                parallel(model.n, model.jacobian_count) as j,
                when(it.free(j)),
                model.jacobian_columns.entries(j, model.jacobian) as (_, derivative),
            ):
                total.add(derivative)
            break_if(finite(total))
            tries.set(tries + 1)
            with parallel(model.plain) as j:
                it.w[j] += OFFSET * it.unit[j] * make("sin", tries + j)
        with when((tries > 0) & ~finite(it.trial.cost + it.trial.theta)):  # no pole, then, but bad data
            self.go_back()

    def _set_slacks_and_multipliers(self) -> None:
        it, model = self.it, self.model
        with lanes(model.m) as i:
            j, dropped = model.n + i, it.is_dropped(i)
            guess = select(it.free(j), select(it.convex, 1.0, FIRST_MULTIPLIER) * it.cost_unit / it.unit[j], 0.0)
            it.w[j] = select(dropped, 0.0, model.gaps[i])
            it.y[i] = it.z_upper[j] = select(dropped, 0.0, select(self.is_warm(), it.y[i], guess))
        self._push()
        with lanes(it.size) as j:
            unit = it.cost_unit / it.unit[j]
            for side in it.sides(j):
                warm = maximum(side.z[j], minimum(it.mu / side.distance(it.w[j]), unit))
                cold = unit * select(it.convex, self._nearness(side.distance(it.w[j]) / it.unit[j], 1.0), 1.0)
                side.z[j] = select(side.exists, select(self.is_warm(), warm, cold), 0.0)
        with when(it.convex & ~self.is_warm()), lanes(model.m) as i:
            it.y[i] = it.z_upper[model.n + i]

    def _nearness(self, gap: Node, shift: Scalar) -> Node:
        """A limit that is very far off gets a smaller multiplier, or it would draw the whole start as far out."""
        return minimum(WIDE * maximum(shift, 1) / abs(gap), 1)

    def has_large_multipliers(self) -> Node:
        """Whether a cone programme's scaled multipliers are large while it is far from feasible, as along a chain."""
        it, residuals = self.it, self.residuals
        early = self.mode.eq(Mode.COLD) & ~self._cost_rescaled & ~it.restoring & (residuals.primal > 1)
        return (it.cones.size > 0) & early & (residuals.y_norm > LARGE_MULTIPLIER)

    def raise_cost_unit(self) -> None:
        """Prepare to start again with multipliers, and so a barrier, of that size."""
        it = self.it
        it.initial_cost_unit.set(self.residuals.y_norm / RESCALED_MULTIPLIER * it.cost_unit)
        self._cost_rescaled.set(True)
        self.go_back()

    def is_inflated(self) -> Node:
        """Whether the Hessian shows the units to be too large, as when the gradient nearly vanishes at the start."""
        it, early = self.it, self.mode.eq(Mode.COLD) & (self.residuals.termination.progress.nit < EARLY)
        return early & ~it.quadratic & (self.scaling.is_inflated > 0) & (self.newton.regularisation > EXCESSIVE)

    def cap_units(self) -> None:
        """Prepare to start again in units that are no larger than the user's."""
        self.scaling.capped.set(True)
        clear(self._has_units)
        self.go_back()

    def go_back(self) -> None:
        with lanes(self.model.n) as j:
            self.it.w[j] = self.it.x0[j]

    def recentre(self) -> None:
        """Mehrotra's start (1992), from the affine-scaling step: take all of it, and shift back inside the bounds."""
        it, model = self.it, self.model
        primal, dual, products, gaps, multipliers = sums = [Var() for _ in range(5)]
        clear(*sums)

        def nearer_side(j: Node) -> tuple[Node, Node, Node]:
            """Whether there is one, with its gap and its multiplier after the step, in units."""
            (low, high), w, unit = it.sides(j), it.w[j] + it.dw[j], it.unit[j]
            lower = low.exists & (~high.exists | (low.distance(w) <= high.distance(w)))
            z = select(lower, low.z[j] + low.dz[j], high.z[j] + high.dz[j])
            distance = select(lower, low.distance(w), high.distance(w))
            return low.exists | high.exists, distance / unit, z * unit / it.cost_unit

        with lanes(it.size) as j:
            exists, gap, _ = nearer_side(j)
            primal.raise_to(select(exists, -1.5 * gap, 0.0))
            for side in it.sides(j):
                dual.raise_to(-1.5 * (side.z[j] + side.dz[j]) * it.unit[j] / it.cost_unit)
        with lanes(it.size) as j:
            exists, gap, z = nearer_side(j)
            with when(exists):
                near = (gap + primal) * self._nearness(gap, primal)
                products.add(near * (z + dual))
                gaps.add(near)
                multipliers.add(z + dual)
        usable = (products > 0) & finite(products)
        primal.set(select(usable, primal + 0.5 * products / multipliers, 1.0))
        dual.set(select(usable, dual + 0.5 * products / gaps, 1.0))
        with lanes(it.size) as j:
            it.w[j] = self._inside(j, it.w[j] + it.dw[j], primal * it.unit[j], 0.25)
            for side in it.sides(j):
                shift = dual * self._nearness(side.distance(it.w[j]) / it.unit[j], primal)
                z = maximum(side.z[j] + side.dz[j], 0) + shift * it.cost_unit / it.unit[j]
                side.z[j] = select(side.exists, z, 0.0)
        it.y.assign(it.y + it.dy)
        it.reevaluate()
        model.accept()
