"""A smooth function as the methods see it: plain vectors, and three procedures that hold all of the model."""

from __future__ import annotations

import math

from caspar.graph.node import F64, FALSE, ONE, TRUE, Node, Scalar, const, finite, maximum, minimum, select, sqrt
from caspar.program.language import Buffer, Procedure, Var, lanes
from caspar.solvers.termination import ROUNDING
from caspar.terms.point import Point
from caspar.terms.scales import curvature_and_magnitude
from caspar.terms.segments import Segment
from caspar.terms.stage import Rule, Source, Stage, runtime_size

#: The least metric whose inverse is safely finite.
TINY = 1e-300


def as_stage(value: Node) -> Stage:
    return Stage(runtime_size(1), [Rule((), (const(0),), (value,))], tiled=True)


class _Everywhere:
    """A vector whose entries are all known, so that a problem without bounds loads none."""

    def __init__(self, value: float) -> None:
        self._value = const(value)

    def __getitem__(self, index: Node) -> Node:
        return self._value

    def __setitem__(self, index: Node, value: Node) -> None:
        pass


class Objective:
    """A cost at the current point, and at the trial point that lies `step` from there.

    D, the size of the Hessian's diagonal, is the metric of steps and tests. An unknown is *binding* if the step -g/D
    would cross a bound: it takes that step, and the rest are free to take a better one (Bertsekas's two metrics).
    """

    def __init__(self, point: Point, cost: Stage) -> None:
        self.point, self.n = point, point.n
        self.gradient, self.trial_gradient, self.step = map(self.vector, ("gradient", "trial_gradient", "step"))
        self.bounded = any(segment.limits.lower or segment.limits.fixed for segment in point.segments)
        #: D; and 1/D, or zero for a binding unknown.
        self.metric, self.free = self.vector("metric"), self.vector("free")
        #: The least and the greatest step; and the step of a binding unknown, or zero.
        self.below, self.above, self.pull = (
            self.vector(name) if self.bounded else _Everywhere(value)
            for name, value in (("below", -math.inf), ("above", math.inf), ("pull", 0.0))
        )
        self.direction, self.product = map(self.vector, ("direction", "product"))
        # At the current point: the size of the numbers that the cost adds up, Σ D x², and the largest unknown.
        self.cost, self.magnitude, self.extent, self.largest = Var(), Var(), Var(), Var()
        # The projected gradient's largest entry; and the greatest and the sum of the g²/D, cut short at the bounds.
        self.steepest, self.decrement, self.decrements = Var(), Var(), Var()
        #: The most that the cost changes as one unknown moves by its own size, or by one.
        self.swing = Var()
        # For the trial step s: g·s at both ends, the same over the unknowns that met no bound, and its largest entry.
        self.trial_cost, self.slope, self.trial_slope = Var(), Var(), Var()
        self.open_slope, self.open_trial_slope, self.step_length, self._length = Var(), Var(), Var(), Var()

        self._cost, (self._moved,) = cost, point.perturbed([cost])
        self._gradient = point.derivatives.transposed(self._moved, lambda _: ONE)
        self._attempt = Procedure(self._evaluate_trial)
        #: Make the trial point the current one.
        self.advance = Procedure(self._advance)
        #: product = H · direction.
        self.multiply = Procedure(self._multiply)

    def vector(self, name: str) -> Buffer:
        return Buffer(name, F64, self.n)

    def attempt(self, length: Scalar) -> None:
        """Evaluate at length · step, projected on the bounds."""
        self._length.set(length)
        self._attempt()

    def clipped(self, j: Node, step: Node) -> Node:
        return minimum(maximum(step, self.below[j]), self.above[j]) if self.bounded else step

    def is_free(self, j: Node) -> Node:
        return self.free[j] > 0 if self.bounded else TRUE

    def noise(self) -> Node:
        """How far rounding can move the cost."""
        return ROUNDING * (self.magnitude + ROUNDING * self.extent)

    def gain(self) -> Node:
        """The trial's decrease; -∞ if it is not finite. Where rounding hides it, the trapezoid rule still gives it."""
        gain, estimate = self.cost - self.trial_cost, -0.5 * (self.slope + self.trial_slope)
        hidden = (abs(gain) <= self.noise()) & (abs(estimate) <= 4 * self.noise())
        return select(finite(gain) & finite(estimate), select(hidden, estimate, gain), -math.inf)

    def _evaluate_trial(self) -> None:
        def taken(j: Node) -> tuple[Node, Node]:
            """The step's entry, and whether it stays off the bounds."""
            step = select(self._length.eq(0), 0.0, self.clipped(j, self._length * self.step[j]))
            return step, (step > self.below[j]) & (step < self.above[j]) if self.bounded else TRUE

        for segment in self.point.segments:
            with lanes(segment.count) as i:  # x + (bound - x) could miss the bound, so overshoot it
                step = [select(inside, s, 2 * s) for s, inside in map(taken, segment.columns(i))]
                segment.set_step(i, step)
            segment.retract()
        cost, gradient = self.point.evaluate([self._cost, self._gradient], trial=True)
        self.trial_cost.set(cost[0])
        for measurement in (self.slope, self.trial_slope, self.open_slope, self.open_trial_slope, self.step_length):
            measurement.set(0)
        with lanes(self.n) as j:
            (s, inside), g = taken(j), gradient[j]
            before, after = (select(s.eq(0), 0.0, s * slope) for slope in (self.gradient[j], g))
            self.trial_gradient[j] = g
            self.slope.add(before)
            self.trial_slope.add(after)
            self.open_slope.add(select(inside, before, 0.0))
            self.open_trial_slope.add(select(inside, after, 0.0))
            self.step_length.raise_to(abs(s))

    def _advance(self) -> None:
        for segment in self.point.segments:
            with lanes(segment.family.count * segment.family.size) as i:
                segment.x[i] = segment.trial[i]
        diagonal, magnitude = self.point.evaluate(curvature_and_magnitude(self.point.derivatives, self._moved))
        self.cost.set(self.trial_cost)
        self.magnitude.set(select(finite(magnitude[0]), maximum(magnitude[0], abs(self.cost)), abs(self.cost)))
        for measurement in (self.extent, self.largest, self.steepest, self.decrement, self.decrements, self.swing):
            measurement.set(0)
        for segment in self.point.segments:
            scales, greatest = segment.scales(), segment.greatest(diagonal.__getitem__)
            with lanes(segment.count) as i:
                columns = segment.columns(i)
                curvatures = segment.family.denoised([diagonal[j] for j in columns], greatest(i))
                for j, d, size, room in zip(columns, curvatures, scales(i), _room(segment, i)):
                    self._measure(j, d, size, *room)

    def _measure(self, j: Node, diagonal: Node, size: Node, below: Node, above: Node) -> None:
        g, diagonal, reach = self.trial_gradient[j], select(finite(diagonal), diagonal, 0.0), maximum(size, 1.0)
        fixed = below.eq(above)
        held = (below.eq(0) & (g > 0)) | (above.eq(0) & (g < 0)) | fixed if self.bounded else FALSE
        slope, per_reach = select(held, 0.0, g), 1 / reach
        # With little curvature, a step is as long as the unknown. With no slope either, any metric will do.
        least = abs(slope) * per_reach
        d = select(diagonal > least, diagonal, least)
        d = select(d < TINY, select(self.magnitude > TINY, self.magnitude, 1.0) * per_reach**2, d)
        inverse = 1 / d
        step = -slope * inverse
        self.below[j], self.above[j] = below, above
        binding = held | (step < below) | (step > above) if self.bounded else FALSE
        decrement = -slope * self.clipped(j, step)
        self.gradient[j], self.metric[j] = select(held & ~finite(g), 0.0, g), d
        self.free[j], self.pull[j] = select(binding, 0.0, inverse), select(binding, step, 0.0)
        self.extent.add(select(held, 0.0, diagonal * size**2))
        self.swing.raise_to(select(fixed | (held & ~finite(g)), 0.0, reach * (abs(g) + 0.5 * diagonal * reach)))
        self.largest.raise_to(size)
        self.steepest.raise_to(abs(slope))
        self.decrement.raise_to(decrement)
        self.decrements.add(decrement)

    def _multiply(self) -> None:
        v = Source(self.n)
        stage = self.point.derivatives.product(self._gradient, v.read)
        (product,) = self.point.evaluate([stage], {v: self.direction.__getitem__})
        with lanes(self.n) as j:  # curvature may be infinite at the edge of a domain
            self.product[j] = select(finite(product[j]), product[j], 0.0)

    def scaled_gradient(self) -> Node:
        return sqrt(abs(self.decrement))


def _room(segment: Segment, i: Node) -> list[tuple[Node, Node]]:
    """The least and the greatest step in each direction of group i."""
    limits, dof, room = segment.limits, segment.width, []
    for k in range(dof):
        at, below, above = i * dof + k, const(-math.inf), const(math.inf)
        if limits.lower and limits.upper:
            below, above = limits.lower[at] - segment.x[at], limits.upper[at] - segment.x[at]
        moves = limits.fixed[at].eq(0) if limits.fixed else True
        room.append((select(moves, below, 0.0), select(moves, above, 0.0)))
    return room
