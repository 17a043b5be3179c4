"""The directions along which neither the cost nor any constraint changes."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import linalg

from caspar.analysis.linearised import Linearised
from caspar.analysis.rank import FLAT, null_space, stacked
from caspar.model.steps import Columns, name_of
from caspar.model.symbols import Symbol

#: Along a symmetry a Hessian is only as near to zero as the gradient is, so rows that hold one are less exact.
FLAT_HESSIAN = 1e-9
#: A message lists so many directions, and so many entries of each.
LISTED = 8


class FreeDirections(list[dict[Symbol, np.ndarray]]):
    """Each is a step for the symbols that it moves, in their tangents' shapes, with a greatest entry of one."""

    def __init__(self, vectors: np.ndarray, columns: Columns) -> None:
        super().__init__({x: v[own] for x, own in columns.items() if v[own].any()} for v in vectors)
        self.vectors, self._columns = vectors, columns

    def __str__(self) -> str:
        listed = "; ".join(map(self._describe, self.vectors[:LISTED])) + "; ..." * (len(self) > LISTED)
        count = "One direction is" if len(self) == 1 else f"{len(self) or 'No'} directions are"
        return f"{count} free{': ' * bool(self)}{listed}"

    __repr__ = __str__

    def column(self) -> int:
        """The entry that the first direction moves most."""
        return int(abs(self.vectors[0]).argmax())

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


def free_directions(local: Linearised, skipped: Any = False) -> FreeDirections:
    """Those that leave as they are the residuals, or the cost and its gradient; and the constraints."""
    jacobian, (residuals, hessian) = local.rows[1], local.curvature()
    own = [jacobian[:1], hessian] if residuals is None else [residuals]
    rows, free = stacked(*own, jacobian[1:]), np.flatnonzero(~(local.fixed() | skipped))
    return null_directions(local, rows[:, free], free, FLAT_HESSIAN if residuals is None else FLAT)


def null_directions(local: Linearised, rows: Any, free: np.ndarray, flat: float = FLAT) -> FreeDirections:
    """Of a matrix whose columns are the `free` entries of a step."""
    found = np.zeros((0, local.n))
    if not np.isfinite(rows.data).all():
        return FreeDirections(found, local.columns)
    basis, scale = null_space(rows, local.points()[free], flat)
    if basis.size:  # each direction gets an entry that no other moves, which makes them sparse
        basis = np.linalg.solve(basis[:, np.sort(linalg.qr(basis, pivoting=True, mode="r")[1][: len(basis)])], basis)
        found = np.zeros((len(basis), local.n))
        found[:, free] = np.where(abs(basis) > 1e-6 * abs(basis).max(axis=1, keepdims=True), basis * scale, 0)
        found /= abs(found).max(axis=1, keepdims=True)
    return FreeDirections(found, local.columns)
