"""Conjugate gradients with J·v and Jᵀ·u taken through the model's stages: for large models that have no blocks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from caspar.compiler.codegen.kernels import Loader
from caspar.compiler.structure.squares import LeastSquares
from caspar.execution.setup import Setup
from caspar.ir.program.language import Buffer, Var, parallel
from caspar.ir.program.records import Columns
from caspar.ir.scalar.node import F64, FALSE, ONE, ZERO, Node, select
from caspar.ir.stages import Source, runtime_size
from caspar.solvers.least_squares.systems.normal_equations import NormalEquations, StepEntry
from caspar.solvers.least_squares.systems.pcg import ConjugateGradients, Part, damped, diagonal_of, unit_of


class MatrixFree(NormalEquations):
    name, direct, least_damping = "pcg", False, 1e-12

    def __init__(self, problem: LeastSquares, setup: Setup, most_products: int = 0) -> None:
        super().__init__(problem, setup)
        self._most_products = most_products
        self.budget = Var() if most_products else None
        width = self._find_blocks()
        self.part = Part(runtime_size(self.columns // width), width)
        self.cg = ConjugateGradients([self.part], self)

    def forget(self) -> None:
        if self.budget is not None:
            self.budget.set(runtime_size(self._most_products))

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

    def measure_blocks(self, totals: Buffer, gradient: Loader, gram: Callable[[Node], list[Node]]) -> None:
        """`gram(i)` loads the lower triangle of JᵀJ's block i. It also begins the conjugate gradients."""
        part, width = self.part, self.part.dof
        free, diagonal = Buffer("gradient", F64, self.n), Buffer("diagonal", F64, self.n)
        with parallel(part.count) as i:
            for k, square in enumerate(diagonal_of(gram(i), width)):
                free[i * width + k], diagonal[i * width + k] = gradient(i * width + k), square

        def keep(j: Node, g: Node, d: Node, active: Node) -> None:
            free[j], diagonal[j] = g, select(active, 0.0, d)

        self.measure(totals, lambda j: (free[j], diagonal[j]), keep)
        with parallel(part.count) as i:
            g, d = ([buffer[i * width + k] for k in range(width)] for buffer in (free, diagonal))
            self.cg.begin(part, i, *damped(gram(i), d, [FALSE] * width, self.damping.node()), [-x for x in g])

    def _multiply(self) -> None:
        v, part = Source(self.n), self.part
        jv = self.derivatives.jvp(self.residuals, v.read)
        (product,) = self.evaluate([self.derivatives.vjp(self.residuals, jv.read)], {v: partial(self._at, part.z)})
        with parallel(part.count) as i:
            self.cg.receive(part, i, [product[i * part.dof + k] for k in range(part.dof)])

    def solve(self, interrupted: Callable[[], Node]) -> Callable[[Node], StepEntry]:
        def entry(j: Node) -> StepEntry:
            x, b, shift = (self._at(vector, j) for vector in (self.part.x, self.part.b, self.part.shift))
            singular = self.part.is_singular(j // self.part.dof)
            return StepEntry(x, unit_of(shift, self.damping.node()), x * (b + shift * x), singular)

        products = self.cg.solve(self._multiply, interrupted, self.damping.node(), self._least_curvature())
        if self.budget is not None:
            self.budget.set(self.budget - products)
        return entry
