"""The second-order check: what looks like a minimum is tested with exact Hessian products, and by trials around it."""

from __future__ import annotations

import math
from collections.abc import Callable

from caspar.execution.progress import Progress, Reason
from caspar.ir.program.language import Procedure, Var, break_if, clear, lanes, loop, when
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar.node import BOOL, INT, Node, Scalar, finite, maximum, minimum, node_of, select, sqrt
from caspar.solvers.common.level import TILT, Flat, LevelTest
from caspar.solvers.common.newton import FEW, TIGHT, Newton
from caspar.solvers.common.objective import TINY, Objective
from caspar.solvers.common.termination import EPS, ROUNDING

#: A residual r hides a gain of at most rᵀD⁻¹r / λ, where λ is the least curvature relative to D. Newton's equations are
#: solved until that cannot matter for λ down to this, on few unknowns and on many.
LEAST_CURVATURE = 1e-14, 1e-10
#: Conjugate gradients cannot shrink the residual's part along negative curvature without finding it. That part is about
#: 1/√n of an irregular vector, so on many unknowns it is enough to go well below that.
SHARE = 1e-2
#: CG stops at the first direction of negative curvature, however slight. This many more products find a better one.
REFINEMENT = 20
#: A flat step's residual shrinks by this more, to rounding error.
SLIGHT = 1e-6
#: Trial points: at least so many along a flat direction, where higher derivatives may lead down, and at most.
LEAST_TRIALS, MOST_TRIALS = 8, 80
#: Where an unknown has no curvature and little size to go by, trials begin this much further out.
WIDE = 4.0**16
#: The cost's rounding error is taken to be at most this many times what two samples of it show.
NOISE_MARGIN = 100
#: A flat valley is followed for so many radii, where a slope just above rounding error gains 1e-8 of the cost.
FAR = 1e7


class SecondOrderTest:
    """Looks for a significantly lower point: off a kink, along the Newton step, and along curvature that is not
    positive. The second finds the floor of a flat valley, where the gradient is small. The third leaves a saddle.

    If the objective is only a part of the cost, another part may fill in its kinks. `confirm` then judges a trial.
    """

    def __init__(self, objective: Objective, progress: Progress, confirm: Callable[[], Scalar] | None = None) -> None:
        self._confirm, self._off_kink, self._needs_noise = confirm, Var(BOOL), Var(BOOL)
        self.f, self.newton, self._progress = objective, Newton(objective, progress), progress
        self.found, self._least_gain, self._products = Var(BOOL), Var(), Var()
        #: If nothing was found: Newton's decrement, which is infinite unless the equations were solved and the check
        #: ran to its end; and the cost's rounding error, no more than was seen.
        self.decrement, self.noise = Var(), Var()
        #: The Newton step.
        self.step = objective.vector("newton_step")
        # The slope where the radius stopped that step, or zero; and how far its residual was to shrink.
        self._onward, self._forcing, self._residual = Var(), Var(), Var()
        self._slope, self._curvature, self._length, self._least_trials = Var(), Var(), Var(), Var(INT)
        self._check, self._backtrack = Procedure(self._all_directions), Procedure(self._trials)
        #: The slope, over one radius, that a valley has had where no straight step could follow it; or zero.
        self._doubted = Var()
        #: Whether a level direction has led down. The rounding that is gathered on the way then excuses nothing.
        self._far_out, self._level = Var(BOOL), LevelTest(self._fall)

    def __call__(self, least_gain: Scalar, products: Scalar = math.inf, needs_noise: Scalar = True) -> None:
        """A decrease counts if it exceeds `least_gain` and rounding. No search takes more than so many `products`.

        Unless it `needs_noise` to be measured, a bound on that may do.
        """
        self._needs_noise.set(needs_noise)
        self._products.set(products)
        self._least_gain.set(least_gain)
        self._check()

    def falls_far_away(self) -> Var:
        """After a check that found nothing: whether the cost falls as predicted along a valley so flat that no step
        within the radius gains enough. Nearly dependent columns of data make one; dependent ones leave no slope."""
        f, newton, falls = self.f, self.newton, Var(BOOL)
        falls.set(False)
        with when(self._onward > EPS * self._radius()):
            self._solve(FAR * self._radius())
            f.attempt(1)
            gain, predicted = f.cost - f.trial_cost, newton.predicted_decrease()
            noise = self.noise + EPS * sqrt(newton.squared_length * f.magnitude)
            falls.set((gain > maximum(self._least_gain, noise)) & (abs(gain - predicted) < 0.5 * predicted))
        return falls

    def _all_directions(self) -> None:
        self.f.calibrate()
        self.found.set(False)
        self.decrement.set(math.inf)
        convex = Var(BOOL)  # then no kink and no saddle leads down
        convex.set(self.f.is_above_tangent())
        self._off_kink.set(True)
        self._leave_kink((convex | self.f.smooth) & ~self._needs_noise)
        self._off_kink.set(False)
        with when(~self.found):
            self._newton_step()
        with when(~self.found & ~convex & ~self._progress.interrupted()):
            self._leave_saddle()
        self.decrement.set(select(self._progress.interrupted(), math.inf, self.decrement))
        lost = self._far_out & (self.noise > NOISE_MARGIN * self._least_gain)
        lost |= (self._doubted > 0) & (self._doubted < TILT * self.f.decrements)  # such a slope would not show now
        self._progress.stop(lost & ~self.found, Reason.ILL_CONDITIONED)

    def _leave_kink(self, skipped: Node) -> None:
        """On a kink, the derivatives are those of one side or of neither. So look at the gradient just beside the
        point, and move the unknowns along which it still descends. The trapezoid rule's error there is rounding."""
        f, side, rise, seen, slope = self.f, Var(), Var(), Var(), Var()
        self.noise.set(f.noise())
        rise.set(maximum(4 * maximum(self._least_gain, self.noise), TINY**0.5))
        seen.set(select(skipped, math.inf, 0.0))
        side.set(select(skipped, -3.0, 1.0))
        with loop(lambda: ~self.found & (side >= -1)):
            with lanes(f.n) as j:
                f.step[j] = side * irregular(j) * sqrt(rise / f.metric[j])
            f.attempt(1)
            missed = abs(f.trial_cost - f.cost - 0.5 * (f.slope + f.trial_slope))
            seen.set(maximum(seen, select(finite(missed), missed, math.inf)))
            slope.set(0)
            with lanes(f.n) as j:
                g = f.trial_gradient[j]
                onward = finite(g) & (g * f.clipped(j, f.step[j]) < -4 * rise)
                f.step[j] = step = select(onward, f.clipped(j, -g / f.metric[j]), 0.0)
                slope.add(select(onward, g * step, 0.0))
            self._search(slope, 0.0)
            side.set(side - 2)
        self.noise.set(minimum(self.noise, NOISE_MARGIN * seen + ROUNDING * (abs(f.cost) + ROUNDING * f.extent)))

    def _newton_step(self) -> None:
        f, newton, few = self.f, self.newton, self.f.n <= FEW
        hidden = select(few, *LEAST_CURVATURE) * maximum(self._least_gain, self.noise)
        # Rounding the unknowns moves the gradient this far.
        self._residual.set(maximum(hidden, ROUNDING**2 * f.extent))
        self._forcing.set(select(few, TIGHT, 1.0))
        with when(f.may_hide_a_valley()):
            to_rounding = maximum(ROUNDING * sqrt(abs(f.cost) / maximum(f.decrements, TINY)), TIGHT**1.5)
            self._forcing.set(minimum(self._forcing, to_rounding))
        self._solve(self._radius())
        self._onward.set(select(newton.on_boundary, newton.steepness, 0.0))
        self.decrement.set(maximum(newton.decrement, 0.0))
        with lanes(f.n) as j:
            self.step[j] = f.step[j]
        self._search(newton.slope, newton.curvature)

    def _solve(self, radius: Scalar) -> None:
        self.newton.solve(radius, self._forcing, minimum(5 * self.f.n + 50, self._products), residual=self._residual)

    def _leave_saddle(self) -> None:
        f, newton, unscaled, limit = self.f, self.newton, Var(), Var()
        clear(unscaled)
        with lanes(f.n) as j:
            unscaled.raise_to(f.is_free(j) & (f.curvature[j] < TINY) & (f.size[j] < 1))
        limit.set(minimum(5 * f.n + 20, self._products))
        newton.solve(self._radius(), select(f.n <= FEW, TIGHT, SHARE / sqrt(f.n)), limit, perturbed=True)
        with when(newton.on_boundary):
            with when(newton.curvature < 0):
                newton.minimise_curvature(minimum(REFINEMENT, limit))
            wide = unscaled > 0
            self._search(0.0, newton.curvature, select(wide, WIDE, 1.0), select(wide, MOST_TRIALS, LEAST_TRIALS))
            with when(~self.found):
                self._follow_slight_curvature(limit)

    def _follow_slight_curvature(self, limit: Var) -> None:
        """The step is flat to 1e-9. Without what is left of positive curvature, it may lead down beyond the radius."""
        newton = self.newton
        newton.minimise_curvature(limit, SLIGHT)
        with when(newton.curvature < -ROUNDING * newton.squared_length):
            length = sqrt(8 * maximum(self._least_gain, self.noise) / -newton.curvature)
            self._search(0.0, newton.curvature, length)
        with when(~self.found):
            self._follow_level()
        with when(~self.found & self._level.is_straight):  # what is left of curvature may have hidden a slope
            newton.minimise_curvature(limit, SLIGHT)
            self._follow_level()
        with when(~self.found):
            self._doubt_slope()

    def _flat(self, slope: Scalar = 0.0) -> Flat:
        f, newton = self.f, self.newton
        return Flat(*map(node_of, (slope, newton.curvature, newton.squared_length, f.decrements, abs(f.cost))))

    def _follow_level(self) -> None:
        self.found.set(self._level(self._flat().radius, maximum(self._least_gain, self.noise)))
        self._far_out.set(self._far_out | self.found)

    def _doubt_slope(self) -> None:
        """No straight step has gained. If the flat `step` has a slope all the same, the valley bends and leads on.
        The method may try once to follow it."""
        f, slope, gain = self.f, Var(), maximum(self._least_gain, self.noise)
        clear(slope)
        with lanes(f.n) as j:
            slope.add(select(f.step[j].eq(0), 0.0, f.gradient[j] * f.step[j]))

        def slope_at(length: Node) -> Node:
            f.attempt(length)
            return f.trial_slope / f.length

        with when((flat := self._flat(slope)).promises(gain)), when(flat.keeps_slope(slope_at)):
            clear(blocked := Var(BOOL))
            with lanes(f.n) as j:
                step = -gain / slope * f.step[j]
                blocked.raise_to(~f.clipped(j, step).eq(step))
            with when(~blocked):
                self._progress.stop(self._doubted > 0, Reason.ILL_CONDITIONED)
                self.decrement.set(math.inf)
                self._doubted.set(abs(slope) * flat.radius)

    def _fall(self, length: Node) -> Node:
        self.f.attempt(length)
        return self.f.cost - self.f.trial_cost

    def _radius(self) -> Scalar:
        scale = self.f.magnitude + self.f.extent + self.f.decrements
        return sqrt(select(scale > 0, scale, 1.0))

    def _search(self, slope: Scalar, curvature: Scalar, length: Scalar = 1.0, least_trials: Scalar = 0) -> None:
        """Backtrack along `step`, while its slope and curvature predict a decrease. With no slope, try both ways."""
        self._slope.set(slope)
        self._curvature.set(curvature)
        self._length.set(length)
        self._least_trials.set(least_trials)
        self._backtrack()

    def _trials(self) -> None:
        f, length, trials, least_gain = self.f, self._length, Var(INT), Var()
        clear(trials)
        least_gain.set(maximum(self._least_gain, self.noise))
        with loop(lambda: (trials < MOST_TRIALS) & ~self._progress.interrupted()):
            predicted = -(self._slope + 0.5 * self._curvature * length) * length
            break_if(~(predicted > least_gain) & (trials >= self._least_trials))
            f.attempt(length)
            self.found.set((f.gain() > 0) & (f.cost - f.trial_cost > least_gain))
            if self._confirm:
                with when(self.found & self._off_kink):
                    self.found.set(self._confirm())
            break_if(self.found)
            trials.set(trials + 1)
            length.set(select(self._slope.eq(0), -length, length))
            length.set(select(length > 0, length / 4, length))
