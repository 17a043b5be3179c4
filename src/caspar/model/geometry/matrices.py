"""Checks of the matrices that users give to `from_matrix`."""

from __future__ import annotations

from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.model.expr import Constant, Expr, asexpr
from caspar.model.geometry.group import place

#: How far an entry of RᵀR may be from the identity's. Matrices that were printed with three decimals pass.
ORTHOGONAL = 1e-2


def rotation_matrix(matrix: Any, n: int) -> Expr:
    e = asexpr(matrix)
    if e.shape[-2:] != (n, n):
        raise ModelError(f"A rotation matrix must have shape (..., {n}, {n}); got {e.shape}")
    if isinstance(e, Constant):
        _require_rotation(e.value, e.name)
    return e


def pose_matrix(matrix: Any, n: int, scales: bool) -> Expr:
    """[R t], or [sR t] if the group scales, with or without the homogeneous row."""
    e = asexpr(matrix)
    if e.shape[-2:] not in ((n + 1, n + 1), (n, n + 1)):
        raise ModelError(f"A pose matrix must have shape (..., {n + 1}, {n + 1}) or (..., {n}, {n + 1}); got {e.shape}")
    if isinstance(e, Constant):
        bad = ~(abs(e.value[..., n:, :] - np.eye(n + 1)[n]) <= ORTHOGONAL).all((-2, -1))
        if bad.any():
            raise ModelError(f"A pose matrix must end in the row (0, ..., 0, 1); is {place(bad, e.name)} transposed?")
        block = e.value[..., :n, :n]
        with np.errstate(all="ignore"):
            scale = np.linalg.norm(block[..., :1, :], axis=-1)[..., None] if scales else 1
            _require_rotation(block / scale, e.name)
    return e


def _require_rotation(r: np.ndarray, what: str) -> None:
    with np.errstate(all="ignore"):
        orthogonal = (abs(r.mT @ r - np.eye(r.shape[-1])) <= ORTHOGONAL).all((-2, -1))
        bad = ~(orthogonal & (np.linalg.det(r) > 0))
    if bad.any():
        raise ModelError(f"A rotation must be orthogonal with determinant 1, and that in {place(bad, what)} is not")
