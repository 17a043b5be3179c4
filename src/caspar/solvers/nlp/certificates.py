"""Certificates that there is no minimum: a ray for `unbounded`, and multipliers for `infeasible`.

Each is taken from the iterate, cleared of its negligible entries, and then checked equation by equation against the
sizes of the equation's own terms. So no choice of units can pass one that is false.
"""

from __future__ import annotations

from math import inf

from caspar.ir.program.language import Buffer, Local, Procedure, Var, break_if, clear, lanes, loop, parallel, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, F64, Node, maximum, minimum, select
from caspar.linalg.sparse.tables import Compressed
from caspar.solvers.common.termination import EPS, ratio
from caspar.solvers.nlp.iterate import distance_downhill
from caspar.solvers.nlp.residuals import ROW_FLOOR
from caspar.solvers.nlp.step import NewtonStep

#: The share of the largest entry below which one is cleared, and the share of its terms by which a sum may be off.
NEGLIGIBLE, PARALLEL = 1e-7, 100 * EPS
#: The latter share for the multipliers of linear rows, and of others.
BALANCED, STATIONARY = 1e-12, 1e-6
#: The ray of a nonlinear problem is followed in so many strides, each this much longer than the last.
STRIDES, GROWTH = 40, 100.0


def _product(matrix: Compressed, i: Node, values: Buffer, vector: Vector) -> tuple[Node, Node]:
    """One entry of a product, and the sum of the sizes of its terms."""
    total, terms = Local(F64), Local(F64)
    with matrix.entries(i, values) as (k, entry), when(~vector[k].eq(0)):
        total.set(total + entry * vector[k])
        terms.set(terms + abs(entry * vector[k]))
    return total.node(), terms.node()


class RecessionDirection:
    """A direction that no bound or row stops, and along which the cost falls for ever. It is the step's."""

    def __init__(self, newton: NewtonStep) -> None:
        self.newton, self.it, self.model = newton, newton.it, newton.model
        self.holds, self.check = Var(BOOL), Procedure(self._check)
        self._direction, self._terms = Vector.new("ray", self.it.size), Vector.new("terms", self.model.m)

    def _check(self) -> None:
        it, model, d, gradient = self.it, self.model, self._direction, self.newton.residuals.gradient
        blocked, slope, slope_terms, curvature, curvature_terms, bent = sums = [Var() for _ in range(6)]
        clear(*sums)
        with lanes(it.size) as j:
            step, (low, high) = it.dw[j], it.sides(j)
            barred = select(step < 0, low.exists, high.exists) | (j >= model.n)
            d[j] = step = select(barred | (abs(step) <= NEGLIGIBLE * self.newton.length * it.unit[j]), 0.0, step)
            slope.add(step * gradient[j])
            slope_terms.add(abs(step * gradient[j]))
        with parallel(model.m, model.jacobian_count) as i:
            change, self._terms[i] = _product(model.jacobian_rows, i, model.jacobian, d)
            change = select(it.free(model.n + i), maximum(change, 0), abs(change))
            blocked.raise_to(select(it.is_dropped(i), 0.0, ratio(change, self._terms[i])))
        add_product = model.hessian_sums(2, lambda _, k, x: [term := select(d[k].eq(0), 0.0, x * d[k]), abs(term)])
        with parallel(model.n, model.hessian_count) as j, when(it.free(j)):
            product, size = Local(F64), Local(F64)
            add_product(j, [product, size])
            curvature.add(d[j] * product)
            curvature_terms.add(abs(d[j]) * size)
            bent.raise_to(ratio(abs(product), size))
        descends = slope < -NEGLIGIBLE * slope_terms
        # A sum of squares f has slopes up to √(2 f · curvature), even where that curvature is lost in rounding.
        straight = (bent <= PARALLEL) & (slope**2 > 2 * it.current.cost * PARALLEL * curvature_terms)
        falls = (descends & straight) | (curvature < -NEGLIGIBLE * curvature_terms)
        self.holds.set((blocked <= PARALLEL) & select(it.quadratic, falls, descends))
        with when(self.holds & ~it.quadratic):
            self._follow()

    def _follow(self) -> None:
        """Derivatives speak only for a quadratic. Any other cost must be seen to fall by as much in each stride."""
        it, model, step, gaps = self.it, self.model, Vector.new("step", self.it.size), Vector.new("gaps", self.model.m)
        strides, last, fall, violated = Var(), Var(), Var(), Var()
        step.assign(it.dw)
        it.dw.assign(self._direction)
        gaps.assign(Vector.of(model.gaps, model.m))
        clear(strides, fall, violated)
        last.set(it.current.cost)
        it.alpha.set(1)
        with loop(lambda: (strides < STRIDES) & (last > -inf)):
            it.try_step()
            with parallel(model.constraints) as i:
                inequality, gap = it.free(model.n + i), model.gaps[i]
                room = maximum(select(inequality, gaps[i], abs(gaps[i])), 0) + PARALLEL * it.alpha * self._terms[i]
                violated.raise_to(~(select(inequality, gap, abs(gap)) <= room))
            self.holds.set(violated.eq(0) & (last - it.trial.cost > 0.9 * fall))
            break_if(~self.holds)
            fall.set(last - it.trial.cost)
            last.set(it.trial.cost)
            it.alpha.set(GROWTH * it.alpha)
            strides.set(strides + 1)
        it.dw.assign(step)


class Farkas:
    """Multipliers y with yᵀ gap > 0 everywhere within the bounds. They are the iterate's.

    That is a proof for linear rows and cones. For others it uses the Jacobian and the Hessian at the iterate.
    """

    def __init__(self, newton: NewtonStep) -> None:
        self.it, self.model, self.residuals = newton.it, newton.model, newton.residuals
        self.holds, self.check = Var(BOOL), Procedure(self._check)

    def _check(self) -> None:
        it, model, residuals, y = self.it, self.model, self.residuals, Vector.new("farkas", self.model.m + 1)
        least, rounding = Var(), Var()
        clear(least, rounding)
        with parallel(model.m) as i:
            own, j = it.y[i] + select(it.restoring, it.dy[i], 0.0), model.n + i  # y alone has the rounding of c
            used = (abs(own) * it.unit[j] > NEGLIGIBLE * residuals.y_norm * it.cost_unit) & ((own > 0) | ~it.free(j))
            y[i] = select(used, own, 0.0)
            with when(used):
                least.add(own * model.gaps[i])
                rounding.add(abs(own) * ROW_FLOOR * residuals.termination.tol * it.unit[j])
        with parallel(model.n, model.jacobian_count) as j:
            slope, terms = _product(model.jacobian_columns, j, model.jacobian, y)
            # Any tangent of a cone is valid, so its entry may change by a share of one even where it is zero.
            w, sides, size = it.w[j], it.sides(j), Local(F64, terms)
            with model.jacobian_columns.entries(j, model.jacobian) as (i, _), when(it.cones.is_curved(i)):
                size.set(maximum(size, abs(y[i])))
            sloped = it.free(j) & (abs(slope) > select(it.quadratic, BALANCED, STATIONARY) * size)
            with when(sloped):
                distance = distance_downhill(sides, w, slope)
                curvature = select(it.quadratic | it.cones.has_column(j), 0.0, residuals.diagonal[j])
                least.add(-abs(slope) * minimum(distance, abs(slope) / curvature))
            rounding.add((100 * EPS * terms + select(sloped | ~it.free(j), 0.0, abs(slope))) * abs(w))
        self.holds.set(least > rounding)
