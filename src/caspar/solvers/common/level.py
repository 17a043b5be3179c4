"""Whether a direction with no curvature is level, as a free gauge is.

A light term may be all that decides it, with a slope below the rounding of the heavier terms' gradient. Far out, the
cost itself still shows that slope. Its rounding error grows with the distance too, but not in proportion.

Where the direction bends, as a rotation does, no straight step gains enough. The slope itself must then show it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from caspar.ir.program.language import Procedure, Var, break_if, clear, loop, when
from caspar.ir.scalar.node import BOOL, Node, Scalar, finite, select, sqrt
from caspar.solvers.common.termination import EPS

#: Trials begin at NEAREST radii, and each goes FURTHER. No factor is a power of two, which would only scale rounding.
NEAREST, FURTHER, SHORTER = 1e3, 7.3, 1.7
#: A fall is real if so many shorter steps in turn each have the slope of the one before, within this share.
CONFIRMATIONS, AGREEMENT = 4, 0.01
#: They begin at this share of the way to the lowest point, where curvature is slight.
STRAIGHT = 0.013
#: In the Hessian's diagonal, this much curvature may be rounding; and so may this slope, over the root of the cost.
NO_CURVATURE, NO_SLOPE = 1e-15, 1e-14
#: An error e in the gradient tilts a gauge that bends. Its slope may then be this many times e², in those units.
TILT = 1e4
#: A slope counts if Newton's step would gain so many times the tolerance. It is measured again within so many radii.
MARGIN, NEAR = 10, 1e-3


class Flat(NamedTuple):
    """A direction v of little curvature, with the gradient g, the Hessian H and its diagonal D."""

    #: g·v, vᵀHv and vᵀDv.
    slope: Node
    curvature: Node
    squared_length: Node
    #: gᵀD⁻¹g, and the size of the cost.
    squared_gradient: Node
    scale: Node

    @property
    def radius(self) -> Node:
        """The length of a step that would change the cost by about its own size, in any other direction."""
        return sqrt(self.scale / self.squared_length)

    def promises(self, gain: Scalar) -> Node:
        """Whether the slope is more than a gauge could have, and lasts for far more than this gain."""
        sloped = abs(self.slope) * self.radius > NO_SLOPE * self.scale + TILT * self.squared_gradient
        curvature = self.curvature - NO_CURVATURE * self.squared_length
        vanished = MARGIN**3 * gain > self.scale  # as at a flat minimum of zero, whose curvature rounding hides
        return sloped & ~vanished & (self.slope**2 > 2 * MARGIN * gain * curvature)

    def keeps_slope(self, slope_at: Callable[[Node], Node]) -> Var:
        """Whether points just along it have the same slope. Rounding error would differ from one to the next."""
        same, trials, first, slope = Var(BOOL), Var(), Var(), Var()
        same.set(True)
        trials.set(0)
        with loop(lambda: same & (trials <= CONFIRMATIONS)):
            trials.set(trials + 1)
            slope.set(slope_at(NEAR * self.radius / (trials + SHORTER)))
            first.set(select(trials > 1, first, slope))
            same.set(abs(slope - first) < AGREEMENT * abs(first))
        return same


class LevelTest:
    """`fall(length)` evaluates a trial point along the direction, and gives the decrease in the cost there."""

    def __init__(self, fall: Callable[[Node], Node]) -> None:
        #: If the cost `falls`, the trial point is the lowest that was seen.
        self.falls = Var(BOOL)
        #: Whether it was level for very far. A curved gauge, such as a rotation, is not.
        self.is_straight = Var(BOOL)
        self._radius, self._least, self._length, self._fall = Var(), Var(), Var(), Var()
        self._search = Procedure(self._both_ways)
        self._evaluate = Procedure(lambda: self._fall.set(fall(self._length.node())))

    def __call__(self, radius: Scalar, least_fall: Scalar) -> Var:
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
                self.is_straight.set(abs(self._length) > NEAREST**2 * self._radius)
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
