"""The degree of a template as a polynomial in the unknowns. It is infinite for anything that is no polynomial."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from caspar.ir.scalar import walk
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Source, Stage


def degree(roots: Sequence[Node], unknown: Container[Source]) -> float:
    """A stage that is read counts as one more unknown, as it is once it has been lifted."""
    found: dict[Node, float] = {}
    for x in walk.nodes(roots):
        args = [found[arg] for arg in x.args]
        if x.op == "read" and not args[0]:
            lifted = isinstance(x.value, Stage)
            found[x] = (1 if x.value.smooth else math.inf) if lifted else int(x.value in unknown)
        elif not any(args):
            found[x] = 0
        elif x.op in ("add", "sub", "neg", "opaque") or (x.op == "select" and not args[0]):
            found[x] = max(args)
        elif x.op == "mul" or (x.op == "div" and not args[1]):
            found[x] = sum(args)
        else:
            found[x] = 2 * args[0] if x.op == "square" else math.inf
    return max((found[root] for root in roots), default=0)
