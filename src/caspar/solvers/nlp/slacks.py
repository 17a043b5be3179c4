"""The unknowns that stand for kinks: their start, and the way back to the problem as it was written."""

from __future__ import annotations

import numpy as np

from caspar.execution.steps import Put
from caspar.ir.program.language import (
    Buffer,
    Local,
    Procedure,
    Var,
    break_if,
    clear,
    lanes,
    loop,
    parallel,
    serial,
    when,
)
from caspar.ir.scalar.node import F64, INT, Node, maximum, minimum, select, sqrt
from caspar.ir.stages import runtime_size
from caspar.model.epigraph import Epigraph
from caspar.solvers.nlp.residuals import Residuals

#: A slack counts as zero below a share of its multiplier, both scaled. If that does harm, the next share is tried.
FIRST_SHARE, NEXT_SHARE, LAST_SHARE = 1.0, 1e-3, 1e-7
#: In units, a norm this large is off its apex.
OFF_APEX = 1e-3


class Slacks:
    def __init__(self, epigraph: Epigraph, residuals: Residuals) -> None:
        self.epigraph, self.residuals, self.it, self.model = epigraph, residuals, residuals.it, residuals.model
        self._size = runtime_size(0 if epigraph.unknowns is None else epigraph.unknowns.size)
        self.memory = Buffer("slacks", F64, self._size)
        #: Set by `measure`: the cost and the largest violation as written.
        self.cost, self.violation = Var(), Var()
        self._rows = None if epigraph.unknowns is None else self.model.point.model.stage(epigraph.original.rows)
        #: After a success, `polish` takes out what the barrier has left.
        self.measure, self.polish = Procedure(self._measure), Procedure(self._polish)

    def load(self, warm: Var) -> None:
        """Cold, each has the value of its kink, and a cone's is just off the apex. Warm, they are where they were."""
        if self.epigraph.values is None:
            return
        point, column = self.model.point, self.it.cones.column
        (values,), x = point.evaluate([point.model.stage([self.epigraph.values])]), point.segments[0].x
        with parallel(self._size) as i:
            x[column + i] = select(warm, self.memory[i], values[i] + select(i < self.it.cones.heights, 1e-100, 0.0))

    def remember(self) -> None:
        with parallel(self._size) as i:
            self.memory[i] = self.it.w[self.it.cones.column + i]

    def _measure(self) -> None:
        if self._rows is None:
            self.cost.set(self.it.current.cost)
            self.violation.set(self.it.current.violation)
            return
        (values,) = self.model.point.evaluate([self._rows])
        self.cost.set(values[0])
        clear(self.violation)
        with parallel(self._rows.size - 1) as i:
            self.violation.raise_to(self._violation(i, values))

    def _violation(self, i: Node, values: Buffer) -> Node:
        return select(self.model.inequality[i] > 0, values[1 + i], abs(values[1 + i]))

    def _polish(self) -> None:
        """A weight below the tolerance leaves t far above ‖v‖, and the slope by that weight is taken along v/t."""
        it, cones = self.it, self.it.cones
        if len(self.epigraph.widths):
            with parallel(cones.count, cones.size) as i:
                t, square, scaled = cones.column + i, Local(F64), Local(F64)
                with serial(cones.first[i], cones.first[i + 1]) as j:
                    square.set(square + it.w[j] ** 2)
                    scaled.set(maximum(scaled, abs(it.w[j]) / it.unit[j]))
                with when((self.residuals.gradient[t] > 0) & (scaled > OFF_APEX)):
                    self.model.point.segments[0].x[t] = sqrt(square)
        self._set_exact_zeros()

    def _set_exact_zeros(self) -> None:
        """What a norm holds at zero becomes exactly zero, if the answer stays within its tolerance."""
        it, point, termination = self.it, self.model.point, self.residuals.termination
        plain = point.segments[0]
        known = [zeros for zeros in self.epigraph.zeros if zeros.symbol in plain.offsets]
        if not known or self._rows is None:
            return
        own, first, second = tables = [Buffer(name, INT, given=True) for name in ("zero", "slack", "slack")]
        columns = [[plain.offsets[zeros.symbol] + zeros.entries, *zeros.slacks] for zeros in known]
        for table, parts in zip(tables, zip(*columns)):
            self.model.setup.step(Put(table, np.concatenate(parts)))
        share, harm, count = Var(), Var(), runtime_size(sum(zeros.entries.size for zeros in known))
        (before,) = point.evaluate([self._rows])
        share.set(FIRST_SHARE)
        with loop(lambda: share >= LAST_SHARE):
            with lanes(plain.count) as j:
                plain.trial[j] = plain.x[j]
            with parallel(count) as k:
                j = own[k]
                active = self._is_active(first[k], share) & self._is_active(second[k], share)
                near = abs(it.w[j]) <= 1e-3 * it.unit[j]
                with when(active & near & it.free(j) & (it.lower[j] <= 0) & (it.upper[j] >= 0)):
                    plain.trial[j] = 0.0
            (after,) = point.evaluate([self._rows], trial=True)
            harm.set(~(after[0] - before[0] <= termination.allowance()))
            with parallel(self._rows.size - 1) as i:
                allowed = maximum(self._violation(i, before), termination.tol * minimum(it.unit[self.model.n + i], 1))
                harm.raise_to(~(self._violation(i, after) <= allowed))
            with when(harm.eq(0)), lanes(plain.count) as j:
                plain.x[j] = plain.trial[j]
            break_if(harm.eq(0))
            share.set(NEXT_SHARE * share)
        self.measure()
        progress = termination.progress
        progress.cost.set(progress.sign * self.cost)
        progress.violation.set(self.violation)

    def _is_active(self, slack: Node, share: Var) -> Node:
        it, j = self.it, self.it.cones.column + slack
        return it.w[j] * it.cost_unit <= share * it.z_lower[j] * it.unit[j] ** 2
