"""Which bounds and inequalities are active, where an interior point has left both slack and multiplier above zero.

Newton's steps on the local quadratic model drive each such product a·b to zero. They satisfy a⁺/a + b⁺/b = 1, and these
two ratios are Tapia's indicators: they tend to 0 and 1. Here a is what the KKT system solves for, a bound's slack or a
row's multiplier, so that b/a is on its diagonal.
"""

from __future__ import annotations

from caspar.ir.program.language import Buffer, when
from caspar.ir.scalar.node import F64, Node, Scalar, maximum, minimum, select

#: A diagonal from this on counts as infinite: the entry is held, or the row is dropped.
RIGID = 1e30
#: An indicator this near to 0 or 1 is settled. The error in a derivative is of the same order.
SETTLED = 1e-6
#: What a step would make negative shrinks to this share, or less.
OVERSHOT = 0.03


class Pairs:
    """One for each column and row. `sign` is that of a's change along the system's solution."""

    def __init__(self, size: Node) -> None:
        self.a, self._b, self._sign = (Buffer(name, F64, size) for name in ("a", "b", "sign"))
        #: The same, but kept positive.
        self._kept_a, self._kept_b = Buffer("kept_a", F64, size), Buffer("kept_b", F64, size)

    def set(self, j: Node, a: Scalar, b: Scalar, sign: Scalar = 1.0) -> None:
        self.a[j], self._b[j], self._sign[j] = a, b, sign
        self._kept_a[j], self._kept_b[j] = a, b

    def diagonal(self, j: Node) -> Node:
        a, b = self._kept_a[j], self._kept_b[j]
        return select(b > 0, select(a > 0, minimum(b / a, RIGID), RIGID), 0.0)

    def is_open(self, j: Node) -> Node:
        return (self.diagonal(j) > 0) & (self.diagonal(j) < RIGID)

    def fall(self, j: Node) -> Node:
        """How far b falls in a step that leaves a as it is, times the sign."""
        return select(
            self.is_open(j), self._sign[j] * (self._b[j] - (self._kept_a[j] - self.a[j]) * self.diagonal(j)), 0.0
        )

    def step(self, j: Node, change: Node) -> Node:
        """Take a full step, and return how far the pair is from being settled."""
        a, b, is_open = self._kept_a[j], self._kept_b[j], self.is_open(j)
        ratio = (self.a[j] + self._sign[j] * change) / a
        doubt = select(is_open, minimum(abs(ratio), abs(1 - ratio)), 0.0)
        with when(is_open):
            self.a[j], self._b[j] = a * ratio, b * (1 - ratio)
            with when(doubt > SETTLED):
                self._kept_a[j], self._kept_b[j] = a * _positive(ratio), b * _positive(1 - ratio)
        return doubt


def _positive(ratio: Node) -> Node:
    return maximum(ratio, minimum(-ratio, OVERSHOT))
