"""K, the matrix of the optimality conditions at a solution that any method has found.

    [H + Σ    Jᵀ  ]     Σ = force / gap for a bound,
    [J       -1/Σ ]     and multiplier / slack for an inequality.

Σ is huge for what is active and tiny for what is not, so nothing has to be classified, not even at a cone's apex.
"""

from __future__ import annotations

import math

from caspar.graph.node import F64, INT, Node, finite, maximum, minimum, select
from caspar.linear.sparse import SparseLdl
from caspar.program.language import Buffer, Local, Var, loop, parallel, serial, when
from caspar.solvers.interior_point.model import Model
from caspar.terms.kernels import Loader
from caspar.terms.setup import Setup

#: A Σ or a 1/Σ from this on counts as infinite: the entry is held, or the row is dropped.
RIGID = 1e30


class Conditions:
    def __init__(self, model: Model, setup: Setup) -> None:
        self.model, self.size = model, model.n + model.m
        self.ldl = SparseLdl(self.size, self.size + model.curvatures + model.slopes, setup, model.pattern, model.needs)
        self.multipliers = Buffer("multipliers", F64, model.constraints)
        #: For each column the lower bound, then the upper, if that is the one that the gradient presses on. Else NaN.
        self.pressed = Buffer("pressed", F64, 2 * model.steps)
        self._gradient, self._stiffness = Buffer("gradient", F64, model.n), Buffer("stiffness", F64, self.size)
        #: K is that of the cost times this, so that static pivots suit it in any units.
        self._scale = Var()

    def factorise(self) -> None:
        model = self.model
        for segment in model.point.segments:
            with parallel(segment.family.count * segment.family.dof) as k:
                model.trial[segment.start + k] = 0.0 if segment.family.manifold else segment.x[k]
        model.evaluate()
        model.differentiate()
        self._find_scale()
        self._complete_multipliers()
        model.curve()
        self._stiffen()
        self._assemble()
        self.ldl.factor()

    def _complete_multipliers(self) -> None:
        """Those of lifted rows are a reverse sweep: each round passes them one stage further down."""
        model, change, rounds = self.model, Var(), Var(INT)
        with parallel(model.m + 1) as i:
            model.weights[i] = select(i.eq(model.m), 1.0, 0.0)
            with when(i < model.constraints):
                model.weights[i] = self.multipliers[i]
        change.set(1)
        rounds.set(0)
        with loop(lambda: (change > 0) & (rounds <= model.m - model.constraints)):
            with parallel(model.n, model.slopes) as j:
                total = Local(F64)
                with serial(model.column_first[j], model.column_first[j + 1]) as k:
                    total.set(total + model.weights[model.column_row[k]] * model.jacobian[model.column_place[k]])
                self._gradient[j] = total
            change.set(0)
            with parallel(model.m - model.constraints) as i:
                weight, rest = model.weights[model.constraints + i], self._gradient[model.steps + i]
                model.weights[model.constraints + i] = weight + rest
                change.raise_to(abs(rest) - 1e-14 * abs(weight))
            rounds.set(rounds + 1)

    def _find_scale(self) -> None:
        """By the cost's greatest slope or curvature. Constraints are left out: at an apex theirs is infinite."""
        model, size = self.model, Var()
        with parallel(model.m + 1) as i:
            model.weights[i] = select(i.eq(model.m), 1.0, 0.0)
        model.curve()
        size.set(0)
        with parallel(model.curvatures) as k:
            size.raise_to(abs(model.hessian[model.curvature_place[k]]))
        with parallel(model.n, model.slopes) as j, serial(model.column_first[j], model.column_first[j + 1]) as k:
            size.raise_to(select(model.column_row[k].eq(model.m), abs(model.jacobian[model.column_place[k]]), 0.0))
        self._scale.set(select((size > 0) & finite(size), 1 / size, 1.0))

    def _stiffen(self) -> None:
        """Σ for each column, and 1/Σ for each row."""
        model, stiffness = self.model, self._stiffness
        with parallel(self.size) as j:
            stiffness[j], i = 0.0, j - model.n
            with when(j >= model.n), when(model.inequality[i] > 0):
                y = self._scale * model.weights[i]
                stiffness[j] = select(y > 0, minimum(maximum(-model.gaps[i], 0) / y, RIGID), RIGID)
        for segment in model.point.segments:
            limits = segment.limits
            with parallel(segment.family.count * segment.family.dof) as k:
                j, fixed = segment.start + k, limits.fixed[k] > 0 if limits.fixed else False
                stiffness[j] = select(fixed, RIGID, 0.0)
                if limits.lower and limits.upper:
                    x, lower, upper, slope = segment.x[k], limits.lower[k], limits.upper[k], self._gradient[j]
                    force, gap = self._scale * abs(slope), select(slope >= 0, x - lower, upper - x)
                    own = select(force > 0, minimum(force / gap, RIGID), 0.0)
                    stiffness[j] = select((lower >= upper) | fixed, RIGID, own)
                    self.pressed[2 * j] = select(fixed, math.nan, select(slope >= 0, lower, math.nan))
                    self.pressed[2 * j + 1] = select(fixed, math.nan, select(slope >= 0, math.nan, upper))

    def _takes_part(self, j: Node) -> Node:
        return ~(self._stiffness[j] >= RIGID)

    def _assemble(self) -> None:
        model, entries, takes_part = self.model, self.ldl.entries, self._takes_part
        with parallel(self.size) as j:
            entries[j] = select(j < model.n, 1.0, -1.0) * select(takes_part(j), self._stiffness[j], 1.0)
        with parallel(model.curvatures) as k:
            used = takes_part(model.curvature_row[k]) & takes_part(model.curvature_column[k])
            entries[self.size + k] = select(used, self._scale * model.hessian[model.curvature_place[k]], 0.0)
        with parallel(model.slopes) as k:
            used = takes_part(model.n + model.slope_row[k]) & takes_part(model.slope_column[k])
            entries[self.size + model.curvatures + k] = select(used, model.jacobian[model.slope_place[k]], 0.0)

    def solve(self, columns: Loader, rows: Loader) -> None:
        """The right-hand side is given for the unknowns and the constraints. For what is lifted it is zero."""
        model, rhs = self.model, self.ldl.rhs
        with parallel(self.size) as j:
            rhs[j] = 0.0
            with when(self._takes_part(j) & (j < model.steps)):
                rhs[j] = columns(j)
            with when(self._takes_part(j) & (j >= model.n) & (j < model.n + model.constraints)):
                rhs[j] = rows(j - model.n)
        self.ldl.solve()

    def step(self, j: Node) -> Node:
        return self.ldl.solution[j]

    def weight(self, row: Node) -> Node:
        """In the Lagrangian: that of the objective, and then those of the constraints."""
        return self._scale * select(row > 0, self.model.weights[maximum(row - 1, 0)], 1.0)

    def weight_step(self, row: Node) -> Node:
        return select(row > 0, self.ldl.solution[self.model.n + row - 1], 0.0)
