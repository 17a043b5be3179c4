"""What a user wrote twice, as one expression: `(A @ x - b) @ (A @ x - b)` is then a square, and `x[i, 0]` and
`x[i, 1]` are entries of one block.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from caspar.model.expr import Constant, Expr, Formula, walk
from caspar.model.inspection import note

#: Constants are compared in full only if they agree at about this many entries.
SAMPLES = 1024


def merge_duplicates(roots: Sequence[Expr]) -> list[Expr]:
    merged: dict[Expr, Expr] = {}
    formulas: dict[tuple[Any, ...], Expr] = {}
    constants: dict[tuple[Any, ...], list[Constant]] = {}
    for e in walk(roots):
        if isinstance(e, Constant):
            # Not to merge is right for any data, so the code depends only on the equalities that are found.
            sample = e._value.flat[:: e._value.size // SAMPLES + 1].tobytes()
            alike = constants.setdefault((e.shape, e.integer, sample), [])
            merged[e] = next((other for other in alike if same_bits(other._value, e._value)), e)
            if merged[e] is e:
                alike.append(e)
            else:
                note(merged[e], e)
        elif e.op == "number":
            merged[e] = formulas.setdefault((repr(e.attr),), e)
        elif e.op in ("array", "row"):
            merged[e] = e
        else:
            args = [merged[arg] for arg in e.args]
            key = (e.op, e.attr, e.axes, *args)
            if key not in formulas:
                unchanged = all(new is old for new, old in zip(args, e.args))
                formulas[key] = e if unchanged else Formula(e.op, args, e.attr, e.axes)
            merged[e] = formulas[key]
    return [merged[root] for root in roots]


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))
