"""Whether a formula is plainly convex, by the rules of composition."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from caspar.analysis.ranges import Ranges
from caspar.model.constraints import is_squares
from caspar.model.expr import Expr
from caspar.model.traversal import walk

#: Flags: what is both convex and concave is affine.
CONVEX, CONCAVE, AFFINE, CONSTANT = 1, 2, 3, 7
_LINEAR = ("view", "reshape", "concatenate", "map", "buffer", "take", "segment_sum")


def curvature(e: Expr, variables: Container[Expr], ranges: Ranges) -> int:
    kinds: dict[Expr, int] = {}
    norms: set[Expr] = set()
    for x in walk([e]):
        args, op = [kinds[arg] for arg in x.args], x.attr if x.op == "apply" else x.op
        every = int(np.bitwise_and.reduce([CONSTANT, *args]))
        if not x.args or every == CONSTANT:
            kind = AFFINE if x in variables else CONSTANT
        elif op in (*_LINEAR, "add", "opaque") or (op in ("reduce", "scan") and x.attr[1] == "add"):
            kind = every
        elif op in ("neg", "sub"):
            kind = _flipped(args[-1]) & (args[0] if op == "sub" else AFFINE)
        elif op in ("mul", "div") and CONSTANT in args[op == "div" :]:
            k = int(args[1] == CONSTANT)
            factor, other = ranges[x.args[k]], args[1 - k]
            signs = [other] * bool(np.any(factor.high > 0)) + [_flipped(other)] * bool(np.any(factor.low < 0))
            kind = int(np.bitwise_and.reduce([AFFINE, *signs]))
        elif op in ("root", "sqrt") and x.args[0] in norms:
            kind = CONVEX
        elif op in ("abs", "hypot") or (op == "pow" and x.args[1].op == "number" and x.args[1].attr in (2, 4, 6)):
            kind = CONVEX * (every & AFFINE == AFFINE)
        else:
            kind = every & (CONVEX if op in ("exp", "maximum") else CONCAVE if op in ("log", "sqrt", "minimum") else 0)
        kinds[x] = kind
        if (
            kind & CONVEX
            and x.op in ("apply", "reduce")
            and (op == "pow" or norms.issuperset(x.args))
            and is_squares(x)
        ):
            norms.add(x)
    return kinds[e]


def _flipped(kind: int) -> int:
    return kind if kind & AFFINE in (0, AFFINE) else kind ^ AFFINE
