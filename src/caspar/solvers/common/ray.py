"""The certificate for `unbounded`: a ray along which the cost is seen to keep falling."""

from __future__ import annotations

from collections.abc import Callable

from caspar.ir.program.language import Procedure, Var, break_if, clear, lanes, loop, when
from caspar.ir.scalar.node import BOOL, Node, Scalar, finite, minimum, select
from caspar.solvers.common.newton import Newton
from caspar.solvers.common.termination import ROUNDING

#: Each trial is so many times as far out as the last, until the length or the fall has grown by the second factor.
STRIDE, HORIZON = 1e4, 1e80
#: Rounding bends a ray out of a straight valley. That is tolerated once the cost has fallen for so many moves.
TOLERATED = 1e6
#: An unknown whose part in the decrease is below this times 1/n has converged, and is left out of the ray.
SETTLED = 1e-3
#: A ray is tried whenever the cost's total decrease has grown by this factor.
RUNAWAY = 1e3
#: A move that brought this share of the whole fall may be running down a valley: if it has this little curvature,
#: relative to D, or if the fall has run away. It is then straightened, in at most so many Hessian products.
LARGE_SHARE, VALLEY, MOST_PRODUCTS = 1e-2, 1e-4, 300


class Ray:
    """Continues the move since the last ray. If the cost is unbounded, the trial point is left far out on it."""

    def __init__(self, newton: Newton, trial_cost: Callable[[], Scalar] | None = None) -> None:
        """`trial_cost` stages the function to be judged, if it is not the objective."""
        f = self._f = newton.f
        self._newton, self._trial_cost = newton, trial_cost or (lambda: f.trial_cost)
        self._cost, self._first_cost, self._last_cost, self._falls = Var(), Var(), Var(), Var(BOOL)
        self._last_point, self._last_gradient = f.vector("last_point"), f.vector("last_gradient")
        self._squared_norm, self._search = Var(), Procedure(self._two_rays)
        self._follow, self._mark = Procedure(self._trials), Procedure(self._mark_point)

    def begin(self, cost: Scalar) -> None:
        for mark in (self._cost, self._first_cost):
            mark.set(cost)
        self._mark()

    def pass_by(self, cost: Scalar) -> None:
        """Go on from here, without trying a ray."""
        self._cost.set(cost)
        self._mark()

    def is_due(self, cost: Node | Var) -> Node:
        return self._first_cost - cost > RUNAWAY * (self._first_cost - self._last_cost)

    def falls(self, cost: Scalar) -> Node:
        """The objective must be measured at the current point, whose cost is given."""
        self._cost.set(cost)
        self._falls.set(False)
        with when(self._last_cost - self._cost > self._f.noise()):
            self._search()
        self._mark()
        return self._falls.node()

    def _mark_point(self) -> None:
        f, plain = self._f, self._f.point.segments[0]
        self._last_cost.set(self._cost)
        with lanes(f.n) as j:
            self._last_gradient[j] = f.gradient[j]
        if not plain.family.manifold:
            with lanes(plain.count) as j:
                self._last_point[j] = plain.x[j]

    def _two_rays(self) -> None:
        """The move as it was, and then straightened. On a manifold, the last step stands in for it."""
        f, plain, squared_norm, curvature, gain = self._f, self._f.point.segments[0], self._squared_norm, Var(), Var()
        gain.set(self._last_cost - self._cost)
        clear(squared_norm, curvature)
        if not plain.family.manifold:
            with lanes(plain.count) as j:
                f.step[j] = plain.x[j] - self._last_point[j]
        with lanes(f.n) as j:
            s, g = f.step[j], f.gradient[j]
            own = f.curvature[j] * s * s
            runs = ~finite(select(s > 0, f.above[j], f.below[j])) & (abs(g * s) + own >= SETTLED * gain / f.n)
            f.step[j] = select(runs, s, 0.0)
            squared_norm.add(select(runs, own, 0.0))
            curvature.add(select(runs, s * (g - self._last_gradient[j]), 0.0))
        self._follow()
        valley = abs(curvature) < VALLEY * squared_norm
        valley |= self.is_due(self._cost) & (self._last_cost < self._first_cost)
        with when(~self._falls & valley & (gain > LARGE_SHARE * (self._first_cost - self._cost))):
            self._newton.minimise_curvature(minimum(2 * f.n + 20, MOST_PRODUCTS))
            self._follow()

    def _trials(self) -> None:
        f, squared_norm, length, last, decrease, gain, trial = self._f, self._squared_norm, *(Var() for _ in range(5))
        gain.set(self._last_cost - self._cost)
        length.set(STRIDE)
        last.set(self._cost)
        decrease.set(gain)
        with loop(lambda: ~self._falls):
            f.attempt(length)
            trial.set(self._trial_cost())
            falling = last - trial > 0.5 * decrease  # falls that shrink may add up to a finite sum
            tolerated = (length > STRIDE * TOLERATED) & (abs(trial - self._cost) < ROUNDING * squared_norm * length**2)
            break_if(~falling & ~tolerated)
            self._falls.set((self._cost - trial > HORIZON * gain) | (length >= HORIZON))
            decrease.set(select(last - trial > 0.5 * decrease, last - trial, decrease))
            last.set(minimum(last, trial))
            length.set(STRIDE * length)
