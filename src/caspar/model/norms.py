"""Recognising norms, however they were written."""

from __future__ import annotations

from caspar.model.constraints import is_squares
from caspar.model.expr import Expr
from caspar.model.shaping import concatenate, spread


def has_fixed_size(e: Expr) -> bool:
    return None not in e.shape and all(row.attr.length is not None for row in e.free)


def square_of_norm(e: Expr) -> Expr | None:
    if e.op == "apply" and e.attr == "abs":
        return e.args[0] ** 2
    if e.op == "apply" and e.attr == "hypot":
        return e.args[0] ** 2 + e.args[1] ** 2
    halved = e.op == "apply" and (e.attr == "sqrt" or (e.attr == "pow" and e.args[1].attr == 0.5))
    return e.args[0] if (e.op, e.attr) == ("apply", "root") or (halved and is_squares(e.args[0])) else None


def squared_entries(square: Expr) -> Expr | None:
    """The terms whose squares add up to it, along a new last axis. None if they cannot be seen or counted."""
    parts, pending = [], [square]
    while pending:
        e = pending.pop()
        if (e.op, e.attr) == ("apply", "add"):
            pending += [arg for arg in e.args[::-1] if (arg.op, arg.attr) != ("number", 0)]
        elif e.op == "reduce" and e.attr[1] == "add" and (inner := squared_entries(e.args[0])) is not None:
            over = e.attr[0]
            kept = [k for k in range(inner.ndim - 1) if k not in over]
            parts.append(inner.transpose([*kept, *over, inner.ndim - 1]).reshape((*e.shape, -1)))
        elif e.op == "apply" and is_squares(e) and None not in e.shape and e.size:
            if (nested := square_of_norm(e.args[0])) is not None:  # it has a kink, and its square has none
                pending.append(nested)
            else:
                parts.append(e.args[0][..., None])
        else:
            return None
    whole = [a if a.shape[:-1] == square.shape else spread(a, (*square.axes, a.axes[-1])) for a in parts]
    return concatenate(whole, -1) if whole[1:] else next(iter(whole), None)
