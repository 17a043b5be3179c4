"""`simplify`: a formula as the compiler sees it, after the graph's rewrites."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from caspar.compiler.lower.indices import scalar
from caspar.compiler.lower.lowering import Lowering
from caspar.compiler.lower.unrolling import every_entry
from caspar.ir.scalar import walk as graph
from caspar.ir.scalar.like_terms import collect
from caspar.ir.scalar.node import ONE, REAL, Node, building, const, is_number, leaf
from caspar.ir.stages import Input, at_zero, reread
from caspar.model.expr import Constant, Expr, apply, asexpr, spelled
from caspar.model.shaping import spread, stack
from caspar.model.traversal import replace

#: The most entries of a derivative that are written out.
ENTRIES = 256


@building()
def simplify(e: Any) -> Expr:
    """An expression of the same shape and value, with constants folded, like terms merged and stable forms used.

    A small derivative becomes its formula. Anything not elementwise, such as `A @ x`, stays, with simpler operands.
    """
    e = asexpr(e)
    operands_of = cache(_operands)
    nodes: dict[Expr, Node] = {}
    leaves: dict[Any, Node] = {}
    calls: dict[Node, Expr] = {}  # what is not elementwise is a leaf, the same for parts that are built alike
    for part in graph.postorder([e], operands_of):
        args = [nodes[x] for x in operands_of(part)]
        if part.op in ("number", "apply") and not part.spelling:
            nodes[part] = scalar(part.attr, args) if args else const(part.attr)
        elif part.op == "derivative" and args:
            nodes[part] = args[0]
        else:
            key = (_kind(part) if args or isinstance(part, Constant) else id(part), *args)
            nodes[part] = leaves.setdefault((*key, *(x.shape for x in (part, *operands_of(part)))), leaf())
            calls.setdefault(nodes[part], part)
    operands = [e, *(x for call in calls.values() for x in operands_of(call))]
    simpler = dict(zip(operands, _tidy([nodes[x] for x in operands])))
    formulas: dict[Node, Expr] = {}

    def rebuilt(old: Expr) -> Expr:
        new = _formula(simpler[old], formulas)
        new = new + 0 if new.boolean and not old.boolean else new
        return new if new.shape == old.shape else spread(new, old.axes)

    for node, call in calls.items():
        formulas[node] = _with_operands(call, {x: rebuilt(x) for x in operands_of(call)})
    return rebuilt(e)


def _operands(e: Expr) -> Sequence[Expr]:
    """What e is made of, as the user sees it. A derivative is made of its formula, if it has one."""
    if e.op == "derivative":
        entries = _written_out(e)
        return [_nested(entries, e.shape)] if entries else []
    if not e.spelling:
        return e.args
    return [x for arg in e.spelling[1] for x in (arg if isinstance(arg, list) else [arg]) if isinstance(x, Expr)]


def _kind(e: Expr) -> Any:
    """All that tells e from another expression with the same operands."""
    if isinstance(e, Constant):
        return e.value.dtype, e.value.tobytes()
    if e.spelling:
        name, args, options = e.spelling
        return name, repr([x for x in args if not isinstance(x, Expr | list)]), repr(options)
    return e.op, id(e.attr) if isinstance(e.attr, Expr) else e.attr, *(axis.size for axis in e.axes)


def _with_operands(e: Expr, new: dict[Expr, Expr]) -> Expr:
    def swapped(arg: Any) -> Any:
        return [*map(swapped, arg)] if isinstance(arg, list) else new[arg] if isinstance(arg, Expr) else arg

    (result,) = replace([e], new) if new else [e]
    if not new or not e.spelling:
        return result
    name, args, options = e.spelling
    return spelled(result, name, *map(swapped, args), **options)


def _written_out(e: Expr) -> list[Expr] | None:
    """The formula of each entry, if they are few and need no loop."""
    if e.free or None in e.shape or not 0 < e.size <= ENTRIES:
        return None
    lowering = Lowering()
    roots = _tidy(reread([lowering.entry(e, index) for index in every_entry(e.axes)], at_zero))
    formulas: dict[Node, Expr] = {}
    for node in graph.nodes(roots):
        if node.op == "read" and isinstance(node.value, Input) and node.args[0].op == "const":
            array = asexpr(node.value.array)
            if None in array.shape:
                return None
            formulas[node] = array[np.unravel_index(node.args[0].value, array.shape)]
        elif node.op in ("read", "checked", "size"):
            return None
    return [_formula(root, formulas) for root in roots]


def _nested(entries: list[Expr], shape: tuple[int, ...]) -> Expr:
    if not shape:
        return entries[0]
    n = len(entries) // shape[0]
    return stack([_nested(entries[k : k + n], shape[1:]) for k in range(0, len(entries), n)])


def _tidy(roots: Sequence[Node]) -> list[Node]:
    """Like terms merged, and reciprocals written as divisions. One merge can uncover another, so it takes two."""

    def readable(x: Node) -> Node:
        if x.op == "reciprocal":
            return ONE / x.args[0]
        for a, b in (x.args, x.args[::-1]) if x.op == "mul" else ():
            if a.op == "div" and is_number(a.args[0], 1):
                return b / a.args[1]
        return x

    return collect(collect(graph.transform(roots, readable), thorough=True), thorough=True)


def _formula(root: Node, formulas: dict[Node, Expr]) -> Expr:
    """The expression for a node, given those of the leaves."""
    for node in graph.nodes([root], formulas):
        if node not in formulas:
            formulas[node] = _operation(node, formulas)
    return formulas[root]


def _operation(node: Node, formulas: dict[Node, Expr]) -> Expr:
    if node.op == "const":
        return asexpr(node.value + 0 if node.type == REAL else node.value)  # adding zero turns -0 into 0
    args = list(node.args)
    if node.op == "neg" and args[0].op == "mul" and (factor := formulas[args[0]].args[0]).op == "number":
        return -factor.attr * formulas[args[0]].args[1]
    if node.op in ("add", "mul"):  # 2*x + 1
        args.sort(key=lambda x: (x.op == "const") == (node.op == "add"))
    first, *rest = (formulas[arg] for arg in args)
    if node.op == "add" and args[1].op == "const" and args[1].value < 0:
        return first - -args[1].value
    return first if node.op == "cast" else first**2 if node.op == "square" else apply(node.op, first, *rest)
