"""A smooth function as the methods see it: plain vectors, and a few procedures that hold all of the model."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from caspar.compiler.autodiff.scales import curvature_and_magnitude
from caspar.compiler.codegen.point import Point
from caspar.execution.progress import Progress
from caspar.ir.program.language import Buffer, Procedure, Var, break_if, clear, lanes, loop, when
from caspar.ir.program.vectors import Vector, irregular
from caspar.ir.scalar.node import (
    BOOL,
    F64,
    FALSE,
    ONE,
    TRUE,
    Node,
    Scalar,
    const,
    finite,
    maximum,
    minimum,
    select,
    sqrt,
)
from caspar.ir.stages import Rule, Source, Stage, runtime_size
from caspar.solvers.common.termination import ROUNDING

if TYPE_CHECKING:
    from caspar.solvers.common.preconditioner import Preconditioner

#: The least metric whose inverse is safely finite.
TINY = 1e-300
#: A step along one unknown may be as long as the unknown, or predict a decrease of this share of the cost.
SHARE = 0.25
#: An estimated curvature is rejected if it is SLACK times each of SAMPLES samples, in up to ROUNDS rounds.
SLACK, SAMPLES, ROUNDS = 30.0, 5, 12


def as_stage(value: Node) -> Stage:
    return Stage(runtime_size(1), [Rule((), (const(0),), (value,))], tiled=True)


class Objective:
    """A cost at the current point, and at the trial point that lies `step` from there.

    D, the size of the Hessian's diagonal, is the metric of steps and tests. An unknown is *binding* if the step -g/D
    would cross a bound: it takes that step, and the rest are free to take a better one (Bertsekas's two metrics).
    D is only estimated, so nothing may be concluded from it before `calibrate`.
    """

    #: D is calibrated, and a ray is tried, after so many steps and each time that their number has doubled.
    first_review = 8
    #: Whether each evaluation is worth saving; and if so, whether the cost is known to have no kinks.
    costly = smooth = False

    def __init__(self, point: Point, cost: Stage, progress: Progress) -> None:
        self.point, self.n, self._progress = point, point.n, progress
        #: What takes the place of 1/D in finding steps, if anything does.
        self.preconditioner: Preconditioner | None = None
        self.gradient, self.trial_gradient, self.step = map(self.vector, ("gradient", "trial_gradient", "step"))
        self.bounded = any(segment.limits.lower or segment.limits.fixed for segment in point.segments)
        #: D; and 1/D, or zero for a binding unknown.
        self.metric, self.free = self.vector("metric"), self.vector("free")
        #: The least and the greatest step; and the step of a binding unknown, or zero.
        self.below, self.above = self._if_bounded("below", -math.inf), self._if_bounded("above", math.inf)
        self.bound_step = self._if_bounded("pull", 0.0)
        self.direction, self.product = map(self.vector, ("direction", "product"))
        #: The size of each unknown, and D before it is raised to bound the step.
        self.size, self.curvature = self.vector("size"), self.vector("curvature")
        # The sweep's D; and what Hessian products have put in its place, or zero.
        self._estimate, self._measured = self.vector("estimate"), self.vector("measured")
        # At the current point: the size of the numbers that the cost adds up, and Σ D x².
        self.cost, self.magnitude, self.extent = Var(), Var(), Var()
        #: How many gradients and Hessian products the solve has taken.
        self.work = Var()
        #: While it is set, `advance` saves the sweep for D, and keeps the last.
        self.keeps_curvature = Var(BOOL)
        self._inverse_share, self._swept_magnitude, self._calibrated = Var(), Var(), Var(BOOL)
        # The projected gradient's largest entry; and the greatest and the sum of the g²/D, cut short at the bounds.
        self.gradient_norm, self.decrement, self.decrements = Var(), Var(), Var()
        # For the trial step s: g·s at both ends, the same over the unknowns that met no bound, and s over `step`.
        self.trial_cost, self.slope, self.trial_slope = Var(), Var(), Var()
        self.free_slope, self.free_trial_slope, self.length = Var(), Var(), Var()

        #: The cost as a function of the step, for derivatives.
        self._cost, (self.moved,) = cost, point.perturbed([cost])
        if not any(segment.family.manifold for segment in point.segments):
            self._cost = self.moved  # it has the same value, and shares its stages with the gradient
        self._gradient = point.derivatives.vjp(self.moved, lambda _: ONE)
        self._attempt = Procedure(self._evaluate_trial)
        #: Make the trial point the current one.
        self.advance = Procedure(self._advance)
        #: product = H · direction.
        self.multiply = Procedure(self._multiply)
        #: Check D against true Hessian products, and measure the current point again.
        self.calibrate, self._remeasure = Procedure(self._calibrate), Procedure(self._measure_again)

    def vector(self, name: str) -> Buffer:
        return Buffer(name, F64, self.n)

    def _if_bounded(self, name: str, otherwise: float) -> Vector:
        return Vector.new(name, self.n) if self.bounded else Vector(self.n, lambda j: otherwise)

    def attempt(self, length: Scalar) -> None:
        """Evaluate at length · step, projected on the bounds."""
        self.length.set(length)
        self._attempt()

    def begin(self) -> None:
        """At the first point."""
        self.calibrate()

    def learn(self) -> None:
        """After the trial of a step, whether or not it is accepted."""

    def clipped(self, j: Node, step: Node) -> Node:
        return minimum(maximum(step, self.below[j]), self.above[j]) if self.bounded else step

    def is_free(self, j: Node) -> Node:
        return self.free[j] > 0 if self.bounded else TRUE

    def is_above_tangent(self) -> Node:
        """Whether the cost is proved to lie nowhere below its tangent plane here."""
        return FALSE

    def may_hide_a_valley(self) -> Node:
        """Whether the Hessian may be nearly singular, which only equations solved to rounding error show."""
        return TRUE

    def noise(self) -> Node:
        """How far rounding can move the cost."""
        return ROUNDING * (self.magnitude + ROUNDING * self.extent)

    def gain(self) -> Node:
        """The trial's decrease; -∞ if it is not finite. Below rounding error, the trapezoid rule estimates it."""
        gain, estimate = self.cost - self.trial_cost, -0.5 * (self.slope + self.trial_slope)
        hidden = (abs(gain) <= self.noise()) & (abs(estimate) <= 4 * self.noise())
        return select(finite(gain) & finite(estimate), select(hidden, estimate, gain), -math.inf)

    def _evaluate_trial(self) -> None:
        def taken(j: Node) -> tuple[Node, Node]:
            """The step's entry, and whether it stays off the bounds."""
            step = select(self.length.eq(0), 0.0, self.clipped(j, self.length * self.step[j]))
            return step, (step > self.below[j]) & (step < self.above[j]) if self.bounded else TRUE

        for segment in self.point.segments:
            with lanes(segment.count) as i:  # x + (bound - x) could miss the bound, so overshoot it
                step = [select(inside, s, 2 * s) for s, inside in map(taken, segment.columns(i))]
                segment.set_step(i, step)
            segment.retract()
        cost, gradient = self.point.evaluate([self._cost, self._gradient], trial=True)
        self.trial_cost.set(cost[0])
        self._progress.count(self._progress.nfev, self._progress.njev)
        self.work.set(self.work + 1)
        clear(self.slope, self.trial_slope, self.free_slope, self.free_trial_slope)
        with lanes(self.n) as j:
            (s, inside), g = taken(j), gradient[j]
            before, after = (select(s.eq(0), 0.0, s * slope) for slope in (self.gradient[j], g))
            self.trial_gradient[j] = g
            self.slope.add(before)
            self.trial_slope.add(after)
            self.free_slope.add(select(inside, before, 0.0))
            self.free_trial_slope.add(select(inside, after, 0.0))

    def _stay(self) -> None:
        """Make the current point the trial point, so that `advance` measures it again."""
        for segment in self.point.segments:
            with lanes(segment.family.count * segment.family.size) as i:
                segment.trial[i] = segment.x[i]
        with lanes(self.n) as j:
            self.trial_gradient[j] = self.gradient[j]
        self.trial_cost.set(self.cost)

    def _advance(self) -> None:
        for segment in self.point.segments:
            with lanes(segment.family.count * segment.family.size) as i:
                segment.x[i] = segment.trial[i]
        with when(~self.keeps_curvature):
            diagonal, magnitude = self.point.evaluate(curvature_and_magnitude(self.point.derivatives, self.moved))
            self._swept_magnitude.set(select(finite(magnitude[0]), magnitude[0], 0.0))
        self.cost.set(self.trial_cost)
        self.magnitude.set(maximum(self._swept_magnitude, abs(self.cost)))
        self._inverse_share.set(select(self.magnitude > TINY, 1 / (SHARE * self.magnitude), 0.0))
        self._calibrated.set(False)
        clear(self.extent, self.gradient_norm, self.decrement, self.decrements)
        for segment in self.point.segments:
            scales, greatest = segment.scales(), segment.greatest(diagonal.__getitem__)
            with lanes(segment.count) as i:
                columns = segment.columns(i)
                curvatures = segment.family.denoised([diagonal[j] for j in columns], greatest(i))
                for j, d, size, (below, above) in zip(columns, curvatures, scales(i), segment.step_bounds(i)):
                    d = select(self.keeps_curvature, self._estimate[j], select(finite(d), d, 0.0))
                    self._estimate[j], self.size[j] = d, size
                    if self.bounded:
                        self.below[j], self.above[j] = below, above
                    self._measure(j, self.trial_gradient[j], d, size, below, above)

    def _measure_again(self) -> None:
        clear(self.extent, self.gradient_norm, self.decrement, self.decrements)
        with lanes(self.n) as j:
            self._measure(j, self.gradient[j], self._estimate[j], self.size[j], self.below[j], self.above[j])

    def _measure(self, j: Node, g: Node, estimate: Node, size: Node, below: Node, above: Node) -> None:
        measured = self._measured[j]
        diagonal = select((measured > 0) & (estimate.eq(0) | (measured < estimate)), measured, estimate)
        active = (below.eq(0) & (g > 0)) | (above.eq(0) & (g < 0)) | below.eq(above) if self.bounded else FALSE
        slope, inverse_size = select(active, 0.0, g), 1 / size
        # With no curvature, the model may offer no length at all. Steps then begin at 1, and grow or shrink from there.
        inverse_length = maximum(abs(slope) * self._inverse_share, select(diagonal < TINY, 1.0, 0.0))
        least = abs(slope) * minimum(inverse_size, inverse_length)
        d = select(least > diagonal, least, diagonal)
        by_size = select(size > TINY**0.25, inverse_size**2, 1.0)  # with no slope either, it may move by its size
        d = select(d < TINY, select(self.magnitude > TINY, self.magnitude, 1.0) * by_size, d)
        inverse = 1 / d
        step = -slope * inverse
        binding = active | (step < below) | (step > above) if self.bounded else FALSE
        decrement = -slope * minimum(maximum(step, below), above) if self.bounded else -slope * step
        self.gradient[j], self.metric[j], self.curvature[j] = select(active & ~finite(g), 0.0, g), d, diagonal
        self.free[j] = select(binding, 0.0, inverse)
        if self.bounded:
            self.bound_step[j] = select(binding, step, 0.0)
        self.extent.add(select(active, 0.0, minimum(diagonal, estimate) * size**2))
        self.gradient_norm.raise_to(abs(slope))
        self.decrement.raise_to(decrement)
        self.decrements.add(decrement)

    def _calibrate(self) -> None:
        """For any scales s and random signs z, |H(s∘z)|ⱼ / sⱼ is about |Hⱼⱼ| or more. So samples of it can expose a D
        that is too high. Repeated with s = 1/√D, this equilibrates H (Bradley and Murray's matrix-free scaling).
        """
        bound, rounds, samples, too_high, changed = self.vector("bound"), Var(), Var(), Var(), Var()
        rounds.set(0)
        with when(~self._calibrated):
            with lanes(self.n) as j:
                self._measured[j] = 0.0
            with loop():
                self._remeasure()
                break_if(rounds >= ROUNDS)
                clear(samples, changed)
                with loop(lambda: samples < SAMPLES):
                    with lanes(self.n) as j:
                        self.direction[j] = irregular(j, samples) * sqrt(self.free[j])
                    self.multiply()
                    too_high.set(0)
                    with lanes(self.n) as j:
                        sample = abs(self.product[j]) * sqrt(self.metric[j])
                        bound[j] = most = select(samples > 0, maximum(bound[j], sample), sample)
                        too_high.raise_to(self.is_free(j) & (self.curvature[j] > SLACK * maximum(most, TINY)))
                    samples.set(select(too_high > 0, samples + 1, SAMPLES))
                with lanes(self.n) as j:
                    d, most = self.curvature[j], bound[j]
                    unscaled = d.eq(0) & self.size[j].eq(0) & (most > TINY)  # as x is in x·y, at the origin
                    wrong = self.is_free(j) & ((d > SLACK * maximum(most, TINY)) | unscaled)
                    self._measured[j] = select(wrong, maximum(most, TINY / 2), self._measured[j])
                    changed.raise_to(wrong)
                break_if(changed.eq(0))
                rounds.set(rounds + 1)
        self._calibrated.set(True)

    def _multiply(self) -> None:
        v = Source(self.n)
        self._progress.count(self._progress.nhev)
        self.work.set(self.work + 1)
        stage = self.point.derivatives.jvp(self._gradient, v.read)
        (product,) = self.point.evaluate([stage], {v: self.direction.__getitem__})
        with lanes(self.n) as j:  # curvature may be infinite at the edge of a domain
            self.product[j] = select(finite(product[j]), product[j], 0.0)

    def scaled_gradient(self) -> Node:
        return sqrt(abs(self.decrement))
