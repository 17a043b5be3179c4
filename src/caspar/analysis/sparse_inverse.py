"""Products with the inverse of a sparse Hessian H within the null space of some constraints: accurate, or refused.

H is given as it is, or as a root J with H = JᵀJ.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from caspar.analysis.rank import (
    DENSE,
    SYMMETRIC,
    can_augment,
    equilibrate,
    null_space,
    pivoted_solver,
    saddle_point,
    scaled,
    triangle,
)

#: Lets an exactly singular matrix be factorised. Refinement takes it out again.
PRIMAL_SHIFT = 4 * np.finfo(float).eps
#: So that they can be factorised, redundant constraints give way by this share of their terms. Refinement undoes it.
GIVE, MOST_FACTORISATIONS = 1e-6, 8
MOST_REFINEMENTS, ACCURACY = 12, 1e-7
#: The backward error of a saddle-point solve: what is aimed for, and the most that is accepted.
STABLE, UNSTABLE = 2e-15, 1e-11
#: Weights of the unknowns' block in turn. Pivoting is best at about the condition number, which is not known.
WEIGHTS = (1, 1e4, 1e8, 1e12)
#: Along a symmetry, an exact Hessian is only as near to zero as the gradient is. A Jacobian has no such error.
FLATTEST = 1e-7


class NotDefinite(Exception):
    """As far as a factorisation can tell, the cost does not rise along a direction whose largest entry is `column`."""

    def __init__(self, column: int) -> None:
        self.column = column


def deviations(curvature: np.ndarray, constraints: Any) -> np.ndarray:
    """About how far each entry moves for a unit of cost: by its own curvature, or by what constraints tie it to."""
    if not constraints.nnz or curvature.all():
        return 1 / np.sqrt(np.where(curvature > 0, curvature, 1))
    _, columns = _balance(sparse.diags_array(np.sqrt(curvature)), constraints)
    return np.where(curvature > 0, 1 / np.sqrt(np.where(curvature > 0, curvature, 1)), columns)


def _balance(root: Any, constraints: Any) -> tuple[np.ndarray, np.ndarray]:
    """Equilibrate both together. In each independent part, the root's rows have factors of one in the mean."""
    both = sparse.vstack([root, constraints], "csr")
    both.eliminate_zeros()
    (rows, columns), m = equilibrate(both), both.shape[0]
    count, parts = connected_components(sparse.block_array([[None, both], [both.T, None]]), directed=False)
    own = parts[: root.shape[0]]
    mean = np.exp(np.bincount(own, np.log(rows[: len(own)]), count) / np.bincount(own, minlength=count).clip(1))
    return rows / mean[parts[:m]], columns * mean[parts[m:]]


class Inverse:
    """`_solve` works in unknowns that are divided by `_scale`."""

    _scale: np.ndarray

    def solve(self, right: np.ndarray) -> np.ndarray:
        """For each column of a matrix."""
        return self._scale[:, None] * self._solve(self._scale[:, None] * right)

    def _solve(self, right: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _require_definite(self, curvature: np.ndarray, flattest: float) -> None:
        """Inverse iteration finds the flattest direction, whichever entries are asked for later."""
        weights, x = np.sqrt(curvature)[:, None], np.random.default_rng(0).normal(size=(len(curvature), 1))
        for _ in range(3):
            direction = x / (np.linalg.norm(x) or 1)
            x = weights * self._solve(weights * direction)
        if (variance := np.vdot(direction, x)) < -ACCURACY or variance * flattest > 1:
            raise NotDefinite(int(abs(x).argmax()))


class SparseCholesky(Inverse):
    """With no constraints. Solutions are refined against the root, which has the digits that forming H loses.

    That never settles once H is singular to rounding, at a condition number of about 1e8 for the root.
    """

    def __init__(self, root: Any, hessian: Any, scale: np.ndarray) -> None:
        self._scale, self._root = scale, None if root is None else scaled(root, 1.0, scale)
        self._hessian = scaled(hessian, scale, scale) if self._root is None else self._root.T @ self._root
        try:
            self._factors = splu((self._hessian + PRIMAL_SHIFT * sparse.eye_array(len(scale))).tocsc(), **SYMMETRIC)
        except RuntimeError:
            raise NotDefinite(0) from None
        if root is None and (pivots := self._factors.U.diagonal()[self._factors.perm_c]).min() <= 0:
            raise NotDefinite(int(pivots.argmin()))
        self._require_definite(np.ones(len(scale)), FLATTEST if root is None else 0)

    def _solve(self, right: np.ndarray) -> np.ndarray:
        x, root = np.zeros(right.shape), self._root
        for _ in range(MOST_REFINEMENTS):
            change = self._factors.solve(right - (self._hessian @ x if root is None else root.T @ (root @ x)))
            x += change
            if (abs(change).max(axis=0) <= ACCURACY * abs(x).max(axis=0)).all():
                return x
        raise NotDefinite(int(abs(change).max(axis=1).argmax()))


class Augmented(Inverse):
    """By a saddle-point system in which the root is not squared. It and the constraints must leave nothing free.

    The residuals r = J x and the multipliers y are unknowns too: Jᵀr + Aᵀy = right, J x - r = 0 and A x = 0. With no
    root, or one for which that is too large, the system is H x + Aᵀy = right and A x = 0.
    """

    def __init__(self, root: Any, hessian: Any, constraints: Any) -> None:
        n, rng, flattest = constraints.shape[1], np.random.default_rng(0), FLATTEST
        if root is not None and not can_augment(root := _compressed(root)):
            root, hessian, flattest = None, root.T @ root, 1e3 * PRIMAL_SHIFT
        if root is None:
            rows, self._scale = _balance(sparse.diags_array(np.sqrt(abs(hessian.diagonal()))), constraints)
            hessian = scaled(hessian, self._scale, self._scale)
            curvature = abs(hessian).max(axis=1).toarray().ravel()
            forces = np.sqrt(curvature)[:, None] * rng.normal(size=(n, 4))
            self._factorise(hessian, scaled(constraints, rows[n:], self._scale), np.zeros(0), forces)
            self._require_definite(curvature, flattest)
        else:
            rows, self._scale = _balance(root, constraints)
            a = scaled(sparse.vstack([root, constraints]), rows, self._scale)
            forces = self._scale[:, None] * (root.T @ rng.normal(size=(root.shape[0], 4)))
            self._factorise(sparse.csr_array((n, n)), a, rows[: root.shape[0]] ** 2, forces)

    def _factorise(self, top: Any, a: Any, variances: np.ndarray, forces: np.ndarray) -> None:
        """Keep the factors that answer random forces best."""
        redundant, least, unit = _redundant(a[len(variances) :]), np.inf, variances.max(initial=1)
        for weight in WEIGHTS:
            with suppress(NotDefinite):
                system = _System.of(top, a, variances, redundant, weight * unit, forces)
                if (error := system.solve(forces)[1]) < least:
                    self._system, least = system, error
            if least <= STABLE:
                return
        if least > UNSTABLE:
            raise NotDefinite(0)

    def _solve(self, right: np.ndarray) -> np.ndarray:
        x, error = self._system.solve(right)
        if not error <= UNSTABLE:
            raise NotDefinite(int(abs(x).max(axis=1).argmax()))
        return x


class _System(NamedTuple):
    matrix: Any
    inverse: Callable[[np.ndarray], np.ndarray]
    weight: float

    @classmethod
    def of(
        cls, top: Any, a: Any, variances: np.ndarray, redundant: np.ndarray, weight: float, forces: np.ndarray
    ) -> _System:
        """The sizes of a constraint's terms are those in the response to the forces, which needs the factors."""
        terms, response = np.ones(len(redundant)), np.zeros(forces.shape)
        matrix = saddle_point(weight * top, a, np.r_[variances, 0 * terms] / weight)
        for _ in range(MOST_FACTORISATIONS if redundant.any() else 1):
            diagonal = np.r_[variances, redundant * (GIVE * terms) ** 2] / weight
            try:
                system = cls(matrix, pivoted_solver(saddle_point(weight * top, a, diagonal), len(forces)), weight)
            except RuntimeError:  # the diagonal was lost in rounding
                terms /= np.sqrt(GIVE)
                continue
            earlier, response = response, system.inverse(system._padded(forces))[: len(forces)]
            if not redundant.any() or np.isclose(np.vdot(forces, earlier), np.vdot(forces, response), 1e-3, 0):
                return system
            terms = np.maximum(abs(a[len(variances) :]) @ abs(response).max(axis=1), GIVE * terms)
        raise NotDefinite(0)

    def solve(self, right: np.ndarray) -> tuple[np.ndarray, float]:
        """x, and its componentwise backward error. Refinement and its tests follow Arioli, Demmel and Duff (1989)."""
        n, whole, magnitudes = len(right), self._padded(right), abs(self.matrix)
        solution, residual, error = np.zeros(whole.shape), whole, np.inf
        for _ in range(MOST_REFINEMENTS):
            solution += self.inverse(residual)
            residual, sizes = whole - self.matrix @ solution, abs(solution)
            for part in sizes[:n], sizes[n:]:  # an entry that should be zero is rounding error of the largest
                part += 1e-8 * part.max(axis=0, initial=0)
            sizes[:n] += PRIMAL_SHIFT * abs(right).max(axis=0)
            earlier, error = error, np.max(abs(residual) / (magnitudes @ sizes + abs(whole)).clip(1e-300))
            if not STABLE < error < earlier / 2:
                break
        return solution[:n], error

    def _padded(self, right: np.ndarray) -> np.ndarray:
        return np.vstack([self.weight * right, np.zeros((self.matrix.shape[0] - len(right), right.shape[1]))])


def _redundant(constraints: Any) -> np.ndarray:
    """The rows that have a part in some linear dependence."""
    combinations, _ = null_space(constraints.T, np.zeros(constraints.shape[0], int))
    return abs(combinations).max(axis=0, initial=0) > 1e-9


def _compressed(root: Any) -> Any:
    """Many rows of few unknowns as their triangular factor. Heavy rows go first (Cox and Higham, 1998)."""
    m, n = root.shape
    if n > DENSE or m <= 4 * n:
        return root
    rows, columns = equilibrate(root)
    # Where only constraints fix a gauge, the last rows are rounding error, which equilibration would magnify.
    rank = n - len(null_space(root, np.zeros(n, int))[0])
    return sparse.csr_array(triangle(root[np.argsort(rows)], np.diag(columns))[:rank] / columns)
