"""Whether a cost of squares is written as χ², or as χ²/2."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from caspar.model.constraints import Formulation
from caspar.model.expr import Expr
from caspar.model.traversal import affected, walk


class Weight(NamedTuple):
    """A term's factors that do not move: how many are ½, and whether there are others."""

    halves: int = 0
    others: bool = False

    def times(self, factor: Expr, power: int = 1) -> Weight:
        number = factor.attr if factor.op == "number" else None
        if number == 0.5**power:
            return Weight(min(self.halves + 1, 2), self.others)
        return Weight(self.halves, self.others or number != 1)

    @property
    def errordef(self) -> float | None:
        return 0.5 if self.halves == 1 else None if self.halves or self.others else 1.0


class Squares:
    """A cost's terms, each as its factors that move and its weight."""

    def __init__(self, problem: Formulation) -> None:
        self._moving = affected(walk([problem.objective]), problem.variables)
        self._terms = list(self._expanded(problem.objective))

    @property
    def is_quadratic_form(self) -> bool:
        """As r @ W @ r is, which is no plain sum of squares."""
        return bool(self._terms) and all(len(parts) == 2 and parts[0] is parts[1] for parts, _ in self._terms)

    @property
    def errordef(self) -> float | None:
        """½ if each term has that factor, and 1 if none has any. Other weights may be 1/σ² as well as 1/2σ²."""
        found = {weight.errordef for _, weight in self._terms}
        return found.pop() if len(found) == 1 else None

    def _expanded(self, cost: Expr) -> Iterator[tuple[list[Expr], Weight]]:
        pending, seen = [(cost, Weight())], set()
        while pending:
            if (term := pending.pop()) in seen or term[0] not in self._moving:
                continue
            seen.add(term)
            parts, weight = self._factors(*term)
            if len(parts) == 1 and parts[0].op == "apply" and parts[0].attr in ("add", "sub"):
                pending += [(arg, weight) for arg in parts[0].args]
            else:
                yield parts, weight

    def _factors(self, term: Expr, weight: Weight) -> tuple[list[Expr], Weight]:
        parts, pending = list[Expr](), [term]
        while pending:
            e = _unviewed(pending.pop())
            op, args = e.attr if e.op == "apply" else e.op, [_unviewed(arg) for arg in e.args]
            if (op == "mul" and args[0] is args[1]) or (op == "pow" and (args[1].op, args[1].attr) == ("number", 2)):
                parts, weight = (parts + args[:1] * 2, weight) if e in self._moving else (parts, weight.times(e))
            elif op == "mul" and len(parts) <= 2:
                pending += args
            elif e not in self._moving:
                weight = weight.times(e)
            elif op == "div" and args[1] not in self._moving:
                pending.append(args[0])
                weight = weight.times(args[1], -1)
            elif op == "map" or (op == "reduce" and e.attr[1] == "add"):
                pending.append(args[0])
            else:
                parts.append(e)
        return parts, weight


def _unviewed(e: Expr) -> Expr:
    while e.op in ("view", "reshape"):
        e = e.args[0]
    return e
