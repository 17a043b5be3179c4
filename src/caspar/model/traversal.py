"""Walks over expressions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from caspar.ir.scalar.walk import postorder
from caspar.model.expr import Expr, Formula
from caspar.model.places import Place


def place_of(e: Expr) -> Place | None:
    """Where e was written, or else the nearest operation under it."""
    while e.written is None and e.args:
        e = e.args[0]
    return Place(*e.written[:2]) if e.written else None


def picked_from(e: Expr) -> Any:
    """The symbol or parameter of which e only picks entries, or None."""
    while e.op in ("view", "take") and not e.free:
        e = e.args[0]
    return e if getattr(e, "per_call", False) else None


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression under the roots, arguments first."""
    return postorder(roots, lambda e: e.args)


def parts_of(roots: Iterable[Expr]) -> set[Expr]:
    """As `walk`, in no order. Sets of whole levels are several times quicker."""
    seen = level = set(roots)
    while level:
        level = {arg for e in level for arg in e.args} - seen
        seen |= level
    return seen


def affected(order: Iterable[Expr], sources: Iterable[Expr]) -> set[Expr]:
    """The sources, and those expressions of a walk that depend on one."""
    found = set(sources)
    found.update(e for e in order if not found.isdisjoint(e.args))
    return found


def shallow_state(state: dict[str, Any], roots: Iterable[Expr]) -> dict[str, Any]:
    """An object's state for pickle, which recurses. With all expressions listed first, it never goes deep."""
    return {"_expressions": walk(roots)} | state


def replace(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """The roots with some subexpressions swapped for others of the same shape."""
    new = dict(replacements)
    for e in postorder(roots, lambda e: () if e in replacements else e.args):
        if e not in new and any(arg in new for arg in e.args):
            new[e] = Formula(e.op, [new.get(arg, arg) for arg in e.args], e.attr, e.axes)
    return [new.get(root, root) for root in roots]
