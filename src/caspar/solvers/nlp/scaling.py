"""A *unit*, or typical size, for each unknown, each row and the cost, in which derivatives are of order one.

Newton's step needs none. They enter where quantities must be added or compared: the start, the regularisation, the norm
of the violation, and the pivots.

Sweeps in the manner of Sinkhorn and Knopp (1967) make the mean of the nonzero entries one in each row and column of the
objective's Hessian, its gradient and the Jacobian. Unlike a scaling of the largest entries, that is unique, so it
follows any change of the user's units. Unlike one of geometric means, it is not thrown by an entry that is nearly zero.
"""

from __future__ import annotations

from math import inf
from typing import Any

from caspar.ir.program.language import Local, Procedure, Var, break_if, clear, lanes, loop, parallel, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, F64, Node, Scalar, finite, make, maximum, minimum, select, sqrt
from caspar.solvers.nlp.residuals import Residuals

#: Sweeps end once none changes a unit by this factor. The first few also set the common factor.
SETTLED, MOST_SWEEPS, ANCHORED_SWEEPS = 1.5, 40, 3
#: After EVEN_SWEEPS, a nonlinear problem's entry below FAINT times the mean counts only in proportion. It may be a zero
#: but for noise in the start, and the sweeps would pull the units apart until it was as large as the others.
FAINT, EVEN_SWEEPS = 0.4, 8
#: The user's own units are kept if this share of the unknowns has one within this factor of what was found. A row of
#: the Jacobian sees one step of a trajectory, so the user's are then the better guide to how far the states move.
AGREEING, BAND = 0.75, 1e3
#: That factor for SQP, which states the accuracy of its steps in units.
LASTING_BAND = 20.0
#: A unit goes halfway to the range between two bounds, unless that is this much wider, and so no real limit.
WIDE = 1e4
#: In a nonlinear problem, what is merely plausible may make a unit this much larger than what was measured.
SLACK = 10.0
#: Rescale once an unknown has moved TRAVEL units, or the cost's or a row's unit is off by its DRIFT factor.
TRAVEL, COST_DRIFT, ROW_DRIFT = 100.0, 1e4, 1e6
#: A distance above this many units comes from derivatives that have vanished.
FARTHEST = 1e50
#: A distance below this is a mere first guess, such as a cone's height.
NO_DISTANCE = 1e-50
#: A gap below this share of the sizes around it is what a solve leaves.
NOISE = 1e-11


def _spread(factor: Node) -> Node:
    return maximum(factor, 1 / factor)


class _Mean:
    """Of the sizes of the entries that are neither zero nor infinite: in one thread, or over a parallel loop."""

    def __init__(self, shared: bool = False) -> None:
        self.sums: list[Any] = [Var() if shared else Local(F64) for _ in range(2)]
        self.total, self.count = self.sums
        if shared:
            self.total.set(0)
            self.count.set(0)

    @staticmethod
    def terms(entry: Node, counts: Scalar = True, logarithm: bool = False, faint: Node | None = None) -> list[Node]:
        used, share = (
            (abs(entry) > 0) & finite(entry) & counts,
            1.0 if faint is None else minimum(abs(entry) / faint, 1),
        )
        return [select(used, x, 0.0) for x in (make("log", abs(entry)) if logarithm else abs(entry), share)]

    def add(self, entry: Node, counts: Scalar = True, logarithm: bool = False, faint: Node | None = None) -> None:
        for total, term in zip(self.sums, self.terms(entry, counts, logarithm, faint)):
            total.add(term) if isinstance(total, Var) else total.set(total + term)

    def mean(self, default: Scalar, logarithm: bool = False) -> Node:
        mean = self.total / self.count
        return select(self.count > 0, make("exp", mean) if logarithm else mean, default)


class Scaling:
    def __init__(self, residuals: Residuals) -> None:
        self.residuals, self.it, self.model = residuals, residuals.it, residuals.model
        #: To be set before staging: whether the units must last through later solves, as a controller's do.
        self.lasting = False
        #: Set by `check`: whether the iterate has left its scale, and how far it has come, in its first units.
        self.is_stale, self.distance = Var(BOOL), Var()
        #: Also set by `check`: the most that one unknown adds to the Lagrangian as it moves by its unit.
        self.response = Var()
        #: To be set for `find`: whether the distances alone decide, whatever the user's own units.
        self.by_distance = Var(BOOL)
        #: Whether `find` left a unit far above both one and the unknown's size; and, to be set, that it may not.
        self.is_inflated, self.capped = Var(), Var(BOOL)
        self._change, self._settled, self._gradient = Var(), Var(BOOL), Vector.new("gradient", self.model.n)
        self._faint = Var()
        self._rows_and_cost = Procedure(self._sweep_rows_and_cost)
        self.find, self.check, self.renew = map(Procedure, (self._find, self._check, self._renew))

    def _find(self) -> None:
        """With the objective's own Hessian evaluated."""
        it, sweeps = self.it, Var()
        it.unit.assign(1.0)
        it.cost_unit.set(1)
        clear(sweeps, self._settled)
        with parallel(self.model.n) as j:
            self._gradient[j] = self.model.structure.gradient.sum(j, self.model.jacobian)
        with loop():
            self._faint.set(select(it.quadratic | (sweeps < EVEN_SWEEPS), 0.0, FAINT))
            self._rows_and_cost()
            self._sweep_columns()
            sweeps.set(sweeps + 1)
            last = ((self._change < SETTLED) & (sweeps > 1)) | (sweeps >= MOST_SWEEPS)
            done = Var(BOOL)
            done.set(last)
            with when(done | (sweeps <= ANCHORED_SWEEPS)):
                self._match_distances()
            break_if(done)
        clear(self._faint)
        self._settled.set(~it.quadratic)
        self._rows_and_cost()
        found = Var()
        found.set(it.cost_unit)
        self._prefer_user_units()
        self._rows_and_cost()
        # A larger unit would make the barrier dominate the cost.
        it.cost_unit.set(minimum(it.cost_unit, select(it.quadratic, inf, SLACK * found)))

    def _prefer_user_units(self) -> None:
        it, agreeing, count = self.it, Var(), Var()
        band = LASTING_BAND if self.lasting else BAND
        clear(agreeing, count, self.is_inflated)
        with lanes(self.model.n) as j, when(it.free(j)):
            agreeing.add(select(_spread(it.unit[j]) < band, 1.0, 0.0))
            count.add(1.0)
        with lanes(self.model.n) as j:
            unit, span = it.unit[j], select(it.free(j), it.upper[j] - it.lower[j], inf)
            span = select(self.model.is_tangent(j), minimum(span, self.model.manifold_sizes[j]), span)  # a turn or so
            own = maximum(abs(it.w[j]), 1)
            self.is_inflated.raise_to(~self.capped & (minimum(unit, span) > BAND * own))
            span = select(self.capped, minimum(span, own), span)
            natural = (agreeing >= AGREEING * count) & ~self.by_distance & (_spread(unit) < band)
            it.unit[j] = minimum(select(natural, 1.0, select(span < WIDE * unit, sqrt(unit * span), unit)), span)

    def _sweep_rows_and_cost(self) -> None:
        """Once the columns are settled, a row's unit also covers its value, as its Jacobian may vanish here."""
        it, model, unit = self.it, self.model, self.it.unit
        with parallel(model.m, model.jacobian_count) as i:
            row, may_vary, j = _Mean(), Local(BOOL, False), model.n + i
            with model.jacobian_rows.entries(i, model.jacobian) as (k, derivative):
                row.add(derivative * unit[k], it.free(k), faint=self._faint * unit[j])
                may_vary.set(may_vary | (it.free(k) & ~it.quadratic))
            counts = finite(model.gaps[i]) & select(row.count > 0, self._settled, may_vary)
            value = select(counts, abs(model.gaps[i]) * select(it.free(j), 1.0, 1 / TRAVEL), 0.0)
            size = maximum(row.mean(0.0), value)
            unit[j] = select(size > 0, size, select(may_vary, unit[j], 1.0))  # a constant has only the user's unit
        total, count = Var(), Var()
        clear(total, count)
        faint = self._faint * it.cost_unit
        add_row = model.hessian_sums(2, lambda j, k, x: _Mean.terms(x * unit[j] * unit[k], it.free(k), faint=faint))
        with parallel(model.n, model.hessian_count) as j, when(it.free(j)):
            row = _Mean()
            row.add(self._gradient[j] * unit[j], faint=faint)
            add_row(j, row.sums)
            total.add(row.total)
            count.add(row.count)
        # A cost that reads few unknowns is shared among the barriers of all.
        it.cost_unit.set(select(count > 0, total / maximum(count, select(self._settled, model.n, 0)), it.cost_unit))

    def _sweep_columns(self) -> None:
        it, model, unit, factors = self.it, self.model, self.it.unit, Vector.new("factors", self.model.n)
        self._change.set(1)
        faint = self._faint * it.cost_unit
        add_row = model.hessian_sums(2, lambda j, k, x: _Mean.terms(x * unit[k], it.free(k), faint=faint / unit[j]))
        with parallel(model.n, model.jacobian_count + model.hessian_count) as j:
            linear, square = _Mean(), _Mean()
            linear.add(self._gradient[j] / it.cost_unit, faint=self._faint / unit[j])
            with model.jacobian_columns.entries(j, model.jacobian) as (i, derivative), when(i < model.m):
                linear.add(derivative / unit[model.n + i], faint=self._faint / unit[j])
            add_row(j, square.sums)
            a, b, entries = linear.total * unit[j], square.total * unit[j] / it.cost_unit, linear.count + square.count
            factor = 2 * entries / (a + sqrt(a * a + 4 * b * entries))  # the root of a·t + b·t² = entries
            factors[j] = factor = select(it.free(j) & (factor > 0) & finite(factor), factor, 1.0)
            self._change.raise_to(_spread(factor))
        with lanes(model.n) as j:
            unit[j] *= factors[j]

    def _match_distances(self) -> None:
        """Derivatives fix the units up to one common factor. That lies between how far the unknowns must go, to meet
        the rows or by Newton's step, and how much room the inequalities leave. In between, the user's units decide;
        but a quadratic programme takes the most, as its method recovers sooner from a start that is too far out."""
        it, model, unit, factor = self.it, self.model, self.it.unit, Var()
        violation, newton, room, size, own, extent = (_Mean(shared=True) for _ in range(6))
        with lanes(model.n) as j, when(it.free(j)):
            extent.add(it.w[j] / unit[j])
        # An earlier solution is a hair off its active limits, on either side. That is neither distance nor room.
        hair = select(it.quadratic, NOISE * extent.mean(0.0), 0.0)
        add_row = model.hessian_sums(1, lambda _, k, x: [select(it.free(k), abs(x) * unit[k], 0.0)])
        with parallel(model.n, model.hessian_count) as j, when(it.free(j)):
            w, curvature = it.w[j], Local(F64)
            add_row(j, [curvature])
            least = maximum(hair * unit[j], NO_DISTANCE)
            gaps = (select(s.exists & (s.distance(w) > least), s.distance(w), inf) for s in it.sides(j))
            newton.add(self._gradient[j] / curvature)
            room.add(minimum(*gaps) / unit[j], logarithm=True)
            size.add(w / unit[j], abs(w) > NO_DISTANCE, logarithm=True)
            own.add(1 / unit[j], logarithm=True)
        with parallel(model.m, model.jacobian_count) as i:
            gap, j, terms, row_norm = model.gaps[i], model.n + i, Local(F64), Local(F64)
            with model.jacobian_rows.entries(i, model.jacobian) as (k, derivative):
                terms.set(terms + abs(derivative * it.w[k]))
                row_norm.set(row_norm + select(it.free(k), abs(derivative), 0.0))
            least = maximum(maximum(NOISE * terms, hair * unit[j]), NO_DISTANCE)
            with when((abs(gap) > least) & (row_norm > 0) & ~it.cones.is_curved(i)):
                holds = it.free(j) & (gap < 0)
                violation.add(gap / unit[j], ~holds)
                room.add(gap / unit[j], holds, logarithm=True)
        distance = maximum(violation.mean(0.0), newton.mean(0.0))
        space = room.mean(select(distance > 0, distance, size.mean(1.0, logarithm=True)), logarithm=True)
        # A controller often starts next to its optimum, which says nothing of the disturbances to come.
        to_come = maximum(space, size.mean(0.0, logarithm=True)) if self.lasting else 0.0
        space = select(distance > 0, minimum(space, select(it.quadratic, WIDE, SLACK) * distance), space)
        distance = select(distance > 0, distance, space)
        least, most = minimum(minimum(distance, space), size.mean(inf, logarithm=True)), maximum(distance, space)
        users = minimum(maximum(own.mean(1.0, logarithm=True), least), maximum(most, to_come))
        factor.set(select(self.by_distance, most, users))
        with lanes(model.n) as j:
            unit[j] *= select(factor < FARTHEST, factor, 1.0)

    def _due_unit(self, j: Node) -> Node:
        """An unknown's unit is at least its distance from the start."""
        return maximum(self.it.initial_unit[j], abs(self.it.w[j] - self.it.x0[j]))

    def _least_cost_unit(self) -> Node:
        """On a plateau the derivatives say nothing."""
        return self.residuals.termination.scale() / (COST_DRIFT * self.model.n)

    def _check(self) -> None:
        """After `Residuals.measure`. An iterate that is far from feasible may be diverging, and sets no scale."""
        it, model, residuals, travel, derivative, rows = self.it, self.model, self.residuals, Var(), Var(), Var()
        clear(travel, derivative, rows, self.response, self.distance)
        with lanes(model.n) as j:
            unit = it.unit[j]
            travel.raise_to(_spread(self._due_unit(j) / unit))
            self.distance.raise_to(abs(it.w[j] - it.x0[j]) / it.initial_unit[j])
            derivative.raise_to(abs(residuals.gradient[j]) * unit)
            self.response.raise_to(select(it.free(j), (residuals.terms[j] + residuals.diagonal[j] * unit) * unit, 0.0))
        with when(residuals.primal <= 1), parallel(model.m, model.jacobian_count) as i:
            row_norm, unit, width = Local(F64), it.unit[model.n + i], model.jacobian_rows.width(i)
            with model.jacobian_rows.entries(i, model.jacobian) as (k, entry):
                row_norm.set(row_norm + select(it.free(k), abs(entry) * it.unit[k], 0.0))
            rows.raise_to(
                select(row_norm > 0, maximum(row_norm / (unit * width), unit / (row_norm + abs(model.gaps[i]))), 0.0)
            )
        shrunk = (self.response > 0) & (maximum(self.response, self._least_cost_unit()) * COST_DRIFT < it.cost_unit)
        grown = derivative > COST_DRIFT * model.n * it.cost_unit
        self.is_stale.set((shrunk | grown | (travel > TRAVEL) | (rows > ROW_DRIFT)) & (residuals.primal <= 1))

    def _renew(self) -> None:
        it, model = self.it, self.model
        with lanes(model.n) as j:
            it.unit[j], self._gradient[j] = self._due_unit(j), self.residuals.gradient[j]
        Vector.of(model.weights, model.m).assign(0.0)  # at a cone's apex the rows' curvature is infinite
        model.eval_hessian()
        self._settled.set(True)
        self._rows_and_cost()
        it.cost_unit.set(maximum(it.cost_unit, self._least_cost_unit()))
