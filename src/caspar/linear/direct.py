"""Exact steps for problems with few unknowns, in float64: by QR of the Jacobian, or by Cholesky of JᵀJ."""

from __future__ import annotations

from collections.abc import Callable

from caspar.graph.node import F64, TRUE, Node, maximum, select, sqrt
from caspar.linear.flat import Flat
from caspar.program.dense import solve_by_cholesky, solve_by_qr
from caspar.program.language import Buffer, Local, across, lane_sum, parallel, teams, when
from caspar.terms.setup import Setup
from caspar.terms.squares import LeastSquares
from caspar.terms.stage import Loop, Rule, Stage

#: D remembers this much of itself at each iteration. An unknown whose column has just collapsed (an exponential that
#: has died out) would otherwise be thrown far away; with a perfect memory, one that started steep could never move.
MEMORY = 0.5
#: The most unknowns in a row whose part of JᵀJ is written out entry by entry: the code grows as their square.
WIDEST = 16


class Direct(Flat):
    direct = True

    def __init__(self, problem: LeastSquares, setup: Setup) -> None:
        super().__init__(problem, setup)
        # The free gradient, D, and D^-½ or zero where an unknown is held. The step is found in those units.
        self.g, self.d, self.unit, self.step = (Buffer(name, F64, self.n) for name in ("g", "d", "unit", "step"))

    def forget(self) -> None:
        with parallel(self.n) as j:
            self.d[j] = 0.0

    def _keep(self, j: Node, gradient: Node, diagonal: Node, held: Node) -> None:
        d = select(held, 0.0, maximum(diagonal, MEMORY * self.d[j]))
        self.g[j], self.d[j], self.unit[j] = gradient, d, select(held, 0.0, 1 / sqrt(d))

    def _entry(self, j: Node) -> tuple[Node, Node]:
        scaled = self.step[j]
        step = scaled * self.unit[j]
        return step, self.damping * scaled * scaled - self.g[j] * step

    def _scaled(self, j: Node, value: Node) -> Node:
        unit = self.unit[j]
        return select(unit.eq(0), 0.0, value * unit)


class Qr(Direct):
    """Never squares the condition number, and stores the whole Jacobian."""

    name, least_damping = "qr", 1e-22

    def linearize(self) -> None:
        targets = [self.totals, self.residuals, self.derivatives.jacobian(self.residuals)]
        totals, self.r, self.jacobian = self.point.evaluate(targets)
        sums = Buffer("sums", F64, 2 * self.n)
        with teams(self.n, self.m * self.n) as (j, lane):
            gradient, diagonal = Local(F64), Local(F64)
            with across(lane, 0, self.m) as i:
                slope = self.jacobian[i * self.n + j]
                gradient.set(gradient + slope * self.r[i])
                diagonal.set(diagonal + slope * slope)
            sums[2 * j], sums[2 * j + 1] = lane_sum(gradient), lane_sum(diagonal)
        self.measure(totals, lambda j: (sums[2 * j], sums[2 * j + 1]), self._keep)

    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], tuple[Node, Node]]:
        m, n, rows = self.m, self.n, self.m + self.n
        a = Buffer("augmented", F64, rows * (n + 1))  # [J D^-½, -r] above [√damping I, 0]
        with teams(n + 1, rows * n) as (j, lane):
            with when(j < n), across(lane, 0, m) as i:
                a[j * rows + i] = self._scaled(j, self.jacobian[i * n + j])
            with when(j.eq(n)), across(lane, 0, m) as i:
                a[j * rows + i] = -self.r[i]
            with across(lane, 0, n) as i:
                a[j * rows + m + i] = select(i.eq(j), sqrt(self.damping), 0.0)
        solve_by_qr(a, rows, n, self.step)
        return self._entry


class Cholesky(Direct):
    """Adds up JᵀJ and Jᵀr in one pass over the rows, and stores nothing for a row that is narrow."""

    name, least_damping = "cholesky", 1e-14

    def linearize(self) -> None:
        n = self.columns
        totals, self.normal = self.point.evaluate([self.totals, self._normal_equations()])
        self.measure(totals, lambda j: (self.normal[j * (n + 1) + n], self.normal[j * (n + 2)]), self._keep)

    def _normal_equations(self) -> Stage:
        """Column j holds that of JᵀJ from the diagonal down, and then entry j of Jᵀr."""
        rules = self._from_rows() if self.problem.width <= WIDEST else self._from_jacobian()
        return Stage(self.n * (self.columns + 1), [rule for rule in rules if rule.values])

    def _from_jacobian(self) -> list[Rule]:
        """For rows that depend on many unknowns, J is stored after all."""
        n, jacobian = self.columns, self.derivatives.jacobian(self.residuals)
        a, b, i = Loop.over(n), Loop.over(n), Loop.over(self.m)
        slope, column = jacobian.read(i.index * n + a.index), a.index * (n + 1)
        return [
            Rule.of((a, b, i), [(column + b.index, slope * jacobian.read(i.index * n + b.index))]),
            Rule.of((a, i), [(column + n, slope * self.residuals.read(i.index))]),
        ]

    def _from_rows(self) -> list[Rule]:
        n, rules = self.columns, []
        for rule in self.residuals.rules:
            entries = []
            for r, row in zip(rule.values, self.derivatives.slopes(rule.values)):
                slopes = [(read.args[0], slope) for read, slope in row.items()]
                for a, x in slopes:
                    entries.append((a * (n + 1) + n, x * r))
                    entries += [(a * (n + 1) + b, x * y) for b, y in slopes if (b < a) is not TRUE]
            rules.append(Rule.of(rule.loops, entries))
        return rules

    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], tuple[Node, Node]]:
        n, a = self.n, Buffer("damped", F64, self.n * (self.n + 1))
        with teams(n, n * n) as (j, lane):
            with across(lane, j, n) as i:
                scaled = self._scaled(i, self._scaled(j, self.normal[j * (n + 1) + i]))
                a[j * (n + 1) + i] = scaled + select(i.eq(j), self.damping, 0.0)
            a[j * (n + 1) + n] = -self.g[j] * self.unit[j]
        solve_by_cholesky(a, n, self.step)
        return self._entry
