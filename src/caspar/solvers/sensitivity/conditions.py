"""K, the matrix of the optimality conditions at a solution that any method has found.

    [H + Σ    Jᵀ  ]     Σ = force / gap for a bound,
    [J       -1/Σ ]     and multiplier / slack for an inequality.

Σ is made huge for what is active and tiny for what is not, so nothing has to be classified, not even at a cone's apex.
"""

from __future__ import annotations

import math

from caspar.compiler.codegen.kernels import Loader
from caspar.ir.program.language import Buffer, Local, Procedure, Var, break_if, clear, loop, parallel, when
from caspar.ir.scalar.node import F64, FALSE, INT, Node, const, finite, maximum, minimum, select, sqrt
from caspar.solvers.nlp.kkt.augmented import AugmentedSystem
from caspar.solvers.nlp.kkt.model import Model
from caspar.solvers.sensitivity.active_set import RIGID, SETTLED, Pairs

#: The most steps towards the active set. Only a constraint that is just becoming active needs them all.
STEPS = 20
#: A solve that is left worse than this had no solution, so the outputs have no derivative.
SINGULAR = 1e-6


class Conditions:
    def __init__(self, model: Model, has_inequalities: bool) -> None:
        self._limited = has_inequalities or any(segment.limits.lower for segment in model.point.segments)
        self.model, self.size = model, model.n + model.m
        self.system = AugmentedSystem(model)
        self.multipliers = Buffer("multipliers", F64, model.constraints)
        #: For each column the lower bound, then the upper, if that is the one that the gradient presses on. Else NaN.
        self.pressed = Buffer("pressed", F64, 2 * model.steps)
        self.gradient, self._pairs = Buffer("gradient", F64, model.n), Pairs(self.size)
        #: Σ is given for the cost times this, which makes the cost of order one.
        self._scale = Var()
        self.find_gradient = Procedure(self._reverse_sweep)

    def evaluate(self, step: Loader) -> None:
        """The rows and their slopes, after a step from the point."""
        model = self.model
        for segment in model.point.segments:
            with parallel(segment.family.count * segment.family.dof) as k:
                j, limits = segment.start + k, segment.limits
                x = step(j) if segment.family.manifold else segment.x[k] + step(j)
                if limits.lower and limits.upper:
                    x = minimum(maximum(x, limits.lower[k]), limits.upper[k])
                model.trial[j] = x
        model.eval_values()
        model.eval_jacobian()

    def factorise(self) -> None:
        model = self.model
        self.evaluate(lambda j: const(0.0))
        self._find_scale()
        with parallel(model.constraints) as i:
            model.weights[i] = self.multipliers[i]
        self.find_gradient()
        model.eval_hessian()
        self._pair_up()
        (self._settle if self._limited else self._factorise)()

    def drop_inactive_rows(self) -> None:
        """From the Lagrangian, in which an interior point leaves every row some weight."""
        model = self.model
        with parallel(model.constraints) as i, when(model.inequality[i] > 0):
            kept = self._pairs.a[model.n + i] > 0.01 * self._scale * model.weights[i]
            model.weights[i] = select(kept, model.weights[i], 0.0)
        self.find_gradient()

    def lagrangian(self) -> Var:
        model, value = self.model, Var()
        value.set(model.cost)
        with parallel(model.constraints) as i:
            value.add(select(model.weights[i].eq(0), 0.0, model.weights[i] * model.gaps[i]))
        return value

    def _reverse_sweep(self) -> None:
        """The Lagrangian's gradient. Each round passes the multipliers of lifted rows one stage further down."""
        model, change, rounds = self.model, Var(), Var(INT)
        change.set(1)
        rounds.set(0)
        with loop(lambda: (change > 0) & (rounds <= model.m - model.constraints)):
            with parallel(model.n, model.jacobian_count) as j:
                total = Local(F64)
                with model.jacobian_columns.entries(j, model.jacobian) as (i, slope):
                    total.set(total + model.weights[i] * slope)
                self.gradient[j] = total
            change.set(0)
            with parallel(model.m - model.constraints) as i:
                weight, rest = model.weights[model.constraints + i], self.gradient[model.steps + i]
                model.weights[model.constraints + i] = weight + rest
                change.raise_to(abs(rest) - 1e-14 * abs(weight))
            rounds.set(rounds + 1)

    def _find_scale(self) -> None:
        """By the cost's greatest slope or curvature. Constraints are left out: at an apex theirs is infinite.

        With no curvature, the slope over the size of the point stands for it.
        """
        model, size, curvature, length = self.model, Var(), Var(), Var()
        with parallel(model.m + 1) as i:
            model.weights[i] = select(i.eq(model.m), 1.0, 0.0)
        model.eval_hessian()
        clear(size, curvature, length)
        with parallel(model.n, model.jacobian_count + model.hessian_count) as j:
            with model.hessian_rows.entries(j, model.hessian) as (_, entry):
                curvature.raise_to(abs(entry))
            with model.jacobian_columns.entries(j, model.jacobian) as (i, slope):
                size.raise_to(select(i.eq(model.m), abs(slope), 0.0))
        with parallel(model.plain) as j:
            length.raise_to(abs(model.trial[j]))
        size.set(select(curvature.eq(0) & (length > 0), size / length, maximum(size, curvature)))
        self._scale.set(select((size > 0) & finite(size), 1 / size, 1.0))

    def _pair_up(self) -> None:
        model, pairs = self.model, self._pairs
        with parallel(self.size) as j:
            pairs.set(j, 1.0, 0.0)
            with when(j >= model.n), when(model.inequality[j - model.n] > 0):
                y = self._scale * model.weights[j - model.n]
                pairs.set(j, y, select(y > 0, -model.gaps[j - model.n], 1.0))
        for segment in model.point.segments:
            limits = segment.limits
            with parallel(segment.family.count * segment.family.dof) as k:
                j, fixed = segment.start + k, limits.fixed[k] > 0 if limits.fixed else FALSE
                if limits.lower and limits.upper:
                    x, lower, upper, slope = segment.x[k], limits.lower[k], limits.upper[k], self.gradient[j]
                    gap, sign = select(slope >= 0, x - lower, upper - x), select(slope >= 0, 1.0, -1.0)
                    pairs.set(j, gap, self._scale * abs(slope), sign)
                    self.pressed[2 * j] = select(fixed, math.nan, select(slope >= 0, lower, math.nan))
                    self.pressed[2 * j + 1] = select(fixed, math.nan, select(slope >= 0, math.nan, upper))
                    fixed |= lower >= upper
                with when(fixed):
                    pairs.set(j, 0.0, 1.0)

    def _settle(self) -> None:
        """Factorise, and step towards complementarity, until the factors are those of a plain active set."""
        model, system, pairs, doubt, steps = self.model, self.system, self._pairs, Var(), Var(INT)
        steps.set(0)
        with loop():
            self._factorise()
            doubt.set(0)
            with parallel(self.size) as j:
                system.set_rhs(j, pairs.fall(j) * select(j < model.n, -1 / self._scale, 1.0))
                doubt.raise_to(pairs.is_open(j))
            break_if(doubt.eq(0) | (steps >= STEPS))
            system.solve(0.0, SINGULAR)
            break_if(~self.is_solved())
            doubt.set(0)
            with parallel(self.size) as j:
                doubt.raise_to(pairs.step(j, system.solution(j) * select(j < model.n, 1.0, self._scale)))
            break_if(~(doubt > SETTLED))
            steps.set(steps + 1)

    def loosen(self, factor: Loader) -> None:
        """Factorise again, with each Σ so many times further from its limit."""
        self._factorise(lambda j: self._pairs.loosened(j, factor(j), j < self.model.n))

    def _factorise(self, diagonal: Loader | None = None) -> None:
        model, system, diagonal = self.model, self.system, diagonal or self._pairs.diagonal

        def scale(j: Node) -> Node:
            root = sqrt(self._scale)
            return select(diagonal(j) < RIGID, select(j < model.n, root, 1 / root), 0.0)

        system.equilibrate(scale)
        system.assemble()
        with parallel(self.size) as j:
            system.set_diagonal(j, diagonal(j) * select(j < model.n, 1 / self._scale, self._scale))
        system.factorise()

    def solve(self, columns: Loader, rows: Loader) -> None:
        """The right-hand side is given for the unknowns and the constraints. For what is lifted it is zero."""
        model, system = self.model, self.system
        with parallel(self.size) as j:
            system.set_rhs(j, const(0.0))
            with when(j < model.steps):
                system.set_rhs(j, columns(j))
            with when((j >= model.n) & (j < model.n + model.constraints)):
                system.set_rhs(j, rows(j - model.n))
        system.solve(0.0, SINGULAR)

    def is_solved(self) -> Node:
        return self.system.residual <= SINGULAR

    def step(self, j: Node) -> Node:
        return self.system.solution(j)

    def weight(self, row: Node) -> Node:
        """In the Lagrangian: that of the objective, and then those of the constraints."""
        return select(row > 0, self.model.weights[maximum(row - 1, 0)], 1.0)

    def weight_step(self, row: Node) -> Node:
        return select(row > 0, self.system.solution(self.model.n + row - 1), 0.0)
