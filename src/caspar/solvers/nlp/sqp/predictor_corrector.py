"""Mehrotra's method (1992) for the subproblem. It needs no guess, and its work is bounded.

A limit at the distance d has a slack s and a multiplier z, and is broken by t, whose multiplier is ζ = price - z:

    d + t = s,    s·z = μ,    t·ζ = μ.

Eliminating the steps of all four leaves z linear in d, with the stiffness 1 / (s/z + t/ζ).
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from caspar.ir.program.language import Procedure, Var, break_if, clear, lanes, loop, otherwise, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import Node, maximum, minimum, select, sqrt
from caspar.solvers.nlp.sqp.subproblem import STIFFEST, Subproblem

MOST_ITERATIONS = 40
#: The range of the first μ. It ends once that and the residuals have fallen to this share.
FIRST_MU, FALL = (1e-2, 100.0), 1e-6
TO_BOUNDARY = 0.995
#: A start takes the iterate's multipliers up to this share of the price.
TRUSTED = 0.01
#: After so many steps below this length, as where limits conflict, it starts again with μ as large as their price.
BLOCKED_STEPS, BLOCKED = 3, 0.15
#: Where curvature is negative, the regularisation starts at this, and grows so.
FIRST_REGULARISATION, GROWTH = 1e-7, 30.0


class _Side:
    """The lower or the upper limits. Until a step is found, `ds` and `dt` hold the targets of s·z and t·ζ."""

    def __init__(self, sign: int, limit: Vector) -> None:
        self.sign, self.limit = sign, limit
        self.s, self.z, self.t, self.zeta, self.ds, self.dz, self.dt, self.stiffness = (
            Vector.new("side", limit.size) for _ in range(8)
        )


class PredictorCorrector:
    def __init__(self, qp: Subproblem, error: Var) -> None:
        """`error` says how far the iterate's active set is from the right one."""
        self._error, self._least = error, Var()
        self.qp, self._sides, self._size = qp, (_Side(1, qp.lower), _Side(-1, qp.upper)), qp.it.size
        self._step, self._multiplier = Vector.new("step", self._size), Vector.new("multiplier", self._size)
        self._count, self._products, self._mu, self._target, self._alpha = (Var() for _ in range(5))
        self.solve, self._aim, self._find_step = map(Procedure, (self._solve, self._set_targets, self._newton))

    def _limits(self, j: Node) -> Iterator[_Side]:
        for side in self._sides:
            with when(abs(side.limit[j]) < inf):
                yield side

    def _solve(self) -> None:
        qp, trips, blocked, left, delta = self.qp, Var(), Var(), Var(), self.qp.regularisation
        self._mu.set(minimum(maximum(0.1 * self._error**2, FIRST_MU[0]), FIRST_MU[1]))
        self._least.set(FALL * self._mu)
        clear(trips, blocked)
        left.set(1)
        with loop(lambda: (trips < MOST_ITERATIONS) & ((self._mu > self._least) | (left > FALL))):
            with when(trips.eq(0) | blocked.eq(BLOCKED_STEPS)):
                self._begin(afar=trips > 0)
                blocked.set(select(trips > 0, inf, 0.0))
                left.set(1)
            trips.set(trips + 1)
            clear(self._target)
            self._aim()
            qp.factorise()
            with when(qp.has_inertia):
                self._find_step()
                self._choose_target()
                self._aim()
                self._find_step()
                self._alpha.set(minimum(TO_BOUNDARY * self._alpha, 1))
                break_if(~(self._alpha > 0))
                self._advance()
                left.set(left * (1 - self._alpha))
                blocked.set(blocked + ((self._alpha < BLOCKED) & (left > FALL)))
            with otherwise():
                delta.set(maximum(GROWTH * delta, FIRST_REGULARISATION))
                left.set(1)
        self.publish()

    def publish(self) -> None:
        """Make its point the subproblem's solution."""
        with lanes(self._size) as j:
            self.qp.step[j], self.qp.multiplier[j] = self._step[j], self._multiplier[j]

    def _begin(self, afar: Node) -> None:
        """On the central path: with the difference s - z that the iterate has, or from `afar` with no guess."""
        mu, trusted = self._mu, Var()
        mu.set(select(afar, self.qp.elastic, mu))
        trusted.set(select(afar, 0.0, TRUSTED * self.qp.elastic))
        clear(self._count)
        with lanes(self._size) as j:
            self._step[j] = self._multiplier[j] = 0.0
            for side in self._limits(j):
                known = minimum(maximum(-side.sign * self.qp.guess[j], 0), trusted)
                difference = maximum(-side.sign * side.limit[j], 0) - known
                larger = (abs(difference) + sqrt(difference**2 + 4 * mu)) / 2
                side.s[j] = select(difference > 0, larger, mu / larger)
                side.z[j] = z = minimum(select(difference > 0, mu / larger, larger), self.qp.price(j) / 2)
                side.zeta[j] = zeta = self.qp.price(j) - z
                side.t[j] = mu / zeta
                self._count.add(2.0)
        mu.set(select(self._count > 0, mu, 0.0))

    def _set_targets(self) -> None:
        """A target of zero is the predictor's. Any other is corrected by that step's second-order terms, as far as it
        could go: in a conflict they are huge."""
        qp, target, share = self.qp, self._target, self._alpha
        with lanes(self._size) as j:
            qp.offset[j] = qp.stiffness[j] = 0.0
            for side in self._limits(j):
                z, per_z, per_zeta = side.z[j], 1 / side.z[j], 1 / side.zeta[j]
                side.ds[j] = for_s = select(target > 0, target - share * side.ds[j] * side.dz[j], 0.0)
                side.dt[j] = for_t = select(target > 0, target + share * side.dt[j] * side.dz[j], 0.0)
                side.stiffness[j] = stiffness = 1 / (side.s[j] * per_z + side.t[j] * per_zeta + 1 / STIFFEST)
                side.dz[j] = shift = for_t * per_zeta - for_s * per_z
                qp.stiffness[j] += stiffness
                qp.offset[j] -= side.sign * (z - stiffness * shift) + stiffness * side.limit[j]

    def _newton(self) -> None:
        """The step, and how much of it keeps all four positive."""
        qp, worst = self.qp, Var()
        qp.solve()
        clear(worst)
        with lanes(self._size) as j:
            for side in self._limits(j):
                s, t, per_z, per_zeta = side.s[j], side.t[j], 1 / side.z[j], 1 / side.zeta[j]
                side.dz[j] = dz = -side.stiffness[j] * (side.sign * (qp.step[j] - side.limit[j]) + side.dz[j])
                side.ds[j] = ds = (side.ds[j] - s * dz) * per_z - s
                side.dt[j] = dt = (side.dt[j] + t * dz) * per_zeta - t
                worst.raise_to(maximum(maximum(-ds / s, -dt / t), maximum(-dz * per_z, dz * per_zeta)))
        self._alpha.set(1 / maximum(worst, TO_BOUNDARY))

    def _after(self, side: _Side, j: Node) -> tuple[Node, Node, Node, Node]:
        alpha, dz = minimum(self._alpha, 1), side.dz[j]
        primal = side.s[j] + alpha * side.ds[j], side.t[j] + alpha * side.dt[j]
        return *primal, side.z[j] + alpha * dz, side.zeta[j] - alpha * dz

    def _choose_target(self) -> None:
        clear(self._products)
        with lanes(self._size) as j:
            for side in self._limits(j):
                s, t, z, zeta = self._after(side, j)
                self._products.add(s * z + t * zeta)
        share = minimum(self._products / maximum(self._count * self._mu, 1e-300), 1)
        self._target.set(maximum(share**3 * self._mu, 0.1 * self._least))

    def _advance(self) -> None:
        qp = self.qp
        clear(self._products)
        with lanes(self._size) as j:
            self._step[j] += self._alpha * (qp.step[j] - self._step[j])
            self._multiplier[j] += self._alpha * (qp.multiplier[j] - self._multiplier[j])
            for side in self._limits(j):
                side.s[j], side.t[j], side.z[j], side.zeta[j] = s, t, z, zeta = self._after(side, j)
                self._products.add(s * z + t * zeta)
        self._mu.set(self._products / maximum(self._count, 1))
