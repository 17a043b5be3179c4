"""Where a divisor of the rates passes through zero. They may then be infinite, jump, or go on smoothly.

However short a step across a pole is, its error is as large, and now and then the estimate is small by chance. Across
a zero that cancels, as in x / (1 - exp(-x)), the error falls with the step. So such a step is held to a tolerance that
chance does not meet. That also locates a jump, as of x / |x| or atan(a / x), which no mode of `switches` shows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate, pairwise

from caspar.compiler.implicit.row import Row, Slice, each
from caspar.ir.program.language import Local, serial, when
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import BOOL, FALSE, REAL, ZERO, Node, Scalar, make, node_of, select, total
from caspar.ir.stages import reads

#: The relative error of such a step; and of one that can be no shorter.
ACROSS, ACROSS_SHORTEST = 1e-11, 1e-9
#: A rate has jumped if it changes so many times more over the step than just before and after it, and than noise.
JUMP, NOISE = 100.0, 1e-14
#: These vanish only where their first argument does.
_VANISHING = ("neg", "abs", "square", "sqrt", "root", "pow", "div")


def has_pole(x: Node, argument: int) -> Scalar:
    if (x.op, argument) == ("pow", 0):
        return x.args[1] < 0
    return (x.op, argument) in (("div", 1), ("reciprocal", 0), ("tan", 0))


def factors(x: Node) -> tuple[Node, ...]:
    """The arguments at whose zeros it vanishes."""
    return x.args if x.op == "mul" else x.args[:1] if x.op in _VANISHING else ()


class Poles:
    """It is true if the rates have a divisor that varies."""

    def __init__(self, row: Row, rates: list[Node]) -> None:
        """`rates` have their modes held, so that no jump counts twice."""
        self._row, self._rates, divisors = row, rates, _divisors(row)
        self._entries = [x for divisor in divisors for x in divisor]
        self._ranges = [range(*ends) for ends in pairwise(accumulate(map(len, divisors), initial=0))]
        self._may_move = row.order > 0 and any(map(row.moves, reads(self._entries)))
        if self._entries:
            self._before, self._after = (row.allocate(len(self._entries)) for _ in range(2))
            #: The entries before the step, for the divisors that it passes; zero for the others.
            self._weights, self._passed = row.stored(len(self._entries)), Local(BOOL)

    def __bool__(self) -> bool:
        return bool(self._entries)

    def begin(self, y: Slice, time: Node) -> None:
        self._observe(self._before, y, time)

    def are_passed(self, new: Slice, time: Node) -> Node:
        self._observe(self._after, new, time)
        self._passed.set(False)
        for entries in self._ranges:
            reversed_ = total(self._before[k] * self._after[k] for k in entries) < 0
            self._passed.set(self._passed | reversed_)
            for k in entries:
                self._weights[1][k] = select(reversed_, self._before[k], 0.0)
        return self._passed.node()

    def _observe(self, out: Slice, y: Slice, time: Node) -> None:
        for k, value in enumerate(self._row.values(self._entries, y, time)):
            out[k] = value

    def accept(self) -> None:
        with serial(0, len(self._entries)) as k:
            self._before[k] = self._after[k]

    def cross(self, y: Slice, new: Slice, h: Node, time: Callable[[Node], Node]) -> Node:
        """Give the slopes in `new` the saltation of a jump, and NaN to higher derivatives. Returns whether it did."""
        row, moved = self._row, Local(BOOL, False)
        if not self._may_move:
            return moved.node()
        (source, jumps), change = row.stored(row.n + 1), row.allocate(row.of_order(1).stop)
        with when(self._passed), when(self._measure_jumps(jumps, y, new, time)):
            jumps[row.n], weights = h, map(self._weights[0].read, range(len(self._entries)))
            g = total(select(weight.eq(0), 0.0, weight * x) for weight, x in zip(weights, self._entries))
            (speed,) = row.along([g], row.equations.formula)
            # A divisor that itself leaps over zero says nothing of the time.
            delay = -make("drift", g) * select(abs(g) < 2 * abs(speed * source.read(row.n)), 1 / speed, 0.0)
            row.jets([source.read(i) * delay for i in range(row.n)], range(1, 2), change, y, time(ZERO))
            with each(row.of_order(1)) as k:
                new[k] += change[k]
                moved.set(moved | ~change[k].eq(0))
            with when(moved), each(range(row.of_order(1).stop, row.size)) as k:
                new[k] = math.nan
        return moved.node()

    def _measure_jumps(self, out: Slice, y: Slice, new: Slice, time: Callable[[Node], Node]) -> Node:
        """f⁻ - f⁺, from the step's ends and a point beyond each. Returns whether any is more than rounding."""
        row, found = self._row, Local(BOOL, False)
        point, rates = row.allocate(row.n), row.allocate(4 * row.n)
        with serial(0, 4) as k:
            with serial(0, row.n) as i:
                point[i] = y[i] + (k - 1) * (new[i] - y[i])
            for j, rate in enumerate(row.values(self._rates, point, time(k - 1.0))):
                rates[k * row.n + j] = rate
        with serial(0, row.n) as i:
            earlier, over, later = (rates[k * row.n + i] - rates[(k + 1) * row.n + i] for k in range(3))
            jumps = abs(over) > JUMP * (abs(earlier) + abs(later) + NOISE * abs(rates[i]))
            out[i] = select(jumps, over, 0.0)
            found.set(found | jumps)
        return found.node()


def _divisors(row: Row) -> list[tuple[Node, ...]]:
    """Each is a vector that is reversed as it passes through zero: one factor, or the entries of a norm."""
    order = walk.nodes(row.equations.formula)
    varying = row.varying(order)
    found: list[tuple[Node, ...]] = []
    for x in order:
        for k, argument in enumerate(x.args):
            if argument in varying and argument.type >= REAL and node_of(has_pole(x, k)) is not FALSE:
                parts = [part for part in walk.postorder([argument], factors) if part in varying and not factors(part)]
                found += [(make("cos", argument),)] if x.op == "tan" else map(_entries_of_norm, parts)
    return list(dict.fromkeys(found))


def _entries_of_norm(x: Node) -> tuple[Node, ...]:
    terms = [term for term in walk.postorder([x], lambda y: y.args if y.op == "add" else ()) if term.op != "add"]
    if all(term.op == "square" for term in terms):
        return tuple(term.args[0] for term in terms)
    return x.args if x.op == "hypot" else (x,)
