"""The iteration of Levenberg (1944) and Marquardt (1963).

It is Algorithm 3.16 of Madsen, Nielsen and Tingleff, "Methods for Non-Linear Least Squares Problems" (2004), with
Nielsen's update of the damping, and these additions:
- Where the model can level off, the first steps are bounded, as by the trust region in Moré, "The Levenberg-Marquardt
  Algorithm: Implementation and Theory" (1978). The first damping grows with the misfit; D holds each unknown to about
  its own size; and a step is taken back if a column of J collapses or an unknown leaps.
- The first step also moves the unknowns that a symmetry would hold still, so that descent does not end on a saddle.
- Success rests on an undamped step: see `convergence`.
"""

from __future__ import annotations

import math
from contextlib import nullcontext

from caspar.execution.progress import Reason
from caspar.ir.program.language import Var, clear, loop, otherwise, when
from caspar.ir.scalar.node import BOOL, Node, Scalar, finite, maximum, minimum, select, sqrt
from caspar.solvers.common.outer_loop import OuterLoop
from caspar.solvers.common.termination import ratio
from caspar.solvers.least_squares.convergence import Convergence
from caspar.solvers.least_squares.rows import rounding_hides_misfit
from caspar.solvers.least_squares.systems.system import System

MOST_DAMPING, BACKTRACKING = 1e32, 10
#: So many steps at most are taken back: the solution may lie that way.
RETREATS = 12
#: What each iteration leaves of the system's `caution`.
FADING = 0.7
#: The part of the scaled gradient by which the first step breaks a symmetry.
PERTURBATION = 1e-2
#: This damping leaves nothing of a step but that.
STILL = 1e12
#: So many steps may be held back by the least damping, or fail to refine the one before, with no real gain between.
PATIENCE = 8
#: A step crawls if it gains less than this part of the cost.
CRAWLING = 1e-3
#: It closes in if it gains less than the one, and leaves less than the other of the gradient.
CLOSING, SHRINKING = 1e-2, 0.2


class Damping:
    def __init__(self, system: System) -> None:
        self.system, self.value, self.growth = system, system.damping, Var()

    def set(self, value: Scalar) -> None:
        self.value.set(value)
        self.growth.set(2)

    def shrink(self, gain_ratio: Node) -> None:
        surplus = 2 * gain_ratio - 1
        shrunk = self.value * maximum(self.system.shrinking, 1 - surplus * surplus**2)
        self.set(select(shrunk < self.system.least_damping, minimum(self.value, self.system.least_damping), shrunk))

    def grow(self, factor: Scalar) -> None:
        self.value.set(maximum(self.value * factor, self.system.least_damping))

    def reject(self) -> None:
        self.grow(self.growth)
        self.growth.set(2 * self.growth)

    def is_least(self) -> Node:
        return self.value <= self.system.undamped


class Iteration:
    """`coarse` says that the system lacks digits. The solve then stalls once it crawls, for the host to add some.

    An `inner` iteration serves an outer loop, which knows of no plateau or ill-conditioning.
    """

    def __init__(self, system: System, outer: OuterLoop, coarse: Var | None, inner: bool) -> None:
        self.system, self.outer, self.progress = system, outer, outer.progress
        self.damping, self.tests = Damping(system), Convergence(system, outer)
        self._coarse, self._inner = coarse, inner
        self._saturates = system.nonlinearity.saturates and not inner
        #: Whether the point is to move; whether the last step counts as an iteration; whether the measurements hold.
        self._moving, self._counted, self._measured = Var(BOOL), Var(BOOL), Var(BOOL)
        #: The part of the cost that the last step gained, or 1 if it was rejected.
        self._gained, self._retreats, self._idle = Var(), Var(), Var()
        #: The host sets this to test a solution: the first step then only moves aside, for descent to return or leave.
        self.aside = Var(BOOL)
        self._may_step_aside = system.nonlinearity.any and not inner
        #: The curvature that J has missed along the last undamped step to overshoot; and whether it is the damping now.
        self._missed, self._correcting = Var(), Var(BOOL)
        #: What a step changes, and the values that it had before.
        self._saved = {x: Var() for x in (self.tests.cost, self.damping.value, self.damping.growth)}

    def run(self) -> None:
        system, progress = self.system, self.progress
        with when(self.outer.fresh()):
            self._begin()
        with loop(progress.going):
            with when(self._moving):
                system.move(lambda: ~self.outer.fresh())
            system.reset()
            system.linearize()
            progress.count(progress.nfev, progress.njev)
            self._retreat_from_plateau()
            with when(self._measured):
                self._judge_point()
            progress.checkpoint(self._measured)
            if system.keeps_curvature:
                self._skip_loose_step()
            needed = self._measured if system.keeps_curvature else ~system.undo if self._saturates else None
            with nullcontext() if needed is None else when(needed):
                system.try_step(progress.interrupted)
                progress.count(progress.nfev)
            with when(self._measured):
                self._judge_step()
        if not self._inner:
            with when(self.outer.ended(Reason.STATIONARY, Reason.ROUNDING)), when(rounding_hides_misfit(self.tests)):
                progress.reason.set(Reason.ILL_CONDITIONED)

    def _begin(self) -> None:
        system, continues = self.system, self.outer.continues()  # a few steps in each would never ease the damping
        eased = minimum(maximum(system.damping, system.least_damping), system.first_damping)
        self.damping.set(select(continues, eased, system.first_damping))
        system.caution.set(select(continues, system.caution, self._saturates * system.first_caution))
        clear(self.system.tight, self.system.undo, self._retreats, self._idle, self._missed, self._correcting)
        for flag in (self._moving, self._counted, self._gained, self.system.effort):
            flag.set(1)
        self.system.gain_ratio.set(0)
        self.system.at_start.set(~self.progress.started)

    def _retreat_from_plateau(self) -> None:
        system = self.system
        if self._saturates:
            stepped = self._moving & ~system.undo & ~self.outer.fresh()
            system.undo.set(stepped & (system.overshot | ~finite(system.gradient)) & (self._retreats < RETREATS))
            with when(system.undo):
                for variable, before in self._saved.items():
                    variable.set(before)
                self.damping.reject()
                self._gained.set(1)
                system.gain_ratio.set(0)
                self._retreats.set(self._retreats + 1)
        self._moving.set(system.undo)
        self._measured.set(~system.undo & ~system.rescaled)

    def _judge_point(self) -> None:
        system, progress, tests = self.system, self.progress, self.tests
        with when(self.outer.fresh()):
            tests.begin()
            if self._saturates and system.dense:
                misfit = minimum(ratio(system.scaled_gradient**2, system.magnitude), 1.0)
                bounded = maximum(system.first_damping, misfit)
                self.damping.set(select(self.outer.continues(), system.damping, bounded))
            self.outer.begun()
        tests.observe()
        with when(self._counted):
            self.outer.record(cost=tests.cost, optimality=tests.stationarity, damping=system.damping)
        progress.stop(~finite(tests.cost) | ~finite(system.gradient), Reason.NOT_FINITE)
        unreliable = ~finite(system.scaled_gradient) | (self._idle > PATIENCE)
        progress.stop(unreliable, Reason.STALLED if self._inner else Reason.ILL_CONDITIONED)
        progress.stop(system.damping > MOST_DAMPING, Reason.STALLED)
        if system.budget is not None:
            progress.stop((system.budget < 0) & (progress.nit < progress.max_iter), Reason.CRAWLING)
        if self._coarse is not None:
            progress.stop(self._coarse & (self._gained < CRAWLING) & (progress.nit < progress.max_iter), Reason.STALLED)
        progress.stop((progress.nit >= progress.max_iter) & ~tests.is_near(), Reason.MAX_ITERATIONS)
        system.at_start.set(False)
        system.closing_in.set((self._gained < CLOSING) & (system.scaled_gradient < SHRINKING * tests.last_gradient))
        # A zero column would become a tiny one, which is worse. It is left to the second-order check.
        first = tests.change().eq(0) & ~tests.is_near() & ~system.degenerate & (not self._inner)
        size = PERTURBATION * system.scaled_gradient / (sqrt(system.unknowns) * (1 + system.damping))
        system.perturbation.set(select(first, size, 0.0))
        if self._may_step_aside:
            with when(self.aside):
                system.perturbation.set(PERTURBATION * sqrt(tests.cost / system.unknowns))
                self.damping.set(STILL)

    def _skip_loose_step(self) -> None:
        """At a stationary point, a step from an old JᵀJ could show nothing."""
        with when(self._measured & self.tests.is_stationary() & ~self.system.tight & ~self.aside):
            clear(self._measured, self._counted)
            self._tighten()

    def _tighten(self) -> None:
        self.system.tight.set(True)
        self.damping.set(self.system.undamped)

    def _judge_step(self) -> None:
        system, tests = self.system, self.tests
        self._counted.set(False)
        with when(~tests.is_near() | tests.is_worthwhile() | self.aside | self._correcting):
            self._correcting.set(False)
            overdamped = self.damping.is_least() & tests.is_damped_out()
            self._idle.set(select(overdamped, self._idle + 1, select(tests.is_worthwhile(), 0.0, self._idle)))
            system.tight.set(False)
            self._take_step()
            if self._may_step_aside:
                with when(self.aside):
                    self._step_aside()
        with otherwise():
            with when(system.tight & ~self.progress.interrupted()):  # a solve that was cut short proves nothing
                self._verify()
            with otherwise():
                self._tighten()

    def _take_step(self) -> None:
        """One iteration: accept the trial point or reject it, and update the damping."""
        system, progress, tests = self.system, self.progress, self.tests
        progress.stop(progress.nit >= progress.max_iter, Reason.MAX_ITERATIONS)
        with when(progress.running()):
            gain, unresolved = tests.gain(), tests.is_unresolved()
            self._moving.set((gain > 0) | unresolved)
            self._gained.set(select(self._moving, gain / tests.cost, 1.0))
            system.gain_ratio.set(select(self._moving, gain / system.predicted, 0.0))
            for variable, before in self._saved.items():
                before.set(variable)
            with when(self._moving):
                self.damping.shrink(select(unresolved | ~(system.predicted > 0), 1.0, gain / system.predicted))
                tests.cost.set(minimum(tests.cost, system.trial_cost))
                tests.stepped(system.step_length)
            with otherwise():
                self.damping.reject()
            tests.last_gradient.set(system.scaled_gradient)
            self._counted.set(True)
            system.caution.set(FADING * system.caution)
            progress.count_step()

    def _step_aside(self) -> None:
        """Accept the trial point, whatever it costs."""
        self._moving.set(True)
        self._retreats.set(RETREATS)
        self.system.gain_ratio.set(0)
        for cost in (self.tests.cost, self.tests.initial_cost):
            cost.set(self.system.trial_cost)
        self.tests.last_gradient.set(math.inf)
        self.damping.set(self.system.first_damping)
        self.aside.set(False)

    def _verify(self) -> None:
        """The point looks like a solution, and a tight solve has found no step worth taking."""
        system, progress, tests = self.system, self.progress, self.tests
        undamped = self.damping.is_least()
        with when(undamped):
            tests.judge_undamped_step()
        with when(progress.running() & undamped & tests.needs_refinement()):
            self._idle.set(self._idle + select(tests.refined(), 0, 1))
            system.effort.set(system.effort * select(system.unfinished, 2, 1))
            self._refine()
        with otherwise():  # the linear model promises what the cost does not give: backtrack
            tests.judge_backtracking(self._saturates)
            with when(progress.running()):
                self.damping.grow(BACKTRACKING)

    def _refine(self) -> None:
        """Take the undamped step. Where it overshoots, more of its kind would swing to and fro, as between the factors
        of a product under a ridge. So the next is damped by the curvature that was missed."""
        system, tests = self.system, self.tests
        if not system.direct:  # a factorisation has so little damping that its steps are exact long before
            with when(system.predicted > tests.resolution()):
                self._missed.set(select(tests.gain() < system.predicted / 2, tests.missed_curvature(), 0.0))
        self._take_step()
        self._correcting.set(finite(self._missed) & (self._missed > system.undamped))
        self.damping.set(select(self._correcting, self._missed, system.undamped))
