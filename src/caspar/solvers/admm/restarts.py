"""Halpern's iteration with restarts, and the adaptation of ρ.

ADMM is the iteration v ← v + α·(a(x) - z) for v = z + y/ρ. Where the cost is piecewise linear, it circles its limit and
closes in slowly. Drawing v towards an anchor, by 1/(k + 2) at the k-th step from there, takes the mean of such circles.
At a restart the anchor moves to the iterate, and ρ towards the ratio of how far y and z have come.
"""

from __future__ import annotations

from caspar.execution.progress import Progress
from caspar.ir.program.language import Buffer, Var, clear, when
from caspar.ir.scalar.node import BOOL, F64, Node, maximum, minimum, select, sqrt
from caspar.solvers.admm.groups import Groups
from caspar.solvers.admm.splitting import Prox

#: α, in a step towards the anchor and in one that restarts.
RELAXATION, AT_RESTART = 1.9, 1.5
#: It restarts once the residual has shrunk by ENOUGH; or by SOME, and rises; or after this SHARE of all iterations.
ENOUGH, SOME, SHARE = 0.2, 0.6, 0.15
#: In a convex problem the residual does not grow. If it grows so, ρ is too low, and is doubled.
UNSTABLE = 2.0
#: Along a convex g, y never falls as z rises. If it does by this share of ρ, ρ is raised by the second factor.
CONCAVE, CAUTION = 0.1, 1.2
#: Negative curvature is outweighed by this MARGIN, unless ρ would have to grow by more than REACH.
MARGIN, REACH = 3.0, 1e3
#: The least ρ that these rules have set fades at each restart: quickly while its factor is above 1, and then slowly.
FADING = 0.85, 0.98
#: The most that ρ changes at once, and in all.
MOST_CHANGE, RANGE = 10.0, 1e6


class Restarts:
    def __init__(self, groups: Groups, z: Buffer, y: Buffer, progress: Progress) -> None:
        self._groups, self._z, self._y, self._progress = groups, z, y, progress
        self._anchor_z, self._anchor_y = (Buffer("anchor", F64, groups.m) for _ in range(2))
        #: The squared residual: now, a step ago, and at the anchor.
        self._residual, self._previous, self._initial = Var(), Var(), Var()
        self._age, self._least_factor = Var(), Var()
        #: Whether the latest update restarts.
        self.due = Var(BOOL)

    def begin(self) -> None:
        clear(self._age, self._least_factor)

    def decide(self, a: Buffer) -> None:
        """Whether the update from these rows restarts."""
        groups, now, initial, progress = self._groups, self._residual, self._initial, self._progress
        self._previous.set(now)
        clear(now)
        with groups.each_row() as (k, i):
            now.add(select(groups.stiffness[k] > 0, groups.stiffness[k] * (a[i] - self._z[i]) ** 2, 0.0))
        initial.set(select(self._age.eq(0), now, initial))
        unstable = (now > UNSTABLE**2 * initial) & (initial > 0)
        shrunk = (now <= ENOUGH**2 * initial) | ((now <= SOME**2 * initial) & (now > self._previous))
        self.due.set(unstable | shrunk | (self._age + 1 >= SHARE * progress.nit))
        self._least_factor.set(select(unstable, 2 * groups.factor[0], self._least_factor))

    def next_point(self, k: Node, i: Node, a: Node) -> Node:
        """v. An equality has no z to circle with."""
        plain, inverse = self._groups.is_kind(k, Prox.ZERO) | ~self._progress.started, 1 / self._groups.rho(k)
        relaxation, z = select(plain, 1.0, select(self.due, AT_RESTART, RELAXATION)), self._z[i]
        v = relaxation * a + (1 - relaxation) * z + self._y[i] * inverse
        anchor = self._anchor_z[i] + self._anchor_y[i] * inverse
        return select(plain | self.due, v, v + (anchor - v) * (1 / (self._age + 2)))

    def raise_rho(self, needed: Node) -> Node:
        """Beyond a multiple of ρ that would just make a step convex. Returns whether that is within reach."""
        factor, possible = self._groups.factor, Var(BOOL)
        possible.set((needed >= 1) & (needed <= REACH) & (MARGIN * needed * factor[0] <= RANGE))
        with when(possible):
            factor[0] *= MARGIN * needed
            self._least_factor.set(factor[0])
        return possible.node()

    def advance(self) -> None:
        """After the update of z and y."""
        groups, by_z, by_y, by_both, least = self._groups, Var(), Var(), Var(), self._least_factor
        self._age.set(select(self.due, 0, self._age + 1))
        with when(self.due):
            clear(by_z, by_y, by_both)
            with groups.each_row() as (k, i):
                z, y, stiffness = self._z[i], self._y[i], groups.stiffness[k]
                counts = self._progress.started & ~groups.is_kind(k, Prox.ZERO) & (stiffness > 0)
                by_z.add(select(counts, stiffness * (z - self._anchor_z[i]) ** 2, 0.0))
                by_y.add(select(counts, (y - self._anchor_y[i]) ** 2 / stiffness, 0.0))
                by_both.add(select(counts, (y - self._anchor_y[i]) * (z - self._anchor_z[i]), 0.0))
                self._anchor_z[i], self._anchor_y[i] = z, y
            concave = by_both < -CONCAVE * groups.factor[0] * by_z
            least.set(select(concave, maximum(least, CAUTION * groups.factor[0]), select(least > 1, *FADING) * least))
            change = minimum(maximum(sqrt(sqrt(by_y / by_z) / groups.factor[0]), 1 / MOST_CHANGE), MOST_CHANGE)
            # If no z moves, as with equalities alone, there is no ratio, and only y can lag.
            slow = (self._progress.nit > 1 / SHARE) & (self._residual > SOME**2 * self._initial)
            factor = groups.factor[0] * select(by_z > 0, change, select(slow, 2.0, 1.0))
            groups.factor[0] = minimum(maximum(factor, maximum(least, 1 / RANGE)), RANGE)
