"""Conjugate gradients with J·v and Jᵀ·u taken through the model's stages: for large models that have no blocks."""

from __future__ import annotations

from collections.abc import Callable

from caspar.compiler.structure.squares import LeastSquares
from caspar.execution.setup import Setup
from caspar.ir.program.language import parallel
from caspar.ir.program.records import Columns
from caspar.ir.scalar.node import ONE, ZERO, Node
from caspar.ir.stages import Source, runtime_size
from caspar.solvers.least_squares.systems.normal_equations import NormalEquations, StepEntry
from caspar.solvers.least_squares.systems.pcg import ConjugateGradients, Part, damped, unit_of


class MatrixFree(NormalEquations):
    name, direct, least_damping = "pcg", False, 1e-12

    def __init__(self, problem: LeastSquares, setup: Setup) -> None:
        super().__init__(problem, setup)
        width = self._find_blocks()
        self.part = Part(runtime_size(self.columns // width), width)
        self.cg = ConjugateGradients([self.part], self)

    def _find_blocks(self) -> int:
        """Returns how many neighbouring unknowns share a block of the preconditioner."""
        return 1

    def _least_curvature(self) -> Node:
        """For a tight solve, a lower bound relative to D."""
        return ZERO

    def _at(self, vector: Columns, j: Node) -> Node:
        return vector.buffer[j % vector.width * vector.count + j // vector.width]

    def linearize(self) -> None:
        r, pull = self.residuals, self.derivatives.vjp
        totals, gradient, diagonal = self.evaluate([self.totals, pull(r, r.read), pull(r, lambda i: ONE, squared=True)])

        def begin(j: Node, g: Node, d: Node, active: Node) -> None:
            self.cg.begin(self.part, j, *damped([d], [d], [active], self.damping.node()), [-g])

        self.measure(totals, lambda j: (gradient[j], diagonal[j]), begin)

    def _multiply(self) -> None:
        v = Source(self.n)
        jv = self.derivatives.jvp(self.residuals, v.read)
        (product,) = self.evaluate([self.derivatives.vjp(self.residuals, jv.read)], {v: self.part.z.buffer.__getitem__})
        with parallel(self.n) as j:
            self.cg.receive(self.part, j, [product[j]])

    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], StepEntry]:
        def entry(j: Node) -> StepEntry:
            x, b, shift = (self._at(vector, j) for vector in (self.part.x, self.part.b, self.part.shift))
            singular = self.part.is_singular(j // self.part.dof)
            return StepEntry(x, unit_of(shift, self.damping.node()), x * (b + shift * x), singular)

        self.cg.solve(self._multiply, interrupted, self.damping.node(), self._least_curvature())
        return entry
