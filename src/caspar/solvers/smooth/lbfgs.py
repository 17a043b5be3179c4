"""L-BFGS with bounds: the two-loop recursion over the free unknowns, and a Wolfe search along the projected step."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from caspar.ir.program.language import Buffer, Var, clear, lanes, loop
from caspar.ir.scalar.node import BOOL, F64, INT, Node, Scalar, finite, maximum, minimum, select
from caspar.ir.stages import runtime_size
from caspar.solvers.common.outer_loop import OuterLoop
from caspar.solvers.common.second_order import SecondOrderTest
from caspar.solvers.smooth.descent import Descent
from caspar.solvers.smooth.method import SmoothMethod

Entries = Callable[[Node], Node]
HISTORY = 10
#: c₁ and c₂ of the Wolfe conditions (Nocedal and Wright, section 3.1).
ARMIJO, CURVATURE = 1e-4, 0.9
MOST_TRIALS, LONGEST = 40, 1e6
#: The initial matrix is the textbook's γ·I, unless the Hessian's diagonal D spreads wider than this. Then it is γ·D⁻¹.
#: A preconditioner takes the place of both.
BADLY_SCALED = 1e3


class _QuasiNewtonSteps(Descent):
    """Keeps a ring of the latest steps s and the changes y that they made in the gradient."""

    def __init__(self, check: SecondOrderTest, outer: OuterLoop, options: Mapping[str, Any]) -> None:
        super().__init__(check, outer, options)
        history = runtime_size(options.get("history", HISTORY))
        self._history, self._count, self._newest = history, Var(INT), Var(INT)
        self._s, self._y = (Buffer(name, F64, history * self.f.n) for name in "sy")
        self._sy, self._rho, self._alpha = (Buffer(name, F64, history) for name in ("sy", "rho", "alpha"))

    def reset(self) -> None:
        self._count.set(0)

    def step(self) -> None:
        f, tries, length, sy = self.f, Var(INT), Var(), Var()
        tries.set(select(self._count > 0, 2, 1))
        with loop(lambda: ~self.found & (tries > 0)):
            self._direction()
            self._search(length)
            self._count.set(select(self.found, self._count, 0))
            tries.set(tries - 1)
        self._newest.set((self._newest + 1) % self._history)
        self._count.set(minimum(self._count + 1, self._history))
        sy.set(0)
        with lanes(f.n) as j:
            at, s, y = self._newest * f.n + j, f.clipped(j, length * f.step[j]), f.trial_gradient[j] - f.gradient[j]
            s, y = (select(self.found & finite(x), x, 0.0) for x in (s, y))
            self._s[at], self._y[at] = s, y
            sy.add(s * y)
        self._sy[self._newest] = sy

    def _slot(self, age: Scalar) -> Node:
        return (self._newest - age + self._history) % self._history

    def _initial_matrix(self) -> Callable[[Entries], Entries]:
        """The product with the matrix that the recursion starts from, scaled to fit the newest pair."""
        f, gamma, plain, better = self.f, Var(), Var(BOOL), self.f.preconditioner
        sy, yy, weighted_yy, greatest, inverse_least = measurements = [Var() for _ in range(5)]
        clear(*measurements)
        with lanes(f.n) as j:
            free, at = f.is_free(j), self._newest * f.n + j
            y = select(free, self._y[at], 0.0)
            f.step[j] = select(free, -f.gradient[j], 0.0)
            sy.add(self._s[at] * y)
            yy.add(y * y)
            weighted_yy.add(f.free[j] * y * y)
            greatest.raise_to(select(free, f.metric[j], 0.0))
            inverse_least.raise_to(f.free[j])
        if better:
            better.apply(lambda j: self._y[self._newest * f.n + j], f.free)
            weighted_yy = better.rz
        even = (greatest * inverse_least <= BADLY_SCALED) & (~better.ready if better else True)
        fit = sy / select(even, yy, weighted_yy)
        fits = (self._count > 0) & (fit > 0) & finite(fit)
        gamma.set(select(fits, fit, 1.0))
        plain.set(fits & even)

        def times(q: Entries) -> Entries:
            if not better:
                return lambda j: gamma * select(plain, 1.0, f.free[j]) * q(j)
            better.apply(q, f.free)
            return lambda j: gamma * select(plain, q(j), better.z[j])

        return times

    def _direction(self) -> None:
        """The two loops. Each pass over q also takes the product that the next one needs."""
        f, s, y, q, rho, alpha = self.f, self._s, self._y, self.f.step, self._rho, self._alpha
        age, this, then, weight, product, sy = Var(INT), Var(INT), Var(INT), Var(), Var(), Var()
        initial_matrix = self._initial_matrix()
        clear(age, then, weight)
        with loop(lambda: age < self._count):
            this.set(then)
            then.set(self._slot(age) * f.n)
            product.set(0)
            sy.set(0 if f.bounded else self._sy[self._slot(age)])
            with lanes(f.n) as j:
                free, step = f.is_free(j), s[then + j]
                q[j] = entry = select(free, q[j] - weight * y[this + j], 0.0)
                product.add(step * entry)
                if f.bounded:  # which unknowns are free has changed since the pair was stored
                    sy.add(select(free, step * y[then + j], 0.0))
            inverse = select((sy > 0) & finite(1 / sy), 1 / sy, 0.0)  # other pairs would make the matrix indefinite
            weight.set(inverse * product)
            rho[age], alpha[age] = inverse, weight
            age.set(age + 1)
        middle = initial_matrix(lambda j: q[j] - weight * y[then + j])
        product.set(0)
        with lanes(f.n) as j:
            free = f.is_free(j)
            entry = select(free, middle(j), 0.0)
            q[j] = select(free, entry, f.bound_step[j])
            product.add(y[then + j] * entry)
        with loop(lambda: age > 0):
            age.set(age - 1)
            weight.set(alpha[age] - rho[age] * product)
            this.set(then)
            then.set(self._slot(maximum(age - 1, 0)) * f.n)
            product.set(0)
            with lanes(f.n) as j:
                free, before = f.is_free(j), q[j]
                q[j] = entry = select(free, before + weight * s[this + j], before)
                product.add(select(free, y[then + j] * entry, 0.0))

    def _search(self, length: Var) -> None:
        """Lengthen while the slope stays steep; once a step has been too long, take the first that gains enough."""
        f, found, trials, short, long = self.f, self.found, Var(INT), Var(), Var()
        length.set(1)
        short.set(0)
        long.set(math.inf)
        trials.set(0)
        with loop(lambda: ~found & (trials < MOST_TRIALS)):
            f.attempt(length)
            gain, t = f.gain(), length.node()
            gains = (f.slope < 0) & (gain > -ARMIJO * f.slope)
            steep = (f.free_trial_slope < CURVATURE * f.free_slope) & (t < LONGEST) & ~finite(long)
            found.set(gains & ~steep)
            # The least of the parabola through both ends, as a share of the step.
            share = select(finite(gain) & (f.slope < 0), 0.5 * f.slope / (f.slope + gain), 0.0)
            shorter = short + (t - short) * select(share > 0.1, minimum(share, 0.5), 0.1)
            length.set(select(found, t, select(gains, 4 * t, shorter)))
            short.set(select(gains, t, short))
            long.set(select(gains, long, t))
            trials.set(trials + 1)


class Lbfgs(SmoothMethod):
    name, descent, linear_solver, defaults = "lbfgs", _QuasiNewtonSteps, "none", (100_000, 1e-8)
