"""The main loop, after Wächter and Biegler (2006): evaluate, update μ, compute a step, test, line search."""

from __future__ import annotations

import math

from caspar.execution.progress import Progress, Reason
from caspar.ir.program.language import Var, break_if, clear, loop, otherwise, when
from caspar.ir.scalar.node import BOOL, Node, Scalar, finite, maximum, minimum, select
from caspar.model.epigraph import Epigraph
from caspar.solvers.common.termination import Termination
from caspar.solvers.nlp.barrier import BarrierUpdate
from caspar.solvers.nlp.certificates import Farkas, RecessionDirection
from caspar.solvers.nlp.convergence import KKTConvergence
from caspar.solvers.nlp.iterate import Iterate
from caspar.solvers.nlp.kkt.system import KKTSystem
from caspar.solvers.nlp.line_search import LineSearch
from caspar.solvers.nlp.residuals import Residuals
from caspar.solvers.nlp.restoration import Restoration
from caspar.solvers.nlp.scaling import Scaling
from caspar.solvers.nlp.second_order import NegativeCurvature, PlateauSearch
from caspar.solvers.nlp.slacks import Slacks
from caspar.solvers.nlp.start import Mode, Start
from caspar.solvers.nlp.step import MOST_REGULARISATION, NewtonStep
from caspar.solvers.nlp.valley import ValleySearch

#: A hot start is abandoned if the bounds cut a step below HOT_STEP, and a warm one below WARM_STEP.
HOT_STEP, WARM_STEP = 0.1, 1e-4
#: A convex quadratic programme is recentred, once, after BLOCKED_STEPS steps in a row shorter than BLOCKED.
BLOCKED_STEPS, BLOCKED = 3, 0.2
#: A scaled step this large is tested as a ray of unboundedness, and multipliers as a proof of infeasibility.
LARGE = 1e4
#: A solve leaves a plateau, and drops multipliers that have drifted, at most so many times.
MOST_PLATEAUS, MOST_DRIFTS = 3, 3


class InteriorPointLoop:
    def __init__(self, it: Iterate, kkt: KKTSystem, progress: Progress, epigraph: Epigraph) -> None:
        self.it, self.model, self.progress = it, it.model, progress
        self.residuals = Residuals(it, Termination(progress))
        self.scaling, self.newton = Scaling(self.residuals), NewtonStep(self.residuals, kkt)
        self.start, self.barrier = Start(self.newton, self.scaling), BarrierUpdate(self.newton)
        self.line, self.slacks = LineSearch(self.newton), Slacks(epigraph, self.residuals)
        self.restoration, self.convergence = Restoration(self.line), KKTConvergence(self.line)
        self.saddle = NegativeCurvature(self.newton)
        self.plateau = PlateauSearch(self.newton, self.saddle, self.slacks.memory.size)
        self.ray, self.farkas = RecessionDirection(self.newton), Farkas(self.newton)
        self.valley = ValleySearch(self.newton)
        #: Whether the next iteration starts afresh; and whether its step is Mehrotra's start.
        self._restarting, self._recentring = Var(BOOL), Var(BOOL)
        #: The two halves of the certificate of an unbounded problem.
        self._has_ray, self._was_feasible = Var(BOOL), Var(BOOL)
        #: Whether the matrix has the Hessian and the Jacobian already, as they are constant.
        self._assembled = Var(BOOL)
        self._blocked_steps, self._recentred, self._plateaus, self._drifts = Var(), Var(BOOL), Var(), Var()

    def stage(self) -> None:
        progress = self.progress
        progress.resume(progress.started)
        with loop(progress.going):
            with when(~progress.started | self._restarting):
                self.begin()
            self.measure()
            # The step after the last iteration would serve only for a verdict of success.
            broken = self.residuals.feasibility > progress.tol
            progress.stop((progress.nit >= progress.max_iter) & broken, Reason.MAX_ITERATIONS)
            progress.checkpoint()
            self.compute_step()
            break_if(~progress.running())
            self.check_termination()
            break_if(~progress.running())
            with when(~self._restarting):
                self.take_step()
            progress.count_step()

    def begin(self) -> None:
        it, start = self.it, self.start
        with when(self._restarting & (start.mode.eq(Mode.CAUTIOUS) | self._has_ray)):
            start.go_back()
        start.stage()
        with when(self._restarting):
            self.model.accept()
        self.line.cautious.set(start.mode.eq(Mode.CAUTIOUS))
        for part in (self.line, self.restoration, self.convergence):
            part.begin()
        with when(self._has_ray):  # only a feasible point is missing
            self.restoration.enter()
        self.barrier.begin(may_adapt=~self.line.cautious, adapts=(~start.is_warm() | start.centred) & ~self._has_ray)
        self._recentring.set(it.convex & ~start.is_warm())
        clear(self._restarting, self._assembled, self.line.tiny)
        self.progress.started.set(True)

    def survey(self) -> None:
        """For a method that takes the first steps itself: find the units, and note what a verdict asks of the start."""
        self.begin()
        self._differentiate()
        self.plateau.begin()

    def go_on(self, mode: Scalar, change: Scalar) -> None:
        """Have `stage` go on from the point and the multipliers of that method, which has so far changed the cost."""
        self.start.mode.set(mode)
        self.convergence.earlier_change.set(maximum(self.convergence.earlier_change, change))
        self._restarting.set(True)

    def measure(self) -> None:
        it, progress, residuals, renewed = self.it, self.progress, self.residuals, Var(BOOL)
        renewed.set(False)
        with loop():
            self._differentiate()
            # A convex quadratic programme needs its scaling only for the initial point.
            break_if(renewed | (it.convex & ~select(progress.nit > 0, self._recentring, self.start.is_warm())))
            self.scaling.check()
            break_if(it.restoring | ~self.scaling.is_stale)
            self.scaling.renew()
            self.newton.equilibrate()
            it.reevaluate()
            self.line.begin()
            self._assembled.set(False)
            renewed.set(True)
        with when(progress.nit.eq(0) & ~it.quadratic):
            self.plateau.begin()
        self.convergence.measure()
        self._was_feasible.set(self._was_feasible | (residuals.violation_bound <= 10 * progress.tol))
        self.slacks.measure()
        # The point that the host holds is still the one that it gave, and the slacks have measured that.
        given = progress.nit.eq(0) & self.slacks.memory.size.eq(0)
        progress.record(
            cost=select(given, self.start.given.cost, self.slacks.cost),
            violation=select(given, self.start.given.violation, self.slacks.violation),
            optimality=self.convergence.optimality(),
            damping=self.newton.regularisation,
        )
        progress.stop(~finite(it.current.cost + it.current.theta + residuals.dual), Reason.NOT_FINITE)

    def _differentiate(self) -> None:
        it, residuals = self.it, self.residuals
        with when(it.restoring):
            self.restoration.prepare()
        residuals.set_weights()
        self.model.eval_jacobian()
        with when(~self._assembled):
            self.model.eval_hessian(after_jacobian=True)
        self.convergence.observe()
        residuals.cost_scale.set(select(it.restoring, self.restoration.cost(), residuals.termination.scale()))
        residuals.measure()
        self.convergence.observe()

    def compute_step(self) -> None:
        it, newton, restoration, barrier = self.it, self.newton, self.restoration, self.barrier
        self.convergence.count()
        self.plateau.earlier_length.set(select(self.progress.nit > 0, newton.length, math.inf))
        newton.final.set(select(it.restoring, restoration.is_stationary(), self.convergence.is_near()))
        newton.any_inertia.set(newton.final & self.saddle.is_exhausted())
        newton.damping.set(select(it.restoring & ~newton.final, restoration.damping, 0.0))
        barrier.update(stuck=self.line.tiny)
        with when(barrier.changed & ~it.restoring):
            self.line.widen()
        it.relax()
        with when(~self._assembled):
            newton.kkt.assemble(hessian=~it.restoring | newton.final | restoration.wants_hessian())
        self._assembled.set(it.convex)
        self._recentring.set(self._recentring & (self.residuals.bounds > 0))

        def set_target() -> None:
            with when(self._recentring):
                newton.set_target(0.0)
            with otherwise():
                barrier.choose()

        newton.compute(set_target)

    def check_termination(self) -> None:
        it, progress = self.it, self.progress
        # Until a step is taken, the host's point is the one that it gave.
        unmoved = self.start.given.cost.eq(it.current.cost) & self.residuals.bounds.eq(0)
        self.convergence.conclude((progress.nit > 0) | unmoved)
        with when(~progress.running() & ~it.quadratic):
            self._leave_plateau()
        with when(progress.succeeded() & ~self.convergence.is_feasibility_problem()):
            self.valley.search()
            with when(self.valley.falls):
                progress.reason.set(Reason.ILL_CONDITIONED)
        self._certify()
        with when(progress.running() & self.start.is_inflated()):
            self.start.cap_units()
            self._restarting.set(True)
        progress.stop((self.newton.regularisation > MOST_REGULARISATION) & ~self._restarting, Reason.NOT_FINITE)
        progress.stop(progress.nit >= progress.max_iter, Reason.MAX_ITERATIONS)

    def _leave_plateau(self) -> None:
        it, progress = self.it, self.progress
        self.plateau.found.set(False)
        self.plateau.search()
        with when(self.plateau.is_far_out):
            progress.reason.set(Reason.PLATEAU)
        with when(self.plateau.found):
            self._plateaus.set(self._plateaus + 1)
            progress.reason.set(select(self._plateaus > MOST_PLATEAUS, Reason.PLATEAU, Reason.RUNNING))
            with when(progress.running()):
                clear(it.alpha_y, it.alpha_z)
                it.accept()
                self.start.mode.set(Mode.HOT)
                self._restarting.set(True)

    def _violation_is_flat(self) -> Node:
        """Whether restoration has come to a plateau, where the Jacobian and the Hessian vanish."""
        flat = (self.scaling.response < 1e-10 * self.restoration.cost()) & (self.scaling.distance > 1)
        return self.it.restoring & self.newton.final & flat

    def _certify(self) -> None:
        """Linear rows are infeasible by Farkas's lemma, and others at a strict local minimum of the violation."""
        it, newton, progress, residuals = self.it, self.newton, self.progress, self.residuals
        linear = (residuals.feasibility > progress.tol) & (it.restoring | (residuals.y_norm > LARGE))
        least = newton.final & newton.exact & (self.convergence.cost_error() <= 1e-2 * self.restoration.cost())
        violated = it.restoring & (residuals.feasibility > 100 * progress.tol)
        with when(select(it.quadratic, linear, violated & least & ~self._violation_is_flat())):
            self.farkas.check()
            progress.stop(self.farkas.holds, Reason.INFEASIBLE)
        far = maximum(newton.length, select(it.convex, 0.0, self.scaling.distance)) > LARGE
        with when(far & ~it.restoring & ~self._has_ray & progress.running() & ~self._restarting):
            self.ray.check()
            self._has_ray.set(self.ray.holds)
            self._restarting.set(self._has_ray & ~self._was_feasible)
        progress.stop(self._has_ray & self._was_feasible, Reason.UNBOUNDED)

    def take_step(self) -> None:
        it = self.it
        with when(self._recentring):
            self.start.recentre()
        with otherwise():
            self.saddle.consider()
            self.line.forced.set(self.saddle.taken)
            with when(self.saddle.taken):
                self.convergence.reset()
            self.line.search()
            self._handle_failure()
        blocked = it.convex & ~self._recentring & (minimum(it.alpha, it.alpha_z) < BLOCKED)
        self._blocked_steps.set(select(blocked, self._blocked_steps + 1, 0.0))
        self._recentring.set((self._blocked_steps >= BLOCKED_STEPS) & ~self._recentred & ~self._restarting)
        self._recentred.set(self._recentred | self._recentring)

    def _handle_failure(self) -> None:
        """After a rejected step, or with no progress: restore feasibility, or restart in the next mode, or stop."""
        it, progress, restoration, mode = self.it, self.progress, self.restoration, self.start.mode
        entering, leaving, drifted = Var(BOOL), Var(BOOL), Var(BOOL)
        restoration.update()
        feasible = (self.residuals.feasibility <= progress.tol) | (self.residuals.primal <= 1e-14)
        rejected = ~self.line.accepted | self.convergence.is_stalled()
        failed = (rejected & (it.restoring | feasible)) | restoration.is_stuck() | self._violation_is_flat()
        jammed = self.start.is_warm() & (self.line.longest < select(mode.eq(Mode.HOT), HOT_STEP, WARM_STEP))
        with when(jammed & (it.alpha * self.newton.length > LARGE)):  # along what the last cost left level
            self.start.go_back()
        slow = (jammed | restoration.is_slow()) & (mode < Mode.CAUTIOUS)
        self._restarting.set(slow | (failed & (mode < select(it.quadratic, Mode.CAUTIOUS, Mode.RESCALED))))
        mode.set(mode + self._restarting)
        singular = it.quadratic & ~it.restoring & feasible & self.valley.is_unresolved()
        progress.stop(failed & ~self._restarting & singular, Reason.ILL_CONDITIONED)
        progress.stop(failed & ~self._restarting, Reason.STALLED)
        with when(~self._restarting & restoration.is_due() & self.start.has_large_multipliers()):
            self.start.raise_cost_unit()
            self._restarting.set(True)
        going = progress.running() & ~self._restarting
        leaving.set(going & it.restoring & (restoration.is_done() | feasible) & ~self._has_ray)
        entering.set(going & ~it.restoring & (rejected | restoration.is_due()) & ~feasible)
        with when(entering):
            restoration.enter()
        with when(leaving):
            restoration.leave()
        drifted.set(going & self.convergence.has_drifted_multipliers() & (self._drifts < MOST_DRIFTS))
        self._drifts.set(self._drifts + drifted)
        with when(entering | leaving | drifted):
            restoration.reset_multipliers()
            it.reevaluate()
            self.convergence.reset()
            self.barrier.adaptive.set(it.convex)
            self._assembled.set(False)
