"""The primal-dual active-set method (Hintermüller, Ito and Kunisch, 2002): guess which limits hold, solve, and correct.

From the multipliers of the sample before, the first guess is mostly right. It may cycle, so it gets only a few.
"""

from __future__ import annotations

from caspar.ir.program.language import Procedure, Var, break_if, clear, lanes, loop
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, Node, make, select
from caspar.solvers.nlp.sqp.subproblem import STIFFEST, Subproblem

GUESSES = 5
#: In units: how far a limit may be passed, or a multiplier have the wrong sign; and how far a held limit may give.
SLIGHT, GIVE = 1e-9, 1e-6


class ActiveSet:
    def __init__(self, qp: Subproblem) -> None:
        self.qp, self.solved = qp, Var(BOOL)
        #: ±1 where the upper or the lower limit holds, ±2 where it is broken at its price, and else 0.
        self._state = Vector.new("state", qp.it.size)
        self.solve = Procedure(self._solve)

    def _solve(self) -> None:
        qp, guesses, wrong = self.qp, Var(), Var()
        with lanes(qp.it.size) as j:
            lower, upper, multiplier = qp.lower[j], qp.upper[j], qp.multiplier[j]
            state = select((multiplier > upper) | lower.eq(upper), 1.0, select(multiplier < lower, -1.0, 0.0))
            self._set(j, state * select(abs(multiplier) >= (1 - GIVE) * qp.price[j], 2.0, 1.0), multiplier)
        clear(guesses, self.solved)
        with loop(lambda: ~self.solved & (guesses < GUESSES)):
            qp.factorise()
            break_if(~qp.has_inertia)
            qp.solve()
            clear(wrong)
            with lanes(qp.it.size) as j:
                wrong.add(self._correct(j))
            self.solved.set(wrong.eq(0))
            guesses.set(guesses + 1)

    def _set(self, j: Node, state: Node, multiplier: Node) -> None:
        """A limit that holds is an augmented Lagrangian's term, so it gives only as far as its multiplier changes."""
        qp, holds = self.qp, abs(state).eq(1)
        self._state[j], qp.stiffness[j] = state, select(holds, STIFFEST, 0.0)
        limit = select(state > 0, qp.upper[j], qp.lower[j])
        qp.offset[j] = select(holds, multiplier - STIFFEST * limit, 0.5 * state * qp.price[j])

    def _correct(self, j: Node) -> Node:
        """Returns whether the guess was wrong."""
        qp, state, step, multiplier = self.qp, self._state[j], self.qp.step[j], self.qp.multiplier[j]
        lower, upper, side = qp.lower[j], qp.upper[j], make("sign", state)
        beyond = select(state > 0, step - upper, lower - step)
        if_free = select(step > upper + SLIGHT, 1.0, select(step < lower - SLIGHT, -1.0, 0.0))
        released = (side * multiplier < -SLIGHT) & (lower < upper)
        if_held = select(released, 0.0, select(abs(multiplier) > qp.price[j], 2 * make("sign", multiplier), state))
        new = select(state.eq(0), if_free, select(abs(state).eq(1), if_held, select(beyond < 0, side, state)))
        self._set(j, new, multiplier)
        return ~new.eq(state) | (abs(state).eq(1) & ~(abs(beyond) <= GIVE))
