"""A vanished slope is no minimum: the cost may have stopped responding to an unknown that it does depend on.

An unknown that is not read, a gauge freedom and a flat-bottomed minimum are no plateaus, and pass both tests here.
"""

from __future__ import annotations

from caspar.compiler.autodiff.scales import tails
from caspar.ir.program.language import Procedure, Var, clear, lanes, when
from caspar.ir.scalar.node import ONE, Node, Scalar, select
from caspar.solvers.common.second_order import SecondOrderTest

#: An unknown is running off if Newton's step adds this share to it. The slope is then looked at so many steps further.
OUTWARD, FURTHER = 0.01, 1e3


class Plateau:
    """To be asked after a second-order check that found nothing."""

    def __init__(self, probe: SecondOrderTest) -> None:
        self._probe, self._allowance, self._flat = probe, Var(), Var()
        self._test = Procedure(self._both_tests)

    def __call__(self, allowance: Scalar) -> Node:
        self._allowance.set(allowance)
        self._test()
        return self._flat > 0

    def _both_tests(self) -> None:
        clear(self._flat)
        self._saturated()
        self._asymptote()

    def _saturated(self) -> None:
        """Whether an unknown could double the arguments that it holds on exponential tails, at no cost that matters."""
        f = self._probe.f
        derivatives, depths = f.point.derivatives, tails(f.moved)
        if not derivatives.moves(depths):
            return
        (exposure,) = f.point.evaluate([derivatives.transposed(depths, lambda _: ONE, squared=True)])
        with lanes(f.n) as j:
            unresponsive = (exposure[j] > 0) & (f.curvature[j] <= self._allowance * exposure[j])
            self._flat.raise_to(f.is_free(j) & unresponsive)

    def _asymptote(self) -> None:
        """Whether the slope fades without ever turning, as that of 1 + 1/x does, along the unknowns that run off."""
        f, plain, running = self._probe.f, self._probe.f.point.segments[0], Var()
        if plain.family.manifold:
            return
        clear(running)
        with lanes(f.n) as j:
            f.step[j] = 0.0
        with lanes(plain.count) as j:
            step, x = self._probe.step[j], plain.x[j]
            outward = step * x > OUTWARD * x * x
            f.step[j] = select(outward, step, 0.0)
            running.raise_to(outward)
        with when(running > 0):
            f.attempt(FURTHER)
            fades = (f.open_trial_slope < 0) & (f.open_trial_slope > 0.1 * f.open_slope)
            self._flat.set((self._flat > 0) | fades)
