"""Exact steps for problems with few unknowns, in float64: by QR of the Jacobian, or by Cholesky of JᵀJ."""

from __future__ import annotations

from collections.abc import Callable

from caspar.compiler.structure.squares import LeastSquares
from caspar.execution.setup import Setup
from caspar.ir.program.language import (
    Buffer,
    Local,
    Var,
    across,
    current,
    lane_sum,
    lanes,
    parallel,
    size_apart,
    teams,
    when,
)
from caspar.ir.scalar.node import BOOL, F64, ONE, TRUE, Node, Scalar, const, finite, make, maximum, select, sqrt
from caspar.ir.stages import Loop, Rule, Source, Stage
from caspar.linalg.dense.elimination import invert_definite, solve_by_cholesky, solve_by_qr
from caspar.solvers.least_squares.systems.normal_equations import NormalEquations, StepEntry
from caspar.solvers.least_squares.systems.system import SINGULAR, Column

#: D remembers this much of itself at each iteration. An unknown whose column has just collapsed (an exponential that
#: has died out) would otherwise be thrown far away; with a perfect memory, one that started steep could never move.
MEMORY = 0.5
#: The most unknowns in a row whose part of JᵀJ is written out entry by entry: the code grows as their square.
WIDEST = 16
#: A column's scale changes by this factor once its norm is as far from 1, which it may do three times either way.
RESCALING = 2.0**300
#: QR takes a column for dependent on those before it if they leave less than this of its norm.
DEPENDENT = 1e-14
#: That may be no gauge but the next in a graded series, if they leave less than this of a column that is kept.
GRADED = 1e-6
#: Where correlations inflate a variance by some factor, the inverse of JᵀJ is wrong by as many roundings.
MOST_INFLATION = 1e7


class Direct(NormalEquations):
    direct = True

    def __init__(self, problem: LeastSquares, setup: Setup) -> None:
        super().__init__(problem, setup)
        # The free gradient, D, and D^-½ or zero in the active set. The step is found in those units.
        self.g, self.d, self.unit, self.step = (Buffer(name, F64, self.n) for name in ("g", "d", "unit", "step"))
        # All of those belong to J's columns times their scales: powers of two, and nearly always 1.
        self._scales, self._scale_source = Buffer("scales", F64, self.n), Source(self.n)
        setup.provide({self._scale_source: self._scales})
        #: Whether a scale has changed since D was last measured.
        self._afresh = Var(BOOL)

    def forget(self) -> None:
        with parallel(self.n) as j:
            self.d[j], self._scales[j] = 0.0, 1.0

    def _in_range(self, j: Node, partial: Node) -> Node:
        """In a template, an entry of column j times its scale. No rewrite may square the factors apart."""
        if all(x.manifold for x in self.problem.variables):
            return partial
        return make("opaque", partial * self._scale_source.read(j))

    def rescale(self, j: Node, column: Column) -> Node:
        scale, square = self._scales[j], column.squared_norm
        large = (square > RESCALING**2) & (scale > RESCALING**-3)
        small = (square < RESCALING**-2) & (abs(column.gradient) + square > 0) & (scale < RESCALING**3)
        factor = select(column.active, 1.0, select(large, 1 / RESCALING, select(small, RESCALING, ONE)))
        self._scales[j] = scale * factor
        self.rescaled.raise_to(~factor.eq(1))
        return scale

    def _keep(self, j: Node, gradient: Node, diagonal: Node, active: Node) -> None:
        # A point that was retreated from may have had no finite Jacobian.
        remembered = select(self.tight | self._afresh | ~finite(self.d[j]), 0.0, MEMORY * self.d[j])
        d = select(active, 0.0, maximum(diagonal, remembered))
        self.g[j], self.d[j], self.unit[j] = gradient, d, select(active, 0.0, 1 / sqrt(d))

    def reset(self) -> None:
        self._afresh.set(self.rescaled)
        super().reset()

    def _entry(self, j: Node) -> StepEntry:
        scaled, unit = self.step[j], self.unit[j]
        gain, own_unit = scaled * (self.damping * scaled - self.g[j] * unit), unit * self._scales[j]
        return StepEntry(scaled * own_unit, own_unit, gain, TRUE)

    def _is_damping(self, inverse_pivot: Scalar) -> Node:
        """A free direction gathers the damping of all its unknowns in one pivot."""
        return SINGULAR * self.unknowns * self.least_damping * inverse_pivot >= 1

    def _scaled(self, j: Node, value: Node) -> Node:
        unit = self.unit[j]
        return select(unit.eq(0), 0.0, value * unit)


class Qr(Direct):
    """Never squares the condition number, and stores the whole Jacobian."""

    name, least_damping, dense, first_caution = "qr", 1e-22, True, 1.0
    undamped = 1e-34

    def linearize(self) -> None:
        targets = [self.totals, self.residuals, self.derivatives.jacobian(self.residuals)]
        together = current().lanes == current().teams == 1 and not self.problem.staged
        totals, self.r, self.jacobian = self._in_one_pass(*targets) if together else self.evaluate(targets)
        self._sum_columns(sums := Buffer("sums", F64, 2 * self.n))
        self.measure(totals, lambda j: (sums[2 * j], sums[2 * j + 1]), self._keep)

    def _sum_columns(self, sums: Buffer) -> None:
        """For each, its entry of the gradient and its squared norm."""
        m = size_apart(self.m)
        with teams(self.n, m * self.n) as (j, lane):
            gradient, diagonal = Local(F64), Local(F64)
            with across(lane, 0, m) as i:
                partial = self.jacobian[i * self.n + j] * self._scales[j]
                gradient.set(gradient + partial * self.r[i])
                diagonal.set(diagonal + partial * partial)
            sums[2 * j], sums[2 * j + 1] = lane_sum(gradient), lane_sum(diagonal)

    def _in_one_pass(self, totals: Stage, residuals: Stage, jacobian: Stage) -> list[Buffer]:
        """Like `evaluate`, but each row works out the model once for all three."""
        entries, first, last = dict[tuple[Loop, ...], list[tuple[Node, Node]]](), jacobian.size, jacobian.size + self.m
        for stage, start in ((jacobian, 0), (residuals, first), (totals, last)):
            for rule in stage.rules:
                entries.setdefault(rule.loops, []).extend((start + i, x) for i, x in zip(rule.indices, rule.values))
        with self._of_model():
            sums, r = Buffer("stage", F64, 2), Buffer("stage", F64, self.m)  # so that the code around has one text
            (whole,) = self.point.evaluate([Stage(last + 2, [Rule.of(x, own, x) for x, own in entries.items()])])
            sums[0], sums[1] = whole[last], whole[last + 1]
            with lanes(self.m) as i:
                r[i] = whole[first + i]
        return [sums, r, whole]

    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], StepEntry]:
        weakest = self._factorise()
        self.uncertain_rank.set((self.dependent > 0) & (GRADED**2 * weakest > 1))
        return self._entry

    def is_singular(self) -> Node:
        return self.dependent > 0

    def _damped(self, j: Node) -> Node:
        return select(self.unit[j].eq(0), 1.0, sqrt(self.damping))

    def _factorise(self) -> Var:
        """Find the step. Returns what `solve_by_qr` does."""
        m, n = size_apart(self.m), self.n
        rows = m + n
        a = Buffer("augmented", F64, rows * (n + 1))  # [J D^-½, -r] above [√damping I, 0]
        with teams(n + 1, rows * n) as (j, lane):
            with when(j < n), across(lane, 0, m) as i:
                a[j * rows + i] = self._scaled(j, self.jacobian[i * n + j] * self._scales[j])
            with when(j.eq(n)), across(lane, 0, m) as i:
                a[j * rows + i] = -self.r[i]
            with across(lane, 0, n) as i:
                a[j * rows + m + i] = select(i.eq(j), self._damped(i), 0.0)
        return solve_by_qr(a, rows, n, self.step, DEPENDENT**2, self.dependent)


def _are_like_sums(a: Rule, b: Rule) -> bool:
    return a.loops == b.loops and all(index.op == "const" for index in (*a.indices, *b.indices))


class Cholesky(Direct):
    """Adds up JᵀJ and Jᵀr in one pass over the rows, and stores nothing for a row."""

    name, least_damping, dense, first_caution = "cholesky", 1e-14, True, 1.0

    def linearize(self) -> None:
        n = size_apart(const(self.columns))
        normal, size = self._normal_equations(), self.columns * (self.columns + 1)
        rules = [*normal.rules, *self.totals.rules]
        if len(normal.rules) == len(self.totals.rules) == 1 and _are_like_sums(*rules):
            rule, own = rules  # one pass then evaluates the model for both
            entries = [*zip(rule.indices, rule.values), *((size + i, x) for i, x in zip(own.indices, own.values))]
            with self._of_model():
                totals = Buffer("stage", F64, 2)  # named as otherwise, so that the code around has one text
                (self.normal,) = self.point.evaluate([Stage(normal.size + 2, [Rule.of(rule.loops, entries)])])
                totals[0], totals[1] = self.normal[size], self.normal[size + 1]
        else:
            totals, self.normal = self.evaluate([self.totals, normal])
        self.measure(totals, lambda j: (self.normal[j * (n + 1) + n], self.normal[j * (n + 2)]), self._keep)

    def invert(self, out: Buffer) -> None:
        """(JᵀJ)⁻¹ where it was last linearised, whatever bounds hold; or NaN, if it would lack digits."""
        n = self.n
        invert_definite(lambda i, j: self.normal[j * (n + 1) + i], n, self._scales, MOST_INFLATION, out)

    def _normal_equations(self) -> Stage:
        """Column j holds that of JᵀJ from the diagonal down, and then entry j of Jᵀr."""
        rules = [self._from_row(rule) for rule in self.residuals.rules]
        return Stage(self.n * (self.columns + 1), [rule for rule in rules if rule.values])

    def _from_row(self, rule: Rule, gradient: bool = True) -> Rule:
        n, entries = self.columns, []
        for r, row in zip(rule.values, self.derivatives.partials(rule.values)):
            partials = [(read.args[0], self._in_range(read.args[0], partial)) for read, partial in row.items()]
            for a, x in partials:
                entries += [(a * (n + 1) + n, x * r)] * gradient
                entries += [(a * (n + 1) + b, x * y) for b, y in partials if (b < a) is not TRUE]
        return Rule.of(rule.loops, entries)

    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], StepEntry]:
        n, a = self.n, Buffer("damped", F64, self.n * (self.n + 1))
        with teams(n, n * n) as (j, lane):
            with across(lane, j, n) as i:
                scaled = self._scaled(i, self._scaled(j, self.normal[j * (n + 1) + i]))
                a[j * (n + 1) + i] = scaled + select(i.eq(j), self.damping, 0.0)
            a[j * (n + 1) + n] = -self.g[j] * self.unit[j]
        solve_by_cholesky(a, n, self.step, self.damping)
        self._pivot: Callable[[Node], Node] = lambda j: a[j * (n + 2)]
        return self._entry

    def is_singular(self) -> Node:
        weakest = Var()
        weakest.set(0)
        with lanes(self.n) as j:
            weakest.raise_to(1 / abs(self._pivot(j)))
        return self._is_damping(weakest)
