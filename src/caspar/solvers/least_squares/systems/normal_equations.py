"""The unknowns as one vector, and the residuals as one stage. This takes any model, however its rows are joined."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from caspar.compiler.codegen.kernels import Loader
from caspar.compiler.codegen.point import Point
from caspar.compiler.structure.nonlinearity import Nonlinearity
from caspar.compiler.structure.squares import LeastSquares, data_size
from caspar.execution.setup import Setup
from caspar.ir.program.language import Apart, Buffer, Var, clear, parallel, size_apart
from caspar.ir.program.vectors import Vector, irregular
from caspar.ir.scalar.node import F64, ONE, ZERO, Node, const, minimum, select, total
from caspar.ir.stages import Rule, Source, Stage, runtime_size
from caspar.solvers.least_squares.systems.system import Column, FormulaParts, RowParts, RowSample, System

#: An unknown may be small by chance, so its size raises its entry of D by this factor at most.
MOST_CAUTION = 1e6
ColumnLoader = Callable[[Node], tuple[Node, Node]]
ColumnUse = Callable[[Node, Node, Node, Node], None]


class StepEntry(NamedTuple):
    step: Node
    #: D^-½, or zero in the active set.
    unit: Node
    #: Twice the decrease that the entry accounts for.
    gain: Node
    #: Whether the factor that it comes from may be singular.
    singular: Node


class NormalEquations(System):
    """Subclasses say how to find the gradient and the step; this moves the point and measures it.

    What depends on the model, or on its kinds of unknowns, is staged apart. The rest is compiled once for all models.
    """

    point: Point

    def __init__(self, problem: LeastSquares, setup: Setup) -> None:
        self.problem, self.point = problem, Point(problem.model, setup)
        super().__init__(Nonlinearity.of(problem), self.point.n)
        self.n, self.columns, self.derivatives = self.point.n, self.point.columns, self.point.derivatives
        sums = [Rule.of(term.loops, [(const(0), term.cost), (const(1), term.magnitude)]) for term in problem.terms]
        self.totals = Stage(runtime_size(2), sums)
        if problem.staged and not any(x.manifold for x in problem.variables):  # the two then share their stages
            self.residuals, self.totals = self.point.perturbed([problem.residual_stage(), self.totals])
        else:
            (self.residuals,) = self.point.perturbed([problem.residual_stage()])
        # After an edit to the model, the first two are compiled side by side.
        self._of_model, self._of_rows, self._of_unknowns = Apart(), Apart(), Apart()
        self.m = self.residuals.size

    def evaluate(self, targets: Sequence[Stage], others: Mapping[Source, Loader] | None = None) -> list[Buffer]:
        with self._of_model():
            return self.point.evaluate(targets, others)

    def measure(self, totals: Buffer | Vector, column: ColumnLoader, then: ColumnUse) -> None:
        """`column(j)` loads the gradient's entry and D's; `then` is given j, those two, and whether j is active."""
        self.cost.set(totals[const(0)])
        self.magnitude.set(totals[const(1)])
        with self._of_unknowns():
            self._measure_columns(column, then)

    def _measure_columns(self, column: ColumnLoader, then: ColumnUse) -> None:
        for segment in self.point.segments:
            family, sizes, greatest = segment.family, segment.scales(), segment.greatest(lambda j: column(j)[1])
            with parallel(segment.count) as i:
                indices, tops = segment.columns(i), greatest(i)
                gradient, diagonal = zip(*map(column, indices))
                active = [a | b for a, b in zip(segment.active_set(i, gradient), family.zero_columns(diagonal, tops))]
                columns = [*map(Column, gradient, diagonal, active, sizes(i))]
                metric = family.metric(diagonal, tops)
                if not family.manifold:
                    columns = [c._replace(scale=self.rescale(j, c)) for j, c in zip(indices, columns)]
                    if self.nonlinearity.saturates:
                        metric = [*map(self._cautious, columns, self.watch_columns(segment.count, i, columns))]
                self.measure_columns(columns, bool(family.manifold))
                for j, c, d in zip(indices, columns, metric):
                    then(j, select(c.active, 0.0, c.gradient), d, c.active | (c.squared_norm <= 0))

    def _cautious(self, column: Column, size: Node) -> Node:
        """D's entry. With the column's norm alone, the unknown that the model least responds to would go furthest."""
        least = minimum(self.caution * 2 * self.cost * (column.scale / size) ** 2, MOST_CAUTION * column.squared_norm)
        return select((size > 0) & (least > column.squared_norm) & ~self.tight, least, column.squared_norm)

    def rescale(self, j: Node, column: Column) -> Node:
        """The scale at which a column was measured. If that did not suit it, choose another."""
        return ONE

    @abstractmethod
    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], StepEntry]:
        """Find the step. Returns how to load its entry j."""

    def try_step(self, interrupted: Callable[[], Node]) -> None:
        self._load = self.solve(interrupted)
        with self._of_unknowns():
            for segment in self.point.segments:
                with parallel(segment.count) as i:
                    indices = segment.columns(i)
                    step, units, gains, singular = zip(*map(self._load, indices))
                    segment.set_step(i, [*map(self.perturbed, indices, step, units)])
                    self.predicted.add(0.5 * total(gains))
                    square = total(select(unit.eq(0), 0.0, (x / unit) ** 2) for x, unit in zip(step, units))
                    self.measure_step(step, square, self.damping.node(), singular[0])
                segment.retract()
        self.measure_trial()

    def measure_trial(self) -> None:
        with self._of_model():
            self.trial_cost.set(self.point.evaluate([self.problem.cost_stage()], trial=True)[0][0])

    def sum_over_rows(self, parts: RowParts, levels: Sequence[Node], of_formula: FormulaParts) -> list[Node]:
        move, direction, shared = Source(self.n), Buffer("direction", F64, self.n), Source(runtime_size(len(levels)))
        reads = [shared.read(const(k)) for k in range(len(levels))]
        with parallel(self.n) as j:
            direction[j] = irregular(j) * self._load(j).unit
        tangents = self.derivatives.jvp(self.residuals, move.read).rules
        changes = {(rule.loops, index): x for rule in tangents for index, x in zip(rule.indices, rule.values)}
        rules, size, count = [], 0, len(parts(RowSample(ZERO, ZERO, ZERO), levels))
        for term, rule in zip(self.problem.terms, self.residuals.rules):
            moves = self.problem.model.mover(term.residuals)
            samples = (
                RowSample(r, abs(changes.get((rule.loops, index), ZERO)), data_size(r, moves))
                for index, r in zip(rule.indices, term.residuals)
            )
            values = [x for row in samples for x in parts(row, reads)]
            rules.append(Rule.of(rule.loops, [(const(k), x) for k, x in enumerate(values, size)]))
            size += len(values)
        loaders: dict[Source, Loader] = {shared: lambda k: levels[k.value], move: direction.__getitem__}
        with self._of_rows():
            (sums,) = self.point.evaluate([Stage(runtime_size(size), [x for x in rules if x.values])], loaders)
        totals = [Var() for _ in of_formula([ZERO] * count)]
        clear(*totals)
        with parallel(runtime_size(size // count)) as t:
            for variable, part in zip(totals, of_formula([sums[t * count + k] for k in range(count)])):
                variable.add(part)
        return [x.node() for x in totals]

    def move(self, stepped: Callable[[], Node]) -> None:
        """The two points change places, so a second move undoes the first."""
        for segment in self.point.segments:
            with parallel(size_apart(segment.x.size)) as i:
                current, trial = segment.x[i], segment.trial[i]
                segment.x[i], segment.trial[i] = select(stepped(), trial, current), current
