"""Derivatives exactly on a kink. A smooth formula that is written with some, as 1 - cos‖w‖, gets its true ones."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from caspar.model.expr import Expr, Formula, apply, walk
from caspar.model.kinks import scattered
from caspar.model.norms import square_of_norm
from caspar.model.symbols import Offset


def by(e: Expr, step: Offset, order: int = 1) -> Expr:
    for _ in range(order):
        e = Formula("derivative", [e], step, e.axes + step.axes)
    return e


def differentiate(e: Expr, step: Offset, order: int) -> Expr:
    if order == 1 and all(part.op != "derivative" for part in walk([e])):
        return by(_rewritten(e, step, step, _centred), step)
    sides = _OneSided()
    direction = scattered(np.arange(step.size)).reshape(step.shape)
    sided = _rewritten(e, step, step + sides.along * direction, sides.rewrite)
    if not sides.used:
        return by(e, step, order)
    result = by(sided, step, order)
    return result + by(by(result, sides.bend), sides.radius) if "norm" in sides.used else result


def _rewritten(e: Expr, step: Offset, moved: Expr, rewrite: Callable[[Expr], Expr]) -> Expr:
    """e with `moved` for the step, and each operation that the step reaches rewritten."""
    new: dict[Expr, Expr] = {step: moved}
    for part in walk([e]):
        if any(arg in new for arg in part.args):
            args = [new.get(arg, arg) for arg in part.args]
            same = all(a is b for a, b in zip(args, part.args))
            copy = part if same else Formula(part.op, args, part.attr, part.axes)
            new[part] = rewrite(copy) if part.op == "apply" else copy
    return new.get(e, e)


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
    """Second derivatives in the limit from one direction, the same for all kinks. `along` is a step that way."""

    def __init__(self) -> None:
        self.along, self.radius, self.bend = (Offset(name, ()) for name in ("along", "radius", "bend"))
        self.used: set[str] = set()

    def rewrite(self, e: Expr) -> Expr:
        if e.attr in ("abs", "maximum", "minimum"):
            self.used.add("branch")
            a, b = (e.args[0], -e.args[0]) if e.attr == "abs" else e.args
            rate, acceleration = (apply("freeze", by(a - b, self.along, order)) for order in (1, 2))
            rises = apply("select", rate == 0, acceleration, rate) >= 0
            if e.attr == "abs":
                return _plus(e, a == 0, apply("select", rises, a, b))
            overtaken = rises if e.attr == "minimum" else ~rises  # of two that are equal, the first counts
            return apply(e.attr, _plus(a, (a - b == 0) & overtaken, b - a), b)
        if (square := square_of_norm(e)) is None:
            return e
        # The Hessian of F(y), y = √s, lacks (F'/y)·∇²s/2 at y = 0, whose limit is F''·∇²s/2. That is its derivative
        # by radius and bend, where y = radius + bend·s/2. The rate at which y grows weighs one norm against another.
        self.used.add("norm")
        rate = apply("freeze", apply("sqrt", by(square, self.along, 2) / 2))
        return _plus(e, (square == 0) & (rate > 0), rate * self.radius + self.bend * square / (2 * rate))
