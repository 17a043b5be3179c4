"""L-BFGS with bounds: the two-loop recursion over the free unknowns, and a Wolfe search along the projected step."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from caspar.graph.node import F64, INT, Node, finite, maximum, minimum, select
from caspar.program.language import Buffer, Var, lanes, loop, when
from caspar.solvers.course import Course
from caspar.solvers.descent import Descent
from caspar.solvers.probe import Probe
from caspar.solvers.smooth import SmoothMethod
from caspar.terms.stage import runtime_size

HISTORY = 10
#: Wolfe's conditions: the share of the slope that a step must gain, and the share that may be left at its end.
DECREASE, FLATTENING = 1e-4, 0.9
MOST_TRIALS, LONGEST = 40, 1e6
#: The first matrix is the textbook's γ·I, unless the Hessian's diagonal D spreads wider than this. Then it is γ·D⁻¹.
BADLY_SCALED = 1e3


class Lbfgs(SmoothMethod):
    name, linear_solver, defaults = "lbfgs", "none", (100_000, 1e-8)

    def descent(self, probe: Probe, course: Course, options: Mapping[str, Any]) -> Descent:
        return _QuasiNewtonSteps(probe, course, runtime_size(options.get("history", HISTORY)))


class _QuasiNewtonSteps(Descent):
    """Keeps a ring of the latest steps s and the changes y that they made in the gradient."""

    def __init__(self, probe: Probe, course: Course, history: Node) -> None:
        super().__init__(probe, course)
        self._history, self._count, self._newest = history, Var(INT), Var(INT)
        self._s, self._y = (Buffer(name, F64, history * self.f.n) for name in "sy")
        self._rho, self._alpha = (Buffer(name, F64, history) for name in ("rho", "alpha"))

    def forget(self) -> None:
        self._count.set(0)

    def step(self) -> None:
        f, tries, length = self.f, Var(INT), Var()
        tries.set(select(self._count > 0, 2, 1))
        with loop(lambda: ~self.found & (tries > 0)):
            self._direction()
            self._search(length)
            self._count.set(select(self.found, self._count, 0))
            tries.set(tries - 1)
        self._newest.set((self._newest + 1) % self._history)
        self._count.set(minimum(self._count + 1, self._history))
        with lanes(f.n) as j:
            at, y = self._newest * f.n + j, f.trial_gradient[j] - f.gradient[j]
            self._s[at], self._y[at] = f.clipped(j, length * f.step[j]), select(finite(y), y, 0.0)

    def _direction(self) -> None:
        """The two loops. Each pass over q also takes the product that the next one needs."""
        f, s, y, q, rho, alpha = self.f, self._s, self._y, self.f.step, self._rho, self._alpha
        age, this, then = Var(INT), Var(INT), Var(INT)
        weight, gamma, product, sy, yy, stiffest, softest = (Var() for _ in range(7))

        def start_of(age: Node) -> Node:
            return (self._newest - age + self._history) % self._history * f.n

        def first_matrix(j: Node) -> Node:
            return select((f.free[j] > 0) & (stiffest * softest <= BADLY_SCALED), softest, f.free[j])

        for variable in (age, then, weight, gamma, stiffest, softest):
            variable.set(0)
        with lanes(f.n) as j:
            q[j] = select(f.free[j] > 0, -f.gradient[j], 0.0)
            stiffest.raise_to(select(f.free[j] > 0, f.metric[j], 0.0))
            softest.raise_to(f.free[j])
        with loop(lambda: age < self._count):
            this.set(then)
            then.set(start_of(age.node()))
            for variable in (product, sy, yy):
                variable.set(0)
            with lanes(f.n) as j:
                free, step, change = f.free[j], s[then + j], y[then + j]
                q[j] = entry = select(free > 0, q[j] - weight * y[this + j], 0.0)
                product.add(step * entry)
                sy.add(select(free > 0, step * change, 0.0))
                yy.add(first_matrix(j) * change * change)
            usable = (sy > 0) & finite(1 / sy) & finite(sy / yy)  # others would make the matrix indefinite
            weight.set(select(usable, product / sy, 0.0))
            rho[age], alpha[age] = select(usable, 1 / sy, 0.0), weight
            gamma.set(select(usable & gamma.eq(0), sy / yy, gamma))
            age.set(age + 1)
        product.set(0)
        with lanes(f.n) as j:
            q[j] = entry = select(gamma > 0, gamma * first_matrix(j), f.free[j]) * (q[j] - weight * y[then + j])
            product.add(y[then + j] * entry)
        with loop(lambda: age > 0):
            age.set(age - 1)
            weight.set(alpha[age] - rho[age] * product)
            this.set(then)
            then.set(start_of(maximum(age - 1, 0)))
            product.set(0)
            with lanes(f.n) as j:
                q[j] = entry = select(f.free[j] > 0, q[j] + weight * s[this + j], f.pull[j])
                product.add(y[then + j] * entry)
        with when(self._count.eq(0)), lanes(f.n) as j:
            q[j] = q[j] + f.pull[j]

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
            gains = (f.slope < 0) & (gain > -DECREASE * f.slope)
            steep = (f.open_trial_slope < FLATTENING * f.open_slope) & (t < LONGEST) & ~finite(long)
            found.set(gains & ~steep)
            # The least of the parabola through both ends, as a share of the step.
            share = select(finite(gain) & (f.slope < 0), 0.5 * f.slope / (f.slope + gain), 0.0)
            shorter = short + (t - short) * select(share > 0.1, minimum(share, 0.5), 0.1)
            length.set(select(found, t, select(gains, 4 * t, shorter)))
            short.set(select(gains, t, short))
            long.set(select(gains, long, t))
            trials.set(trials + 1)
