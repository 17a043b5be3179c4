"""What the special functions' formulas are written with. They have no branches, so that all lanes run together."""

from __future__ import annotations

from collections.abc import Sequence

from caspar.ir.scalar.derive import forward
from caspar.ir.scalar.node import ONE, ZERO, Node, select


def polynomial(coefficients: Sequence[float], x: Node) -> Node:
    """Constant term first."""
    result = ZERO
    for c in reversed(coefficients):
        result = result * x + c
    return result


def size(x: Node) -> Node:
    """|x|, with the slope of the right side at zero."""
    return select(x < 0, -x, x)


def slope(y: Node, x: Node) -> Node:
    return forward([y], {x: ONE})[0]
