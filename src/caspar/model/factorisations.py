"""Functions of large matrices as single operations, which `compiler/lower/factorisations.py` lowers."""

from __future__ import annotations

from caspar.model.axis import Axis, AxisKind, broadcast
from caspar.model.expr import Expr, Formula


def solve(a: Expr, b: Expr) -> Expr:
    return Formula("solve", [a, b], None, (*broadcast(a.axes[:-2], b.axes[:-2]), _rows(a), b.axes[-1]))


def inverse(a: Expr) -> Expr:
    return Formula("inverse", [a], None, (*a.axes[:-2], _rows(a), _rows(a)))


def cholesky(a: Expr) -> Expr:
    return Formula("cholesky", [a], None, (*a.axes[:-2], _rows(a), _rows(a)))


def logdet(a: Expr, definite: bool) -> Expr:
    return Formula("logdet", [a], "definite" if definite else None, a.axes[:-2])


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
