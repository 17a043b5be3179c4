"""Newton steps within a trust region and the bounds, by Steihaug's conjugate gradients on exact Hessian products."""

from __future__ import annotations

import math

from caspar.execution.progress import Progress
from caspar.ir.program.language import Procedure, Var, break_if, clear, lanes, loop, when
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar.node import BOOL, INT, Node, Scalar, maximum, minimum, select, sqrt
from caspar.solvers.common.objective import Objective

#: Up to FEW unknowns, a step that is solved to TIGHT costs little more than a rough one.
FEW, TIGHT = 100, 1e-8
#: How many times the unknowns that crossed a bound join the active set, and the rest solved for again.
ROUNDS = 5
#: The size of the artificial gradient in a search for curvature, relative to the radius. Curvature below about
#: this, relative to the diagonal, counts as none.
PERTURBATION = 1e-9


class Newton:
    """Leaves in the objective's `step` an s that lowers g·s + ½ sᵀHs, with sᵀDs at most radius²."""

    def __init__(self, objective: Objective, progress: Progress) -> None:
        self.f, self._progress = objective, progress
        #: g·s, sᵀHs and sᵀDs; and whether the step was stopped by the radius.
        self.slope, self.curvature, self.squared_length, self.on_boundary = Var(), Var(), Var(), Var(BOOL)
        self._radius, self._forcing, self._limit, self._perturbed = Var(), Var(), Var(), Var(BOOL)
        #: The predicted decrease at the last iterate inside the radius with rᵀD⁻¹r <= `residual`; else infinite.
        self.decrement, self._tolerance = Var(), Var()
        #: How steeply the last direction of search descends, for a unit of length.
        self.steepness = Var()
        self._residual, self._free = objective.vector("residual"), objective.vector("inactive")
        self._solve, self._iterate = Procedure(self._projected), Procedure(self._conjugate_gradients)

    def solve(
        self, radius: Scalar, forcing: Scalar, limit: Scalar, perturbed: Scalar = False, residual: Scalar = math.inf
    ) -> None:
        """Shrink the residual r by `forcing`, and rᵀD⁻¹r to `residual`, in at most `limit` products.

        `perturbed` replaces the gradient by a tiny irregular one that leads off the bounds, and does not project. The
        step then reaches the radius only along a direction whose curvature is not positive.
        """
        self._radius.set(radius)
        self._forcing.set(forcing)
        self._limit.set(limit)
        self._perturbed.set(perturbed)
        self._tolerance.set(residual)
        self._solve()

    def minimise_curvature(self, limit: Scalar, forcing: float = TIGHT**1.5) -> None:
        """Lower sᵀHs from the present `step`, which removes its components of positive curvature. Zeros stay."""
        f = self.f
        clear(self._radius)
        with lanes(f.n) as j:
            f.direction[j] = s = f.step[j]
            self._free[j] = select(s.eq(0), 0.0, 1 / f.metric[j])
            self._radius.add(4 * f.metric[j] * s * s)
        f.multiply()
        with lanes(f.n) as j:
            self._residual[j] = f.product[j]
        self._radius.set(sqrt(self._radius))
        self._forcing.set(forcing)
        self._limit.set(limit)
        self._tolerance.set(math.inf)
        self._iterate()
        clear(self.curvature)
        with lanes(f.n) as j:
            self.curvature.add(f.step[j] * self._residual[j])

    def predicted_decrease(self) -> Node:
        return -(self.slope + 0.5 * self.curvature)

    def _projected(self) -> None:
        f, r, free = self.f, self._residual, self._free
        rounds, crossed = Var(INT), Var()
        clear(rounds, crossed)
        self.on_boundary.set(False)
        with lanes(f.n) as j:
            share = minimum(self._radius / sqrt(f.decrements), 1.0)
            step = select(self._perturbed | f.bound_step[j].eq(0), 0.0, f.clipped(j, share * f.bound_step[j]))
            f.step[j], f.direction[j], r[j], free[j] = step, step, f.gradient[j], f.free[j]
            crossed.raise_to(abs(step))
        with when(self._perturbed), lanes(f.n) as j:
            perturbation = PERTURBATION * self._radius * sqrt(f.metric[j] / f.n) * irregular(j)
            r[j] = select(
                f.below[j].eq(0), -abs(perturbation), select(f.above[j].eq(0), abs(perturbation), perturbation)
            )
        with loop():
            with when(crossed > 0):
                f.multiply()
                with lanes(f.n) as j:
                    r[j] = f.gradient[j] + f.product[j]
            break_if(rounds >= ROUNDS)
            self._iterate()
            crossed.set(0)
            with when(~self._perturbed), lanes(f.n) as j:
                step = f.step[j]
                inside = f.clipped(j, step)
                f.step[j], f.direction[j], free[j] = inside, inside, select(inside.eq(step), free[j], 0.0)
                crossed.raise_to(abs(step - inside))
            break_if(~(crossed > 0))
            rounds.set(rounds + 1)
        clear(self.slope, self.curvature, self.squared_length)
        with lanes(f.n) as j:
            s, g = f.step[j], select(self._perturbed, 0.0, f.gradient[j])
            self.slope.add(s * g)
            self.curvature.add(s * (r[j] - g))
            self.squared_length.add(f.metric[j] * s * s)

    def _conjugate_gradients(self) -> None:
        """Go on from the step so far, whose residual is g + H s, over the unknowns that are not active."""
        f, r, free = self.f, self._residual, self._free
        rz, last_ry, goal, alpha, steps, gain = (Var() for _ in range(6))
        php, pp, sp, ss = products = Var(), Var(), Var(), Var()
        clear(rz, steps, gain)
        with lanes(f.n) as j:
            z = free[j] * r[j]
            f.direction[j] = -z
            rz.add(r[j] * z)
            gain.add(-0.5 * f.step[j] * (f.gradient[j] + r[j]))
        goal.set(minimum(rz * self._forcing**2, self._tolerance))
        self.decrement.set(select(rz <= self._tolerance, gain, math.inf))
        # A preconditioner gives the directions. Residuals and lengths are measured by D all the same.
        better, ry = f.preconditioner, f.preconditioner.rz if f.preconditioner else rz
        if better:
            better.apply(r.__getitem__, free)
            with lanes(f.n) as j:
                f.direction[j] = -better.z[j]
        with loop(lambda: (rz > goal) & (steps < self._limit)):
            f.multiply()
            clear(*products)
            with lanes(f.n) as j:
                p, s, d = f.direction[j], f.step[j], f.metric[j]
                for product, term in zip(products, (p * f.product[j], d * p * p, d * s * p, d * s * s)):
                    product.add(term)
            to_boundary = sqrt((sp / pp) ** 2 + maximum(self._radius**2 - ss, 0.0) / pp) - sp / pp
            self.on_boundary.set(~(php > 0) | (ry / php >= to_boundary))
            alpha.set(select(pp > 0, select(self.on_boundary, to_boundary, ry / php), 0.0))
            self.steepness.set(ry / sqrt(pp))
            last_ry.set(ry)
            rz.set(0)
            with lanes(f.n) as j:
                residual = r[j] + alpha * f.product[j]
                f.step[j], r[j] = f.step[j] + alpha * f.direction[j], residual
                rz.add(free[j] * residual * residual)
            if better:
                better.apply(r.__getitem__, free)
            with lanes(f.n) as j:
                f.direction[j] = ry / last_ry * f.direction[j] - (better.z[j] if better else free[j] * r[j])
            steps.set(steps + 1)
            gain.set(gain + 0.5 * alpha * last_ry)
            self.decrement.set(select(~self.on_boundary & (rz <= self._tolerance), gain, self.decrement))
            break_if(self.on_boundary | self._progress.interrupted())
