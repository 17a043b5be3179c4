"""The unknowns as one vector, and the residuals as one stage. This takes any model, however its rows are joined."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

from caspar.graph.integers import flatten
from caspar.graph.node import Node, const, select, total
from caspar.linear.system import System
from caspar.program.language import Buffer, parallel
from caspar.terms.point import Point
from caspar.terms.setup import Setup
from caspar.terms.squares import LeastSquares
from caspar.terms.stage import Rule, Stage, row_count, runtime_size


class Flat(System):
    """Subclasses say how to find the gradient and the step; this moves the point and measures it."""

    def __init__(self, problem: LeastSquares, setup: Setup) -> None:
        super().__init__()
        self.problem, self.point = problem, Point(problem.model, setup)
        self.n, self.columns, self.derivatives = self.point.n, self.point.columns, self.point.derivatives
        terms, start, rules = problem.terms, const(0), []
        for term in terms:
            row = flatten([loop.index for loop in term.loops], [loop.count for loop in term.loops])
            indices = tuple(start + row * len(term.residuals) + k for k in range(len(term.residuals)))
            rules.append(Rule(term.loops, indices, term.residuals, term.loops))
            start += row_count(term.loops) * len(term.residuals)
        self.m = start
        (self.residuals,) = self.point.perturbed([Stage(start, rules, tiled=True)])
        self.totals = Stage(
            runtime_size(2), [Rule.of(t.loops, [(const(0), t.cost), (const(1), t.magnitude)]) for t in terms]
        )
        self.cost_only = Stage(runtime_size(1), [Rule.of(t.loops, [(const(0), t.cost)]) for t in terms])

    def measure(
        self,
        totals: Buffer,
        column: Callable[[Node], tuple[Node, Node]],
        then: Callable[[Node, Node, Node, Node], None],
    ) -> None:
        """`column(j)` loads the gradient's entry and D's; `then` is given j, those two, and whether j is held."""
        self.cost.set(totals[0])
        self.magnitude.set(totals[1])
        for segment in self.point.segments:
            family, scales, greatest = segment.family, segment.scales(), segment.greatest(lambda j: column(j)[1])
            with parallel(segment.count) as i:
                columns, tops = segment.columns(i), greatest(i)
                gradient, diagonal = zip(*map(column, columns))
                held = [a | b for a, b in zip(segment.held(i, gradient), family.unseen(diagonal, tops))]
                self.measure_gradient(gradient, diagonal, held, scales(i))
                for j, g, d, metric, h in zip(columns, gradient, diagonal, family.evened(diagonal, tops), held):
                    then(j, select(h, 0.0, g), metric, h | (d <= 0))

    @abstractmethod
    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], tuple[Node, Node]]:
        """Find the step. Returns how to load its entry j, with twice the decrease that the entry accounts for."""

    def try_step(self, interrupted: Callable[[], Node]) -> None:
        entry = self.solve(interrupted)
        for segment in self.point.segments:
            with parallel(segment.count) as i:
                step, gains = zip(*map(entry, segment.columns(i)))
                segment.set_step(i, step)
                self.predicted.add(0.5 * total(gains))
                self.measure_step(step)
            segment.retract()
        self.trial_cost.set(self.point.evaluate([self.cost_only], trial=True)[0][0])

    def move(self, stepped: Callable[[], Node]) -> None:
        self.point.accept(stepped)
