"""The covariance of a solution: the inverse of the cost's curvature there, along what is free to move."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from caspar.api.sparse_inverse import NotDefinite, SparseInverse
from caspar.diagnose.gauge import free_directions
from caspar.diagnose.linearised import Linearised, name_of
from caspar.errors import ModelError
from caspar.graph.node import building
from caspar.model.calculus import symbol_on_manifold
from caspar.model.constraints import Formulation
from caspar.model.expr import Expr
from caspar.model.symbols import named
from caspar.terms.values import value_of

MOST_ENTRIES, COLUMNS_AT_ONCE = 20_000, 64
#: Along a symmetry, an exact Hessian is only as near to zero as the gradient is. A Jacobian has no such error.
FLATTEST = 1e-7
#: A point's turns and shifts have like units, so curvatures this far apart are rounding.
NOISE = 1e-28


class Covariance:
    """Factorised once. Columns are the entries of a step: each variable's tangent, flat, one after another."""

    @building()
    def __init__(self, problem: Formulation, values: Mapping[Any, np.ndarray], multipliers: np.ndarray) -> None:
        self._problem, self._values, self._local = problem, values, Linearised(problem, values)
        self._model, self._data, self._columns = self._local.model, self._local.data, self._local.columns
        self._factorise(multipliers)

    @building()
    def of(self, e: Expr) -> Any:
        """Of whole points on a manifold, in their tangents; of anything else, to first order."""
        if not any(x in self._columns for x in named([e])):
            raise ModelError(f"{e} depends on no unknown of this problem, so it has no covariance")
        if (symbol := symbol_on_manifold(e)) is not None and symbol in self._columns:
            own, corner = self._columns[symbol], (..., *[0] * symbol.point_ndim)
            first = np.broadcast_to(own[..., 0][(..., *[None] * symbol.point_ndim)], symbol.shape).astype(float)
            columns = value_of(e, {**self._values, symbol: first})[corner].astype(int)[..., None]
            columns = columns + np.arange(own.shape[-1])
            shape, slopes = columns.shape, sparse.eye_array(self._local.n, format="csr")[columns.ravel()]
        else:
            shape, slopes = tuple(self._data.size(axis.size) for axis in e.axes), _finite(self._local.slopes([e]))
        if (size := math.prod(shape)) > MOST_ENTRIES:
            raise ModelError(
                f"A covariance may be of at most {MOST_ENTRIES:,} entries, and this has {size:,}. Ask for parts, as in "
                "result.covariance(points[5])"
            )
        slopes, matrix = slopes @ self._scaling, np.zeros((size, size))
        for start in range(0, size if self._inverse else 0, COLUMNS_AT_ONCE):
            part = slice(start, start + COLUMNS_AT_ONCE)
            matrix[:, part] = slopes @ self._solve(slopes[part].T.toarray())
        matrix = (matrix + matrix.T) / 2
        np.fill_diagonal(matrix, matrix.diagonal().clip(0))  # what constraints hold can be below zero by rounding
        return matrix.reshape(shape * 2)[()]

    def _solve(self, right: np.ndarray) -> np.ndarray:
        assert self._inverse
        try:
            return self._inverse.solve(right)
        except NotDefinite as error:
            raise self._refusal(error.column) from None

    def _factorise(self, multipliers: np.ndarray) -> None:
        problem, root = self._problem, _finite(self._local.residual_slopes())
        hessian = _finite(self._local.hessian(multipliers)) if root is None else None
        curvature = abs(hessian.diagonal()) if hessian is not None else (root * root).sum(axis=0)
        for x, columns in self._columns.items():
            if x.manifold:
                curvature[columns] *= curvature[columns] > NOISE * curvature[columns].max(axis=-1, keepdims=True)
        scale = 1 / np.sqrt(np.where(curvature > 0, curvature, 1))

        held = np.zeros(len(scale), bool)
        active: Any = sparse.csr_array((0, len(scale)))
        if problem.constraints or self._model.bounds.written:
            held, active = self._active(_finite(self._local.slopes()), multipliers, scale)
        self._free = np.flatnonzero(~(held | self._local.fixed()))
        #: From the free entries, scaled to unit curvature, to the whole step.
        scaling = self._scaling = sparse.diags_array(scale, format="csc")[:, self._free]
        active = active @ scaling
        lengths = np.sqrt((active * active).sum(axis=1))
        active = sparse.diags_array(1 / np.where(lengths > 0, lengths, 1)) @ active
        self._inverse: SparseInverse | None = None
        try:
            if len(self._free) and hessian is not None:
                self._inverse = SparseInverse(None, scaling.T @ hessian @ scaling, active, FLATTEST)
            elif len(self._free):
                self._inverse = SparseInverse(root @ scaling, None, active, 0)
        except NotDefinite as error:
            raise self._refusal(error.column) from None

    def _active(self, slopes: Any, multipliers: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, Any]:
        """The entries that bounds hold, and the active constraints' Jacobian.

        An interior point stops short of its limits. One is active if its force, once let go, would carry the point
        past it: a test that depends on no units.
        """
        held, push = np.zeros(len(scale), bool), -(np.r_[1.0, multipliers] @ slopes) * scale**2
        for x in self._model.bounds.written:
            lower, upper = self._model.bounds.of(x, self._values)
            here, columns = self._values[x], self._columns[x]
            there = here + push[columns]
            held[columns] = (np.minimum(here, there) <= lower) | (np.maximum(here, there) >= upper)
        normals, constraints = slopes[1:], self._problem.constraints
        gaps = [np.ravel(value_of(c.gap, self._values)) for c in constraints]
        slack = np.concatenate([[], *(0 * gap if c.equality else -gap for c, gap in zip(constraints, gaps))])
        return held, normals[np.flatnonzero(slack <= abs(multipliers) * ((normals * normals) @ scale**2))]

    def _refusal(self, free_column: int) -> ModelError:
        free = free_directions(self._local)
        return ModelError(
            "There is no covariance, as the problem is rank-deficient or this point is no minimum: the cost does not "
            f"rise along a direction that moves {name_of(self._free[free_column], self._columns)}. "
            f"{f'{free}. ' if free else ''}Remove any free gauge with fixed=... or a prior, and drop unknowns that "
            "nothing observes"
        )


def _finite(jacobian: Any) -> Any:
    if jacobian is not None and not np.isfinite(jacobian.data).all():
        raise ModelError("There is no covariance at this point: a derivative there is not finite")
    return jacobian
