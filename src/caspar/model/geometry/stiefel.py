"""Matrices with orthonormal columns.

Q = [X, X⊥] completes a point X of shape (n, k) to an orthogonal matrix. A step holds a skew A (k × k), which turns
the columns among themselves, and a B ((n - k) × k), which tilts them out of their span. It leads to the first k
columns of Q · cayley([[A, -Bᵀ], [B, 0]]). Everything here is loops over k × k or n × k entries; X⊥ is never formed.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.model import elimination
from caspar.model.elementwise import where
from caspar.model.elimination import looped
from caspar.model.expr import Expr, Formula, asexpr
from caspar.model.shaping import concatenate
from caspar.model.symbols import Manifold

#: A start this near to orthonormal keeps its bits.
ROUNDING = 1e-14
#: A step so long that rounding leaves XᵀX this far from I gives NaN, and so no solver takes it.
LOST = 1e-6


class Stiefel(Manifold):
    """n × k matrices with orthonormal columns or, if k > n, orthonormal rows.

    A point has the shape (n, k), or (n * k,) in row-major order. A start is replaced by the nearest point, and one of
    zeros by eye(n, k). A square matrix keeps the sign of its determinant.
    """

    def __init__(self, n: int, k: int) -> None:
        if not all(hasattr(size, "__index__") and size >= 1 for size in (n, k)) or n * k < 2:
            raise ModelError(f"Stiefel needs whole numbers n, k >= 1, and at least 2 entries; got {n!r} and {k!r}")
        self._long, self._short = int(max(n, k)), int(min(n, k))
        super().__init__(int(n * k), int(n * k) - self._short * (self._short + 1) // 2, self.move)
        self.shape = (int(n), int(k))

    def __eq__(self, other: object) -> bool:
        """Symbols on equal manifolds share the generated code that moves them."""
        return type(other) is type(self) and other.shape == self.shape

    def __hash__(self) -> int:
        return hash(self.shape)

    def project(self, value: np.ndarray, name: str) -> np.ndarray:
        if not np.isfinite(value).all():
            raise ModelError(f"The value of {name!r} must be finite, to be made orthonormal")
        x = value.reshape(-1, *self.shape)
        x = np.where(x.any(axis=(1, 2), keepdims=True), x, np.eye(x.shape[1], x.shape[2]))
        u, singular, vt = np.linalg.svd(x, full_matrices=False)
        x = np.where((abs(singular - 1) <= ROUNDING).all(axis=1)[:, None, None], x, u @ vt).reshape(value.shape)
        x.flags.writeable = False
        return x

    def move(self, x: Expr, step: Expr) -> Expr:
        """The Cayley transform's columns are [2 M⁻¹ - I; B M⁻¹], where M = I - A/2 + BᵀB/4 is never singular."""
        point, (a, b), identity = self._tall(x, step), self._blocks(step), _identity(self._short)
        m = identity - a / 2 if b is None else identity - a / 2 + _gram(b) / 4
        inverse = _stored(elimination.solve_in_order(m, identity))
        moved = _completed(point, 2 * inverse - identity, None if b is None else _times(b, inverse))
        # One Newton step towards XᵀX = I keeps rounding from adding up.
        error = _gram(moved) - identity
        return self._like(x, moved - _times(moved, where(abs(error) > LOST, math.nan, error)) / 2)

    def nudge(self, x: Expr, step: Expr) -> Expr:
        point, (a, b) = self._tall(x, step), self._blocks(step)
        if b is None:
            return self._like(x, point + _completed(point, a - _gram(a) / 2, None))
        return self._like(x, point + _completed(point, a - (_gram(a) + _gram(b)) / 2, b + _times(b, a) / 2))

    def _blocks(self, step: Any) -> tuple[Expr, Expr | None]:
        """A step lists A's entries below the diagonal, times √2 so that its directions are orthonormal, and then B."""
        step, n, k = asexpr(step), self._long, self._short
        turns, below = k * (k - 1) // 2, np.tri(k, k, -1)
        places = np.zeros((k, k), int)
        places[below > 0] = np.arange(turns)
        a = _stored(step[..., places + places.T] * ((below - below.T) / math.sqrt(2)))
        return a, _stored(step[..., turns:].reshape(*step.shape[:-1], n - k, k)) if n > k else None

    def _tall(self, x: Any, step: Any) -> Expr:
        matrix = looped(asexpr(x).reshape(*step.shape[:-1], *self.shape))
        return matrix if self.shape[0] == self._long else _transposed(matrix)

    def _like(self, x: Expr, tall: Expr) -> Expr:
        return _stored(tall if self.shape[0] == self._long else _transposed(tall)).reshape(x.shape)


def _completed(x: Expr, top: Expr, bottom: Expr | None) -> Expr:
    """X · top + X⊥ · bottom.

    With X = [X₁; X₂] and a diagonal S of signs, X⊥ = [0; I] - (X + [S; 0]) S (X₁ + S)⁻ᵀ X₂ᵀ. This is the product of
    Householder's reflections, each to a pole that is far from its column, so no point is singular.
    """
    if bottom is None:
        return _times(x, top)
    k, bottom = x.shape[-1], _stored(bottom)
    inverse, signs = elimination.solve_with_signs(_transposed(x[..., :k, :]), _identity(k))
    u = _times(_stored(inverse), _times(_transposed(x[..., k:, :]), bottom))
    return _stored(_times(x, top - signs[..., None] * u) + looped(concatenate([-u, bottom], -2)))


def _times(a: Expr, b: Expr) -> Expr:
    return _summed(looped(a)[..., None] * _stored(b)[..., None, :, :], -2)


def _gram(a: Expr) -> Expr:
    """AᵀA. Its diagonal is written as squares, which is where the solvers' estimate of curvature looks."""
    copy = Formula("buffer", [a], None, a.axes)  # two reads of one stage would send their slopes back through a table
    left, right = a[..., None], copy[..., None, :]
    return _summed(where(_identity(a.shape[-1]), left**2, left * right), -3)


def _summed(e: Expr, axis: int) -> Expr:
    """A sum that stays a loop. Written out, each of these products would be repeated inside the next."""
    k = e.ndim + axis
    return Formula("reduce", [e], ((k,), "add", False), e.axes[:k] + e.axes[k + 1 :])


def _stored(a: Expr) -> Expr:
    if a.op in ("buffer", "reduce"):
        return a
    a = looped(a)
    return Formula("buffer", [a], None, a.axes)


def _transposed(a: Expr) -> Expr:
    return a.transpose([*range(a.ndim - 2), -1, -2])


def _identity(k: int) -> Expr:
    numbers = elimination.numbers(k)
    return numbers[:, None] == numbers
