"""Where the rates jump, at a time that depends on the state or on unknowns.

To move that time by δ changes the state by (f⁻ - f⁺)·δ, which no tangent of f shows. So such a step is made short by
bisection, and the derivatives then take that *saltation*. A kink of f needs it from the second derivatives on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from caspar.compiler.implicit.row import Row, Slice, each
from caspar.ir.program.language import Local, as_long_as, serial, when
from caspar.ir.scalar import derive, walk
from caspar.ir.scalar.node import (
    BOOL,
    F64,
    ONE,
    REAL,
    Node,
    cast,
    finite,
    is_number,
    leaf,
    make,
    maximum,
    minimum,
    select,
    total,
)
from caspar.ir.stages import Source, reads

#: Operations that are constant between their switches. Their values are the *modes*.
STEPS = ("lt", "le", "sign", "floor", "ceil", "round")


class Switches:
    """It is true if any switch can move."""

    def __init__(self, row: Row, rtol: float) -> None:
        self._row, self._rtol = row, rtol
        self._rates = walk.transform(row.equations.formula, with_kinks if row.order > 1 else _with_jumps)
        order = walk.nodes(self._rates)
        varying = row.varying(order)
        self._modes = [x for x in order if x.op in STEPS and x in varying and x.args[0].type >= REAL and row.order]
        #: Each mode switches where its function passes some number.
        self._functions = [x.args[0] - x.args[1] if x.args[1:] else x.args[0] for x in self._modes]
        seeds = {x: leaf() for x in reads(self._functions) if row.moves(x)}
        self._moving = [k for k, x in enumerate(derive.forward(self._functions, seeds)) if not is_number(x, 0)]
        if self._moving:
            self._before, self._after, self._cause = (row.stored(n) for n in (len(self._modes), len(self._modes), 1))
            self._found, self._change = row.allocate(len(self._modes)), row.allocate(row.size)
            #: A time by which a switch is known to have come, and the longest step so far.
            self._ahead, self._longest = Local(F64), Local(F64)

    def __bool__(self) -> bool:
        return bool(self._moving)

    def held_rates(self) -> list[Node]:
        """As they would be if no mode switched."""
        return self._forced(self._rates, self._before[0]) if self else self._row.equations.formula

    def begin(self, y: Slice, time: Node) -> None:
        self._ahead.set(math.inf)
        self._longest.set(0)
        self._observe(self._before[1], y, time)

    def limit(self, size: Node, now: Node, shortest: Node) -> Node:
        gap = abs(self._ahead - now)
        return minimum(size, select(gap > self._short(shortest), gap / 2, maximum(gap, shortest)))

    def _short(self, shortest: Node) -> Node:
        return maximum(self._rtol * self._longest, 4 * shortest)

    def admits(self, new: Slice, time: Node, h: Node, then: Node, shortest: Node) -> Node:
        """Whether a step is short enough for the switches that it passes."""
        self._longest.set(maximum(self._longest, abs(h)))
        self._observe(self._found, new, time)
        passes = total(select(self._differs(k), 1, 0) for k in self._moving) > 0
        admitted = ~passes | (abs(h) <= 1.1 * self._short(shortest))
        behind = passes | ((then - self._ahead) * make("sign", h) >= 0)
        self._ahead.set(select(admitted, select(behind, math.inf, self._ahead), then))
        return admitted

    def leap(self, y: Slice, time: Node) -> None:
        """Cross the switches that lie within rounding of y's time."""
        self._observe(self._found, y, time)
        self.cross(y, time)

    def _observe(self, out: Slice, y: Slice, time: Node) -> None:
        for k, mode in enumerate(self._row.values([cast(x, F64) for x in self._modes], y, time)):
            out[k] = mode

    def _differs(self, k: Node | int) -> Node:
        return abs(self._found[k] - self._before[1][k]) > 0

    def cross(self, y: Slice, time: Node) -> Node:
        """Take the step's switches one by one, each with those that it causes. Returns whether there were any."""
        row, before, after, count = self._row, self._before[1], self._after[1], len(self._modes)
        going, crossed = Local(BOOL, True), Local(BOOL, False)
        with as_long_as(going):
            first = Local(F64, count)
            with serial(0, count) as k:
                first.set(select(self._differs(k), minimum(first, k), first))
            going.set(first < count)
            with when(going):
                self._cause[1][0] = cause = first.node()
                for j, mode in enumerate(self._modes):
                    below = set(walk.nodes([mode]))
                    caused = total(select(cause.eq(i), 1, 0) for i, x in enumerate(self._modes) if x in below) > 0
                    after[j] = select(caused, self._found[j], before[j])
                row.jets(self._saltation(), range(1, min(row.order, 2) + 1), self._change, y, time)
                with each(range(row.n, row.of_order(min(row.order, 2)).stop)) as k:
                    change = self._change[k]  # a branch may be NaN just beyond its end, as a root is
                    y[k] += select(finite(change), change, 0.0)
                moved = total(select(cause.eq(i), 1, 0) for i in self._moving) > 0
                with each(range(row.of_order(2).stop, max(row.size, row.of_order(2).stop))) as k:
                    y[k] = select(moved, math.nan, y[k])
                with serial(0, count) as k:
                    before[k] = after[k]
                crossed.set(True)
        return crossed.node()

    def _saltation(self) -> list[Node]:
        """To second order in δ: on by δ with the old rates, and back with the new ones."""
        old, new = (self._forced(self._rates, source) for source, _ in (self._before, self._after))
        functions, cause = self._forced(self._functions, self._before[0]), self._cause[0].read(0)
        g = total(select(cause.eq(k), functions[k], 0.0) for k in self._moving) * ONE
        along = self._row.along
        (speed,) = along([g], old)
        inverse = select(speed.eq(0), 0.0, 1 / speed)
        delay = -make("drift", g) * inverse
        if self._row.order < 2:
            return [(a - b) * delay for a, b in zip(old, new)]
        delay -= along([speed], old)[0] * inverse * delay**2 / 2
        bends = zip(along(old, old), along(new, new), along(new, old))
        return [(a - b) * delay + (p + q - 2 * r) * delay**2 / 2 for a, b, (p, q, r) in zip(old, new, bends)]

    def _forced(self, roots: Sequence[Node], modes: Source) -> list[Node]:
        return walk.substitute(roots, {x: cast(modes.read(k), x.type) for k, x in enumerate(self._modes)})


def _with_jumps(x: Node) -> Node:
    """With a jump as a mode, between branches that go on smoothly beyond it."""
    if x.op == "atan2":
        v, u = x.args
        return select(maximum(u, v) < 0, make("atan2", -v, -u) - math.pi, make("atan2", v - u, u + v) + math.pi / 4)
    if x.op not in ("mod", "floordiv") or x.type < REAL:
        return x
    whole = make("floor", x.args[0] / x.args[1])
    return whole if x.op == "floordiv" else x.args[0] - whole * x.args[1]


def with_kinks(x: Node) -> Node:
    if x.op not in ("abs", "maximum", "minimum") or x.type < REAL:
        return _with_jumps(x)
    a, b = (x.args[0], -x.args[0]) if x.op == "abs" else x.args
    return select(a <= b if x.op == "minimum" else a >= b, a, b)
