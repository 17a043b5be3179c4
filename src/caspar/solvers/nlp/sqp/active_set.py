"""The primal-dual active-set method (Hintermüller, Ito and Kunisch, 2002): guess which limits hold, solve, and correct.

From the multipliers of the sample before, or of a barrier, the first guess is mostly right.
It may cycle, so it gets only a few.
"""

from __future__ import annotations

from math import inf

from caspar.ir.program.language import Procedure, Var, break_if, clear, lanes, loop
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import BOOL, Node, finite, make, maximum, minimum, select
from caspar.solvers.nlp.sqp.subproblem import STIFFEST, Subproblem

#: It gives up after so many guesses; and at once if over FEW limits are wrong, and over this share of those before.
GUESSES, FEW, PROGRESS = 6, 8, 0.7
#: In units: how far a limit may be passed, or a multiplier have the wrong sign; and how far a held limit may give.
SLIGHT, GIVE = 1e-9, 1e-6


class ActiveSet:
    def __init__(self, qp: Subproblem) -> None:
        self.qp, self.solved, self.guesses = qp, Var(BOOL), Var()
        #: How far the best guess was off: in a limit that it passed, or in a multiplier of the wrong sign.
        self.error = Var()
        #: ±1 where the upper or the lower limit holds, ±2 where it is broken at its price, and else 0.
        self._state = Vector.new("state", qp.it.size)
        self.solve = Procedure(self._solve)

    def _solve(self) -> None:
        """The first guess is from the subproblem's step and multipliers."""
        qp, guesses, wrong, error, before = self.qp, self.guesses, Var(), Var(), Var()
        with lanes(qp.it.size) as j:
            lower, upper, step, multiplier = qp.lower[j], qp.upper[j], qp.step[j], qp.multiplier[j]
            side = select(
                step + multiplier > upper, 1.0, select((step + multiplier < lower) | lower.eq(upper), -1.0, 0.0)
            )
            broken = qp.price(j) - abs(multiplier) < maximum(step - upper, lower - step)
            self._set(j, side * select(broken, 2.0, 1.0), multiplier)
        clear(guesses, self.solved)
        self.error.set(inf)
        before.set(inf)
        with loop():
            qp.factorise()
            break_if(~qp.has_inertia)
            qp.solve()
            clear(wrong, error)
            with lanes(qp.it.size) as j:
                passed = maximum(qp.step[j] - qp.upper[j], qp.lower[j] - qp.step[j])
                pulling = select(qp.lower[j] < qp.upper[j], -self._state[j] * qp.multiplier[j], 0.0)
                error.raise_to(maximum(passed, pulling))
                wrong.add(self._correct(j))
            self.error.set(minimum(self.error, error))
            self.solved.set(wrong.eq(0))
            guesses.set(guesses + 1)
            break_if(self.solved | (guesses >= GUESSES) | (wrong > maximum(FEW, PROGRESS * before)))
            before.set(wrong)

    def _set(self, j: Node, state: Node, multiplier: Node) -> None:
        """A limit that holds is an augmented Lagrangian's term, so it gives only as far as its multiplier changes."""
        qp, holds = self.qp, abs(state).eq(1)
        self._state[j], qp.stiffness[j] = state, select(holds, STIFFEST, 0.0)
        limit = select(state > 0, qp.upper[j], qp.lower[j])
        qp.offset[j] = select(holds, multiplier - STIFFEST * limit, 0.5 * state * qp.price(j))

    def _correct(self, j: Node) -> Node:
        """Returns whether the guess was wrong."""
        qp, state, step, multiplier = self.qp, self._state[j], self.qp.step[j], self.qp.multiplier[j]
        lower, upper, side = qp.lower[j], qp.upper[j], make("sign", state)
        beyond = select(state > 0, step - upper, lower - step)
        if_free = select(step > upper + SLIGHT, 1.0, select(step < lower - SLIGHT, -1.0, 0.0))
        released = (side * multiplier < -SLIGHT) & (lower < upper)
        if_held = select(released, 0.0, select(abs(multiplier) > qp.price(j), 2 * make("sign", multiplier), state))
        new = select(state.eq(0), if_free, select(abs(state).eq(1), if_held, select(beyond < 0, side, state)))
        self._set(j, new, multiplier)
        return ~new.eq(state) | ~finite(step) | (abs(state).eq(1) & ~(abs(beyond) <= GIVE))
