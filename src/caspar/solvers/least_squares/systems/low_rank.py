"""Conjugate gradients for a fit of U Vᵀ to a whole matrix. Every pass over its entries is a matrix product, even that
for the blocks of JᵀJ, which precondition each row of U and of V."""

from __future__ import annotations

import math
from collections.abc import Callable

from caspar.compiler.structure.squares import LeastSquares
from caspar.compiler.structure.strips import LARGEST_BLOCK
from caspar.execution.setup import Setup
from caspar.ir.program.language import Var, when
from caspar.ir.scalar.integers import linear
from caspar.ir.scalar.node import BOOL, Node
from caspar.ir.stages import Rule, Stage
from caspar.linalg.small_matrices import lower_pairs
from caspar.solvers.least_squares.systems.matrix_free import MatrixFree


class LowRank(MatrixFree):
    shrinking = 0.1

    def __init__(self, problem: LeastSquares, setup: Setup) -> None:
        super().__init__(problem, setup)
        self._moved = Var(BOOL)

    def move(self, stepped: Callable[[], Node]) -> None:
        super().move(stepped)
        self._moved.set(True)

    def _find_blocks(self) -> int:
        self._partials = [self.derivatives.partials(rule.values) for rule in self.residuals.rules]
        columns = (read.args[0] for rows in self._partials for row in rows for read in row)
        width = math.gcd(self.columns, *(c for column in columns for c in linear(column)[0].values()))
        return width if width <= LARGEST_BLOCK else 1

    def linearize(self) -> None:
        width, r = self.part.dof, self.residuals
        pairs = {pair: k for k, pair in enumerate(lower_pairs(width))}
        blocks = Stage(self.part.count * len(pairs))
        for rule, rows in zip(r.rules, self._partials):
            entries = list[tuple[Node, Node]]()
            for row in rows:
                own = [(x.args[0] // width, (x.args[0] % width).value, partial) for x, partial in row.items()]
                for block, a, x in own:
                    entries += [(block * len(pairs) + pairs[a, b], x * y) for i, b, y in own if i is block and b <= a]
            blocks.add(Rule.of(rule.loops, entries))
        with when(self._moved):
            totals, gradient, gram = self.evaluate([self.totals, self.derivatives.vjp(r, r.read), blocks])
        self._moved.set(False)
        self.measure_blocks(totals, gradient.__getitem__, lambda i: [gram[i * len(pairs) + k] for k in pairs.values()])
