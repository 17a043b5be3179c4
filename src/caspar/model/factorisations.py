"""Functions of large matrices as single operations, which `compiler/lower/factorisations.py` lowers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from caspar.model.axis import Axis, AxisKind, broadcast
from caspar.model.expr import Expr, Formula
from caspar.model.traversal import parts_of

#: Outside it, log |det| is NaN: where all pivots are positive, where the determinant is, or everywhere.
Domain: TypeAlias = Literal["definite", "positive", "any"]
OPERATIONS = ("solve", "inverse", "cholesky", "logdet")
#: From so many rows on, a matrix is factorised by blocks, and differentiated as a whole.
BLOCKED = 17
#: A dense Hessian may have so many entries for each step of elimination that it saves.
HESSIAN_PER_STEP = 30
#: The matrices' Jacobians may have so many entries, or so many columns.
MOST_ENTRIES, FEW_COLUMNS = 50_000_000, 32


class Factorised(NamedTuple):
    """Of the matrices in the operations that the unknowns move: the most rows, and all of their entries."""

    rows: int
    entries: int
    #: How many unknowns those operations read.
    unknowns: int

    @staticmethod
    def of(roots: Iterable[Expr], variables: Sequence[Expr]) -> Factorised:
        found = [e for e in parts_of(roots) if e.op in OPERATIONS and is_blocked(e.args[0])]
        read = {e: parts_of([e]).intersection(variables) for e in found}
        matrices = {e.args[0] for e in found if read[e]}
        entries = sum(_count(a) * a.shape[-1] ** 2 for a in matrices)
        unknowns = sum(x.size for x in set[Expr]().union(*read.values()))
        return Factorised(max((a.shape[-1] for a in matrices), default=0), entries, unknowns)

    @property
    def has_dense_derivatives(self) -> bool:
        """Whether those by the unknowns are within reach, and cheaper than the sparse ones of elimination."""
        fits = self.unknowns <= FEW_COLUMNS or self.unknowns * self.entries <= MOST_ENTRIES
        return fits and self.unknowns**2 <= HESSIAN_PER_STEP * self.rows**3


def is_blocked(a: Expr) -> bool:
    """Blocked factorisations take one matrix after another, and elimination takes all side by side."""
    return a.shape[-1] >= BLOCKED and 0 < _count(a) <= a.shape[-1]


def outer_axes(a: Expr) -> list[Axis]:
    """Those along which there is one matrix after another."""
    return [*(row.attr for row in a.free), *a.axes[:-2]]


def _count(a: Expr) -> Any:
    return math.prod(math.inf if axis.length is None else axis.length for axis in outer_axes(a))


def solve(a: Expr, b: Expr) -> Expr:
    return Formula("solve", [a, b], None, (*broadcast(a.axes[:-2], b.axes[:-2]), _rows(a), b.axes[-1]))


def inverse(a: Expr) -> Expr:
    return Formula("inverse", [a], None, (*a.axes[:-2], _rows(a), _rows(a)))


def cholesky(a: Expr) -> Expr:
    return Formula("cholesky", [a], None, (*a.axes[:-2], _rows(a), _rows(a)))


def logdet(a: Expr, domain: Domain) -> Expr:
    return Formula("logdet", [a], domain, a.axes[:-2])


def product_by_solving(a: Expr, b: Expr) -> Expr | None:
    """a @ b, if either is the inverse of one large matrix. A solve is more exact, and its derivatives are cheaper."""
    if max(a.ndim, b.ndim) > 2:
        return None
    for factor, other, on_right in ((a, b, False), (b, a, True)):
        base, transposed = untransposed(factor) if factor.ndim == 2 else (factor, False)
        if base.op == "inverse" and other.shape[-1 if on_right else 0]:
            matrix = base.args[0].T if transposed != on_right else base.args[0]
            if other.ndim == 1:
                return solve(matrix, other[:, None])[:, 0]
            return solve(matrix, other.T).T if on_right else solve(matrix, other)
    return None


def untransposed(a: Expr) -> tuple[Expr, bool]:
    """The matrices of which `a` is a view, and whether it is their transpose."""
    transposed, lead = False, a.ndim - 2
    swap = tuple((k, 0, 1) for k in (*range(lead), lead + 1, lead))
    while a.op == "view" and a.attr == swap and a.args[0].shape == a.shape:
        a, transposed = a.args[0], not transposed
    return a, transposed


def _rows(a: Expr) -> Axis:
    return Axis(a.shape[-1], AxisKind.ROWS)
