"""The covariance of a solution: the inverse of the cost's curvature there, along what is free to move."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import sparse

from caspar.analysis.active_set import is_stiff
from caspar.analysis.gauge import null_directions
from caspar.analysis.linearised import Linearised
from caspar.analysis.rank import determined
from caspar.analysis.sparse_inverse import Augmented, Inverse, NotDefinite, SparseCholesky, deviations
from caspar.errors import ModelError
from caspar.model.kinks import SHARES, SIDES, agree, beside, holds
from caspar.model.steps import name_of
from caspar.model.symbols import named

MOST_ENTRIES, COLUMNS_AT_ONCE = 20_000, 64
#: A point's turns and shifts have like units, so curvatures this far apart are rounding.
NOISE = 1e-28


class Covariance:
    """That of the quadratic model at the solution; or on a kink, that of the models beside it. See `model.kinks`."""

    def __init__(self, local: Linearised, multipliers: np.ndarray) -> None:
        self._kinks = local.model.kinks
        if not self._kinks.groups:
            self.models = [QuadraticModel(local, multipliers)]
            return
        (x, *bounds), fixed = local.bounds(), local.fixed()

        def around(step: np.ndarray) -> list[np.ndarray]:
            return [~fixed * beside(x, step, bounds, np.arange(local.n), side, np.where) for side in range(SIDES)]

        sides = around(none := np.zeros(local.n))
        self._tied = local.crossings(none, sides[0]) + local.crossings(none, sides[1])
        if not self._tied.any():
            self.models = [QuadraticModel(local, multipliers)]
            sides = around(self._refuse_holding(self.models[0]))
            self._tied = local.crossings(*sides[:2])
        if self._tied.any():
            self.models = [QuadraticModel(local.after(step), multipliers) for step in sides]
            for model in self.models:
                self._refuse_holding(model)

    def of(self, e: Any) -> Any:
        """Of whole points on a manifold, in their tangents; of anything else, or a Jacobian, to first order."""
        first, *others = (model.covariance(e) for model in self.models)
        if not all(agree(first, other, abs(first).max(initial=0)).all() for other in others):
            raise self._kinks.refusal(self._tied, "covariance")
        return first

    def _refuse_holding(self, model: QuadraticModel) -> np.ndarray:
        """Returns Newton's step, if no kink holds the point."""
        local, weights, (rows, jacobian) = model.local, model.weights, model.local.rows
        newton = model.newton_step(gradient := weights @ jacobian)
        for share in SHARES:
            if (crossed := local.crossings(0 * newton, share * newton)).any():
                moved_rows, moved_jacobian = local.after(share * newton).rows
                slope_rise, rise = (weights @ moved_jacobian - gradient) @ newton, weights @ (moved_rows - rows)
                if holds(share, gradient @ newton, slope_rise, rise, abs(weights) @ abs(rows)):
                    raise self._kinks.refusal(crossed, "covariance")
        return newton


class QuadraticModel:
    """Factorised once. Columns are the entries of a step: each variable's tangent, flat, one after another."""

    def __init__(self, local: Linearised, multipliers: np.ndarray) -> None:
        self.local, self._problem, self._columns = local, local.problem, local.columns
        #: Those of the objective and the constraints in the Lagrangian. A row that is not active has none.
        self.weights = np.r_[1.0, multipliers]
        self._linearise(multipliers)
        self._inverse: Inverse | None = None

    @property
    def freedom(self) -> int:
        """In how many directions the solution can move."""
        return len(self.free) - self._normals.shape[0]

    def covariance(self, e: Any) -> Any:
        if sparse.issparse(e):
            return self._propagated(_finite(e))
        if not any(x in self._columns for x in named([e])):
            raise ModelError(f"{e} depends on no unknown of this problem, so it has no covariance")
        if (columns := self.local.columns_picked(e)) is not None:
            shape, jacobian = columns.shape, sparse.eye_array(self.local.n, format="csr")[columns.ravel()]
        else:
            shape, jacobian = tuple(self.local.data.size(x.size) for x in e.axes), _finite(self.local.jacobian([e]))
        if (size := math.prod(shape)) > MOST_ENTRIES:
            raise ModelError(
                f"A covariance may be of at most {MOST_ENTRIES:,} entries, and this has {size:,}. Ask for parts, as in "
                "result.covariance(points[5])"
            )
        return self._propagated(jacobian).reshape(shape * 2)[()]

    def _propagated(self, jacobian: Any) -> np.ndarray:
        size = jacobian.shape[0]
        jacobian, matrix = jacobian[:, self.free], np.zeros((size, size))
        for start in range(0, size if len(self.free) else 0, COLUMNS_AT_ONCE):
            part = slice(start, start + COLUMNS_AT_ONCE)
            matrix[:, part] = jacobian @ self._solve(jacobian[part].T.toarray())
        matrix = (matrix + matrix.T) / 2
        np.fill_diagonal(matrix, matrix.diagonal().clip(0))  # what constraints hold can be below zero by rounding
        return matrix

    def _solve(self, right: np.ndarray) -> np.ndarray:
        """By the normal equations where they prove accurate, as they are much cheaper."""
        if not self._normals.shape[0] and not isinstance(self._inverse, Augmented):
            try:
                self._inverse = self._inverse or SparseCholesky(self._root, self._hessian, self._scale)
                return self._inverse.solve(right)
            except NotDefinite as error:
                if self._root is None:
                    self._refuse_freedom()
                    raise self._refusal(self.free[error.column]) from None
        try:
            if not isinstance(self._inverse, Augmented):
                self._refuse_freedom()
                self._inverse = Augmented(self._root, self._hessian, self._normals)
            return self._inverse.solve(right)
        except NotDefinite as error:
            raise self._refusal(self.free[error.column]) from None

    def newton_step(self, gradient: np.ndarray) -> np.ndarray:
        step, free = np.zeros(self.local.n), self.free
        try:
            step[free] = -self._solve(gradient[free, None])[:, 0] if len(free) else 0
        except ModelError:  # only kinks can hold a point along which nothing curves, so go down the slope
            step[free] = -gradient[free] * self._scale**2
        return step

    def _refuse_freedom(self) -> None:
        rows = sparse.vstack([self._hessian if self._root is None else self._root, self._normals], "csr")
        if free := null_directions(self.local, rows, self.free):
            raise self._refusal(free.column(), f"{free}. ") from None

    def _linearise(self, multipliers: np.ndarray) -> None:
        root, hessian = map(_finite, self.local.curvature(multipliers))
        curvature = abs(hessian.diagonal()) if hessian is not None else (root * root).sum(axis=0)
        for x, columns in self._columns.items():
            if x.manifold:
                curvature[columns] *= curvature[columns] > NOISE * curvature[columns].max(axis=-1, keepdims=True)

        at_bound, active = np.zeros(len(curvature), bool), sparse.csr_array((0, len(curvature)))
        if self._problem.constraints or self.local.model.bounds.written:
            jacobian = _finite(self.local.rows[1])
            at_bound, rows = self._active(jacobian, root, hessian, deviations(curvature, jacobian[1:]))
            active, self.weights[1:] = jacobian[1:][np.flatnonzero(rows)], multipliers * rows
        free = np.flatnonzero(~(at_bound | self.local.fixed()))
        free = self.free = free[~determined(active[:, free], self.local.points()[free] == 0)]
        active = active[np.flatnonzero(np.diff(active[:, free].indptr))]
        self._root = None if root is None else root[:, free]
        self._hessian = None if hessian is None else hessian[free][:, free]
        self._normals, self._scale = active[:, free], deviations(curvature, active[:0])[free]

    def _active(self, jacobian: Any, root: Any, hessian: Any, scale: np.ndarray) -> list[np.ndarray]:
        """The entries that bounds hold, and the rows that are active. An interior point stops short of both."""
        (x, lower, upper), slope, constraints = self.local.bounds(), self.weights @ jacobian, self._problem.constraints
        equal = np.repeat([c.equality for c in constraints], [self.local.data.size(c.rows) for c in constraints] or 0)
        slack = np.where(equal, 0, -self.local.rows[0][1:])
        columns = sparse.diags_array(scale)
        normals = jacobian[1:] @ columns
        lengths = np.sqrt((normals * normals).sum(axis=1))
        lengths[lengths == 0] = 1

        def matrix() -> Any:
            rows, curvature = sparse.diags_array(1 / lengths) @ normals, hessian if root is None else root.T @ root
            return sparse.block_array([[columns @ curvature @ columns, rows.T], [rows, None]])

        held = self.local.fixed() | (x <= lower) | (x >= upper)
        gap = np.where(held, 0, np.where(slope >= 0, x - lower, upper - x))
        a = np.r_[gap / scale, abs(self.weights[1:]) * lengths]
        b = np.r_[np.where(held, 1, abs(slope) * scale), slack / lengths]
        stiff = is_stiff(matrix, len(x), a, b, np.r_[np.where(slope >= 0, 1, -1), np.ones(len(slack))])
        return [stiff[: len(x)], ~stiff[len(x) :]]

    def _refusal(self, column: int, free: str = "") -> ModelError:
        return ModelError(
            "There is no covariance, as the problem is rank-deficient or this point is no minimum: the cost does not "
            f"rise along a direction that moves {name_of(column, self._columns)}. "
            f"{free}Remove any free gauge with fixed=... or a prior, and drop unknowns that "
            "nothing observes"
        )


def _finite(jacobian: Any) -> Any:
    if jacobian is not None and not np.isfinite(jacobian.data).all():
        raise ModelError("There is no covariance at this point: a derivative there is not finite")
    return jacobian
