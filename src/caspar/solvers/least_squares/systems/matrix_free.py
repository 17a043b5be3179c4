"""Conjugate gradients with J·v and Jᵀ·u taken through the model's stages: for large models that have no blocks."""

from __future__ import annotations

from collections.abc import Callable

from caspar.compiler.structure.squares import LeastSquares
from caspar.execution.setup import Setup
from caspar.ir.program.language import Buffer, parallel
from caspar.ir.scalar.node import F64, FALSE, ONE, Node, select
from caspar.ir.stages import Source
from caspar.linalg.small_matrices import Ldl
from caspar.solvers.least_squares.systems.normal_equations import NormalEquations, StepEntry
from caspar.solvers.least_squares.systems.pcg import ConjugateGradients, Part, unit_of


class MatrixFree(NormalEquations):
    name, direct, least_damping = "pcg", False, 1e-12

    def __init__(self, problem: LeastSquares, setup: Setup) -> None:
        super().__init__(problem, setup)
        self.direction = Buffer("direction", F64, self.n)
        self.part = Part(self.n, 1, lambda j, v: self.direction.__setitem__(j, v[0]))
        self.cg = ConjugateGradients([self.part], self)

    def reset(self) -> None:
        super().reset()
        self.cg.reset()

    def linearize(self) -> None:
        r, pull = self.residuals, self.derivatives.vjp
        totals, gradient, diagonal = self.evaluate([self.totals, pull(r, r.read), pull(r, lambda i: ONE, squared=True)])

        def begin(j: Node, g: Node, d: Node, active: Node) -> None:
            shift = select(active, 0.0, self.damping * d)
            self.cg.begin(self.part, j, Ldl.of([d + shift], [active]), [shift], [-g])

        self.measure(totals, lambda j: (gradient[j], diagonal[j]), begin)

    def _multiply(self) -> None:
        v = Source(self.n)
        jv = self.derivatives.jvp(self.residuals, v.read)
        (product,) = self.evaluate([self.derivatives.vjp(self.residuals, jv.read)], {v: self.direction.__getitem__})
        with parallel(self.n) as j:
            self.cg.receive(self.part, j, [product[j]])

    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], StepEntry]:
        self.cg.solve(self._multiply, interrupted, self.damping.node())

        def entry(j: Node) -> StepEntry:
            x = self.part.x[j]
            return StepEntry(x[0], unit_of(self.part.shift[j][0], self.damping.node()), self.part.gain(j, x), FALSE)

        return entry
