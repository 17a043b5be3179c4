"""Where the rates may be infinite.

However short a step across a pole is, its error is as large, and now and then the estimate is small by chance. Across
a zero that cancels, as in x / (1 - exp(-x)), the error falls with the step. So a step in which a divisor changes its
sign is held to a tolerance that chance does not meet.
"""

from __future__ import annotations

from caspar.compiler.implicit.equations import Equations
from caspar.compiler.implicit.row import Row, Slice
from caspar.ir.program.language import Local, serial
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import BOOL, FALSE, ONE, REAL, Node, Scalar, make, node_of, select

#: The relative error of such a step; and of one that can be no shorter, as at the jump of x / |x|.
ACROSS, ACROSS_SHORTEST = 1e-11, 1e-9
#: These vanish only where their first argument does.
_VANISHING = ("neg", "abs", "square", "sqrt", "pow", "div")


def has_pole(x: Node, argument: int) -> Scalar:
    if (x.op, argument) == ("pow", 0):
        return x.args[1] < 0
    return (x.op, argument) in (("div", 1), ("reciprocal", 0), ("tan", 0))


class Poles:
    """It is true if the rates have a divisor that varies."""

    def __init__(self, row: Row) -> None:
        self._row, self._divisors = row, _divisors(row.equations)
        if self._divisors:
            self._before, self._after = (row.allocate(len(self._divisors)) for _ in range(2))

    def __bool__(self) -> bool:
        return bool(self._divisors)

    def begin(self, y: Slice, time: Node) -> None:
        self._observe(self._before, y, time)

    def are_passed(self, new: Slice, time: Node) -> Node:
        passed = Local(BOOL, False)
        self._observe(self._after, new, time)
        with serial(0, len(self._divisors)) as k:
            passed.set(passed | (self._before[k] * self._after[k] < 0))
        return passed.node()

    def accept(self) -> None:
        with serial(0, len(self._divisors)) as k:
            self._before[k] = self._after[k]

    def _observe(self, out: Slice, y: Slice, time: Node) -> None:
        for k, sign in enumerate(self._row.values([make("sign", x) for x in self._divisors], y, time)):
            out[k] = sign


def _divisors(equations: Equations) -> list[Node]:
    """Each factor counts alone, since the square of one would not change its sign."""
    order, own = walk.nodes(equations.formula), (equations.state, equations.time)
    varying = walk.dependents(order, lambda x: x.op == "read" and x.value in own)

    def factors(x: Node) -> tuple[Node, ...]:
        return x.args if x.op == "mul" else x.args[:1] if x.op in _VANISHING else ()

    found = []
    for x in order:
        for k, argument in enumerate(x.args):
            if argument in varying and argument.type >= REAL and (active := node_of(has_pole(x, k))) is not FALSE:
                parts = [part for part in walk.postorder([argument], factors) if part in varying and not factors(part)]
                found += [make("cos", argument)] if x.op == "tan" else [select(active, part, ONE) for part in parts]
    return list(dict.fromkeys(found))
