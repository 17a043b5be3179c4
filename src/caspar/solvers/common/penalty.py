"""The constraints' part of an augmented Lagrangian (Powell, Hestenes and Rockafellar), as templates."""

from __future__ import annotations

import math
from collections.abc import Sequence

from caspar.compiler.problem import LoweredProblem
from caspar.compiler.structure.squares import Term
from caspar.execution.steps import Put
from caspar.ir.program.language import Buffer
from caspar.ir.scalar.node import Node, const, maximum, select, sqrt
from caspar.ir.stages import Loop, Rule, Source, Stage, runtime_size
from caspar.model.constraints import Formulation


class Penalty:
    """For each gap c with multiplier λ and weight ρ, (y² - λ²) / 2ρ, where y = max(λ + ρc, floor).

    The floor is 0 for an inequality and -∞ for an equality. The slope by c is y, so y is the next multiplier.
    """

    def __init__(self, model: LoweredProblem, problem: Formulation) -> None:
        self._constraints = problem.constraints
        self.gaps = model.stage([constraint.gap for constraint in problem.constraints])
        self.m = runtime_size(self.gaps.size.value) if self.gaps.size.op == "const" else self.gaps.size
        self.multiplier, self.weight, self.floor = (Source(self.m) for _ in range(3))

    def floors(self, buffer: Buffer) -> Put:
        constraints = self._constraints
        return Put(buffer, [-math.inf if c.equality else 0.0 for c in constraints], [c.rows for c in constraints])

    def value(self) -> Node:
        row = Loop.over(self.m)
        c, lam, rho, floor = (x.read(row.index) for x in (self.gaps, self.multiplier, self.weight, self.floor))
        value = select(lam + rho * c <= floor, -0.5 * lam * lam / rho, c * (lam + 0.5 * rho * c))
        return Stage(runtime_size(1), [Rule((row,), (const(0),), (value,))]).read(0)

    def terms(self) -> list[Term]:
        """The same as squares, up to a constant."""
        return [self._term(rule.loops, rule.indices, rule.values) for rule in self.gaps.rules]

    def _term(self, loops: tuple[Loop, ...], indices: Sequence[Node], gaps: Sequence[Node]) -> Term:
        residuals = []
        for i, c in zip(indices, gaps):
            rho = self.weight.read(i)
            residuals.append(maximum(self.multiplier.read(i) + rho * c, self.floor.read(i)) / sqrt(rho))
        return Term.of_squares(loops, residuals)
