"""Derivatives exactly on a kink. A smooth formula that is written with some, as 1 - cos‖w‖, gets its true ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from caspar.model.expr import Expr, Formula, apply
from caspar.model.kinks import scattered
from caspar.model.norms import square_of_norm
from caspar.model.symbols import Offset
from caspar.model.traversal import walk

#: These break where their argument is zero.
_AT_ZERO = ("abs", "sign", "i0e", "i1e")


def by(e: Expr, step: Offset, order: int = 1) -> Expr:
    for _ in range(order):
        e = Formula("derivative", [e], step, e.axes + step.axes)
    return e


def differentiate(e: Expr, step: Offset, order: int) -> Expr:
    parts, moving = walk([e]), set[Expr]([step])
    first = order == 1 and all(part.op != "derivative" for part in parts)
    result = by(_rewritten(e, step, step, _centred), step) if first else _from_side(e, step, order, 1, False)[1]
    moving.update(part for part in parts if not moving.isdisjoint(part.args))
    if not any(part.op == "apply" and part.attr == "sign" for part in moving):
        return result
    # Where the formula does not jump with its signs, they count as they are beside zero.
    values, slopes = zip(*(_from_side(e, step, order, way, True) for way in ((1, -1) if first else (1,))))
    continuous = ((values[0] == e) & (values[-1] == e))[(..., *[None] * (order * step.ndim))]
    return apply("select", continuous, (slopes[0] + slopes[-1]) / 2, result)


def _from_side(e: Expr, step: Offset, order: int, way: int, signs: bool) -> tuple[Expr, Expr]:
    """The limits of e and of its derivative."""
    sides = _OneSided(signs)
    direction = way * scattered(np.arange(step.size)).reshape(step.shape)
    sided = _rewritten(e, step, step + sides.along * direction, sides.rewrite)
    if not sides.used:
        return e, by(e, step, order)
    result = by(sided, step, order)
    return sided, result + by(by(result, sides.bend), sides.radius) if "norm" in sides.used else result


def _rewritten(e: Expr, step: Offset, moved: Expr, rewrite: Callable[[Expr], Expr]) -> Expr:
    """e with `moved` for the step, and each operation that the step reaches rewritten."""
    new: dict[Expr, Expr] = {step: moved}
    parts = walk([e])
    settled = {part.args[0] for part in parts if _has_side(part)}
    for part in parts:
        if any(arg in new for arg in part.args):
            args = [new.get(arg, arg) for arg in part.args]
            same = all(a is b for a, b in zip(args, part.args))
            copy = part if same else Formula(part.op, args, part.attr, part.axes)
            if part.op == "reduce" and part.attr[1:] == ("maximum", True) and args[0].attr != "freeze":
                new[part] = reduce(lambda a, b: rewrite(apply("maximum", a, b)), _entries(args[0], part.attr[0]))
            else:
                new[part] = rewrite(copy) if part.op == "apply" and part not in settled else copy
    return new.get(e, e)


def _entries(e: Expr, over: tuple[int, ...]) -> list[Expr]:
    places = (dict(zip(over, index)) for index in np.ndindex(*(e.shape[k] for k in over)))
    return [e[tuple(place.get(k, slice(None)) for k in range(e.ndim))] for place in places]


def _has_side(e: Expr) -> bool:
    """Whether e is f(a) plus its term for a == 0, as an earlier derivative leaves it."""
    if e.op != "apply" or e.attr != "add" or e.args[0].attr not in _AT_ZERO or e.args[1].attr != "select":
        return False
    tie = e.args[1].args[0]
    return tie.attr == "eq" and tie.args[0] is e.args[0].args[0]


def _plus(e: Expr, tie: Expr, term: Expr) -> Expr:
    """A sum, since the forms that avoid overflow do not reach through a choice."""
    return e + apply("select", tie, term, 0)


def _centred(e: Expr) -> Expr:
    """The mean of the two sides' slopes, as `abs` has. Such means add up rightly, and a choice of one side does not."""
    if e.attr not in ("maximum", "minimum"):
        return e
    a, b = e.args
    spread = abs(a - b) if e.attr == "maximum" else -abs(a - b)
    return apply(e.attr, _plus(a, a - b == 0, (b - a + spread) / 2), b)


class _OneSided:
    """Derivatives in the limit from one direction, the same for all kinks. `along` is a step that way."""

    def __init__(self, signs: bool) -> None:
        self._signs = signs
        self.along, self.radius, self.bend = (Offset(name, ()) for name in ("along", "radius", "bend"))
        self.used: set[str] = set()

    def rewrite(self, e: Expr) -> Expr:
        if e.attr in (*_AT_ZERO, "maximum", "minimum") and (self._signs or e.attr != "sign"):
            self.used.add("branch")
            a, b = (e.args[0], -e.args[0]) if e.attr in _AT_ZERO else e.args
            rate, acceleration = (apply("freeze", by(a - b, self.along, order)) for order in (1, 2))
            rises = (trend := apply("select", rate == 0, acceleration, rate)) >= 0
            if e.attr == "sign":
                return _plus(e, a == 0, apply("select", trend == 0, 0, apply("select", rises, 1, -1)))
            if e.attr in _AT_ZERO:
                size = apply("select", rises, a, b)  # i0e and i1e have the factor exp(-|a|)
                return _plus(e, a == 0, size if e.attr == "abs" else e * apply("expm1", -size))
            overtaken = rises if e.attr == "minimum" else ~rises  # of two that are equal, the first counts
            return apply(e.attr, _plus(a, (a - b == 0) & overtaken, b - a), b)
        if (square := square_of_norm(e)) is None:
            return e
        # The Hessian of F(y), y = √s, lacks (F'/y)·∇²s/2 at y = 0, whose limit is F''·∇²s/2. That is its derivative
        # by radius and bend, where y = radius + bend·s/2. The rate at which y grows weighs one norm against another.
        self.used.add("norm")
        rate = apply("freeze", apply("sqrt", by(square, self.along, 2) / 2))
        return _plus(e, (square == 0) & (rate > 0), rate * self.radius + self.bend * square / (2 * rate))
