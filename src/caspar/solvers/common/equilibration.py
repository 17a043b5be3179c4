"""Scales for a cost and some rows that follow any change of units, in the cost, in a row or in an unknown.

Each unknown has a length: its size, or if that is less, how far it must move to change the cost or a row by the size of
its terms. The scales are how much the cost and the rows change as the unknowns move by those lengths.
"""

from __future__ import annotations

from caspar.compiler.autodiff.scales import variance
from caspar.compiler.codegen.point import Point
from caspar.ir.program.language import Buffer, Procedure, Var, clear, lanes, loop, when
from caspar.ir.program.vectors import irregular
from caspar.ir.scalar.node import F64, Node, finite, maximum, minimum, select, sqrt
from caspar.ir.stages import Source, Stage
from caspar.solvers.common.objective import Objective
from caspar.solvers.common.termination import ROUNDING

#: Lengths pass from the unknowns that have one to their neighbours so many times at the start, and once later.
PASSES = 3
#: As unknowns close in on zero, their lengths stay above this share of the first.
LEAST_SHARE = 1e-3
#: A sweep may overestimate a row's variance, so it is held to this many times that of so many exact products.
SLACK, SAMPLES = 100.0, 3
#: With no curvature, g²/D grows with an unknown's distance from the origin, so only this share of it counts.
FLAT_SHARE = 1e-3
#: A row holds to `tol` of its scale. If that scale is above 1, then also to `tol` itself, or this much tighter.
MOST_TIGHTENING = 1e-4


class Equilibration:
    def __init__(self, objective: Objective, point: Point, rows: Stage, m: Node) -> None:
        self._f, self._point, self._rows, self._m = objective, point, rows, m
        (self._moved,) = point.perturbed([rows])
        #: The cost's scale, which is 0 if it does not change.
        self.cost, self._first = Var(), Var()
        #: How far the cost could fall without the constraints: Σ g²/D, which no constant in the cost inflates.
        self.unconstrained_decrease = Var()
        #: How much each row changes; its scale, which takes in its value too; and how far rounding moves it.
        self.variation, self.row, self.resolution = (Buffer(x, F64, m) for x in ("variation", "row", "resolution"))
        self._variance, self._value = Buffer("variance", F64, m), Buffer("row_value", F64, m)
        self._length, self._least = objective.vector("length"), objective.vector("least_length")
        #: The objective must be the cost alone, measured and calibrated at the current point.
        self.measure, self._vary = Procedure(self._measure), Procedure(self._variances)

    def begin(self) -> None:
        self._first.set(1)

    def tolerance(self, i: Node, tol: Node | Var) -> Node:
        """The violation that a row may have."""
        scale = self.row[i]
        return tol * maximum(minimum(scale, 1.0), MOST_TIGHTENING * scale) + self.resolution[i]

    def _measure(self) -> None:
        f, point, length, passes = self._f, self._point, self._length, Var()
        clear(self.unconstrained_decrease)
        (values,) = point.evaluate([self._rows])
        with lanes(self._m) as i:
            self._value[i] = select(finite(values[i]), abs(values[i]), 0.0)
        with lanes(f.n) as j:
            length[j] = f.size[j]
            g, d = f.gradient[j], f.metric[j]
            gain = -g * f.clipped(j, -g / d)
            share = select(f.curvature[j] < d, FLAT_SHARE, 1.0)
            self.unconstrained_decrease.add(select(finite(gain), gain, 0.0) * share)
        self._vary()
        with lanes(self._m) as i:
            self.resolution[i] = self._variance[i]
        passes.set(select(self._first > 0, 0, PASSES - 1))
        with loop(lambda: passes < PASSES):
            passes.set(passes + 1)
            weights = Source(self._m)
            stage = point.derivatives.vjp(self._moved, weights.read, squared=True)
            (by_rows,) = point.evaluate([stage], {weights: lambda i: _inverse(self._variance[i] + self._value[i] ** 2)})
            with lanes(f.n) as j:
                per_cost = _inverse(self.cost)
                by_cost = (f.gradient[j] * per_cost) ** 2 + f.curvature[j] * per_cost
                natural = sqrt(_inverse(by_cost + select(finite(by_rows[j]), by_rows[j], 0.0)))
                found = maximum(maximum(length[j], natural), select(self._first > 0, 0.0, self._least[j]))
                length[j] = select(found.eq(0) & passes.eq(PASSES), 1.0, found)  # nothing offers a length
            self._vary()
        with when(self._first > 0), lanes(f.n) as j:
            self._least[j] = LEAST_SHARE * length[j]
        self._first.set(0)
        self._sample()
        with lanes(self._m) as i:
            swept, sampled = self._variance[i], self.row[i]
            trusted = select(sampled < swept, sampled / swept, 1.0)
            self.resolution[i] = 4 * ROUNDING * sqrt(trusted * self.resolution[i])
            variation, value = sqrt(select(swept > 0, trusted * swept, sampled / SLACK)), self._value[i]
            self.variation[i], scale = variation, sqrt(variation**2 + value**2)
            self.row[i] = select(scale > 0, scale, 1.0)

    def _variances(self) -> None:
        """Σⱼ (Jᵢⱼ · lengthⱼ)² for each row, and the most that one unknown changes the cost."""
        f, point, length, squares = self._f, self._point, self._length, Source(self._f.n)
        clear(self.cost)
        with lanes(f.n) as j:
            g, d = abs(f.gradient[j]), f.curvature[j]
            move = maximum(length[j], select(d > 0, abs(f.clipped(j, -f.gradient[j] / f.metric[j])), 0.0))
            change = move * (g + 0.5 * d * move)
            self.cost.raise_to(select(finite(change) & (f.below[j] < f.above[j]), change, 0.0))
        stage = variance(point.derivatives, self._moved, squares.read)
        (swept,) = point.evaluate([stage], {squares: lambda j: length[j] ** 2})
        with lanes(self._m) as i:
            self._variance[i] = select(finite(swept[i]), swept[i], 0.0)

    def _sample(self) -> None:
        """Leave in `row` a bound on each variance, from exact products."""
        point, move, samples = self._point, Source(self._f.n), Var()
        clear(samples)
        with loop(lambda: samples < SAMPLES):
            with lanes(self._f.n) as j:
                self._f.direction[j] = self._length[j] * irregular(j, samples)
            stage = point.derivatives.jvp(self._moved, move.read)
            (moved,) = point.evaluate([stage], {move: self._f.direction.__getitem__})
            with lanes(self._m) as i:
                square = select(finite(moved[i] ** 2), moved[i] ** 2, 0.0)
                self.row[i] = select(samples > 0, self.row[i], 0.0) + SLACK / SAMPLES * square
            samples.set(samples + 1)


def _inverse(x: Node | Var) -> Node:
    return select(finite(1 / x), 1 / x, 0.0)
