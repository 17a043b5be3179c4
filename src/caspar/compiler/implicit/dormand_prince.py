"""The explicit pair of orders 5 and 4 of Dormand and Prince, "A family of embedded Runge-Kutta formulae" (1980)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from caspar.compiler.implicit.row import Row, Slice
from caspar.compiler.implicit.tolerances import Tolerances
from caspar.ir.program.language import Local, serial, when
from caspar.ir.scalar.node import F64, INT, TRUE, Node, total

#: The last row gives the solution, so the last stage is the next step's first.
TABLEAU = (
    (),
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
NODES = 0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1
ERROR = 71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40


class DormandPrince:
    #: The error's estimate is this power of the step.
    exponent = 5

    def __init__(self, row: Row, y: Slice, new: Slice, error: Slice, tolerances: Tolerances) -> None:
        self._row, self._y, self._new, self._error = row, y, new, error
        self._rates, self._known = row.allocate(len(NODES) * row.size), Local(INT)

    def restart(self) -> None:
        """The rate may have jumped."""
        self._known.set(0)

    forget = restart

    def response(self, i: Node, h: Node) -> Node:
        """How far a step moves a state, for each unit of error in its rate."""
        return abs(h)

    def attempt(self, h: Node, time: Callable[[Node], Node]) -> Node:
        """The new state and its error. `time` is that at a part of the step. Returns whether they could be found."""
        row = self._row
        with serial(self._known, len(NODES)) as stage:
            part = Local(F64)
            for number, weights in enumerate(TABLEAU):
                with when(stage.eq(number)):
                    part.set(NODES[number])
                    with serial(0, row.size) as k:
                        self._new[k] = self._y[k] + h * self._mean(weights, k)
            row.evaluate(range(row.order + 1), self._rates.after(stage * row.size), self._new, time(part.node()))
        with serial(0, row.size) as k:
            self._error[k] = h * self._mean(ERROR, k)
        self._known.set(1)
        return TRUE

    def _mean(self, weights: Sequence[float], k: Node) -> Node:
        return total(w * self._rates[stage * self._row.size + k] for stage, w in enumerate(weights) if w)

    def accept(self, h: Node) -> None:
        with serial(0, self._row.size) as k:
            self._rates[k] = self._rates[(len(NODES) - 1) * self._row.size + k]
