"""Derivatives as expressions: those of f(x + δ), or of f(retract(x, δ)) on a manifold, at δ = 0."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

from caspar.errors import ModelError
from caspar.ir.scalar.node import building
from caspar.ir.scalar.walk import postorder
from caspar.model.axis import Axis, entries
from caspar.model.expr import Constant, Expr, Formula, asexpr, spelled
from caspar.model.symbols import Named, Offset, Symbol
from caspar.model.ties import by, differentiate
from caspar.model.traversal import replace, walk


@building()
def perturbed(e: Expr, x: Any) -> tuple[Expr, Offset]:
    """e with x moved by an offset of zero, and that offset. x is a symbol, a part of one, or a part of e."""
    x = asexpr(x)
    if None in x.shape:
        raise ModelError(f"Cannot differentiate by an array whose shape {x.shape} is not known yet")
    symbol = symbol_on_manifold(x)
    manifold = None if symbol is None else symbol.manifold
    step = Offset("step", _tangent_axes(x, symbol))
    bases = [part for part in postorder([x], _rearranged) if not _rearranged(part) and not _is_constant(part)]
    computed = {base for base in bases if not isinstance(base, Named) and not _is_row(base)}
    if not bases or (computed and not computed <= set(walk([e]))):
        raise ModelError("Can only differentiate by a symbol, entries of symbols, or a subexpression")
    # Each entry of x names one entry of a base, which e may also reach in other ways.
    steps = [step] if bases[0] is x else _carried(step, x, bases, symbol)
    moved = {base: manifold.nudge(base, own) if manifold else base + own for base, own in zip(bases, steps)}
    return replace([e], moved)[0], step


def _is_constant(e: Expr) -> bool:
    return isinstance(e, Constant) or e.op == "number"


def _is_row(e: Expr) -> bool:
    """Whether e is picked by the row number of a vmap, as the arguments of a mapped function are."""
    return e.op == "take" and any(index.free for index in e.args[1:])


def _rearranged(e: Expr) -> tuple[Expr, ...]:
    """The expressions whose entries e merely lists in another way."""
    if e.op == "concatenate":
        return e.args
    return e.args[:1] if e.op in ("view", "reshape", "take") and not _is_row(e) else ()


def symbol_on_manifold(x: Expr) -> Symbol | None:
    """The symbol, if it lies on a manifold and x is whole points of it."""
    picks = []
    while x.op in ("view", "take"):
        picks.append(x)
        x = x.args[0]
    if not isinstance(x, Symbol) or not x.manifold:
        return None
    return x if all(_keeps_last(pick, x.point_ndim) for pick in picks) else None


def tangent_of(x: Expr, step: Expr) -> Expr:
    """The part of a symbol's step that belongs to x, which is whole points of that symbol."""
    if x.op not in ("view", "take"):
        return step
    inner = tangent_of(x.args[0], step)
    attr = x.attr[: inner.ndim] if x.op == "view" else x.attr  # a tangent is one axis
    return Formula(x.op, [inner, *x.args[1:]], attr, _tangent_axes(x, symbol_on_manifold(x)))


def _keeps_last(e: Expr, n: int) -> bool:
    """Whether a view or a gather leaves the last n axes as they are."""
    if e.ndim < n or e.args[0].shape[-n:] != e.shape[-n:]:
        return False
    if e.op == "view":
        return e.attr[-n:] == tuple((k, 0, 1) for k in range(e.ndim - n, e.ndim))
    return len(e.args) - 1 <= e.args[0].ndim - n


def _tangent_axes(e: Expr, symbol: Symbol | None) -> tuple[Axis, ...]:
    return e.axes if symbol is None else (*e.axes[: -symbol.point_ndim], symbol.tangent_axes[-1])


def _carried(step: Offset, x: Expr, bases: list[Expr], symbol: Symbol | None) -> list[Expr]:
    """The step, carried back to each base through the rearrangement that made x: the transpose of that linear map."""

    def split(whole: Expr) -> list[Expr]:
        if len(bases) == 1:
            return [whole]
        return [whole[start:stop].reshape(base.shape) for base, (start, stop) in zip(bases, pairwise(ends))]

    # Several bases lie end to end, so that one sweep serves them all.
    ends = [0, *accumulate(base.size for base in bases)]
    inner = Offset("entries", _tangent_axes(bases[0], symbol) if len(bases) == 1 else (entries(ends[-1]),))
    linear = dict(zip(bases, split(inner)))
    for part in postorder([x], _rearranged):
        if _rearranged(part):
            args = [linear.get(arg, arg) for arg in _rearranged(part)]
            attr = part.attr[: args[0].ndim] if part.op == "view" else part.attr  # a tangent is one axis
            linear[part] = Formula(part.op, [*args, *part.args[len(args) :]], attr, _tangent_axes(part, symbol))
    return split(by((linear[x] * step).sum(), inner))


def derivative(e: Expr, x: Any, order: int) -> Expr:
    result = differentiate(*perturbed(e, x), order)
    return spelled(result, "hessian" if order == 2 else "jacobian" if e.ndim else "grad", e, asexpr(x))
