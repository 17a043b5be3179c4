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
#: A constraint this stiff looks active, and the factors tell none apart that are stiffer than RESOLVED.
STIFF, RESOLVED = 1e3, 1e9
#: A gap that has shrunk to this share has closed.
CLOSED = 0.01


class Pairs:
    """One for each column and row. `sign` is that of a's change along the system's solution."""

    def __init__(self, size: Node) -> None:
        self.a, self._b, self._sign = (Buffer(name, F64, size) for name in ("a", "b", "sign"))
        #: The same, but kept positive.
        self._kept_a, self._kept_b = Buffer("kept_a", F64, size), Buffer("kept_b", F64, size)
        self._first_a, self._first_b = Buffer("first_a", F64, size), Buffer("first_b", F64, size)

    def set(self, j: Node, a: Scalar, b: Scalar, sign: Scalar = 1.0) -> None:
        self.a[j], self._b[j], self._sign[j] = a, b, sign
        self._kept_a[j], self._kept_b[j] = a, b
        self._first_a[j], self._first_b[j] = a, b

    def diagonal(self, j: Node) -> Node:
        return _diagonal(self._kept_a[j], self._kept_b[j])

    def is_open(self, j: Node) -> Node:
        return (self.diagonal(j) > 0) & (self.diagonal(j) < RIGID)

    def loosened(self, j: Node, factor: Node, is_bound: Node) -> Node:
        """The diagonal, further from the limit that it tends to.

        Of redundant constraints, the steps keep just enough, and make those stiffer than the factors resolve. The rest
        lose their force though their gaps close too. Both are undone. Stiffness is force over gap.
        """
        a, b, first_a, first_b = self.a[j], self._b[j], self._first_a[j], self._first_b[j]
        now, first = self.diagonal(j), _diagonal(first_a, first_b)
        stiffness, at_first = (select(is_bound, x, 1 / x) for x in (now, first))
        closed = select(is_bound, a < CLOSED * first_a, b < CLOSED * first_b)
        dropped = closed & (stiffness < at_first) & (at_first > STIFF)
        own = select(dropped, at_first, minimum(stiffness, maximum(at_first, RESOLVED)))
        holds = select(a < 0.5 * self._kept_a[j], is_bound, ~is_bound) | dropped | (own < stiffness)
        own = own * select(holds, 1 / factor, factor)
        return select((first > 0) & (first < RIGID) & (factor > 1), select(is_bound, own, 1 / own), now)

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


def _diagonal(a: Node, b: Node) -> Node:
    return select(b > 0, select(a > 0, minimum(b / a, RIGID), RIGID), 0.0)


def _positive(ratio: Node) -> Node:
    return maximum(ratio, minimum(-ratio, OVERSHOT))
