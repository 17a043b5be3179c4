"""How large an integrator's error may be, in the states and in their derivatives.

Each entry may be off by rtol times its own size, plus a floor for when it is near zero. Unless the user gives that, it
is a small part of a size of the same unit: for a state, its start or its peak; for a derivative, the peak of its
*block*. A block is the states, their slopes in one direction, or all derivatives of a higher order.
"""

from __future__ import annotations

import math

import numpy as np

from caspar.compiler.implicit.rounding import Rounding
from caspar.compiler.implicit.row import Row, Slice, each
from caspar.ir.program.language import Local, serial
from caspar.ir.scalar.node import BOOL, F64, Node, Scalar, finite, maximum, minimum, select
from caspar.model.implicit import Stepping

#: The floors of a state, of a slope and of a higher derivative, as parts of rtol times that size.
FLOORS = 1e-6, 1e-3, 1.0
#: Relative to the greatest of the states and their slopes.
NOISE = 1e-13
UNDERFLOW = 1e-300
#: A step that is rejected still tells the size of a block, if its error is less than this part of it.
TELLING = 0.25


class Tolerances:
    def __init__(self, row: Row, settings: Stepping) -> None:
        self._row, self._rtol, self._given = row, settings.rtol, settings.atol is not None
        self._states = row.of_order(0)
        self._blocks = range(1 + (row.order > 0) * (row.equations.directions + row.order - 1))
        self._peaks, self._new_peaks = (row.allocate(len(self._blocks)) for _ in range(2))
        #: Each state's atol, or the size on which that rests: infinite while it is unknown. And each state's peak.
        self._scales, self._own_peaks = row.allocate(row.n), row.allocate(row.n)
        self.rounding = Rounding(row)
        #: Whether a derivative may be nothing but NOISE, as one by a time constant is in a steady state.
        self.lenient = Local(BOOL, False)
        self._greatest = Local(F64)
        for i, atol in enumerate(np.broadcast_to(settings.atol, row.n).tolist() if settings.atol else ()):
            self._scales[i] = atol

    def begin(self, y: Slice, first: Node) -> None:
        """A pass over the times. The later ones keep what `refine` has learnt."""
        with each(self._blocks) as b:
            self._peaks[b] = 0.0
        self._greatest.set(0)
        self.rounding.forget()
        with each(self._states) as i:
            self._own_peaks[i] = size = abs(y[i])
            if not self._given:
                self._scales[i] = select(first, select(size > 0, size, math.inf), self._scales[i])

    def ratio(self, orders: range, error: Slice, y: Slice, new: Slice, share: float | None = None) -> Node:
        """The greatest error in some orders, relative to what is allowed. It is NaN unless all is finite.

        An error that is not the step's own, but that of an iteration within it, may have a `share` of the tolerance.
        """
        row, worst, states_tell = self._row, Local(F64), Local(BOOL, True)

        def block(order: int, b: Scalar, start: Scalar, count: int) -> None:
            size, greatest_error, before = Local(F64), Local(F64), self._peaks[b]
            with serial(start, start + count) as k:
                size.set(maximum(size, maximum(abs(y[k]), abs(new[k]))))
                greatest_error.set(maximum(greatest_error, abs(error[k])))
            self._new_peaks[b] = peak = maximum(before, size)
            if share is None:  # what rises from zero has no size of its own, however short the step
                tells = states_tell & (greatest_error <= TELLING * peak) & finite(peak)
                self._peaks[b] = select(before.eq(0) & tells, peak, before)
                states_tell.set(states_tell if order else tells)
            worst.set(select(finite(peak), worst, math.nan))
            with serial(start, start + count) as k:
                allowed = self._rtol * maximum(abs(y[k]), abs(new[k])) + self._floor(order, k, peak)
                noise = UNDERFLOW + (0 if order else self.rounding.in_states[k])
                worst.set(maximum(worst, abs(error[k]) / ((share or 1) * allowed + noise)))

        for order in orders:
            if order == 1:
                with serial(1, 1 + row.equations.directions) as b:
                    block(order, b, b * row.n, row.n)
            else:
                entries = row.of_order(order)
                block(order, order and row.equations.directions + order - 1, entries.start, len(entries))
        return worst.node()

    def relative(self, error: Slice, new: Slice) -> Node:
        """The greatest error of a state beyond rounding, over the greatest size of that state so far."""
        worst = Local(F64)
        with each(self._states) as i:
            scale = self._scales[i] / self._rtol if self._given else minimum(self._scales[i], self._peaks[0])
            size = maximum(self._own_peaks[i], abs(new[i])) + scale + UNDERFLOW
            worst.set(maximum(worst, (abs(error[i]) - self.rounding.in_states[i]) / size))
        return worst.node()

    def _floor(self, order: int, k: Node, peak: Node) -> Node:
        part = self._rtol * FLOORS[min(order, 2)]
        if order:
            return part * peak + select(self.lenient, NOISE * self._greatest, 0.0)
        return self._scales[k] if self._given else part * minimum(self._scales[k], peak)

    def accept(self, y: Slice) -> None:
        with each(self._blocks) as b:
            self._peaks[b] = peak = self._new_peaks[b]
            self._greatest.set(maximum(self._greatest, select(b <= self._row.equations.directions, peak, 0.0)))
        with each(self._states) as i:
            self._own_peaks[i] = maximum(self._own_peaks[i], abs(y[i]))

    def refine(self) -> Node:
        """Whether some state began at zero, and stayed too small for the floor that it had. It then gets its own."""
        again = Local(BOOL, False)
        if not self._given:
            with each(self._states) as i:
                own, scale = self._own_peaks[i], self._scales[i]
                too_small = (own > 0) & (own < FLOORS[0] * minimum(scale, self._peaks[0]))
                self._scales[i] = select(too_small, own, scale)
                again.set(again | too_small)
        return again.node()
