"""The step. With Σ = z / gap and the slacks eliminated, it solves

    [H + Σ + δw    Jᵀ                        ] [dw]     [∇L + barrier]
    [J             -δc - 1 / (Σ_slack + δw)  ] [dy] = - [c + ...     ]

with a factorisation that never pivots. δw grows until the signs of the pivots show a minimum on the constraints.
In restoration H is a Levenberg-Marquardt damping, and δc makes the rows soft.
"""

from __future__ import annotations

from caspar.graph.node import BOOL, F64, Node, make, maximum, minimum, select, sqrt
from caspar.linear.sparse import sparse_ldl
from caspar.program.language import Local, Procedure, Var, loop, parallel, serial, when
from caspar.solvers.interior_point.iterate import Iterate
from caspar.terms.setup import Setup

#: Restoration minimises this times ‖c‖, plus the barrier.
RESTORATION_WEIGHT = 1e3
FIRST_SHIFT, MOST_SHIFT, REGULAR = 1e-4, 1e40, 1e-8
#: A solve that refinement leaves worse than this had a singular matrix.
SINGULAR = 1e-3
INVERSE_ITERATIONS = 8
#: Where curvature is negative the gradient is disturbed by this share, so that symmetry keeps no iterate on a ridge.
RIPPLE = 1e-8


class Newton:
    def __init__(self, iterate: Iterate, setup: Setup) -> None:
        self.it, self.model = iterate, iterate.model
        count = iterate.size + self.model.curvatures + self.model.slopes
        self.ldl = sparse_ldl(iterate.size, count, setup, self.model.pattern, self.model.needs)
        self.shift, self.last_shift, self.damping, self.curvature = Var(), Var(), Var(), Var()
        # Set by `describe`: the merit's slope along the step; the step's size; and how far it goes toward the bounds
        # of w and of z, as a share of the way.
        self.slope, self.decrement, self.length, self.toward_w, self.toward_z = (Var() for _ in range(5))
        self.assemble, self.describe = Procedure(self._assemble), Procedure(self._describe)

    def _assemble(self) -> None:
        """All of the matrix but its diagonal."""
        it, model, entries = self.it, self.model, self.ldl.entries
        with when(~it.restoring):
            model.curve()
        self.curvature.set(0)
        with parallel(model.curvatures) as k:
            used = ~it.restoring & it.free(model.curvature_row[k]) & it.free(model.curvature_column[k])
            entries[it.size + k] = value = select(used, model.hessian[model.curvature_place[k]], 0.0)
            self.curvature.raise_to(abs(value))
        with parallel(model.slopes) as k:
            value = model.jacobian[model.slope_place[k]] * it.row_scale[model.slope_row[k]]
            entries[it.size + model.curvatures + k] = select(it.free(model.slope_column[k]), value, 0.0)

    def _terms(self, j: Node) -> tuple[Node, Node]:
        """Σ + δw, and the barrier problem's Lagrangian gradient."""
        it, w = self.it, self.it.w[j]
        low, high = (side.z[j] / side.gap(w) for side in it.sides(j))
        return low + high + self.shift, it.lagrangian[j] + it.barrier_slope(j, w)

    def _inverse(self, j: Node, diagonal: Node) -> Node:
        return select(self.it.free(j), 1 / maximum(diagonal, 1e-100), 0.0)

    def _softness(self, j: Node) -> Node:
        """δc, which leaves each row off by δc · dy, and so shrinks as y grows. The rows of lifted stages stay hard."""
        it, model = self.it, self.model
        soft = select(it.restoring & (j < model.n + model.constraints), it.here.theta / RESTORATION_WEIGHT, 0.0)
        return soft + select(self.shift > 0, REGULAR * sqrt(sqrt(it.mu)) / maximum(it.most_y / 1e3, 1), 0.0)

    def solve(self, first_shift: Node | Var) -> None:
        """Find dw and dy. Unless `shift` has passed MOST_SHIFT, they are those of a convex problem."""
        it, model, ldl, searching = self.it, self.model, self.ldl, Var(BOOL)
        self.shift.set(0)
        ldl.enough.set(minimum(1e-2 * it.mu, 1e-8))  # Newton's method is no better than μ yet
        searching.set(True)
        with loop(lambda: searching):
            with parallel(it.size) as j:
                diagonal, gradient = self._terms(j)
                with when(j < model.n):
                    damping = select(it.restoring & (j < model.steps), self.damping, 0.0)
                    ldl.entries[j], ldl.rhs[j] = select(it.free(j), diagonal + damping, 1.0), -gradient
                    with when((self.shift > 0) & it.free(j)):
                        ldl.rhs[j] += RIPPLE * it.dual * make("sin", 1.0 + j)
                with when(j >= model.n):
                    inverse = self._inverse(j, diagonal)
                    ldl.entries[j] = -(self._softness(j) + inverse)
                    ldl.rhs[j] = -(select(it.restoring, 0.0, it.c[j - model.n]) + inverse * gradient)
            ldl.factor()
            searching.set(~(ldl.positive.eq(model.n) & ldl.negative.eq(model.m)))
            with when(~searching):
                ldl.solve()
                searching.set(~(ldl.residual <= SINGULAR) & self.shift.eq(0))
            with when(searching):
                growth = select(self.last_shift > 0, 8.0, 100.0)
                self.shift.set(select(self.shift > 0, growth * self.shift, first_shift))
                searching.set(self.shift <= MOST_SHIFT)
        self.last_shift.set(select(self.shift > 0, self.shift, self.last_shift))
        self._take_solution()

    def usual_shift(self) -> Node:
        return select(self.last_shift > 0, maximum(self.last_shift / 3, 1e-20), FIRST_SHIFT)

    def _take_solution(self) -> None:
        """A slack's step follows from either of its two equations. Each loses digits where the other does not."""
        it, model, ldl = self.it, self.model, self.ldl
        with parallel(it.size, it.size + model.slopes) as j:
            solved, i = ldl.solution[j], j - model.n
            it.dw[j] = select(it.free(j), solved, 0.0)
            with when(j >= model.n):
                diagonal, gradient = self._terms(j)
                inverse = self._inverse(j, diagonal)
                it.dy[i], step = solved, Local(F64, inverse * (solved - gradient))
                with when(inverse > 1):
                    step.set(select(it.restoring, 0.0, it.c[i]) - self._softness(j) * solved)
                    with serial(model.row_first[i], model.row_first[i + 1]) as k:
                        step.set(
                            step + ldl.entries[it.size + model.curvatures + k] * ldl.solution[model.slope_column[k]]
                        )
                it.dw[j] = step

    def follow_least_curvature(self, length: Node | Var) -> None:
        """After `solve`: step where the curvature along the constraints is least, found by inverse iteration."""
        it, ldl, trips, largest = self.it, self.ldl, Var(), Var()
        with parallel(it.size) as j:
            ldl.solution[j] = make("sin", 1.0 + j)
        trips.set(0)
        largest.set(1)
        with loop(lambda: trips < INVERSE_ITERATIONS):
            with parallel(it.size) as j:
                ldl.rhs[j] = select(it.free(j) & (j < self.model.steps), ldl.solution[j] / largest, 0.0)
            ldl.solve()
            largest.set(1e-300)
            with parallel(self.model.steps) as j:
                largest.raise_to(abs(ldl.solution[j]))
            trips.set(trips + 1)
        with parallel(it.size) as j:
            it.dw[j] = select(it.free(j) & (j < self.model.n), ldl.solution[j] * length / largest, 0.0)
            with when(j >= self.model.n):
                it.dy[j - self.model.n] = 0.0

    def _describe(self) -> None:
        it = self.it
        for variable in (self.slope, self.decrement, self.length, self.toward_w, self.toward_z):
            variable.set(0)
        with parallel(it.size) as j:
            w, dw = it.w[j], it.dw[j]
            barrier = it.barrier_slope(j, w)
            self.slope.add((select(it.restoring, it.lagrangian[j], it.gradient[j]) + barrier) * dw)
            self.decrement.add((it.lagrangian[j] + barrier) * dw)
            self.length.raise_to(abs(dw) / (1 + abs(w)))
            for side in it.sides(j):
                with when(side.exists):
                    self.toward_w.raise_to(-side.sign * dw / side.gap(w))
                    self.toward_z.raise_to(-it.z_step(side, j, w, dw) / side.z[j])
