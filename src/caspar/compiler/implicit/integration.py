"""Adaptive steps from each time to the next. The derivatives take the same steps, and share in choosing them.

Step sizes come from a fixed ladder. So they stay the same while the inputs move a little, and the solver sees a smooth
function whose slopes are the ones that it is given, even at a loose tolerance.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from caspar.compiler.implicit.dormand_prince import DormandPrince
from caspar.compiler.implicit.equations import INSTANT
from caspar.compiler.implicit.poles import ACROSS, ACROSS_SHORTEST, Poles
from caspar.compiler.implicit.pulses import Pulses
from caspar.compiler.implicit.radau import Radau
from caspar.compiler.implicit.row import Row
from caspar.compiler.implicit.switches import Switches
from caspar.compiler.implicit.tolerances import Tolerances
from caspar.ir.program.language import Local, as_long_as, serial, when
from caspar.ir.scalar.node import BOOL, F64, INT, ONE, ZERO, Node, Scalar, finite, make, maximum, minimum, select, total
from caspar.ir.stages import sources, upstream
from caspar.model.implicit import Stepping

#: The logarithm of the ratio of neighbouring step sizes.
RUNG = math.log(2) / 4
#: Factors of a step: on what its error suggests, the least and the greatest, and after one that has no error to go by.
SAFETY, SHRINKING, GROWTH, FAILED = 0.92, 0.1, 6.0, 0.3
#: A time's rounding, relative to it; and the shortest step at zero.
RESOLUTION, SHORTEST = 2.0**-50, 1e-280
#: A jump cannot be located more closely than that, so such a step may have this many times the error; but no
#: more than that relative error, lest it pass through a pole.
UNRESOLVED, MOST_UNRESOLVED = 1e3, 1e-5
#: Rates that depend on the time take at least so many steps, for a pulse that the state has a part in.
FEWEST_STEPS = 16
#: The rates' rounding is measured once in so many steps.
ROUNDING_PERIOD = 16
#: Steps end at the knots of a table, so each of its entries allows so many beyond `max_steps`.
STEPS_PER_ENTRY = 4
MOST_PASSES = 6


def integrate(row: Row) -> None:
    """One pass is the rule. Another follows if a state proves far smaller than the others; or if the steps have run
    out, which noise in a derivative may be to blame for."""
    settings = Stepping(*row.equations.settings)
    integration = _Integration(row, settings)
    entries = total(table.source.size for table in row.equations.tables[1:-1])  # between the times and the scalars
    tolerances, limit = integration.tolerances, settings.max_steps + STEPS_PER_ENTRY * entries
    going, passes = Local(BOOL, True), Local(INT)
    with as_long_as(going):
        steps = integration.run(passes.eq(0), limit)
        too_small, exhausted = tolerances.refine(), steps >= limit
        passes.set(passes + 1)
        going.set(((exhausted & ~tolerances.lenient & (row.order > 0)) | too_small) & (passes < MOST_PASSES))
        tolerances.lenient.set(tolerances.lenient | exhausted)


class _Integration:
    def __init__(self, row: Row, settings: Stepping) -> None:
        assert row.equations.times
        self._row, self._times, self.tolerances = row, row.equations.times, Tolerances(row, settings)
        self._y, self._new, self._error = (row.allocate(row.size) for _ in range(3))
        self._method = (Radau if settings.stiff else DormandPrince)(
            row, self._y, self._new, self._error, self.tolerances
        )
        self._is_timed = row.equations.time in upstream(sources(row.equations.formula))
        self._switches = Switches(row, settings.rtol)
        self._poles = Poles(row, self._switches.held_rates())
        self._unresolved = min(UNRESOLVED, MOST_UNRESOLVED / settings.rtol)
        self._count = self._times.source.size
        self._first = row.input(self._times, 0)
        self._span = self._elapsed(self._count - 1)
        self._pulses = Pulses(row, self._y, self._first, self._span)
        self._now, self._size, self._steps, self._sound = Local(F64), Local(F64), Local(INT), Local(BOOL)
        self._measured_over = Local(F64, math.inf)

    def _elapsed(self, k: Node) -> Node:
        return select(k > 0, self._row.input(self._times, maximum(k, 0)), 0.0)

    def run(self, first: Node, limit: Node) -> Node:
        """One pass. Returns the number of steps, but for those that end at one of the times."""
        row, now, sound = self._row, self._now, self._sound
        row.begin(self._y, row.order)
        self.tolerances.begin(self._y, first)
        self._method.forget()
        for events in (self._switches, self._poles):
            if events:
                events.begin(self._y, self._nudged(ZERO, make("sign", self._span)))
        if self._pulses:
            self._pulses.forget()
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
        now, switches = self._now.node(), self._switches
        shortest, left = maximum(RESOLUTION * abs(now), SHORTEST), end - now
        size = maximum(self._size, shortest)
        length = minimum(size, maximum(abs(self._span) / FEWEST_STEPS, INSTANT)) if self._is_timed else size
        length = switches.limit(length, now, shortest) if switches else length
        arrives = abs(left) <= 1.05 * length
        then = select(arrives, end, now + select(abs(left) < 2 * length, left / 2, make("sign", left) * length))
        if self._pulses:
            then = self._pulses.limit(now, then)
            arrives = then.eq(end)
        h, low, high = then - now, self._nudged(minimum(begin, end), 1), self._nudged(maximum(begin, end), -1)
        low, high = select(low < high, low, -math.inf), select(low < high, high, math.inf)

        def within(part: Node) -> Node:
            return minimum(maximum(now + part * h, low), high)

        time = self._beyond_switch(h, within) if self._pulses else within
        self._allow_for_rounding(h, time)
        ratio = Local(F64, math.nan)
        with when(self._method.attempt(h, time)):
            ratio.set(self.tolerances.ratio(range(self._row.order + 1), self._error, self._y, self._new))
        stuck, across = size <= shortest, Local(F64)
        if self._poles:
            with when(finite(ratio)), when(self._poles.are_passed(self._new, time(ONE))):
                across.set(self.tolerances.relative(self._error, self._new) / select(stuck, ACROSS_SHORTEST, ACROSS))
        accurate = ((ratio <= 1) | (stuck & (ratio <= self._unresolved))) & (across <= 1)
        accepted = Local(BOOL, accurate)
        if switches:
            with when(accurate):
                accepted.set(switches.admits(self._new, time(ONE), h, then, shortest))
        with when(accepted):
            self._accept(h, time)
            self._now.set(then)
        self._sound.set(accurate | ~stuck)
        self._steps.set(self._steps + select(accepted & arrives, 0, 1))
        self._resize(abs(h), select(across > ratio, across, ratio), select(accurate, size, 0.0))
        if self._pulses:  # a step up to a switch may be too short for its error to say anything
            self._size.set(select(accurate & self._pulses.is_cut, maximum(self._size, size), self._size))

    def _beyond_switch(self, h: Node, time: Callable[[Node], Node]) -> Callable[[Node], Node]:
        """A step from a switch of the forcing takes all its rates from beyond; unless `Poles` needs to see the jump."""
        least = Local(F64, maximum((self._pulses.beyond - self._now) / h, 0.0))
        with when(least > 0):
            if self._poles:
                least.set(select(self._poles.are_passed(self._y, time(least.node())), 0.0, least))
            if self._switches:
                self._switches.leap(self._y, time(least.node()))
            self._method.restart()
        return lambda part: time(select(least > 0, maximum(part, least), part))

    def _allow_for_rounding(self, h: Node, time: Callable[[Node], Node]) -> None:
        """A steep pulse magnifies the time's rounding, which must not excuse the errors of the long steps after it."""
        rounding, response = self.tolerances.rounding, partial(self._method.response, h=h)
        is_stale = abs(h) > GROWTH * self._measured_over if self._pulses else False
        with when(((self._steps + 1) % ROUNDING_PERIOD).eq(0) | is_stale):
            rounding.measure(self._y, time(ONE / 2 if self._pulses else ZERO), response)
            self._measured_over.set(abs(h))
        rounding.spread(response)

    def _nudged(self, time: Node, way: Scalar) -> Node:
        """Times stay inside their interval, so that an input may jump at its ends."""
        return time + (RESOLUTION * (abs(self._first) + abs(time)) + SHORTEST) * way

    def _accept(self, h: Node, time: Callable[[Node], Node]) -> None:
        self._method.accept(h)
        jumped = Local(BOOL, self._switches.cross(self._new, time(ONE)) if self._switches else False)
        if self._poles:
            jumped.set(self._poles.cross(self._y, self._new, h, time) | jumped)
            self._poles.accept()
        with when(jumped):
            self._method.restart()
        with serial(0, self._row.size) as k:
            self._y[k] = self._new[k]
        self.tolerances.accept(self._y)

    def _resize(self, length: Node, ratio: Node, planned: Node) -> None:
        """A step that was cut short of the `planned` size does not hold the next one back."""
        change = select(finite(ratio), SAFETY * ratio ** (-1 / self._method.exponent), FAILED)
        wanted = minimum(length * maximum(change, SHRINKING), maximum(length * GROWTH, planned))
        self._size.set(make("exp", RUNG * make("floor", make("log", wanted) / RUNG + 1e-6)))
