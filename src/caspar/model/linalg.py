"""Determinants, solves and factors of matrices, over any leading axes."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from caspar.errors import ModelError
from caspar.model import elimination, factorisations, reductions, shaping, unrolled_elimination
from caspar.model.complex import pairs, products as complex_forms
from caspar.model.complex.lifting import or_complex
from caspar.model.expr import Expr, apply, asexpr, spelled

#: The most rows for which elimination is written out, and for which `det` is a polynomial.
UNROLLED, POLYNOMIAL = 6, 4
#: A solve is written out further: in a step of a trajectory, its Jacobian then skips all that an input cannot reach.
UNROLLED_SOLVE = 8


@or_complex(complex_forms.det)
def det(matrix: Any) -> Expr:
    """The determinant. Its first and second derivatives hold at singular matrices too."""
    a = _square(matrix, "det")
    if a.shape[-1] <= POLYNOMIAL:
        return spelled(unrolled_elimination.laplace(a), "det", a)
    # Derivatives must not divide by a pivot that vanishes. Complete pivoting leaves those to the last two steps, which
    # a polynomial replaces; and if more vanish, so do all first and second derivatives.
    pivots, sign, corner = _method(a).down_to_two(a)
    return spelled(sign * reductions.Product(pivots, -1) * unrolled_elimination.laplace(corner), "det", a)


def log_of_det(a: Expr, domain: factorisations.Domain = "positive") -> Expr:
    """log(det(a)) for any matrix, even where the determinant itself would underflow or overflow."""
    return (factorisations.logdet if _is_large(a) else _log_of_pivots)(a, domain)


def _log_of_pivots(a: Expr, domain: factorisations.Domain) -> Expr:
    if domain == "definite":
        return reductions.Sum(apply("log", _method(a).pivots(a)), -1)
    pivots, sign = _method(a).signed_pivots(a)
    negative = (reductions.Sum(pivots < 0, -1) + (sign < 0)) % 2
    value = reductions.Sum(apply("log", abs(pivots)), -1)
    return value if domain == "any" else value + apply("select", (negative == 1) & (value > -np.inf), np.nan, 0)


class Slogdet(NamedTuple):
    sign: Expr
    logabsdet: Expr


def slogdet(matrix: Any) -> Slogdet:
    """NumPy's."""
    a = _square(matrix, "slogdet")
    size, signed = log_of_det(a, "any"), log_of_det(a)
    sign = apply("select", size > -np.inf, apply("select", signed > -np.inf, 1, -1), apply("exp", size))
    return Slogdet(spelled(apply("freeze", sign), "sign", det(a)), spelled(size, "logabsdet", a))


def logdet(matrix: Any) -> Expr:
    """The logarithm of the determinant of a positive definite matrix, without overflow. NaN if a pivot is negative."""
    a = _square(matrix, "logdet")
    return spelled(log_of_det(a, "definite"), "logdet", a)


def pivots(a: Expr) -> Expr:
    """A symmetric matrix is positive definite exactly where all of these are positive."""
    return _method(a).pivots(a)


@or_complex(complex_forms.linsolve)
def linsolve(matrix: Any, b: Any) -> Expr:
    """x with `matrix @ x = b`, not finite if the matrix is singular. As in NumPy, b is (n,) or (..., n, k)."""
    a, b = _square(matrix, "linsolve"), asexpr(b)
    n = a.shape[-1]
    if b.shape == (n,):
        return spelled(linsolve(a, b[:, None])[..., 0], "linsolve", a, b)
    if b.ndim < 2 or b.shape[-2] != n:
        raise ModelError(
            f"linsolve with a matrix of shape {a.shape} needs b of shape ({n},) or (..., {n}, k); got {b.shape}. "
            "For one vector to each matrix, pass b[..., None]"
        )
    return spelled((factorisations if n > UNROLLED_SOLVE else unrolled_elimination).solve(a, b), "linsolve", a, b)


def _complex_inverse(real: Callable[[Expr], Expr], matrix: Any) -> Any:
    a = pairs.as_complex(matrix)
    return pairs.as_complex(linsolve(a, np.eye(real(a.shown).shape[-1]))).called("inv", a)


@or_complex(_complex_inverse)
def inv(matrix: Any) -> Expr:
    """The inverse, not finite if the matrix is singular. To apply it to a few vectors, `linsolve` is cheaper."""
    a = _square(matrix, "inv")
    if _is_large(a):
        return spelled(factorisations.inverse(a), "inv", a)
    identity = np.eye(a.shape[-1])  # stacked, its columns unroll and its zeros fold
    return spelled(linsolve(a, shaping.stack(identity, -1) if len(identity) <= UNROLLED else identity), "inv", a)


def cholesky(matrix: Any) -> Expr:
    """The lower triangular L with L @ L.T = matrix, from its lower triangle. NaN if it is not positive definite."""
    a = _square(matrix, "cholesky")
    return spelled((factorisations if _is_large(a) else _method(a)).cholesky(a), "cholesky", a)


def by_elimination(e: Expr, solvers: dict[Expr, Callable[[Expr], Expr]]) -> Expr:
    """One of the operations of `factorisations`, entry by entry. Those with the same `solvers` share their factors."""
    a = e.args[0]
    if e.op == "logdet":
        return _log_of_pivots(a, e.attr)
    if e.op == "cholesky":
        return elimination.cholesky(a)
    return solvers.setdefault(a, elimination.solver(a))(e.args[1] if e.op == "solve" else asexpr(np.eye(a.shape[-1])))


def _is_large(a: Expr) -> bool:
    return a.shape[-1] >= factorisations.BLOCKED


def _method(a: Expr) -> ModuleType:
    return unrolled_elimination if a.shape[-1] <= UNROLLED else elimination


def _square(matrix: Any, name: str) -> Expr:
    a = asexpr(matrix)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or not a.shape[-1]:
        raise ModelError(f"{name} needs square matrices, of shape (..., n, n) with n >= 1; got {a.shape}")
    return a
