"""Tangents where data pin an argument to a singular point, as t = 0 does in √(D·t), (t/τ)^β and erfc(x/√(D·t)).

The result does not depend on the unknowns there, though the chain rule gives ∞ · 0.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from functools import reduce
from operator import and_, or_

from caspar.ir.scalar.node import FALSE, TRUE, ZERO, Node, make, select

#: How many operations below the singular one a datum is looked for.
DEPTH = 7
#: These keep zero at zero and infinity at infinity.
_KEEPING = ("neg", "abs", "square", "sqrt", "opaque")
_DISTRIBUTIONS = ("erf", "erfc", "ndtr")
SINGULAR = frozenset(["sqrt", "pow", "atan2", *_DISTRIBUTIONS])


class Pins:
    """Reads the `tangents` found so far. Those below the `leaves` are not known."""

    def __init__(self, tangents: Mapping[Node, Node], leaves: Container[Node]) -> None:
        self._tangents, self._leaves = tangents, leaves

    def mend(self, y: Node, tangent: Node) -> Node:
        if y.op in _DISTRIBUTIONS:
            return select(self._infinite(y.args[0], DEPTH), 0.0, tangent)
        if (x := y.args[0]) not in self._tangents or (steep := y.args[1] < 1 if y.op == "pow" else TRUE) is FALSE:
            return tangent
        pinned = steep & self._zero(x, DEPTH)
        if y.op == "atan2":
            pinned &= self._zero(y.args[1], DEPTH)
        # This zero has y's derivatives, so that one by the datum itself is still not finite.
        return tangent if pinned is FALSE else select(pinned, make("drift", y) * self._tangents[x], tangent)

    def _zero(self, x: Node, depth: int) -> Node:
        return FALSE if (still := self._still(x, depth)) is FALSE else still & x.eq(0)

    def _still(self, x: Node, depth: int) -> Node:
        """A condition under which x is constant nearby."""
        if x not in self._tangents:
            return TRUE
        if not depth or x in self._leaves or x.op in ("maximum", "minimum"):
            return _vanishes(self._tangents[x], depth)
        each = [self._still(arg, depth - 1) for arg in x.args]
        factors = x.args if x.op == "mul" else x.args[:1] if x.op == "div" else ()
        zeros = [still & factor.eq(0) for factor, still in zip(factors, each) if still is not FALSE]
        return reduce(or_, zeros, reduce(and_, each))

    def _infinite(self, x: Node, depth: int) -> Node:
        if x not in self._tangents:
            return abs(x).eq(math.inf)
        if not depth or x in self._leaves:
            return FALSE
        if x.op in ("log", "log10", "reciprocal"):
            return self._zero(x.args[0], depth - 1)
        if x.op == "div":
            return self._infinite(x.args[0], depth - 1) | self._zero(x.args[1], depth - 1)
        if x.op in ("add", "sub", "mul", *_KEEPING):
            return self._infinite(x.args[0], depth - 1) | self._infinite(x.args[-1], depth - 1)
        return FALSE


def _vanishes(tangent: Node, depth: int) -> Node:
    """The condition that a tangent takes a branch that is zero, as that of max(t - t₀, 0) does before t₀."""
    if tangent.op != "select" or not depth:
        return TRUE if tangent is ZERO else FALSE
    condition, a, b = tangent.args
    return (condition & _vanishes(a, depth - 1)) | (~condition & _vanishes(b, depth - 1))
