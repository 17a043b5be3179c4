"""A funnel line search.

The funnel is one number, the greatest ‖c‖ allowed. A step that promises enough must lower the barrier objective and
stay within it; any other must come a little inside it, and narrows it.
"""

from __future__ import annotations

from caspar.graph.node import BOOL, Node, finite, maximum, minimum, select
from caspar.program.language import Var, loop, when
from caspar.solvers.interior_point.iterate import EPS, Iterate, Values
from caspar.solvers.interior_point.newton import RESTORATION_WEIGHT, Newton
from caspar.solvers.progress import FAR

FUNNEL_START, FUNNEL_KEEP = 1e4, 0.5


class LineSearch:
    def __init__(self, it: Iterate, newton: Newton, tol: Var) -> None:
        self.it, self.newton, self.tol = it, newton, tol
        self.funnel, self.widest = Var(), Var()
        #: The first length tried, and the most that the next search may try.
        self.longest, self.stride = Var(), Var()
        #: A step that is lost in rounding is taken as it is, and so is one that is `forced`.
        self.tiny, self.forced, self.accepted, self._descending = (Var(BOOL) for _ in range(4))

    def begin(self) -> None:
        self.widest.set(FUNNEL_START * maximum(self.it.here.theta, 1))
        self.funnel.set(self.widest)

    def _merit(self, values: Values) -> Node:
        it = self.it
        cost = select(it.restoring, RESTORATION_WEIGHT * values.theta, it.cost_scale * values.cost)
        return cost + it.mu * values.barrier

    def _is_good(self) -> Node:
        it, here, there, alpha, slope = self.it, self.it.here, self.it.there, self.it.alpha, self.newton.slope
        barrier = it.mu * here.barrier
        ceiling = self._merit(here) + 10 * EPS * (abs(self._merit(here) - barrier) + abs(barrier))
        self._descending.set(it.restoring | (-alpha * slope > 0.999 * here.theta**2))
        lower = self._merit(there) <= ceiling + select(it.restoring, 0.1, 1e-8) * alpha * slope
        inside = it.restoring | (there.theta <= self.funnel)
        good = select(self._descending, lower & inside, there.theta <= 0.9999 * self.funnel)
        # Far from feasible, a step that keeps half its promise for ‖c‖ is good whatever it does to the cost.
        nearer = there.theta <= (1 - minimum(alpha, 1) / 2) * here.theta
        return good | (~it.restoring & (here.theta > 1e-8 * self.widest) & nearer)

    def search(self) -> None:
        """Halve the step, from just short of the nearest bound, until it is accepted; then take it."""
        it, newton, here, there, alpha = self.it, self.newton, self.it.here, self.it.there, self.it.alpha
        tau, searching = maximum(1 - it.mu, 0.99), Var(BOOL)
        self.longest.set(1 / maximum(newton.toward_w / tau, select(self.stride > 1, 1 / self.stride, 1.0)))
        it.alpha_z.set(select(self.forced, 0.0, 1 / maximum(newton.toward_z / tau, 1)))
        alpha.set(self.longest)
        self.tiny.set(newton.length < 10 * EPS)
        searching.set(True)
        with loop(searching.node):
            it.try_step()
            self.accepted.set((self._is_good() | self.tiny | self.forced) & finite(there.cost + there.theta))
            shortest = select((here.theta > self.tol) & ~it.restoring, 1e-8, 1e-14)
            searching.set(~self.accepted & (alpha / 2 >= shortest))
            alpha.set(select(searching, alpha / 2, alpha))
        # Far out on a ray along which the cost is linear, the matrix is singular and steps stop growing by themselves.
        linear = self._merit(there) - self._merit(here) <= 0.999 * alpha * newton.slope
        on_ray = self._descending & ~it.restoring & linear & (alpha >= 1) & (it.reach > FAR)
        self.stride.set(select(on_ray, 4 * alpha, 1.0))
        with when(self.accepted):
            narrowed = FUNNEL_KEEP * self.funnel + (1 - FUNNEL_KEEP) * there.theta
            self.funnel.set(select(self._descending, self.funnel, narrowed))
            it.accept()
            it.model.accept()
        with when(~self.accepted):
            alpha.set(0)
            it.try_step()  # the model works at the trial point
