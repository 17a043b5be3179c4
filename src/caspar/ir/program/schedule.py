"""Give every node its place: just before its first use, or ahead of the loops on which it does not depend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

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
    used = walk.nodes(x for s in nested(statements) if not isinstance(s, Let) for x in s.operands)
    live, pinned = set(used), {s.node for s in nested(statements) if isinstance(s, Let)}
    # Sethi-Ullman numbers: taking the more demanding argument first keeps few values live.
    demand: dict[Node, int] = {}
    for node in used:
        needs = sorted((demand[arg] for arg in node.args), reverse=True)
        demand[node] = max((need + k for k, need in enumerate(needs)), default=int(node.op != "const"))
    scopes: list[_Scope] = []
    depth = dict.fromkeys([*bound, *(node for node in used if node.op in AMBIENT)], 0)

    def missing(node: Node) -> list[Node]:
        return sorted((arg for arg in node.args if arg not in depth), key=demand.__getitem__, reverse=True)

    def define(node: Node, level: int) -> None:
        scopes[level].statements.append(Let(node))
        scopes[level].nodes.append(node)
        depth[node] = level

    def provide(roots: Sequence[Node]) -> None:
        for node in walk.postorder([root for root in roots if root not in depth], missing):
            if node in pinned or not node.args:
                raise RuntimeError(f"{node} is used outside the block in which it was staged")
            lowest = max(depth[arg] for arg in node.args)
            guarded = node.op == "load" and node.args[0].op != "const"  # the index may be valid only in here
            hoisted = [level for level in range(lowest, len(scopes) - 1) if scopes[level + 1].repeats]
            define(node, hoisted[0] if hoisted and not guarded else len(scopes) - 1)

    def place(body: Sequence[Statement], index: Node | None = None) -> list[Statement]:
        scope = _Scope(repeats=index is not None)
        scopes.append(scope)
        if index is not None:
            depth[index] = len(scopes) - 1
        for statement in body:
            if isinstance(statement, Let):
                if statement.node in live:
                    provide(statement.node.args)
                    define(statement.node, len(scopes) - 1)
                continue
            own = statement.index if isinstance(statement, Serial) else None
            provide([x for x in statement.operands if x is not own])
            if isinstance(statement, Block):
                statement = replace(statement, body=place(statement.body, own))
            scope.statements.append(statement)
        for node in scope.nodes:
            del depth[node]
        return scopes.pop().statements

    return place(statements)
