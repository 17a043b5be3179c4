"""A user's function as a closed formula, for an operation that applies it again and again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from caspar.ir.scalar.walk import postorder
from caspar.model.expr import Array, Expr
from caspar.model.traversal import affected, replace, shallow_state, walk


@dataclass(eq=False)
class Body:
    """`result` reads nothing but the `bound` arrays, which the operation sets, and the `formals`, which stand for its
    last arguments. So the passes over a model see what a function uses, and never look inside it."""

    kind: str
    settings: tuple[Any, ...]
    bound: tuple[Expr, ...]
    formals: tuple[Expr, ...]
    result: Expr

    def __getstate__(self) -> dict[str, Any]:
        return shallow_state(vars(self), [self.result])


#: Equal bodies are one object, so that a Python loop over such operations is re-rolled.
_interned: WeakValueDictionary[Any, Body] = WeakValueDictionary()


def closed(kind: str, settings: tuple[Any, ...], bound: Sequence[Expr], result: Expr) -> tuple[Body, list[Expr]]:
    """The body of a traced function, and what it captures: the greatest parts that no bound array affects."""
    order = walk([result])
    inside = affected(order, bound)
    # The rows of a vmap in the function, and the steps of a derivative in it, are bound there too.
    while own := {e.attr for e in inside if e.op in ("map", "derivative")} - inside:
        inside = affected(order, inside | own)
    captured = [e for e in postorder([result], lambda e: e.args if e in inside else ()) if e not in inside]
    formals = tuple(Array(f"argument{k}", e.axes) for k, e in enumerate(captured))
    body = Body(kind, settings, tuple(bound), formals, replace([result], dict(zip(captured, formals)))[0])
    return _interned.setdefault(_structure(body), body), captured


def _structure(body: Body) -> Any:
    numbers: dict[Expr, int] = {}

    def number(x: Any) -> Any:
        return numbers.setdefault(x, len(numbers)) if isinstance(x, Expr) else x

    parts = walk([*body.bound, *body.formals, body.result])
    table = tuple((number(e), e.op, number(e.attr), e.axes, *map(number, e.args)) for e in parts)
    return body.kind, body.settings, table, number(body.result)
