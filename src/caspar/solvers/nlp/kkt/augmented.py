"""The KKT matrix as it stands, by a sparse LDLᵀ with static pivots.

A pivot that is too small is replaced, which adds some E to the matrix. Refinement undoes that only if ‖E K⁻¹‖ is small,
and the entries of K do not tell: along a chain of N integrators of order p, they are all near one while K⁻¹ reaches
N²ᵖ. So where a solve fails, K is equilibrated by its inverse, which is probed with the factors in hand, and factorised
again. In that scale the same E is harmless.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from caspar.execution.binding import Binding
from caspar.ir.program.language import Procedure, Var, break_if, clear, lanes, loop, otherwise, parallel, when
from caspar.ir.program.vectors import Vector
from caspar.ir.scalar.node import F64, INT, Node, Scalar, cast, finite, make, maximum, minimum, select, sqrt
from caspar.linalg.sparse.placement import sparse_ldl
from caspar.linalg.sparse.setup import Pattern
from caspar.solvers.nlp.kkt.model import Model
from caspar.solvers.nlp.kkt.system import KKTSystem

#: The inverse is probed with so many vectors, and one solve may factorise again so many times.
PROBES, ESCALATIONS = 2, 6
#: After so many escalations in vain, none is tried until the next equilibration.
FAILURES = 2


def _scaled(value: Node, factor: Node) -> Node:
    return select(factor.eq(0), 0.0, value * factor)  # what is left out may have infinite slopes


class AugmentedSystem(KKTSystem):
    def __init__(self, model: Model, n: Node | None = None, load: Callable[[Binding], Pattern] | None = None) -> None:
        """It may take only `n` of the columns. Then `load` fills the model's tables of entries with those."""
        super().__init__()
        self.model, self.n = model, model.n if n is None else n
        self.size = self.n + model.m
        count = self.size + model.hessian_count + model.jacobian_count
        dense = model.dense and model.dense._replace(entry=self._dense_entry)
        self._ldl = sparse_ldl(self.size, count, model.setup, load or model.structure.load, model.needs, dense=dense)
        self._ldl.interrupted = model.progress.interrupted
        self._scale, self._diagonal, self._rhs = (Vector.new(name, self.size) for name in ("scale", "diagonal", "rhs"))
        self._kept = Vector.new("kept", self.size)
        self._wanted, self._needed, self._with_hessian, self._with_jacobian, self._failures = (Var() for _ in range(5))
        self._assemble, self._factorise = Procedure(self._scale_entries), Procedure(self._factorise_scaled)
        self._solve = Procedure(self._solve_or_escalate)

    def equilibrate(self, scale: Callable[[Node], Node]) -> None:
        with parallel(self.size) as j:
            self._scale[j] = scale(j)
        clear(self._failures)

    def assemble(self, hessian: Scalar = True, jacobian: Scalar = True) -> None:
        self._with_hessian.set(hessian)
        self._with_jacobian.set(jacobian)
        self._assemble()

    def _scale_entries(self) -> None:
        model, entries, scale = self.model, self._ldl.entries, self._scale

        with parallel(model.hessian_count) as k:
            i, j, place = model.hessian_entries[k]
            entries[self.size + k] = _scaled(model.hessian[place], self._with_hessian * scale[i] * scale[j])
        with parallel(model.jacobian_count) as k:
            i, j, place = model.jacobian_entries[k]
            factor = self._with_jacobian * scale[self.n + i] * scale[j]
            entries[self.size + model.hessian_count + k] = _scaled(model.jacobian[place], factor)

    def _dense_entry(self, i: Node, k: Node) -> Node:
        """These are not copied. The scale and the Hessian's weights do not change before the next `assemble`."""
        assert self.model.dense
        start, scale = self.model.structure.dense_start, self._scale
        return _scaled(self.model.dense.entry(i, k), self._with_hessian * scale[start + i] * scale[start + k])

    def set_diagonal(self, j: Node, value: Node) -> None:
        self._diagonal[j] = value

    def factorise(self, tolerance: Scalar = 0.0) -> None:
        self._ldl.regularisation.set(tolerance)
        self._factorise()

    def _factorise_scaled(self) -> None:
        ldl, model = self._ldl, self.model
        with lanes(self.size) as j:
            scale = self._scale[j]
            ldl.entries[j] = select(j < self.n, 1.0, -1.0) * select(scale > 0, self._diagonal[j] * scale * scale, 1.0)
        ldl.factor()
        with when(ldl.cut_short):  # the first reason stands, so nothing can be concluded after this
            model.progress.stop_if_interrupted()
        self.has_inertia.set(ldl.positive.eq(self.n) & ldl.negative.eq(model.m))

    def set_rhs(self, j: Node, value: Node) -> None:
        self._rhs[j] = value

    def solve(self, wanted: Scalar, needed: Scalar) -> None:
        self._wanted.set(wanted)
        self._needed.set(needed)
        self._solve()

    def solution(self, j: Node) -> Node:
        return self._ldl.solution[j] * self._scale[j]

    def _solve_or_escalate(self) -> None:
        """If no scale helps, the matrix is singular. The first one is then taken back."""
        ldl, scale, rounds = self._ldl, self._scale, Var(INT)
        rounds.set(0)
        with loop():
            with lanes(self.size) as j:
                ldl.rhs[j] = select(scale[j] > 0, self._rhs[j] * scale[j], 0.0)
            ldl.tolerance.set(self._wanted)
            ldl.solve()
            self.residual.set(ldl.residual)
            accurate = ~(ldl.residual > maximum(self._needed, self._wanted)) & (self.has_inertia | rounds.eq(0))
            break_if(accurate | ldl.cut_short | (rounds > ESCALATIONS) | (self._failures >= FAILURES))
            with when(rounds.eq(0)):
                self._kept.assign(scale)
            with when(rounds < ESCALATIONS):
                self._equilibrate_inverse()
            with otherwise():
                scale.assign(self._kept)
                self._failures.set(self._failures + 1)
            self._assemble()
            self._factorise()
            rounds.set(rounds + 1)

    def _equilibrate_inverse(self) -> None:
        """One sweep of Ruiz's (2001) on K⁻¹, whose rows' norms are estimated from products with irregular signs."""
        ldl, squares, probe = self._ldl, Vector.new("squares", self.size), Var()
        squares.assign(0.0)
        probe.set(0)
        ldl.tolerance.set(math.inf)
        with loop(lambda: probe < PROBES):
            with parallel(self.size) as j:
                ldl.rhs[j] = make("sin", (cast(j, F64) + 1) * (j + probe + 1))
            ldl.solve()
            solution = Vector.of(ldl.solution, self.size)
            squares.assign(squares + solution * solution)
            probe.set(probe + 1)
        with lanes(self.size) as j:
            factor = sqrt(sqrt(squares[j]))
            self._scale[j] *= select(finite(factor), minimum(maximum(factor, 1e-8), 1e8), 1.0)
