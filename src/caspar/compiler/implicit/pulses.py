"""Steps that leap over no pulse of the forcing. The error's estimate sees only what the stages sample.

A step is halved until `forcing` finds nothing rough in it. Where the forcing switches, bisection finds the time to
rounding, and a step ends just before it. So each piece of the forcing has steps of its own.
"""

from __future__ import annotations

import math
from functools import reduce

from caspar.compiler.implicit.forcing import Forcing, Shape, Watch
from caspar.compiler.implicit.row import Row, Slice
from caspar.ir.program.language import Local, as_long_as, otherwise, serial, when
from caspar.ir.scalar.node import BOOL, F64, FALSE, Arithmetic, Node, cast, make, maximum, minimum, select
from caspar.ir.stages import reads

SAMPLES = 4
#: Times are told apart to this part of themselves; and near zero, to that part of the span.
BLUR, LEAST_BLUR = 2.0**-48, 2.0**-80
#: A zero that is about so many blurs from a step's end is at it.
AT_AN_END = 16
#: A switch that moves lies between two points of a grid with at least so many to a step.
GRID = 16


class Pulses:
    """It is true if the rates have a forcing that could hide one."""

    def __init__(self, row: Row, y: Slice, first: Node, span: Node) -> None:
        self._row, self._y, self._first, self._span = row, y, first, span
        self._forcing = forcing = Forcing(row.equations)
        self._modes, self._watches = forcing.modes, [watch for watch in forcing.watches if watch.live is not FALSE]
        watched = [x for watch in self._watches for x in (watch.argument, watch.live, *watch.others)]
        self._places = {x: k for k, x in enumerate(dict.fromkeys([*self._modes, *watched]))}
        if self:
            self._samples, self._way = row.allocate(SAMPLES * len(self._places)), make("sign", span)
            moves = row.order and any(map(row.moves, reads(self._modes)))
            #: Where steps are to end: before the next switch, and around it if it moves. Times here always rise.
            self._stops = [Local(F64) for _ in range(3 if moves else 1)]
            #: The last switch that was found, and when the next comes if they are evenly spaced, as knots often are.
            self._last, self._expected, self._reached = Local(F64), Local(F64), Local(F64)
            #: Whether the step ends at a stop.
            self.is_cut = Local(BOOL)

    def __bool__(self) -> bool:
        return bool(self._places)

    def forget(self) -> None:
        for time in (*self._stops, self._last, self._expected):
            time.set(math.inf)
        self._reached.set(0)

    @property
    def beyond(self) -> Node:
        """A time just beyond the last switch that the steps have reached."""
        return self._way * self._reached

    def limit(self, now: Node, then: Node) -> Node:
        """The end of a step that was to reach `then`."""
        start, end, going = self._way * now, Local(F64, self._way * then), Local(BOOL, True)
        self.is_cut.set(False)
        with as_long_as(going):
            for stop in self._stops:
                sooner = (stop > start) & (stop < end)
                self.is_cut.set(self.is_cut | sooner)
                end.set(select(sooner, stop, end))
            self._reached.set(select(start >= self._stops[0], self._last + self._blur(self._last), self._reached))
            low, high = maximum(start + self._blur(start) / 2, self._reached), end - self._blur(end) / 2
            going.set(high - low > 2 * self._blur(start))
            with when(going):
                self._sample(low, high)
                switched = self._first_switched(low, high)
                with when(switched < math.inf):
                    if self._modes:
                        self._locate(low, switched, abs(then - now))
                with otherwise():
                    blur = self._blur(end) / (high - low)
                    going.set(reduce(Node.__or__, (self._is_rough(watch, blur) for watch in self._watches), FALSE))
                    end.set(select(going, (start + end) / 2, end))
                    self.is_cut.set(self.is_cut & ~going)
        return self._way * end

    def _blur(self, time: Arithmetic) -> Node:
        return BLUR * (abs(self._first) + abs(time)) + LEAST_BLUR * abs(self._span)

    def _sample(self, low: Node, high: Node) -> None:
        formulas = [cast(x, F64) for x in self._places]
        with serial(0, SAMPLES) as j:
            time = self._way * (low + (high - low) * j / (SAMPLES - 1))
            for k, value in enumerate(self._row.values(formulas, self._y, time)):
                self._samples[k * SAMPLES + j] = value

    def _sampled(self, x: Node) -> list[Node]:
        return [x if x.op == "const" else self._samples[self._places[x] * SAMPLES + j] for j in range(SAMPLES)]

    def _differ(self, modes: list[Node]) -> Node:
        """From those at the step's start."""
        return reduce(Node.__or__, (abs(a - self._sampled(x)[0]) > 0 for a, x in zip(modes, self._modes)), FALSE)

    def _first_switched(self, low: Node, high: Node) -> Node:
        """The time of that sample, or infinity."""
        time = Local(F64, math.inf)
        for j in range(SAMPLES - 1, 0, -1):
            differs = self._differ([self._sampled(x)[j] for x in self._modes])
            time.set(select(differs, low + (high - low) * j / (SAMPLES - 1), time))
        return time.node()

    def _locate(self, low: Node, high: Node, length: Node) -> None:
        before, after, going = Local(F64, low), Local(F64, high), Local(BOOL, True)
        with as_long_as(going):
            middle = (before + after) / 2
            for side in (1, -1):
                guess = self._expected + side * self._blur(self._expected)
                middle = select((before < guess) & (guess < after), guess, middle)
            differs = self._differ(self._row.values(self._modes, self._y, self._way * middle))
            before.set(select(differs, before, middle))
            after.set(select(differs, middle, after))
            going.set(after - before > self._blur(before) / 2)
        self._expected.set(2 * after - self._last)
        self._last.set(after)
        # Only the steps within the grid's cell then move with the switch, and they are too short to have an error.
        cell = make("pow", 2.0, make("floor", make("log", length / GRID) / math.log(2) + 1e-6))
        near = before - self._blur(before)
        around = cell * make("floor", near / cell), cell * make("ceil", (after + self._blur(after)) / cell)
        for stop, time in zip(self._stops, (near, *around)):
            stop.set(time)

    def _is_rough(self, watch: Watch, blur: Node) -> Node:
        """`blur` is a part of the step."""
        a, b, c, d = values = self._sampled(watch.argument)
        low, high = reduce(minimum, values), reduce(maximum, values)
        counts = reduce(Node.__or__, (cast(x, BOOL) for x in self._sampled(watch.live)))
        if watch.may_vanish:
            at_an_end = (abs(a) <= AT_AN_END * blur * abs(b)) | (abs(d) <= AT_AN_END * blur * abs(c))
            counts &= ((low > 0) | (high < 0)) & ~at_an_end
        if self._forcing.shape(watch.argument) == Shape.CURVED:
            low, high = _enclosure(a, b, c, d)
        return counts & watch.is_rough(low, high, *(self._sampled(x)[0] for x in watch.others))


def _enclosure(a: Node, b: Node, c: Node, d: Node) -> tuple[Node, Node]:
    """A cubic lies among its Bézier points. The inner two get a margin, as the formula is only close to a cubic."""
    left, right = (a - b) + (c - b), (b - c) + (d - c)
    inner = b - (5 * left - 2 * right) / 6, c - (5 * right - 2 * left) / 6
    margin = maximum(abs(left), abs(right)) / 4
    return minimum(minimum(a, d), minimum(*inner) - margin), maximum(maximum(a, d), maximum(*inner) + margin)
