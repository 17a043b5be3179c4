"""Vector operations for solvers. An expression is lazy, so each assignment or reduction is one parallel loop.

For example:

    x, r = Vector.new("x", n), Vector.new("r", n)
    x.assign(x + r * alpha)
    length = sqrt(r.dot(r))
"""

from __future__ import annotations

from collections.abc import Callable

from caspar.ir.program.language import Buffer, Var, lanes
from caspar.ir.scalar.node import F64, Node, Scalar, cast, make, node_of, select


class Vector:
    """`size` entries, given by a function of the index. One that lies in a buffer can be assigned to.

    A scalar operand is a number or a `Var`, and stands on the right.
    """

    def __init__(self, size: Scalar, entry: Callable[[Node], Scalar]) -> None:
        self.size, self._entry = node_of(size), entry
        self._store: Callable[[Node, Scalar], None] | None = None

    @staticmethod
    def new(name: str, size: Scalar) -> Vector:
        return Vector.of(Buffer(name, F64, size))

    @staticmethod
    def of(buffer: Buffer, size: Scalar | None = None, row: Scalar = 0) -> Vector:
        """A buffer, or one of its rows of `size` entries."""
        length = buffer.size if size is None else node_of(size)
        vector = Vector(length, lambda j: buffer[length * row + j])
        vector._store = lambda j, value: buffer.__setitem__(length * row + j, value)
        return vector

    def __getitem__(self, j: Node) -> Node:
        return node_of(self._entry(j))

    def __setitem__(self, j: Node, value: Scalar) -> None:
        assert self._store, "an expression cannot be assigned to"
        self._store(j, value)

    def _with(self, op: str, other: Vector | Scalar) -> Vector:
        return Vector(self.size, lambda j: make(op, self[j], other[j] if isinstance(other, Vector) else other))

    def __add__(self, other: Vector | Scalar) -> Vector:
        return self._with("add", other)

    def __sub__(self, other: Vector | Scalar) -> Vector:
        return self._with("sub", other)

    def __mul__(self, other: Vector | Scalar) -> Vector:
        return self._with("mul", other)

    def assign(self, value: Vector | Scalar) -> None:
        with lanes(self.size) as j:
            self[j] = value[j] if isinstance(value, Vector) else value

    def dot(self, other: Vector) -> Var:
        total = Var()
        total.set(0)
        with lanes(self.size) as j:
            total.add(self[j] * other[j])
        return total


def irregular(j: Node, seed: Scalar = 0) -> Node:
    """A number of either sign and a size from ½ to 1, in no pattern that a model's symmetry could share."""
    k = cast(j + 1, F64) + 0.37 * seed
    turns = k * (0.618034 * k - make("floor", 0.618034 * k) + 0.414214)
    share = turns - make("floor", turns)
    return select(share < 0.5, share - 1, share)
