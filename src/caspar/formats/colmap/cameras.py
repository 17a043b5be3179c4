"""COLMAP's camera models. Each has one or two focal lengths, a principal point, and then its distortion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from caspar.model.expr import Expr
from caspar.model.shaping import stack

Coefficients = Sequence[Expr]


def _series(x: Expr, k: Coefficients) -> Any:
    """1 + k₀ x + k₁ x² + ..."""
    return 1 + sum(c * x ** (n + 1) for n, c in enumerate(k))


def _radial(p: Any, k: Coefficients) -> Expr:
    return _series(p @ p, k) * p


def _opencv(p: Any, k: Coefficients) -> Expr:
    """Two radial coefficients and two tangential ones; then, if given, a third radial one and three of a divisor."""
    n, tangential = p @ p, stack([k[3], k[2]])
    return (_series(n, [*k[:2], *k[4:5]]) / _series(n, k[5:]) + 2 * (p @ tangential)) * p + n * tangential


def _fisheye(p: Any, k: Coefficients) -> Expr:
    """The distance from the centre is a series in the angle from the axis."""
    r = np.sqrt(np.maximum(p @ p, 1e-20))
    return _radial(np.arctan(r) / r * p, k)


class CameraModel(NamedTuple):
    number: int  # in binary files
    focals: int
    coefficients: int
    distort: Callable[[Any, Coefficients], Expr]

    @property
    def parts(self) -> list[str]:
        """What each parameter is."""
        return ["focal"] * self.focals + ["principal point"] * 2 + ["distortion"] * self.coefficients

    def project(self, parameters: Expr, local: Expr) -> Expr:
        """From the camera's frame, which looks along +z, to a pixel."""
        n = self.focals
        distortion = [parameters[n + 2 + k] for k in range(self.coefficients)]
        return parameters[:n] * self.distort(local[:2] / local[2], distortion) + parameters[n : n + 2]


MODELS = {
    "SIMPLE_PINHOLE": CameraModel(0, 1, 0, _radial),
    "PINHOLE": CameraModel(1, 2, 0, _radial),
    "SIMPLE_RADIAL": CameraModel(2, 1, 1, _radial),
    "RADIAL": CameraModel(3, 1, 2, _radial),
    "OPENCV": CameraModel(4, 2, 4, _opencv),
    "OPENCV_FISHEYE": CameraModel(5, 2, 4, _fisheye),
    "FULL_OPENCV": CameraModel(6, 2, 8, _opencv),
    "SIMPLE_RADIAL_FISHEYE": CameraModel(8, 1, 1, _fisheye),
    "RADIAL_FISHEYE": CameraModel(9, 1, 2, _fisheye),
}
