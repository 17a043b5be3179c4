"""Whether a derivative exists at a kink that slacks stand for.

Where it does, it is the limit as Σ goes to zero or infinity for each slack, however that is approached. It depends on
the way there if a kink is on the verge of holding, if kinks that hold together come apart, or if the cost is flat
between two of them. So the answer is found again with other Σ, each further from its limit.

An answer of zero also changes, as it is all error. But that error is in proportion to the distance from the limit.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from caspar.ir.program.language import Buffer, Var, clear, loop, parallel, when
from caspar.ir.scalar.node import BOOL, F64, INT, Node, finite, select
from caspar.model.kinks import agree, scattered
from caspar.solvers.sensitivity.conditions import Conditions

#: The second Σ is so much further from its limit than the first, and the third than the second. That lifts them clear
#: of what the factorisation takes for zero. An error must grow at least GROWTH times from the second to the third.
FURTHER, GROWTH = 500.0, 4.0


class TieTest:
    def __init__(self, kkt: Conditions, of_slack: Callable[[Node], Node]) -> None:
        """`of_slack` tells the columns and rows of K that the slacks have added."""
        self._kkt, self._of_slack = kkt, of_slack
        #: Positive if there is no derivative.
        self.tied = Buffer("tied", F64, 1)

    def run(self, solve: Callable[[], None], answer: Buffer, solved: Var) -> None:
        """`solve` fills the answer from the factors, and sets `solved`."""
        first, second = (Buffer(name, F64, answer.size) for name in ("settled_answer", "loosened_answer"))
        trial, differs, greatest, exists = Var(INT), Var(), Var(), Var(BOOL)
        change, later_change = Var(), Var()
        clear(trial, differs, greatest, exists)
        with loop(lambda: trial.eq(0) | (trial.eq(1) & exists) | (trial.eq(2) & (differs > 0))):
            with when(trial > 0):
                further = select(trial > 1, FURTHER**2, FURTHER)
                self._kkt.loosen(lambda j: select(self._of_slack(j), further * 2 * scattered(j), 1.0))
            solve()
            clear(change, later_change)
            with parallel(answer.size) as i:
                a, b = select(trial < 1, answer[i], first[i]), select(trial < 2, answer[i], second[i])
                changed = (trial > 0) & ~agree(a, b, greatest)
                change.raise_to(select(changed, select(finite(b), abs(b - a), math.inf), 0.0))
                later_change.raise_to(select(changed & finite(answer[i]), abs(answer[i] - a), 0.0))
                first[i], second[i], answer[i] = a, b, a
            differs.set((change > 0) & (GROWTH * change >= later_change))
            with when(trial.eq(0)):
                exists.set(solved)
                with parallel(answer.size) as i:
                    greatest.raise_to(abs(first[i]))
            trial.set(trial + 1)
        solved.set(exists)
        self.tied[0] = differs
