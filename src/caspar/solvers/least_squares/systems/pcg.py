"""Preconditioned conjugate gradients for (A + damping · D) x = b, over vectors that are cut into blocks.

This is Chronopoulos and Gear's arrangement, in which a step has two passes over the vectors, not three.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_

from caspar.ir.program.language import Var, loop, parallel, when
from caspar.ir.program.records import Columns
from caspar.ir.scalar.node import BOOL, F64, INT, ZERO, Node, Scalar, dot, maximum, minimum, select, sqrt
from caspar.linalg.small_matrices import Ldl, Vector, lower_pairs, minus, plus, scaled
from caspar.solvers.least_squares.systems.system import SINGULAR, System

#: A solve ends when the preconditioned residual has shrunk by this much, and an undamped one by the second at least.
LOOSE, TIGHT = 1e-1, 1e-3
#: Early linear models are not worth solving well, so steps are limited. Each time the limit is reached it grows,
#: slowly at first, and doubling from DOUBLING_LIMIT on. A tight solve has TIGHT_LIMIT times as many.
FIRST_LIMIT, DOUBLING_LIMIT, LAST_LIMIT, TIGHT_LIMIT = 12, 120, 100_000, 8
STEPS_BETWEEN_POLLS = 8


def diagonal_of(lower: Vector, n: int) -> list[Node]:
    return [x for x, (a, b) in zip(lower, lower_pairs(n)) if a == b]


def damped(gram: Vector, diagonal: Vector, active: Vector, damping: Node) -> tuple[Ldl, Vector]:
    """The factors of a block plus damping · D, and that shift. Entries that no row depends on join the active set."""
    active = [a | (d <= 0) for a, d in zip(active, diagonal)]
    shift = [select(a, 0.0, damping * d) for a, d in zip(active, diagonal)]
    lower = [x + shift[a] if a == b else x for (a, b), x in zip(lower_pairs(len(shift)), gram)]
    return Ldl.of(lower, active, shift), shift


def is_singular(factor: Ldl, shift: Vector) -> Node:
    inverse_pivots = diagonal_of(factor.packed, factor.n)
    return reduce(or_, (SINGULAR * d * x > 1 for d, x in zip(shift, inverse_pivots)))


def unit_of(shift: Node, damping: Node) -> Node:
    """D^-½ from damping · D, or zero in the active set."""
    return select(shift > 0, sqrt(damping / shift), 0.0)


class Part:
    """`count` blocks of `dof` entries, with a block-diagonal preconditioner.

    `publish(i, v)` is given each block of `z`, the vector that A is to multiply next.
    """

    def __init__(self, count: Node, dof: int, publish: Callable[[Node, Vector], None] = lambda i, v: None) -> None:
        self.count, self.dof, self.publish = count, dof, publish
        self.factor = Columns("factor", F64, count, len(lower_pairs(dof)))
        # Solution, right-hand side, damping · D; residual, preconditioned residual z and A·z; direction p and A·p.
        self.x, self.b, self.shift, self.r, self.z, self.az, self.p, self.ap = (
            Columns(name, F64, count, dof) for name in ("x", "b", "shift", "r", "z", "az", "p", "ap")
        )

    def is_singular(self, i: Node) -> Node:
        return is_singular(Ldl(self.factor[i], self.dof), self.shift[i])

    def gain(self, i: Node, x: Vector) -> Node:
        """Twice the decrease that the undamped model gives block i, since each iterate x has xᵀ(A + λD)x = xᵀb."""
        return dot(x, plus(self.b[i], [d * v for d, v in zip(self.shift[i], x)]))


#: Solves for `r` of all parts, and hands on each block of the solution.
Preconditioner = Callable[[Callable[[Part, Node, Vector], None]], None]


class ConjugateGradients:
    """The diagonal blocks precondition it, unless a `preconditioner` is given. They measure the residual either way."""

    def __init__(self, parts: Sequence[Part], system: System, preconditioner: Preconditioner | None = None) -> None:
        self.parts, self.system, self._preconditioner = parts, system, preconditioner
        #: The residual's squared norm, in the inverse of the diagonal blocks; and in that of the preconditioner.
        self.residual = system.measurement()
        self.rz, self.zaz, self.limit = Var() if preconditioner else self.residual, Var(), Var()

    def begin(self, part: Part, i: Node, factor: Ldl, shift: Vector, b: Vector) -> None:
        """From inside a parallel loop: give block i its preconditioner, damping and right-hand side."""
        part.factor[i], part.shift[i], part.b[i] = factor.packed, shift, b
        part.x[i] = part.p[i] = part.ap[i] = [ZERO] * part.dof
        self._precondition(part, i, factor, b)

    def _precondition(self, part: Part, i: Node, factor: Ldl, r: Vector) -> None:
        part.r[i], z = r, factor.solve(r)
        self.residual.add(dot(r, z))
        if not self._preconditioner:
            part.z[i] = z
            part.publish(i, z)

    def _preconditioned(self, part: Part, i: Node, z: Vector) -> None:
        part.z[i] = z = [select(active, 0.0, x) for active, x in zip(Ldl(part.factor[i], part.dof).active(), z)]
        part.publish(i, z)
        self.rz.add(dot(part.r[i], z))

    def receive(self, part: Part, i: Node, product: Vector) -> None:
        """From inside a parallel loop: block i of A times the published vector."""
        z, factor = part.z[i], Ldl(part.factor[i], part.dof)
        az = [select(active, 0.0, y + d * v) for active, y, d, v in zip(factor.active(), product, part.shift[i], z)]
        part.az[i] = az
        self.zaz.add(dot(z, az))

    def solve(
        self, multiply: Callable[[], None], interrupted: Callable[[], Node], damping: Scalar, least: Scalar = 0.0
    ) -> Node:
        """`multiply` stages the product with A, and hands each block of it to `receive`. Returns how often it ran.

        A residual r hides a decrease of at most rᵀD⁻¹r / λ, where λ is the least curvature relative to D. That of A
        is known to be `least` or more. The damping counts too, unless the step is to stand for an undamped one.
        """
        steps, going, goal, alpha, beta, last_rz = Var(INT), Var(BOOL), Var(), Var(), Var(), Var()
        self.limit.set(maximum(self.limit, FIRST_LIMIT))
        system, enough = self.system, Var()
        damped = system.damping > system.undamped
        shrunk = select(damped, LOOSE, TIGHT) ** 2 * self.residual
        accurate = maximum(minimum(shrunk, system.accuracy**2), system.rounding**2)
        bounded = system.negligible * (least + select(damped, damping, 0.0))
        enough.set(select(system.tight, maximum(accurate, bounded), LOOSE**2 * self.residual))
        # A direction of very little curvature shows only in the last digits. A model that recedes always has some.
        goal.set(select(system.tight & ~system.recedes, maximum(system.rounding**2, bounded), enough))
        steps.set(0)
        self.zaz.set(0)
        going.set(self.residual > 0)
        with loop(lambda: going):
            if self._preconditioner:
                self.rz.set(0)
                self._preconditioner(self._preconditioned)
            multiply()
            first, rz = steps.eq(0), self.rz.node()
            beta.set(select(first, 0.0, rz / last_rz))
            curvature = self.zaz - select(first, 0.0, beta * rz / alpha)
            alpha.set(select(curvature > 0, rz / curvature, 0.0))
            last_rz.set(rz)
            self.residual.set(0)
            self.zaz.set(0)
            for part in self.parts:
                with parallel(part.count) as i:
                    a, b = alpha.node(), beta.node()
                    p, ap = plus(part.z[i], scaled(b, part.p[i])), plus(part.az[i], scaled(b, part.ap[i]))
                    x, r = plus(part.x[i], scaled(a, p)), minus(part.r[i], scaled(a, ap))
                    factor = Ldl(part.factor[i], part.dof)
                    part.p[i], part.ap[i], part.x[i] = p, ap, x
                    self._precondition(part, i, factor, r)
            steps.set(steps + 1)
            limit = self.limit * select(system.tight, TIGHT_LIMIT * system.effort, 1)
            going.set((self.residual > goal) & (abs(alpha) > 0) & (steps + 1 <= limit))
            with when((steps % STEPS_BETWEEN_POLLS).eq(0)):
                going.set(going & ~interrupted())
        system.unfinished.set(~(self.residual <= enough))
        with when(steps + 1 > self.limit):
            self.limit.set(minimum(self.limit * minimum(1 + self.limit / DOUBLING_LIMIT, 2), LAST_LIMIT))
        return steps.node()
