"""Products with the inverse of a sparse Hessian within the null space of some constraints: accurate, or refused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

#: Lets constraints be redundant, and an exactly singular matrix be factorised. Refinement takes it out again.
DUAL_SHIFT, PRIMAL_SHIFT = 1e-12, 4 * np.finfo(float).eps
MOST_REFINEMENTS, ACCURACY = 12, 1e-7


class NotDefinite(Exception):
    """The cost is flat, or curves down, along a direction whose largest entry is `column`."""

    def __init__(self, column: int) -> None:
        self.column = column


class SparseInverse:
    """Of H, which is `root.T @ root` or else `hessian`, with a diagonal near one; subject to `constraints @ x = 0`.

    Solutions are refined against the root, which has the digits that forming H loses. Along a flat direction that
    never settles, which tells a singular H from one that is merely ill-conditioned. Without a root, an eigenvalue
    must be at least `flattest`.
    """

    def __init__(self, root: Any, hessian: Any, constraints: Any, flattest: float) -> None:
        self._times: Callable[[Any], Any] = (lambda x: hessian @ x) if root is None else lambda x: root.T @ (root @ x)
        self._constraints, (m, n) = constraints, constraints.shape
        hessian = root.T @ root if hessian is None else hessian
        shifted = hessian + PRIMAL_SHIFT * sparse.eye_array(n)
        matrix = sparse.block_array([[shifted, constraints.T], [constraints, -DUAL_SHIFT * sparse.eye_array(m)]])
        # With no constraints there is no need to pivot, and the pivots' signs are those of the eigenvalues.
        symmetric: Any = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        try:
            self._factors = splu(matrix.tocsc(), **({} if m else symmetric))
        except RuntimeError:
            raise NotDefinite(0) from None
        if root is None and not m and (pivots := self._factors.U.diagonal()[self._factors.perm_c]).min() <= 0:
            raise NotDefinite(int(pivots.argmin()))
        # Inverse iteration finds the flattest direction, whichever entries are asked for later.
        x = np.random.default_rng(0).normal(size=(n, 1))
        for _ in range(3):
            direction = x / (np.linalg.norm(x) or 1)
            x = self.solve(direction)
        if (variance := np.vdot(direction, x)) < -ACCURACY or variance * flattest > 1:
            raise NotDefinite(int(abs(x).argmax()))

    def solve(self, right: np.ndarray) -> np.ndarray:
        """For each column of a matrix."""
        a, (m, n) = self._constraints, self._constraints.shape
        solution, scale = np.zeros((n + m, right.shape[1])), abs(right).max(axis=0)
        x, y = solution[:n], solution[n:]
        for _ in range(MOST_REFINEMENTS):
            change = self._factors.solve(np.vstack([right - self._times(x) - a.T @ y, -(a @ x)]))
            solution += change
            if (abs(change[:n]).max(axis=0) <= ACCURACY * np.maximum(abs(x).max(axis=0), scale)).all():
                return x
        raise NotDefinite(int(abs(change[:n]).max(axis=1).argmax()))
