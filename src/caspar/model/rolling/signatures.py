"""Signatures: equal for expressions that differ only in their numbers and in the rows that they pick."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from caspar.ir.scalar.walk import postorder
from caspar.model.axis import AxisKind
from caspar.model.expr import Array, Constant, Expr
from caspar.model.rolling.bundles import Homes


def is_sum(e: Expr) -> bool:
    return e.op == "apply" and e.attr in ("add", "sub")


class Signatures:
    """`order` lists expressions with their arguments first. `uses` counts the users of each."""

    def __init__(self, order: Sequence[Expr], homes: Homes) -> None:
        self.homes = homes
        self.uses: Counter[Expr] = Counter()
        self.of: dict[Expr, int] = {}
        self._numbers: dict[Any, int] = {}
        self._copies: Counter[int] = Counter()
        self._addends: dict[int, int] = {}
        self._sign(order)

    def add(self, roots: Iterable[Expr]) -> None:
        known = self.of
        self._sign([e for e in postorder(roots, lambda e: () if e in known else e.args) if e not in known])

    def copies(self, e: Expr) -> int:
        """How many expressions are like e."""
        return self._copies[self.of[e]]

    def addends(self, e: Expr) -> int:
        return self._addends.get(self.of[e], 1)

    def _sign(self, order: Sequence[Expr]) -> None:
        of, numbers = self.of, self._numbers
        for e in order:
            plain = e.op == "apply" and e.attr != "pow"
            key = (e.attr if plain else (e.op, self.detail(e)), e.axes, *[of[arg] for arg in e.args])
            number = numbers.get(key)
            if number is None:
                number = numbers[key] = len(numbers)
                if is_sum(e):
                    self._addends[number] = min(sum(map(self.addends, e.args)), 1 << 40)
            of[e] = number
        self._copies.update(map(of.__getitem__, order))
        self.uses.update([arg for e in order for arg in e.args])

    def detail(self, e: Expr) -> Any:
        """What must agree, besides the operation, the axes and the arguments."""
        match e.op:
            case "view":
                return tuple(
                    (k, None if type(start) is int and self._lists_rows(e.args[0], axis) else start, step)
                    for axis, (k, start, step) in enumerate(e.attr)
                )
            case "number":
                return e.attr if isinstance(e.attr, bool) else None
            case "array":
                return e.integer if isinstance(e, Constant) else id(self.homes[e][0] if e in self.homes else e)
            case "apply" if e.attr == "pow" and e.args[1].op == "number":  # a square must still be seen as one
                return e.attr, e.args[1].attr
            case "rows":
                return e.attr.integer
            case "map":
                return None
            case "derivative" | "iterate" | "buffer":
                return id(e.attr)
        return e.attr

    def _lists_rows(self, e: Expr, axis: int) -> bool:
        """Whether an axis lists things. The entries of one thing are told apart, and so stay in one row."""
        if e.axes[axis].role != AxisKind.ENTRIES:
            return True
        stored = e.args if is_sum(e) else (e,)  # to be differentiated by, a symbol has a step added
        return axis == 0 and all(isinstance(x, Array) and x not in self.homes for x in stored)
