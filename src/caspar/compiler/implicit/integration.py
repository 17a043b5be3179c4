"""Adaptive steps from each time to the next. The derivatives take the same steps, and share in choosing them.

Step sizes come from a fixed ladder. So they stay the same while the inputs move a little, and the solver sees a smooth
function whose slopes are the ones that it is given, even at a loose tolerance.
"""

from __future__ import annotations

import math

from caspar.compiler.implicit.dormand_prince import DormandPrince
from caspar.compiler.implicit.equations import INSTANT
from caspar.compiler.implicit.radau import Radau
from caspar.compiler.implicit.row import Row
from caspar.compiler.implicit.tolerances import FLOORS, Tolerances
from caspar.ir.program.language import Local, as_long_as, serial, when
from caspar.ir.scalar.node import BOOL, F64, INT, Node, finite, make, maximum, minimum, select
from caspar.ir.stages import sources, upstream
from caspar.model.implicit import Stepping

#: The logarithm of the ratio of neighbouring step sizes; and the limits of one change.
RUNG, SAFETY, SHRINKING, GROWTH = math.log(2) / 4, 0.92, 0.1, 6.0
#: A time's rounding, relative to it.
RESOLUTION = 2.0**-50
#: Where the rates depend on the time, there are at least so many steps, lest one leap over a pulse.
FEWEST_STEPS = 16
MOST_PASSES = 6


def integrate(row: Row) -> None:
    """One pass is the rule. More follow if a state proves far smaller than the others, which is told from rounding
    error by whether its own tolerance can be met."""
    settings = Stepping(*row.equations.settings)
    integration = _Integration(row, settings)
    tolerances, limit = integration.tolerances, Local(INT, settings.max_steps)
    going, passes = Local(BOOL, True), Local(INT)
    with as_long_as(going):
        steps = integration.run(passes.eq(0), limit.node())
        too_small, exhausted = tolerances.refine(), steps >= limit
        passes.set(passes + 1)
        going.set(~tolerances.lenient & (exhausted | (too_small & (passes < MOST_PASSES))))
        tolerances.lenient.set(exhausted)
        limit.set(settings.max_steps)


class _Integration:
    def __init__(self, row: Row, settings: Stepping) -> None:
        assert row.equations.times
        self._row, self._times, self.tolerances = row, row.equations.times, Tolerances(row, settings)
        self._y, self._new, self._error = (row.allocate(row.size) for _ in range(3))
        self._method = (Radau if settings.stiff else DormandPrince)(
            row, self._y, self._new, self._error, self.tolerances
        )
        self._is_timed = row.equations.time in upstream(sources(row.equations.formula))
        self._count = self._times.source.size
        self._first = row.input(self._times, 0)
        self._span = self._elapsed(self._count - 1)
        self._now, self._size, self._steps, self._sound = Local(F64), Local(F64), Local(INT), Local(BOOL)

    def _elapsed(self, k: Node) -> Node:
        return select(k > 0, self._row.input(self._times, maximum(k, 0)), 0.0)

    def run(self, first: Node, limit: Node) -> Node:
        """Returns the number of steps, but for those that end at one of the times."""
        row, now, sound = self._row, self._now, self._sound
        row.begin(self._y, row.order)
        self.tolerances.begin(self._y, first)
        self._method.forget()
        for variable, value in ((now, 0), (self._steps, 0), (self._size, math.inf), (sound, True)):
            variable.set(value)
        with serial(0, self._count) as k:
            begin, end = now.node(), self._elapsed(k)
            sound.set(sound & finite(end) & ~((end - begin) * make("sign", self._span) < -2 * INSTANT))
            going = Local(BOOL, sound & ~end.eq(begin))
            if self._is_timed:
                self._method.restart()
            with as_long_as(going):
                self._step(begin, end)
                sound.set(sound & (self._steps < limit))
                going.set(sound & ~end.eq(now))
            row.store(self._y, sound.node(), k, self._count)
        return self._steps.node()

    def _step(self, begin: Node, end: Node) -> None:
        now, size = self._now.node(), self._size.node()
        if self._is_timed:
            size = minimum(size, maximum(abs(self._span) / FEWEST_STEPS, INSTANT))
        shortest, left = maximum(RESOLUTION * abs(now), 1e-280), end - now
        size = maximum(size, shortest)
        arrives = abs(left) <= 1.05 * size
        then = select(arrives, end, now + select(abs(left) < 2 * size, left / 2, make("sign", left) * size))
        h = then - now
        # Times stay inside the interval, so that an input may jump at its ends.
        low, high = minimum(begin, end), maximum(begin, end)
        low, high = (x + way * (RESOLUTION * (abs(self._first) + abs(x)) + 1e-300) for x, way in ((low, 1), (high, -1)))
        solved = self._method.attempt(h, lambda part: minimum(maximum(now + part * h, low), high))
        ratio = Local(F64, math.nan)
        with when(solved):
            ratio.set(self.tolerances.ratio(range(self._row.order + 1), self._error, self._y, self._new))
        # A jump cannot be located more closely than time is resolved.
        stuck = size <= shortest
        accepted = (ratio <= 1) | (stuck & (FLOORS[0] * ratio <= 1e-3))
        with when(accepted):
            self._method.accept(h)
            with serial(0, self._row.size) as k:
                self._y[k] = self._new[k]
            self.tolerances.accept(self._y)
            self._now.set(then)
        self._sound.set(accepted | ~stuck)
        self._steps.set(self._steps + select(accepted & arrives, 0, 1))
        change = select(
            finite(ratio), make("log", ratio) * (-1 / self._method.exponent) + math.log(SAFETY), math.log(0.3)
        )
        most = maximum(make("log", abs(h) * GROWTH), select(accepted, make("log", size), -math.inf))
        wanted = minimum(make("log", abs(h)) + maximum(change, math.log(SHRINKING)), most)
        self._size.set(make("exp", RUNG * make("floor", wanted / RUNG + 1e-6)))
