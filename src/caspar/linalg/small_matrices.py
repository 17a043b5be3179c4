"""Matrices small enough to live in registers. These build nodes; they stage no statements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from caspar.ir.scalar.node import Node, dot, make, select, sqrt, total

Vector = Sequence[Node]


def lower_pairs(n: int) -> list[tuple[int, int]]:
    """The order in which the lower triangle of a symmetric matrix is listed."""
    return [(i, j) for i in range(n) for j in range(i + 1)]


def plus(a: Vector, b: Vector) -> list[Node]:
    return [x + y for x, y in zip(a, b, strict=True)]


def minus(a: Vector, b: Vector) -> list[Node]:
    return [x - y for x, y in zip(a, b, strict=True)]


def scaled(factor: Node, a: Vector) -> list[Node]:
    return [factor * x for x in a]


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    return list(zip(*rows))


def times(a: Sequence[Vector], b: Sequence[Vector]) -> list[list[Node]]:
    return [[dot(row, column) for column in transposed(b)] for row in a]


@dataclass(frozen=True)
class Ldl:
    """L·D·Lᵀ, packed as a lower triangle with 1/D on the diagonal. An entry whose 1/D is zero stays at zero."""

    packed: Vector
    n: int

    @classmethod
    def of(cls, lower: Vector, active: Vector, floor: Vector | None = None) -> Ldl:
        """Factorise, leaving out the entries in the active set. Rounding may not push a pivot below its `floor`."""
        n = len(active)
        a = {(i, j): select(active[i] | active[j], 0.0, x) for (i, j), x in zip(lower_pairs(n), lower)}
        for k in range(n):
            pivot = a[k, k] if floor is None else make("maximum", a[k, k], floor[k])
            a[k, k] = select(active[k] | (pivot <= 0), 0.0, make("reciprocal", pivot))
            column = {i: a[i, k] for i in range(k + 1, n)}
            for i in column:
                a[i, k] = column[i] * a[k, k]
                for j in range(k + 1, i + 1):
                    a[i, j] -= a[i, k] * column[j]
        return cls(list(a.values()), n)

    def _at(self, i: int, j: int) -> Node:
        return self.packed[i * (i + 1) // 2 + j]

    def active(self) -> list[Node]:
        return [self._at(k, k).eq(0) for k in range(self.n)]

    def _forward(self, b: Vector) -> list[Node]:
        x: list[Node] = []
        for i in range(self.n):
            x.append(b[i] - total(self._at(i, j) * x[j] for j in range(i)))
        return x

    def whiten(self, b: Vector) -> list[Node]:
        """D^-½ L⁻¹ b."""
        return [x * sqrt(self._at(i, i)) for i, x in enumerate(self._forward(b))]

    def solve(self, b: Vector) -> list[Node]:
        x = self._forward(b)
        for i in reversed(range(self.n)):
            x[i] = x[i] * self._at(i, i) - total(self._at(j, i) * x[j] for j in range(i + 1, self.n))
        return x

    def diagonal(self) -> list[Node]:
        """The diagonal of the matrix that was factorised."""
        d = [select(self._at(k, k) > 0, make("reciprocal", self._at(k, k)), 0.0) for k in range(self.n)]
        return [d[i] + total(self._at(i, k) ** 2 * d[k] for k in range(i)) for i in range(self.n)]
