"""Whether a direction with no curvature is level, as a free gauge is.

A light term may be all that decides it, with a slope below the rounding of the heavier terms' gradient. Far out, the
cost itself still shows that slope. Its rounding error grows with the distance too, but not in proportion.
"""

from __future__ import annotations

from collections.abc import Callable

from caspar.ir.program.language import Procedure, Var, break_if, clear, loop, when
from caspar.ir.scalar.node import BOOL, Node, Scalar, finite
from caspar.solvers.common.termination import EPS

#: Trials begin at NEAREST radii, and each goes FURTHER. No factor is a power of two, which would only scale rounding.
NEAREST, FURTHER, SHORTER = 1e3, 7.3, 1.7
#: A fall is real if so many shorter steps in turn each have the slope of the one before, within this share.
CONFIRMATIONS, AGREEMENT = 4, 0.01
#: They begin at this share of the way to the lowest point, where curvature is slight.
STRAIGHT = 0.013


class LevelTest:
    """`fall(length)` evaluates a trial point along the direction, and gives the decrease in the cost there."""

    def __init__(self, fall: Callable[[Node], Node]) -> None:
        #: If the cost `falls`, the trial point is the lowest that was seen.
        self.falls = Var(BOOL)
        #: Whether it was level at first. A curved gauge, such as a rotation, is not.
        self.is_straight = Var(BOOL)
        self._radius, self._least, self._length, self._fall = Var(), Var(), Var(), Var()
        self._search = Procedure(self._both_ways)
        self._evaluate = Procedure(lambda: self._fall.set(fall(self._length.node())))

    def __call__(self, radius: Scalar, least_fall: Scalar) -> Var:
        """A move of one `radius` in any other direction would change the cost by about its own size."""
        self._radius.set(radius)
        self._least.set(least_fall)
        self._search()
        return self.falls

    def _try(self, length: Scalar) -> None:
        self._length.set(length)
        self._evaluate()

    def _both_ways(self) -> None:
        side = Var()
        side.set(1)
        clear(self.falls, self.is_straight)
        with loop(lambda: ~self.falls & (side >= -1)):
            self._try(side * NEAREST * self._radius)
            with loop(lambda: (abs(self._fall) <= self._least) & (EPS * abs(self._length) < self._radius)):
                self.is_straight.set(True)
                self._try(FURTHER * self._length)
            with when(self._fall > self._least):
                self._confirm()
            side.set(side - 2)

    def _confirm(self) -> None:
        length, fall, lowest, before, trials = self._length, self._fall, Var(), Var(), Var()
        with loop():
            lowest.set(length)
            before.set(fall)
            self._try(SHORTER * length)
            break_if(~finite(fall) | (fall <= before))
        self._try(STRAIGHT * lowest)
        self.falls.set(fall > 0)
        trials.set(0)
        with loop(lambda: self.falls & (trials < CONFIRMATIONS)):
            before.set(fall)
            self._try(length / SHORTER)
            self.falls.set(abs(SHORTER * fall - before) <= AGREEMENT * before)
            trials.set(trials + 1)
        with when(self.falls):
            self._try(lowest)
