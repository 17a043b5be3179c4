"""The cost's curvature at a point, along what is free to move there, and the covariances from its inverse."""

from __future__ import annotations

import math
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from caspar.analysis.active_set import is_stiff
from caspar.analysis.dense_inverse import DenseCholesky
from caspar.analysis.forms import WithSlacks, row_count
from caspar.analysis.gauge import null_directions
from caspar.analysis.linearised import Linearised
from caspar.analysis.rank import can_augment, can_square, determined, stacked
from caspar.analysis.sparse_inverse import Augmented, Inverse, NotDefinite, SparseCholesky, deviations
from caspar.errors import ModelError
from caspar.model.expr import Expr
from caspar.model.kinks import listed
from caspar.model.steps import name_of
from caspar.model.symbols import named

MOST_ENTRIES, COLUMNS_AT_ONCE = 20_000, 64
#: A point's turns and shifts have like units, so curvatures this far apart are rounding.
NOISE = 1e-28


class EachRow(NamedTuple):
    of: Expr


class QuadraticModel:
    """Factorised once. Columns are the entries of a step: each variable's tangent, flat, one after another."""

    def __init__(self, local: Linearised, multipliers: np.ndarray, slacks: WithSlacks | None) -> None:
        self.local, self._problem, self._columns, self._slacks = local, local.problem, local.columns, slacks
        #: Those of the objective and the constraints in the Lagrangian. A row that is not active has none.
        self.weights = np.r_[1.0, multipliers]
        self._linearise(multipliers)
        self._inverse: Inverse | None = None

    @property
    def freedom(self) -> int:
        """In how many directions the solution can move."""
        return len(self.free) - self._normals.shape[0]

    def covariance(self, e: Any) -> Any:
        """Of an expression or a Jacobian; of a list of expressions, jointly; or of the rows of one."""
        if sparse.issparse(e):
            return self._propagated(
                _finite(sparse.hstack([e, sparse.csr_array((e.shape[0], self.local.n - e.shape[1]))], "csr"))
            )
        if isinstance(e, EachRow):
            return self._of_rows(*self._jacobian(e.of))
        shapes, jacobians = zip(*map(self._jacobian, e if isinstance(e, list) else [e]))
        if (size := sum(map(math.prod, shapes))) > MOST_ENTRIES:
            raise ModelError(
                f"A covariance may be of at most {MOST_ENTRIES:,} entries, and this has {size:,}. Ask for parts, as in "
                "result.covariance(points[5]), or for each row's own with diagonal=True"
            )
        matrix = self._propagated(sparse.vstack(jacobians, "csr"))
        return matrix if isinstance(e, list) else matrix.reshape(shapes[0] * 2)[()]

    def _jacobian(self, e: Expr) -> tuple[tuple[int, ...], Any]:
        if not any(x in self._columns for x in named([e])):
            raise ModelError(f"{e} depends on no unknown of this problem, so it has no covariance")
        if (columns := self.local.columns_picked(e)) is not None:
            return columns.shape, sparse.eye_array(self.local.n, format="csr")[columns.ravel()]
        return tuple(self.local.data.size(x.size) for x in e.axes), _finite(self.local.jacobian([e]))

    def _of_rows(self, shape: tuple[int, ...], jacobian: Any) -> np.ndarray:
        count, width = math.prod(shape[:1]), math.prod(shape[1:])
        blocks, most = np.zeros((count, width, width)), max(COLUMNS_AT_ONCE // max(width, 1), 1)
        for start in range(0, count, most):
            own = np.arange(rows := min(most, count - start))
            matrix = self._propagated(jacobian[start * width : (start + rows) * width])
            blocks[start + own] = matrix.reshape(rows, width, rows, width)[own, :, own]
        return blocks.reshape(shape + shape[1:])[()]

    def sandwich(self, jacobian: Any, outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
        """With H⁻¹ B H⁻¹ for (JᵀJ)⁻¹, where H = Jᵀ·outer·J and B = Jᵀ·inner·J."""
        size, root, model = jacobian.shape[0], self._root, copy(self)
        if not np.ptp(outer) and not np.ptp(inner):
            return inner[0] / outer[0] ** 2 * self.covariance(jacobian)
        model._root, model._inverse = sparse.diags_array(np.sqrt(outer)) @ root, None
        jacobian = sparse.hstack([jacobian, sparse.csr_array((size, self.local.n - jacobian.shape[1]))], "csr")
        jacobian, matrix = jacobian[:, self.free], np.zeros((size, size))
        for start in range(0, size if len(self.free) else 0, COLUMNS_AT_ONCE):
            part = slice(start, start + COLUMNS_AT_ONCE)
            pulls = inner[:, None] * (root @ model._solve(jacobian[part].T.toarray()))
            matrix[:, part] = jacobian @ model._solve((pulls.T @ root).T)
        return _symmetric(matrix)

    def _propagated(self, jacobian: Any) -> np.ndarray:
        size = jacobian.shape[0]
        jacobian, matrix = jacobian[:, self.free], np.zeros((size, size))
        for start in range(0, size if len(self.free) else 0, COLUMNS_AT_ONCE):
            part = slice(start, start + COLUMNS_AT_ONCE)
            matrix[:, part] = jacobian @ self._solve(jacobian[part].T.toarray())
        return _symmetric(matrix)

    def _solve(self, right: np.ndarray) -> np.ndarray:
        """By the normal equations where they prove accurate, as they are much cheaper."""
        if not self._normals.shape[0] and not isinstance(self._inverse, Augmented) and not self._has_long_rows():
            try:
                self._inverse = self._inverse or self._cholesky()
                return self._inverse.solve(right)
            except NotDefinite as error:
                if self._root is None:
                    self._refuse_freedom(self._hessian)
                    raise self._refusal(self.free[error.column]) from None
        try:
            if not isinstance(self._inverse, Augmented):
                root, hessian = self._sparse_curvature()
                self._refuse_freedom(hessian if root is None else root)
                self._inverse = Augmented(root, hessian, self._normals)
            return self._inverse.solve(right)
        except NotDefinite as error:
            raise self._refusal(self.free[error.column]) from None

    def _has_long_rows(self) -> bool:
        root = self._root
        return not self._inverse and sparse.issparse(root) and not can_square(root) and can_augment(root)

    def _cholesky(self) -> Inverse:
        is_sparse = sparse.issparse(self._hessian if self._root is None else self._root)
        return (SparseCholesky if is_sparse else DenseCholesky)(self._root, self._hessian, self._scale)

    def _sparse_curvature(self) -> list[Any]:
        """The root and the Hessian. A dense root's triangle stands for it, unless that is as good as singular."""
        root = self._root
        if isinstance(root, np.ndarray) and self._normals.shape[0]:
            with suppress(NotDefinite):
                root = DenseCholesky(root, None, self._scale).triangle
        return [None if x is None else sparse.csr_array(x) for x in (root, self._hessian)]

    def newton_step(self, gradient: np.ndarray) -> np.ndarray:
        step, free = np.zeros(self.local.n), self.free
        try:
            step[free] = -self._solve(gradient[free, None])[:, 0] if len(free) else 0
        except ModelError:  # only kinks can hold a point along which nothing curves, so go down the slope
            step[free] = -gradient[free] * self._scale**2
        return step

    def _refuse_freedom(self, curvature: Any) -> None:
        if free := null_directions(self.local, stacked(curvature, self._normals), self.free):
            raise self._refusal(free.column(), f"{free}. ") from None

    def _linearise(self, multipliers: np.ndarray) -> None:
        root, hessian = self.local.curvature(multipliers)
        curvature = abs(_finite(hessian).diagonal()) if root is None else _squared_columns(root)
        for x, columns in self._columns.items():
            if x.manifold:
                curvature[columns] *= curvature[columns] > NOISE * curvature[columns].max(axis=-1, keepdims=True)

        at_bound, active = np.zeros(len(curvature), bool), sparse.csr_array((0, len(curvature)))
        if self._problem.constraints or self.local.model.bounds.written:
            jacobian = _finite(self.local.rows[1])
            scale = deviations(curvature, jacobian[1:])
            if self._slacks:
                scale = self._scale_with_slacks(self._slacks, scale, jacobian[1:])
            at_bound, rows, doubtful = self._active(jacobian, root, hessian, scale)
            self.weights[1:] = multipliers * rows
            if self._slacks:
                root, hessian = self.local.curvature(self.weights[1:])
                self._reduce_slacks(self._slacks, hessian if root is None else root, at_bound, rows, doubtful)
            active = jacobian[1:][np.flatnonzero(rows)]
        free = np.flatnonzero(~(at_bound | self.local.fixed()))
        free = self.free = free[~determined(active[:, free], self.local.points()[free] == 0)]
        active = active[np.flatnonzero(np.diff(active[:, free].indptr))]
        self._root = root if root is None or len(free) == self.local.n else root[:, free]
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
            return sparse.block_array([[columns @ sparse.csr_array(curvature) @ columns, rows.T], [rows, None]])

        held = self.local.fixed() | (x <= lower) | (x >= upper)
        gap = np.where(held, 0, np.where(slope >= 0, x - lower, upper - x))
        a = np.r_[gap / scale, abs(self.weights[1:]) * lengths]
        b = np.r_[np.where(held, 1, abs(slope) * scale), slack / lengths]
        sign = np.r_[np.where(slope >= 0, 1, -1), np.ones(len(slack))]
        stiff, doubtful = is_stiff(matrix, len(x), a, b, sign)
        return [stiff[: len(x)], ~stiff[len(x) :], doubtful]

    def _scale_with_slacks(self, form: WithSlacks, scale: np.ndarray, rows: Any) -> np.ndarray:
        """A slack moves as far as what it stands for, and a cone's t as far as its v."""
        own, epigraph = self._columns[self._problem.variables[-1]], form.epigraph
        cones, scale[own] = np.arange(len(epigraph.widths)), 0
        places = (
            np.r_[cones, np.repeat(cones, epigraph.widths)],
            np.r_[own[cones], own[epigraph.heights : epigraph.cone_size]],
        )
        ones = sparse.csr_array((np.ones(len(places[0])), places), shape=(len(cones), len(scale)))
        return _passed_on(scale, sparse.vstack([rows[: rows.shape[0] - len(cones)], ones], "csr"))

    def _reduce_slacks(
        self, form: WithSlacks, curvature: Any, held: np.ndarray, active: np.ndarray, doubtful: np.ndarray
    ) -> None:
        """Update which columns are `held` and which rows are `active`, so that no slack is free on its own.

        One that has no curvature and is in one row at most only follows the others, and takes that row with it.
        """
        local, own, widths = self.local, self._columns[self._problem.variables[-1]], form.epigraph.widths
        first = row_count(form.original, local.values)
        if doubtful[own].any() or doubtful[local.n + first :].any():
            raise form.refusal("covariance", "it is on the verge of holding the solution. Move off that, or smooth it")
        held[own[form.epigraph.heights : form.epigraph.cone_size]] |= np.repeat(held[own[: len(widths)]], widths)
        pattern, curved = local.rows[1][1:].astype(bool).astype(int), abs(curvature).sum(axis=0) > 0
        loose = np.isin(np.arange(local.n), own) & ~curved
        while (following := loose & ~held & (active.astype(int) @ pattern <= 1)).any():
            held |= following
            active &= pattern @ following.astype(int) == 0
        root, hessian = local.curvature()
        is_linear = root is None and not abs(hessian).sum() and not (curved & ~held)[own].any()
        if is_linear and (active[first:].sum() > (~held[own]).sum() or not curved.any()):
            raise form.refusal(
                "covariance",
                "the cost has no curvature. For error bars, solve resampled data as a batch, or use a Huber loss",
            )

    def _refusal(self, column: int, free: str = "") -> ModelError:
        if self._slacks:
            return ModelError(
                "There is no covariance, as the problem is rank-deficient or this point is no minimum: the cost does "
                f"not rise along some direction, perhaps beside the kink of {listed(self._slacks.epigraph.kinks)}. "
                "Remove any free gauge with fixed=... or a prior"
            )
        return ModelError(
            "There is no covariance, as the problem is rank-deficient or this point is no minimum: the cost does not "
            f"rise along a direction that moves {name_of(column, self._columns)}. "
            f"{free}Remove any free gauge with fixed=... or a prior, and drop unknowns that "
            "nothing observes. If it is only ill-conditioned, centre the data (such as years) before taking powers"
        )


def _symmetric(matrix: np.ndarray) -> np.ndarray:
    matrix = (matrix + matrix.T) / 2
    np.fill_diagonal(matrix, matrix.diagonal().clip(0))  # what constraints hold can be below zero by rounding
    return matrix


def _passed_on(scale: np.ndarray, rows: Any) -> np.ndarray:
    """A scale of zero becomes how far that entry must move, in the mean, to make up for the others in a row."""
    squares = rows * rows
    while (waiting := scale == 0).any():
        lengths = squares @ scale**2
        own = (lengths > 0) @ squares
        if not (reached := waiting & (own > 0)).any():
            break
        scale[reached] = np.sqrt((lengths @ squares.astype(bool))[reached] / own[reached])
    return np.where(scale > 0, scale, 1)


def _squared_columns(root: Any) -> np.ndarray:
    """Their norms. If those are finite, so is the root."""
    squares = (root * root).sum(axis=0) if sparse.issparse(root) else np.einsum("ij,ij->j", root, root)
    if not np.isfinite(squares).all():
        _finite(root)
    return squares


def _finite(jacobian: Any) -> Any:
    if not np.isfinite(jacobian.data if sparse.issparse(jacobian) else jacobian).all():
        raise ModelError("There is no covariance at this point: a derivative there is not finite")
    return jacobian
