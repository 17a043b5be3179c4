"""The tests of `model.kinks`, in a program."""

from __future__ import annotations

import math
from collections.abc import Callable

from caspar.ir.program.language import Buffer, Procedure, Var, loop, parallel, when
from caspar.ir.scalar.node import BOOL, F64, FALSE, INT, Node, const, finite, node_of, select
from caspar.model.axis import Axis
from caspar.model.expr import Array
from caspar.model.kinks import SHARES, SIDES, Kinks, agree, beside, holds
from caspar.model.steps import moved_by
from caspar.solvers.sensitivity.conditions import Conditions
from caspar.solvers.sensitivity.moved import columns_in


class KinkTests:
    def __init__(self, kinks: Kinks, kkt: Conditions) -> None:
        self._kinks, self._kkt, self._model = kinks, kkt, kkt.model
        steps, groups = self._model.steps, len(kinks.groups)
        self._newton, self._start, self._end = (Buffer(name, F64, steps) for name in ("newton", "start", "end"))
        #: The step from the solution to each side, and the one that has been taken.
        self._sides, self._taken = Buffer("sides", F64, SIDES * steps), Buffer("taken", F64, steps)
        self._crossed, self._tied = Buffer("crossed", F64, groups), Buffer("tied", F64, groups)
        #: For each group, whether it is to blame for there being no answer.
        self.blamed = Buffer("kinks", F64, groups)
        self._crosses, self._held, self._is_tied = Var(BOOL), Var(BOOL), Var(BOOL)
        self._cross, self._find_tie = Procedure(self._count_crossings), Procedure(self._compare_sides)

    def run(self, differentiate: Callable[[], None], answer: Buffer) -> None:
        """Have `differentiate` fill the answer at the solution; and if that is on a kink, on each side instead."""
        side, first = Var(INT), Buffer("first_answer", F64, answer.size)
        with parallel(len(self._kinks.groups)) as k:
            self.blamed[k], self._tied[k] = 0.0, 0.0
        self._held.set(False)
        side.set(-1)
        with loop(lambda: (side < 0) | (self._is_tied & ~self._held & (side < SIDES))):
            differentiate()
            with when(side < 0):
                self._place_sides(after_step=False)
            with when((side >= 0) | ~self._is_tied):
                self._test_holding()
            with when((side < 0) & ~self._is_tied & ~self._held):
                self._place_sides(after_step=True)
            with when(side.eq(0)), parallel(answer.size) as i:
                first[i] = answer[i]
            with when((side > 0) & ~self._held):
                self._compare(first, answer)
            side.set(side + 1)
            with when(self._is_tied & (side < SIDES)):
                self._move_to(side.node())

    def _count_crossings(self) -> None:
        """Between the steps `_start` and `_end`."""
        point = self._model.point
        ends = [Array(name, (Axis(point.columns),)) for name in ("start", "end")]
        loaders = {point.model.step(e): own.__getitem__ for e, own in zip(ends, (self._start, self._end))}
        (counts,) = point.evaluate(
            [point.model.stage(self._kinks.crossings(*(moved_by(e, columns_in(point)) for e in ends)))], loaders
        )
        most = Var()
        most.set(0)
        with parallel(len(self._kinks.groups)) as k:
            self._crossed[k] = counts[k]
            most.raise_to(counts[k])
        self._crosses.set(most > 0)

    def _place_sides(self, after_step: bool) -> None:
        """Around the solution, or the end of Newton's step; and see whether a kink lies among them."""
        for segment in self._model.point.segments:
            limits = segment.limits
            with parallel(segment.family.count * segment.family.dof) as k:
                j, x = segment.start + k, const(1.0) if segment.family.manifold else segment.x[k]
                bounds = (limits.lower[k], limits.upper[k]) if limits.lower and limits.upper else (-math.inf, math.inf)
                fixed = (limits.fixed[k] > 0 if limits.fixed else FALSE) | (node_of(bounds[0]) >= bounds[1])
                self._taken[j] = 0.0
                for side in range(SIDES):
                    step = beside(x, self._newton[j] if after_step else 0.0, bounds, j, const(side), select)
                    self._sides[SIDES * j + side] = select(fixed, 0.0, step)
                self._start[j] = self._sides[SIDES * j] if after_step else 0.0
        self._find_tie()

    def _compare_sides(self) -> None:
        side = Var(INT)
        side.set(0)
        self._is_tied.set(False)
        with loop(lambda: side < 2):
            with parallel(self._model.steps) as j:
                self._end[j] = self._sides[SIDES * j + side]
            self._cross()
            with parallel(len(self._kinks.groups)) as k:
                self._tied[k] += self._crossed[k]
            self._is_tied.set(self._is_tied | self._crosses)
            side.set(side + 1)

    def _move_to(self, side: Node) -> None:
        with parallel(self._model.steps) as j:
            self._end[j] = self._sides[SIDES * j + side] - self._taken[j]
            self._taken[j] = self._sides[SIDES * j + side]
        self._kkt.evaluate(self._end.__getitem__)
        self._model.accept()

    def _test_holding(self) -> None:
        kkt, model = self._kkt, self._model
        decrement, slope, before, share, size = (Var() for _ in range(5))
        kkt.drop_inactive_rows()
        kkt.solve(lambda j: -kkt.gradient[j], lambda i: const(0.0))
        decrement.set(0)
        with parallel(model.steps) as j:
            self._newton[j] = select(finite(kkt.step(j)), kkt.step(j), 0.0)
            decrement.add(select(self._newton[j].eq(0), 0.0, -kkt.gradient[j] * self._newton[j]))
        before.set(kkt.lagrangian())
        size.set(abs(model.cost) + abs(before))
        share.set(SHARES[0])
        with loop(lambda: ~self._held & (share <= SHARES[1])):
            with parallel(model.steps) as j:
                self._start[j], self._end[j] = 0.0, share * self._newton[j]
            self._cross()
            with when(self._crosses):
                kkt.evaluate(self._end.__getitem__)
                kkt.find_gradient()
                slope.set(0)
                with parallel(model.steps) as j:
                    slope.add(select(self._newton[j].eq(0), 0.0, kkt.gradient[j] * self._newton[j]))
                self._held.set(holds(share, decrement, slope + decrement, kkt.lagrangian() - before, size))
                self._blame(self._crossed)
            share.set(share * (SHARES[1] / SHARES[0]))

    def _compare(self, first: Buffer, answer: Buffer) -> None:
        greatest, differs = Var(), Var()
        greatest.set(0)
        differs.set(0)
        with parallel(answer.size) as i:
            greatest.raise_to(select(finite(first[i]), abs(first[i]), 0.0))
        with parallel(answer.size) as i:
            differs.raise_to((finite(first[i]) | finite(answer[i])) & ~agree(first[i], answer[i], greatest))
        self._held.set(differs > 0)
        self._blame(self._tied)

    def _blame(self, counts: Buffer) -> None:
        with when(self._held), parallel(len(self._kinks.groups)) as k:
            self.blamed[k] = counts[k]
