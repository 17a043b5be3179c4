"""Derivatives as expressions: those of f(x + δ), or of f(retract(x, δ)) on a manifold, at δ = 0."""

from __future__ import annotations

from typing import Any

from caspar.errors import ModelError
from caspar.model.expr import Expr, asexpr, replace, spelled, walk
from caspar.model.symbols import Named, Offset, Symbol


def perturbed(e: Expr, x: Any) -> tuple[Expr, Offset]:
    """e with x moved by an offset of zero, and that offset. x is a symbol, a part of one, or a part of e."""
    x = asexpr(x)
    if None in x.shape:
        raise ModelError(f"Cannot differentiate by an array whose shape {x.shape} is not known yet")
    if isinstance(x, Symbol) and x.manifold:
        step = Offset(x.name, x.tangent_axes)
        return replace([e], {x: x.manifold.move(x, step)})[0], step
    step = Offset("step", x.axes)
    bases = [] if isinstance(x, Named) else _bases(x)
    if bases:  # each entry of x names one entry of a symbol, which e may also reach in other ways
        return replace([e], _moved_entries(x, bases, step))[0], step
    if not isinstance(x, Named) and not any(part is x for part in walk([e])):
        raise ModelError("Can only differentiate by a symbol, entries of symbols, or a subexpression")
    return replace([e], {x: x + step})[0], step


def _bases(x: Expr) -> list[Named]:
    """The symbols of which x is a mere rearrangement; none if it is anything else."""
    parts = walk([x])
    if x.free or any(part.op not in ("view", "reshape", "concatenate", "take", "array", "number") for part in parts):
        return []
    return [part for part in parts if isinstance(part, Symbol)]


def _moved_entries(x: Expr, bases: list[Named], step: Offset) -> dict[Expr, Expr]:
    """Each base plus the step, carried back through the rearrangement that made x."""
    moved: dict[Expr, Expr] = {}
    for base in bases:
        inner = Offset(base.name, base.axes)
        (linear,) = replace([x], {base: inner})
        moved[base] = base + _slopes((linear * step).sum(), inner)
    return moved


def _slopes(e: Expr, step: Offset) -> Expr:
    return Expr("derivative", [e], step, e.axes + step.axes)


def derivative(e: Expr, x: Any, order: int) -> Expr:
    result, step = perturbed(e, x)
    for _ in range(order):
        result = _slopes(result, step)
    return spelled(result, "hessian" if order == 2 else "jacobian" if e.ndim else "grad", e, asexpr(x))
