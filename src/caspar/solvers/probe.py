"""Success is earned: what looks like a minimum is tested with exact second derivatives."""

from __future__ import annotations

from caspar.graph.node import BOOL, INT, Scalar, maximum, minimum, select, sqrt
from caspar.program.language import Procedure, Var, loop, when
from caspar.solvers.newton import FEW, TIGHT, Newton
from caspar.solvers.objective import Objective
from caspar.solvers.progress import Progress

#: Conjugate gradients cannot shrink the residual's part along negative curvature without finding it. That part is about
#: 1/√n of an irregular vector, so on many unknowns it is enough to go well below that.
SHARE, MOST_PRODUCTS = 1e-2, 300
#: Trials along a direction: at least so many of a flat one, as higher derivatives may lead down, and at most of any.
LEAST_TRIALS, MOST_TRIALS = 8, 60


class Probe:
    """Looks for a trial point whose gain matters: along the Newton step, then along curvature that is not positive.

    The first finds the floor of a flat valley, which hides from the gradient. The second leaves a saddle.
    """

    def __init__(self, objective: Objective, progress: Progress) -> None:
        self.f, self.newton = objective, Newton(objective, progress)
        self.found, self._enough = Var(BOOL), Var()
        self._search = Procedure(self._both_directions)

    def __call__(self, enough: Scalar) -> None:
        self._enough.set(maximum(enough, self.f.noise()))
        self._search()

    def _both_directions(self) -> None:
        f, newton, found = self.f, self.newton, self.found
        stage, trials, length = Var(INT), Var(INT), Var()
        found.set(False)
        stage.set(0)
        with loop(lambda: (stage < 2) & ~found):
            scale = f.magnitude + f.extent + f.decrements
            forcing = select(f.n <= FEW, TIGHT, SHARE / sqrt(f.n))
            newton.solve(sqrt(select(scale > 0, scale, 1.0)), forcing, minimum(5 * f.n + 20, MOST_PRODUCTS), stage > 0)
            trials.set(select((stage > 0) & ~newton.on_edge, MOST_TRIALS, 0))
            length.set(1)

            def hopeful() -> Scalar:
                return (newton.promised(length) > self._enough) | ((stage > 0) & (trials < LEAST_TRIALS))

            with loop(lambda: ~found & (trials < MOST_TRIALS) & hopeful()):
                f.attempt(length)
                found.set((f.gain() > 0) & (f.cost - f.trial_cost > self._enough))
                trials.set(trials + 1)
                with when(stage > 0):  # curvature has no sign
                    length.set(-length)
                length.set(select(length > 0, length / 4, length))
            stage.set(stage + 1)
