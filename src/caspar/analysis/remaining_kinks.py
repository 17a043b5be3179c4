"""The kinks that could hold a minimum, and that the method has to take as they are."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from itertools import chain, repeat
from typing import NamedTuple

from caspar.ir.scalar.walk import postorder
from caspar.model.constraints import Formulation
from caspar.model.epigraph import Epigraph
from caspar.model.expr import PICKING, Expr
from caspar.model.monotone import Monotone, is_kink
from caspar.model.norms import has_fixed_size, square_of_norm
from caspar.model.printing import brief
from caspar.model.proximal import is_proximal
from caspar.model.reductions import as_greatest
from caspar.model.traversal import parts_of, place_of


class Setting(Enum):
    """What an expression is a part of. The value is why a kink there has no exact rewrite, and the remedy."""

    MONOTONE = ""
    #: Squared as it is, and a part of something that is squared or divided by.
    SQUARED, RESIDUAL = "is squared", "is inside a residual or a divisor. Smooth it, or solve for each side with bounds"
    EQUALITY = "is in an equality. Write an inequality if that will do, or solve for each side with bounds"
    WEIGHTED = "has weights of both signs. Write the rows with positive weights as a term of their own"
    CAPPED = "is under a function that levels off. Remove the cap, or smooth the kink"
    OTHER = (
        "is under a function that is not monotone, or is so only for a sign that its argument's form does not show. "
        "Rewrite that, smooth the kink, or solve for each side with bounds"
    )


#: An expression; whether the whole rises (1) or falls (-1) with it, if that is known; and its setting.
Part = tuple[Expr, int, Setting]


_SHARED = "its argument is also that of a kink with no exact rewrite. Unless the two cancel, smooth them"
_UNCOUNTED = "its count of rows is not known when compiling. Give the parameters their full shapes"


class Remaining(NamedTuple):
    kink: Expr
    why: str

    @property
    def may_cancel(self) -> bool:
        """As in max(z, 0) + log(1 + exp(-|z|)), which is smooth."""
        return self.why == _SHARED

    def __str__(self) -> str:
        return f"{brief(self.kink)} can hold a minimum at its kink, and {self.why}"


def remaining_kinks(problem: Formulation, method: str = "interior-point", rewritten: bool = True) -> list[Remaining]:
    """One for each in the source. Without `rewritten`, the interior point has found a weight of the other sign."""
    if not (suspects := _Suspects(problem).found()):
        return []
    rewrites = method in ("interior-point", "sqp")
    left = parts_of(Epigraph(problem).problem.rows)
    handled = parts_of(problem.rows) - left if rewrites and rewritten else set()
    if method == "admm":
        from caspar.solvers.admm.splitting import Splitting

        split = Splitting(problem)
        handled = parts_of(problem.rows) - parts_of([split.smooth, *(rows for _, rows in split.groups)])

    def why(e: Expr, setting: Setting) -> str:
        if e in left:
            if setting is not Setting.MONOTONE:
                return f"it {(Setting.OTHER if setting is Setting.SQUARED else setting).value}"
            return _SHARED if has_fixed_size(e) else _UNCOUNTED
        if not rewrites:
            return f'{method} does not rewrite it. Use method="interior-point"'
        return "no kink is rewritten while a weight of one is negative. Write such a term with a minus sign"

    found = {(place_of(e), e.op, e.attr): Remaining(e, why(e, setting)) for e, setting in suspects if e not in handled}
    return list(found.values())


class _Suspects(Monotone):
    def __init__(self, problem: Formulation) -> None:
        super().__init__(problem.variables)
        self._tops = [(problem.objective, 1, Setting.MONOTONE)]
        for c in (c for c in problem.constraints if c not in problem.guards):
            self._tops.append((c.gap, 0, Setting.EQUALITY) if c.equality else (c.gap, 1, Setting.MONOTONE))

    def found(self) -> list[tuple[Expr, Setting]]:
        return [(part[0], part[2]) for part in postorder(self._tops, self._parts) if self._can_hold(*part)]

    def _can_hold(self, e: Expr, sign: int, setting: Setting) -> bool:
        if not (self.has_kinks(e) and is_kink(e)) or sign == (1 if e.attr == "minimum" else -1):
            return False
        if square_of_norm(e) is None:
            return setting is not Setting.SQUARED or not _is_hinge(e)
        if setting in (Setting.SQUARED, Setting.RESIDUAL) or (e.attr == "abs" and self.rises_in_size(e.args[0])):
            return False
        return e.attr == "abs" or sign > 0 or setting is Setting.WEIGHTED  # a distance is seldom near zero by chance

    def _parts(self, part: Part) -> Sequence[Part]:
        e, sign, setting = part
        if not self.has_kinks(e) or _joins_smoothly(e):
            return ()
        inside = Setting.RESIDUAL if setting is Setting.SQUARED else setting
        unknown = inside if inside in (Setting.RESIDUAL, Setting.EQUALITY) else Setting.OTHER
        if is_proximal(e):
            return [(e.args[1], 0, unknown)]
        if e.spelling and e.spelling[0] == "interpolate":
            return [(arg, 0, unknown) for arg in e.spelling[1] if isinstance(arg, Expr)]
        if e.attr == "log" and e.args[0].attr == "abs":
            return [(e.args[0].args[0], 0, unknown)]
        if e.attr == "select" and self.moves(e.args[0]):  # the condition may keep a branch from its kink, as Huber's
            return ()
        if (e.attr == "pow" and e.args[1].op == "number" and e.args[1].attr > 1) or e.attr in ("cos", "cosh"):
            rises = sign * self.rises_in_size(e.args[0]) if e.attr == "pow" else 0
            return [(e.args[0], rises, Setting.SQUARED)]
        if (square := square_of_norm(e)) is not None and e.attr != "abs":
            return [(square, sign, inside)]
        if (found := as_greatest(e)) or e.attr in ("maximum", "minimum"):
            capped = inside is Setting.MONOTONE and sign == (1 if e.attr == "minimum" else -1)
            return [(arg, sign, Setting.CAPPED if capped else inside) for arg in (found[:1] if found else e.args)]
        if e.attr == "mul" and all(map(self.moves, e.args)) and any(map(_is_capped_size, e.args)):
            return ()  # Huber's again, as m·(|r| - m/2) with m = min(|r|, δ)
        if e.attr == "mul" and (rest := _without_signed_squares(e)) is not None:
            return [(factor, 0, unknown) for factor in rest]
        keeps = e.op in PICKING or e.op == "concatenate" or e.attr in ("opaque", "neg", "mul", "div", "select")
        parts = []
        for k, (arg, slope) in enumerate(zip(e.args, chain(self._slopes(e), repeat(0)))):
            if e.attr == "div" and k:
                parts.append((arg, 0, Setting.RESIDUAL))
            elif slope:
                parts.append((arg, sign * slope, setting if keeps else inside))
            elif e.attr in ("mul", "div") and not self.moves(e.args[1 - k]):
                parts.append((arg, 0, Setting.WEIGHTED if sign and setting is Setting.MONOTONE else setting))
            else:
                parts.append((arg, 0, unknown))
        return parts


def _is_hinge(e: Expr) -> bool:
    return e.op == "apply" and any((arg.op, arg.attr) == ("number", 0) for arg in e.args)


def _is_capped_size(e: Expr) -> bool:
    return e.attr == "minimum" and any(arg.attr == "abs" for arg in e.args)


def _joins_smoothly(e: Expr) -> bool:
    """Whether it is one of our own formulas, such as a loss, or is not differentiated."""
    own = e.written and e.written[2] and e.attr in ("abs", "maximum", "minimum")
    return bool(own) or e.attr in ("robust", "graduated", "freeze") or e.boolean


def _without_signed_squares(product: Expr) -> list[Expr] | None:
    """Its factors but for |a|, if a is among them too: a·|a| is smooth."""
    factors, pending = list[Expr](), [product]
    while pending and len(factors) < 8:
        e = pending.pop()
        if e.attr in ("mul", "neg"):
            pending += e.args
        else:
            factors.append(e)
    rest = [e for e in factors if not (e.attr == "abs" and any(_same(e.args[0], other) for other in factors))]
    return [*rest, *pending] if len(rest) < len(factors) else None


def _same(a: Expr, b: Expr, depth: int = 4) -> bool:
    """As `x[1] - wind` is a new expression each time that it is written."""
    if a is b or not depth or (a.op, len(a.args)) != (b.op, len(b.args)) or not (a.args or a.op == "number"):
        return a is b
    return repr(a.attr) == repr(b.attr) and all(_same(*pair, depth - 1) for pair in zip(a.args, b.args))
