"""Plateaus: the gradient is zero only because the cost has saturated in an unknown, as exp(-x) does for large x.

An unknown that is not read, a gauge freedom and a flat-bottomed minimum are no plateaus, and pass both tests here.
"""

from __future__ import annotations

from caspar.compiler.autodiff.scales import tails
from caspar.ir.program.language import Procedure, Var, clear, lanes, when
from caspar.ir.scalar.node import ONE, Node, Scalar, select
from caspar.solvers.common.second_order import SecondOrderTest

#: An unknown diverges if Newton's step adds this share to it. The slope is then tested so many steps further on.
OUTWARD, FURTHER = 0.01, 1e3


class Plateau:
    """To be asked after a second-order check that found nothing."""

    def __init__(self, check: SecondOrderTest) -> None:
        self._check, self._cost_tolerance, self._flat = check, Var(), Var()
        self._test = Procedure(self._both_tests)

    def __call__(self, cost_tolerance: Scalar) -> Node:
        self._cost_tolerance.set(cost_tolerance)
        self._test()
        return self._flat > 0

    def _both_tests(self) -> None:
        clear(self._flat)
        self._saturated()
        self._asymptote()

    def _saturated(self) -> None:
        """Whether an unknown could double the arguments that it holds on exponential tails, at no cost that matters."""
        f = self._check.f
        derivatives, depths = f.point.derivatives, tails(f.moved)
        if not derivatives.is_active(depths):
            return
        (exposure,) = f.point.evaluate([derivatives.vjp(depths, lambda _: ONE, squared=True)])
        with lanes(f.n) as j:
            unresponsive = (exposure[j] > 0) & (f.curvature[j] <= self._cost_tolerance * exposure[j])
            self._flat.raise_to(f.is_free(j) & unresponsive)

    def _asymptote(self) -> None:
        """Whether the slope decays without changing sign, as that of 1 + 1/x does, along the unknowns that diverge."""
        f, plain, diverging = self._check.f, self._check.f.point.segments[0], Var()
        if plain.family.manifold:
            return
        clear(diverging)
        with lanes(f.n) as j:
            f.step[j] = 0.0
        with lanes(plain.count) as j:
            step, x = self._check.step[j], plain.x[j]
            outward = step * x > OUTWARD * x * x
            f.step[j] = select(outward, step, 0.0)
            diverging.raise_to(outward)
        with when(diverging > 0):
            f.attempt(FURTHER)
            fades = (f.free_trial_slope < 0) & (f.free_trial_slope > 0.1 * f.free_slope)
            self._flat.set((self._flat > 0) | fades)
