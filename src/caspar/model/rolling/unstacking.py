"""A function of `stack(items)`, entry by entry or row by row, is that function of each item.

The items stay whole arrays, so that those of one shape can be the trips of a loop.
"""

from __future__ import annotations

from itertools import accumulate

from caspar.ir.scalar.walk import postorder
from caspar.model.axis import Axis, entries
from caspar.model.expr import Expr, Formula
from caspar.model.rolling.bundles import FEWEST


def unstacked(e: Expr) -> list[Expr]:
    """Expressions whose entries, one after another, are those of e. Empty, unless it is made from many parts."""
    while e.op == "reshape":
        e = e.args[0]
    if not e.axes or None in e.shape or e.shape[0] < FEWEST:
        return []
    order = postorder([e], _along)
    joined = {x: parts for x in order if len(parts := _parts(x)) >= FEWEST}
    if not joined or any(None in x.shape for x in order):
        return []
    axes = [part.axes[0] for part in next(iter(joined.values()))]
    lengths = [axis.length or 0 for axis in axes]
    cut = {x: parts for x, parts in joined.items() if [len(part) for part in parts] == lengths}
    for x in order:
        if x in cut:
            continue
        if inner := _along(x):
            args = zip(*[cut[arg] if any(arg is y for y in inner) else [arg] * len(axes) for arg in x.args])
            cut[x] = [Formula(x.op, own, x.attr, (axis, *x.axes[1:])) for own, axis in zip(args, axes)]
        else:
            cut[x] = [_rows(x, start, axis) for start, axis in zip(accumulate(lengths, initial=0), axes)]
    return cut[e]


def _along(e: Expr) -> list[Expr]:
    """The arguments of which each row of e needs only the same row."""
    if e.op == "apply":
        return [arg for arg in e.args if arg.ndim == e.ndim and arg.axes[0].size != 1]
    return list(e.args) if e.op == "reduce" and 0 not in e.attr[0] and e.attr[2] else []


def _parts(e: Expr) -> list[Expr]:
    if e.op == "reshape" and e.ndim == 1 and e.args[0].op == "concatenate":
        return [Formula("reshape", [part], None, (entries(part.size),)) for part in _parts(e.args[0])]
    known = e.op == "concatenate" and e.attr == 0 and all(None not in part.shape for part in e.args)
    return list(e.args) if known else []


def _rows(e: Expr, start: int, axis: Axis) -> Expr:
    return Formula("view", [e], ((0, start, 1), *((k, 0, 1) for k in range(1, e.ndim))), (axis, *e.axes[1:]))
