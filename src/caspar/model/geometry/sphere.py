"""Unit vectors."""

from __future__ import annotations

import numpy as np

from caspar.errors import ModelError
from caspar.model.elementwise import where
from caspar.model.expr import Expr
from caspar.model.reductions import norm
from caspar.model.shaping import concatenate
from caspar.model.symbols import Manifold


class Sphere(Manifold):
    """Vectors of n entries and length one. A start is normalised, and one of zeros becomes the last axis."""

    def __init__(self, n: int) -> None:
        if n < 2:
            raise ModelError(f"A Sphere needs vectors of at least 2 entries; got {n}")
        super().__init__(n, n - 1, _retract)

    def project(self, value: np.ndarray, name: str) -> np.ndarray:
        if not np.isfinite(value).all():
            raise ModelError(f"The value of {name!r} must be finite, to lie on a sphere")
        value = np.where(value.any(axis=-1, keepdims=True), value, np.eye(self.size)[-1])
        length = np.linalg.norm(value, axis=-1, keepdims=True)
        value = np.where(abs(length - 1) <= 4e-16, value, value / length)
        value.flags.writeable = False
        return value


def _retract(x: Expr, step: Expr) -> Expr:
    """The reflection that swaps x with the farther pole takes the other axes to a basis of the tangent plane."""
    pole = where(x[-1] >= 0, 1.0, -1.0)
    mirror, flat = concatenate([x[:-1], [x[-1] + pole]]), concatenate([step, [0.0]])
    moved = x + flat - mirror * (2 * (mirror @ flat) / (mirror @ mirror))
    return moved / norm(moved)
