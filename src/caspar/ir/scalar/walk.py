"""Walks over a graph. All are iterative: a model may be a million operations deep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from caspar.ir.scalar.node import DTYPES, F32, OPS, REAL, Node, remake

T = TypeVar("T")
_DONE = object()  # on a walk's stack, above an item whose children have all been seen


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything reachable from the roots, once each, children first."""
    order: list[T] = []
    seen: set[T] = set()
    stack: list[Any] = [*roots][::-1]
    while stack:
        item = stack.pop()
        if item is _DONE:
            order.append(stack.pop())
        elif item not in seen:
            seen.add(item)
            if below := [*children(item)]:
                stack += (item, _DONE, *below[::-1])
            else:
                order.append(item)
    return order


def nodes(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """The nodes under the roots, arguments first. The walk does not look inside `leaves`."""
    return postorder(roots, (lambda node: () if node in leaves else node.args) if leaves else attrgetter("args"))


def dependents(order: Sequence[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """Those nodes of a walk that are sources or depend on one."""
    found: set[Node] = set()
    for node in order:
        if is_source(node) or not found.isdisjoint(node.args):
            found.add(node)
    return found


def frontier(roots: Sequence[Node], inside: Callable[[Node], bool]) -> list[Node]:
    """The outermost nodes that are `inside`: those that a root is, or that some other kind of node uses."""
    return [node for node in postorder(roots, lambda node: () if inside(node) else node.args) if inside(node)]


def transform(roots: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """Rebuild from the leaves up, passing each rebuilt node through `change`."""
    new: dict[Node, Node] = {}
    for node in nodes(roots):
        new[node] = change(remake(node, [*map(new.__getitem__, node.args)]) if node.args else node)
    return [new[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    new = dict(replacements)
    for node in nodes(roots, replacements):
        if node not in new:
            new[node] = remake(node, [new[arg] for arg in node.args])
    return [new[root] for root in roots]


def expand(roots: Sequence[Node]) -> list[Node]:
    """Spell composite operations in simple ones. The result has the same values, but is not to be differentiated."""

    def spell(node: Node) -> Node:
        op = OPS.get(node.op)
        return op.expand(*node.args) if op and op.expand else node

    return transform(roots, spell)


def compute(node: Node, args: Sequence[Any]) -> Any:
    """NumPy's value of one operation or constant."""
    if node.op == "const":
        return DTYPES[node.type](node.value)
    if node.op == "cast":
        return args[0].astype(DTYPES[node.type])
    if node.type <= F32 and any(arg.type == F32 for arg in node.args):
        args = [value.astype(np.float32) if arg.type == REAL else value for arg, value in zip(node.args, args)]
    return OPS[node.op].value(*args)


def evaluate(roots: Sequence[Node], outside: Callable[[Node, list[Any]], Any]) -> list[Any]:
    """Values of expanded nodes, as arrays. `outside` gives those of leaves and loads, from their arguments'."""
    order = nodes(roots)
    uses = Counter([*roots, *(arg for node in order for arg in node.args)])
    values: dict[Node, Any] = {}
    with np.errstate(all="ignore"):
        for node in order:
            args = [values[arg] for arg in node.args]
            values[node] = (compute if node.op in OPS or node.op in ("const", "cast") else outside)(node, args)
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
    return [values[root] for root in roots]
