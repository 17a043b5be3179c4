"""Products of vectors and matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.model import booleans, factorisations, reductions, shaping
from caspar.model.axis import SHORT, Axis
from caspar.model.complex.lifting import bilinear, linear
from caspar.model.expr import Array, Expr, Formula, asexpr, spelled
from caspar.model.traversal import parts_of

#: A product is taken apart only up to this depth, or a loop of products would take quadratic time.
DEEPEST = 100


@bilinear
def matmul(a: Any, b: Any) -> Expr:
    """`a @ b` by NumPy's rules. Either may be a SciPy sparse matrix."""
    if hasattr(b, "tocoo"):
        return matmul(b.T, asexpr(a).T).T
    if hasattr(a, "tocoo"):
        return _sparse_times(a.tocoo(), asexpr(b))
    a, b = asexpr(a), asexpr(b)
    if not a.ndim or not b.ndim or len({a.shape[-1], b.shape[-min(b.ndim, 2)]} - {None}) > 1:
        raise ModelError(f"Shapes {a.shape} and {b.shape} do not fit a matrix product")
    if (solved := factorisations.product_by_solving(a, b)) is not None:
        return spelled(solved, "matmul", a, b)
    if a.ndim == b.ndim == 2 and not (a.boolean or b.boolean) and (a.shape[1] or 0) > SHORT and b.shape[0]:
        if (scales := _diagonal_of(b)) is not None:
            return spelled(a * scales, "matmul", a, b)
        if (scales := _diagonal_of(a)) is not None:
            return spelled(scales[:, None] * b, "matmul", a, b)
    if {a.ndim, b.ndim} == {1, 2}:
        matrix, vector = (a, b) if a.ndim == 2 else (b, a)
        if (factors := _factors(matrix))[0] is not matrix:
            for factor in reversed(factors) if matrix is a else [factor.T for factor in factors]:
                vector = factor * vector if factor.ndim == 1 else matmul(factor, vector)
            return spelled(vector, "matmul", a, b)
    terms = a * b if b.ndim == 1 else a[..., None] * (b[..., None, :, :] if a.ndim > 1 else b)
    return spelled(booleans.like(reductions.Sum(terms, -min(b.ndim, 2)), a, b), "matmul", a, b)


def _diagonal_of(matrix: Expr) -> Expr | None:
    return matrix.spelling[1][0] if matrix.spelling and matrix.spelling[0] == "diag" else None


class _Sparse(Array):
    """A sparse factor, in how its product was written."""

    __slots__ = ("matrix",)
    matrix: Any


def _factors(e: Expr) -> list[Any]:
    """Those of a large matrix of unknowns, such as Bᵀ·diag(k)·B, with a vector for a diagonal one. Applied to a vector
    one by one, they never form the matrix, whose derivatives would be dense."""
    if e.ndim != 2 or max(n or 0 for n in e.shape) <= SHORT or e.depth > DEEPEST:
        return [e]
    if e.op == "view" and e.attr == ((1, 0, 1), (0, 0, 1)) and e.shape == e.args[0].shape[::-1]:
        inner = _factors(e.args[0])
        return [e] if inner[0] is e.args[0] else [factor.T for factor in reversed(inner)]
    name, args, _ = e.spelling or ("", (), None)
    if name == "diag" and not args[0].boolean:
        return [args[0]]
    if name != "matmul" or not any(hasattr(part, "fixed") for part in parts_of([e])):
        return [e]
    if any(arg.ndim != 2 and not isinstance(arg, _Sparse) for arg in args):
        return [e]
    return [factor for arg in args for factor in ([arg.matrix] if isinstance(arg, _Sparse) else _factors(arg))]


def _sparse_times(matrix: Any, e: Expr) -> Expr:
    if e.ndim not in (1, 2) or matrix.ndim != 2 or e.shape[0] not in (matrix.shape[1], None):
        raise ModelError(f"Shapes {matrix.shape} and {e.shape} do not fit a matrix product")
    rows = e if e.shape[0] is not None else shaping.spread(e, (Axis(matrix.shape[1]), *e.axes[1:]))  # checks the count
    entries = asexpr(matrix.data if e.ndim == 1 else matrix.data[:, None])
    product = reductions.segment_sum(entries * rows[matrix.col], matrix.row, matrix.shape[0])
    label = _Sparse(f"<sparse matrix of shape {matrix.shape}>", ())
    label.matrix = matrix.copy()
    return spelled(product, "matmul", label, e)


@bilinear
def dot(a: Any, b: Any) -> Expr:
    """NumPy's `dot`: the sum over a's last axis and b's second to last."""
    a, b = asexpr(a), asexpr(b)
    if not a.ndim or not b.ndim:
        return a * b
    if a.ndim == 1 or b.ndim <= 2:
        return matmul(a, b)
    return matmul(a[(..., *[None] * (b.ndim - 1), slice(None))], b)[..., 0, :]


@bilinear
def cross(a: Any, b: Any) -> Expr:
    """The cross product along the last axis; for vectors in the plane, its one component."""
    a, b = asexpr(a), asexpr(b)
    if a.shape[-1:] != b.shape[-1:] or a.shape[-1:] not in ((2,), (3,)):
        raise ModelError(f"cross needs vectors of 3 (or 2) entries; got shapes {a.shape} and {b.shape}")
    if a.shape[-1] == 2:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    x, y = ([v[..., k] for k in range(3)] for v in (a, b))
    components = [x[j] * y[k] - x[k] * y[j] for j, k in ((1, 2), (2, 0), (0, 1))]
    return spelled(shaping.stack(components, -1), "cross", a, b)


@bilinear
def outer(a: Any, b: Any) -> Expr:
    """The matrix of products of an entry of a and an entry of b."""
    return asexpr(a).ravel()[:, None] * asexpr(b).ravel()


def eye(n: int, columns: int | None = None) -> Expr:
    """The identity matrix."""
    return asexpr(np.eye(n, columns))


@linear
def diag(e: Any) -> Expr:
    """The diagonal of a matrix, or the diagonal matrix of a vector."""
    e = asexpr(e)
    if e.ndim == 1:
        k = asexpr(np.arange(len(e)))
        zero = asexpr(False if e.boolean else 0)
        return spelled(Formula("apply", [k[:, None] == k, e, zero], "select", (e.axes[0], e.axes[0])), "diag", e)
    if e.ndim != 2 or None in e.shape:
        raise ModelError(f"diag needs a vector or a matrix; got shape {e.shape}")
    return diagonal(e)


def diagonal(e: Expr) -> Expr:
    """The diagonal of the last two axes."""
    lead = e.ndim - 2
    shorter = min(e.axes[-2:], key=lambda axis: (axis.length, -axis.role))
    return Formula("view", [e], (*((k, 0, 1) for k in range(lead + 1)), (lead, 0, 1)), (*e.axes[:lead], shorter))


@linear
def trace(e: Any) -> Expr:
    """The sum of the diagonal of the last two axes."""
    e = asexpr(e)
    if e.ndim < 2 or None in e.shape[-2:]:
        raise ModelError(f"trace needs a matrix; got shape {e.shape}")
    return spelled(reductions.Sum(diagonal(e), -1), "trace", e)
