"""The terms that an inequality bounds from above, whichever side they are written on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from caspar.model.expr import Constant, Expr, Formula

#: An expression, and whether the gap that it is in rises (1) or falls (-1) with it.
Place = tuple[Expr, int]


def constant_sign(e: Expr) -> int:
    """That of a constant whose entries all have the same, and else zero."""
    if isinstance(e, Constant):
        return int((e.value > 0).all()) - int((e.value < 0).all())
    return int(e.attr > 0) - int(e.attr < 0) if e.op == "number" else 0


def _slopes(e: Expr, sign: Callable[[Expr], int]) -> tuple[int, ...]:
    """For each argument, whether e rises or falls with it. Zero if that is not known."""
    match e.op, e.attr:
        case "apply", "add":
            return 1, 1
        case "apply", "sub":
            return 1, -1
        case "apply", "neg":
            return (-1,)
        case "apply", "mul":
            return sign(e.args[1]), sign(e.args[0])
        case "apply", "div":
            return sign(e.args[1]), 0
        case ("reduce", (_, "add", _)) | ("map", _):
            return (1,)
    return ()


class UpperBounded:
    """`terms` are the wanted parts with which a gap rises. Anything at least as large can safely stand for one."""

    def __init__(
        self, gaps: Iterable[Expr], wanted: Callable[[Expr], bool], factor_sign: Callable[[Expr], int] = constant_sign
    ) -> None:
        self._sign = factor_sign
        self.terms: list[Expr] = []
        self._order: list[Place] = []
        seen: set[Place] = set()
        pending = [((gap, 1), False) for gap in gaps][::-1]
        while pending:
            place, finished = pending.pop()
            if finished:
                self._order.append(place)
            elif place not in seen:
                seen.add(place)
                e, sign = place
                if sign > 0 and wanted(e):
                    self.terms.append(e)
                elif slopes := _slopes(e, factor_sign):
                    pending.append((place, True))
                    pending += [((arg, sign * slope), False) for arg, slope in zip(e.args, slopes) if slope][::-1]

    def replaced(self, substitutes: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
        """The gaps that change when the terms are replaced, among other expressions."""
        new: dict[Place, Expr] = {(term, 1): e for term, e in substitutes.items()}
        for e, sign in self._order:
            args = [new.get((arg, sign * slope), arg) for arg, slope in zip(e.args, _slopes(e, self._sign))]
            if any(a is not b for a, b in zip(args, e.args)):
                new[e, sign] = Formula(e.op, args, e.attr, e.axes)
        return {e: result for (e, sign), result in new.items() if sign > 0}
