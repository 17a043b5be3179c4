"""Products with the inverse of a dense Hessian H, which is given as it is or as a root J: accurate, or refused."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.linalg import lapack

from caspar.analysis.chain_rule import ROWS_AT_ONCE
from caspar.analysis.sparse_inverse import FLATTEST, Inverse, NotDefinite

#: The inverse of JᵀJ is wrong by as many roundings as its condition number. Up to the first, that is left so. Up to
#: the second, another pass over J mends it.
HARMLESS, MENDABLE = 1e5, 1e14


class DenseCholesky(Inverse):
    """With no constraints. H = RᵀR in the scaled unknowns.

    Where forming JᵀJ has lost digits, the nearly orthogonal J R⁻¹ is factorised too, which gives R the accuracy of a QR
    factorisation. This is known as CholeskyQR2.
    """

    def __init__(self, root: Any, hessian: Any, scale: np.ndarray) -> None:
        self._scale = scale
        self._factorise(_upper((hessian if root is None else root.T @ root) * scale * scale[:, None]))
        if root is None:
            self._require_definite(np.ones(len(scale)), FLATTEST)
        elif not (condition := self._condition()) <= HARMLESS:
            if not condition <= MENDABLE:
                raise NotDefinite(int(abs(self._inverse_factor).max(axis=1).argmax()))
            whitening = scale[:, None] * self._inverse_factor
            parts = (root[start : start + ROWS_AT_ONCE] @ whitening for start in range(0, len(root), ROWS_AT_ONCE))
            correction = _upper(sum(q.T @ q for q in parts))
            if (errors := abs(np.log(correction.diagonal()))).max() > 0.1:  # that pivot was rounding error
                raise NotDefinite(int(errors.argmax()))
            self._factorise(correction @ self._factor)

    @property
    def triangle(self) -> np.ndarray:
        """A root of H that has no more rows than columns."""
        return self._factor / self._scale

    def _factorise(self, factor: np.ndarray) -> None:
        self._factor, self._inverse_factor = factor, lapack.dtrtri(factor)[0]

    def _condition(self) -> float:
        """That of H, by a few steps of the power method on it and on its inverse."""
        condition = 1.0
        for a in (self._factor, self._inverse_factor):
            x = np.random.default_rng(0).normal(size=len(a))
            for _ in range(4):
                x = a.T @ (a @ (x / np.linalg.norm(x)))
            condition *= float(np.linalg.norm(x))
        return condition

    def _solve(self, right: np.ndarray) -> np.ndarray:
        return self._inverse_factor @ (self._inverse_factor.T @ right)


def _upper(a: Any) -> np.ndarray:
    factor, failed = lapack.dpotrf(a)
    if failed or not np.isfinite(factor.diagonal()).all():
        raise NotDefinite(max(failed - 1, 0))
    return factor
