"""Give every node its place: just before its first use, or ahead of the loops on which it does not depend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count, filterfalse
from operator import add

from caspar.ir.program.statements import Block, Let, Serial, Statement, nested
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import Node

#: Leaves that are at hand everywhere.
AMBIENT = ("const", "size")


@dataclass
class _Scope:
    repeats: bool
    statements: list[Statement] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


def schedule(statements: Sequence[Statement], bound: Sequence[Node] = ()) -> list[Statement]:
    """The statements with a `Let` for each node that is used, and for no other. `bound` are defined already."""
    if not statements:
        return []
    everything = list(nested(statements))
    operands = {s: s.operands for s in everything if not isinstance(s, Let)}
    used = walk.nodes([x for group in operands.values() for x in group])
    pinned = {s.node for s in everything if isinstance(s, Let)}
    # Sethi-Ullman numbers: taking the more demanding argument first keeps few values live.
    demand: dict[Node, int] = {}
    for node in used:
        needs = sorted(map(demand.__getitem__, node.args), reverse=True)
        demand[node] = max(map(add, needs, count())) if needs else int(node.op != "const")
    scopes: list[_Scope] = []
    depth = dict.fromkeys([*bound, *(node for node in used if node.op in AMBIENT)], 0)

    def missing(node: Node) -> list[Node]:
        return sorted(filterfalse(depth.__contains__, node.args), key=demand.__getitem__, reverse=True)

    def define(node: Node, level: int) -> None:
        scopes[level].statements.append(Let(node))
        scopes[level].nodes.append(node)
        depth[node] = level

    def provide(roots: Sequence[Node]) -> None:
        if not (roots := [root for root in roots if root not in depth]):
            return
        innermost = len(scopes) - 1
        before_loops = [level for level in range(innermost) if scopes[level + 1].repeats]
        for node in walk.postorder(roots, missing):
            if node in pinned or not node.args:
                raise RuntimeError(f"{node} is used outside the block in which it was staged")
            guarded = node.op == "load" and node.args[0].op != "const"  # the index may be valid only in here
            if guarded or not before_loops:
                define(node, innermost)
            else:
                lowest = max(map(depth.__getitem__, node.args))
                define(node, next((level for level in before_loops if level >= lowest), innermost))

    def place(body: Sequence[Statement], index: Node | None = None) -> list[Statement]:
        scope = _Scope(repeats=index is not None)
        scopes.append(scope)
        if index is not None:
            depth[index] = len(scopes) - 1
        for statement in body:
            if isinstance(statement, Let):
                if statement.node in demand:
                    provide(statement.node.args)
                    define(statement.node, len(scopes) - 1)
                continue
            own = statement.index if isinstance(statement, Serial) else None
            provide([x for x in operands[statement] if x is not own])
            if isinstance(statement, Block):
                statement = replace(statement, body=place(statement.body, own))
            scope.statements.append(statement)
        for node in scope.nodes:
            del depth[node]
        return scopes.pop().statements

    return place(statements)
