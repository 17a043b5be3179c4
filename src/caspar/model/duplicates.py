"""What a user wrote twice, as one expression: `(A @ x - b) @ (A @ x - b)` is then a square, and `x[i, 0]` and
`x[i, 1]` are entries of one block.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from caspar.model.expr import Constant, Expr, Formula
from caspar.model.inspection import note
from caspar.model.traversal import walk

#: Constants are compared in full only if they agree at about this many entries.
SAMPLES = 1024


class EqualConstants:
    """It looks at values without a `note`, since a model's key says which of its constants are equal."""

    def __init__(self) -> None:
        self._by_sample: dict[tuple[Any, ...], list[Constant]] = {}

    def first_like(self, e: Constant) -> Constant:
        sample = e._value.flat[:: e._value.size // SAMPLES + 1].tobytes()
        alike = self._by_sample.setdefault((e.shape, e._value.dtype, sample), [])
        first = next((other for other in alike if same_bits(other._value, e._value)), e)
        alike += [e] if first is e else []
        return first


def merge_duplicates(roots: Sequence[Expr]) -> list[Expr]:
    merged: dict[Expr, Expr] = {}
    formulas: dict[tuple[Any, ...], Expr] = {}
    constants = EqualConstants()
    for e in walk(roots):
        if isinstance(e, Constant):
            merged[e] = constants.first_like(e)
            if merged[e] is not e:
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
