"""`Prior`: what rows that are gone have said about the unknowns that are left."""

from __future__ import annotations

from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.ir.scalar import walk
from caspar.ir.scalar.node import const, node_of
from caspar.model.calculus import symbol_on_manifold
from caspar.model.expr import Expr, Formula, Wrapper
from caspar.model.geometry.group import GroupManifold
from caspar.model.losses import least_squares
from caspar.model.symbols import Parameter, Symbol
from caspar.model.traversal import picked_from
from caspar.model.vectorize import vmap

#: Its matrix is dense, and each of its rows is written out.
MOST_UNKNOWNS = 200
#: Rows enough for any slice, and a multiple of any small step.
MANY = 720_720_000
#: Parts of unknowns, each with its symbol.
Picks = list[tuple[Symbol, Expr]]


def picks(given: Any, what: str) -> Picks:
    """One part of an unknown, or a list of some, each with its symbol. On a manifold they must be whole points."""
    parts = []
    for item in given if isinstance(given, list | tuple) else [given]:
        e = item.data if isinstance(item, Wrapper) else item
        x = picked_from(e) if isinstance(e, Expr) else None
        if not isinstance(x, Symbol) or (x.manifold and symbol_on_manifold(e) is None):
            raise ModelError(f"{what} takes symbols, rows of them such as poses[:2], or a list of those; got {item!r}")
        parts.append((x, e))
    return parts


def counted(parts: Picks) -> Picks:
    """Each with a fixed shape. Of a symbol that grows, a slice such as x[:2] or x[-2:] is to have all its rows."""
    return [(x, _by_indices(x, e) if None in e.shape else e) for x, e in parts]


def _by_indices(x: Symbol, e: Expr) -> Expr:
    if e.op == "view" and e.args[0] is x and e.attr[0][0] == 0 and None not in e.shape[1:]:
        step, ends = e.attr[0][2], [node_of(e.attr[0][1]), node_of(e.axes[0].size)]
        (start, count), (later, same) = (
            [end.value for end in walk.substitute(ends, {node_of(x.axes[0].size): const(n)})] for n in (MANY, 2 * MANY)
        )
        if count == same:
            rows = x[start - (later - start) + step * np.arange(count)]
            whole = all(own == (k, 0, 1) for k, own in enumerate(e.attr) if k) and e.axes[1:] == x.axes[1:]
            return rows if whole else Formula("view", [rows], ((0, 0, 1), *e.attr[1:]), (rows.axes[0], *e.axes[1:]))
    raise ModelError(f"A Prior is on a fixed number of unknowns, such as x[:2], or x[i] for 2 indices i; got {e}")


class Prior(Expr):
    """The cost ½‖root @ (unknowns ⊖ centre) + offset‖², in which `centre`, `root` and `offset` are parameters.

    `unknowns` is a symbol, some of its rows, or a list of those; they are taken flat, one after another. In a group,
    x ⊖ c is (c.inverse() @ x).log(). `root` is zero until it is given a value, as by `Result.marginalize`.
    """

    __slots__ = ("centre", "offset", "parts", "root")

    def __init__(self, unknowns: Any, name: str = "prior") -> None:
        self.parts = counted(picks(unknowns, "A Prior"))
        if not self.parts or not all(e.size for _, e in self.parts):
            raise ModelError("A Prior needs some unknowns")
        groups = [x.manifold.group if isinstance(x.manifold, GroupManifold) else None for x, _ in self.parts]
        neutral = [np.resize(group._identity if group else 0.0, e.size) for group, (_, e) in zip(groups, self.parts)]
        self.centre = Parameter(f"{name}.centre", value=np.concatenate(neutral))
        differences, end = list[Expr](), 0
        for group, (_, e) in zip(groups, self.parts):
            centre = self.centre[end : (end := end + e.size)].reshape(e.shape)
            local = (group(centre).inverse() @ group(e)).log() if group else e - centre
            differences += [local[index] for index in np.ndindex(local.shape)]
        rows = sum(e.size // x.manifold.size * x.manifold.dof if x.manifold else e.size for x, e in self.parts)
        if len(differences) > MOST_UNKNOWNS:
            raise ModelError(f"A Prior may have at most {MOST_UNKNOWNS} unknowns; this has {len(differences):,}")
        self.root = Parameter(f"{name}.root", value=np.zeros((rows, len(differences))))
        self.offset = Parameter(f"{name}.offset", value=np.zeros(rows))

        def residual(row: Expr, offset: Expr) -> Expr:
            return sum((row[k] * difference for k, difference in enumerate(differences)), offset)

        cost = least_squares(vmap(residual)(self.root, self.offset))
        super().__init__(cost.op, cost.args, cost.attr, cost.axes)
        self.written = cost.written
