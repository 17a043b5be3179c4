"""The directions along which neither the cost nor any constraint changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from caspar.diagnose.linearised import Linearised, name_of
from caspar.model.symbols import Symbol

#: With unit rows and columns, a direction is free if the Jacobian shrinks it this much.
FLAT = 1e-9
#: Up to DENSE unknowns, all directions are found; up to LARGEST, so many. A message lists a few.
DENSE, LARGEST, SOUGHT, LISTED = 400, 100_000, 16, 8


class FreeDirections(list[dict[Symbol, np.ndarray]]):
    """Each is a step for the symbols that it moves, in their tangents' shapes, with a greatest entry of one."""

    def __init__(self, vectors: np.ndarray, columns: Mapping[Symbol, np.ndarray]) -> None:
        super().__init__({x: v[own] for x, own in columns.items() if v[own].any()} for v in vectors)
        self._vectors, self._columns = vectors, columns

    def __str__(self) -> str:
        listed = "; ".join(map(self._describe, self._vectors[:LISTED])) + "; ..." * (len(self) > LISTED)
        count = "One direction is" if len(self) == 1 else f"{len(self) or 'No'} directions are"
        return f"{count} free{': ' * bool(self)}{listed}"

    __repr__ = __str__

    def _describe(self, v: np.ndarray) -> str:
        if len(moved := np.flatnonzero(v)) <= LISTED:
            parts = (f"{name_of(int(j), self._columns)} by {v[j]:+.3g}" for j in moved)
            return name_of(moved[0], self._columns) + " alone" if len(moved) == 1 else f"{', '.join(parts)} together"
        return " with ".join(_part(x, v[own] != 0) for x, own in [*self._columns.items()] if v[own].any())[:200]


def _part(x: Symbol, moved: np.ndarray) -> str:
    if moved.all():
        return f"all of {x.name}"
    entries = moved.reshape(-1, moved.shape[-1])
    if moved.ndim > 1 and (entries == entries[0]).all():
        return f"{x.name}[{':, ' * (moved.ndim - 1)}{np.flatnonzero(entries[0]).tolist()}]"
    return f"{moved.sum():,} entries of {x.name}"


def rows_of(local: Linearised) -> Any:
    """What a free direction leaves as it is: the residuals, or the cost and its gradient; and the constraints."""
    slopes, residuals = local.slopes(), local.residual_slopes()
    own = [slopes[:1], local.hessian(np.zeros(slopes.shape[0] - 1))] if residuals is None else [residuals]
    return sparse.vstack([*own, slopes[1:]], "csr")


def free_directions(local: Linearised, rows: Any = None, skipped: Any = False) -> FreeDirections:
    free, found = np.flatnonzero(~(local.fixed() | skipped)), np.zeros((0, local.n))
    a = (rows_of(local) if rows is None else rows)[:, free] if 0 < len(free) <= LARGEST else None
    if a is None or not np.isfinite(a.data).all():
        return FreeDirections(found, local.columns)
    scale = _inverse_norms(a, 0)
    for x, own in local.columns.items():
        if x.manifold:  # a column that is only rounding error must not be scaled up
            whole = np.zeros(local.n)
            whole[free] = 1 / scale
            whole[own] = np.maximum(whole[own], 1e-4 * whole[own].max(axis=-1, keepdims=True))
            scale = 1 / whole[free]
    a = a @ sparse.diags_array(scale)
    basis = _null_space(sparse.diags_array(_inverse_norms(a, 1)) @ a)
    if basis.size:  # each direction gets an entry that no other moves, which makes them sparse
        basis = np.linalg.solve(basis[:, np.sort(linalg.qr(basis, pivoting=True, mode="r")[1][: len(basis)])], basis)
        found = np.zeros((len(basis), local.n))
        found[:, free] = np.where(abs(basis) > 1e-6 * abs(basis).max(axis=1, keepdims=True), basis * scale, 0)
        found /= abs(found).max(axis=1, keepdims=True)
    return FreeDirections(found, local.columns)


def _inverse_norms(a: Any, axis: int) -> np.ndarray:
    norms = np.sqrt((a * a).sum(axis=axis))
    return 1 / np.where(norms > 0, norms, 1)


def _null_space(a: Any) -> np.ndarray:
    """By inverse iteration on AᵀA, and then singular values of A itself, which keep all their digits."""
    n = a.shape[1]
    basis = np.eye(n) if n <= DENSE else np.random.default_rng(0).normal(size=(n, SOUGHT))
    if n > DENSE:
        normal = a.T @ a
        shifted = (normal + sparse.diags_array(1e-13 * (1 + normal.diagonal()))).tocsc()
        factors = splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        for _ in range(6):
            basis = np.linalg.qr(basis - factors.solve(a.T @ (a @ basis))).Q
    triangle: Any = np.zeros((basis.shape[1],) * 2)
    for start in range(0, a.shape[0], 20_000):
        triangle = np.linalg.qr(np.vstack([triangle, a[start : start + 20_000] @ basis]), mode="r")
    _, values, vectors = np.linalg.svd(triangle)
    return vectors[values < FLAT * max(values[0], 1)] @ basis.T
