"""COLMAP's camera models. A lens has one or two focal lengths, a principal point, and then its distortion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from caspar.model import elementwise
from caspar.model.elementwise import atan2, sqrt
from caspar.model.expr import Expr, asexpr
from caspar.model.geometry.coefficients import angle_ratio, half_angle
from caspar.model.shaping import stack

Coefficients = Sequence[Expr]


def _series(x: Expr, k: Coefficients) -> Any:
    """1 + k₀ x + k₁ x² + ..."""
    return 1 + sum(c * x ** (n + 1) for n, c in enumerate(k))


def _radial(p: Any, k: Coefficients) -> Expr:
    return _series(p @ p, k) * p


def _tangential(p: Any, k: Coefficients) -> Expr:
    """The shift by a lens that is off centre, with a coefficient for x and one for y."""
    return 2 * (p @ stack(k)) * p + (p @ p) * stack(k)


def _equidistant(p: Any) -> Expr:
    """The point whose distance from the centre is the angle from the axis: p·atan(r)/r, which is smooth at r = 0."""
    return angle_ratio(p @ p, asexpr(1)) / 2 * p


def _opencv(p: Any, k: Coefficients) -> Expr:
    """Two radial coefficients and two tangential ones; then, if given, a third radial one and three of a divisor."""
    return _series(p @ p, [*k[:2], *k[4:5]]) / _series(p @ p, k[5:]) * p + _tangential(p, [k[3], k[2]])


def _fisheye(p: Any, k: Coefficients) -> Expr:
    return _radial(_equidistant(p), k)


def _thin_prism(p: Any, k: Coefficients) -> Expr:
    """Two radial coefficients, two tangential ones, two more radial ones, and the prism's for x and y."""
    q = _equidistant(p)
    return _radial(q, [*k[:2], *k[4:6]]) + _tangential(q, [k[3], k[2]]) + (q @ q) * stack(k[6:])


def _rad_tan_thin_prism(p: Any, k: Coefficients) -> Expr:
    """Six radial coefficients. Two tangential ones, and two of the prism for each of x and y, act on their result."""
    q = _fisheye(p, k[:6])
    return q + _tangential(q, k[6:8]) + (q @ q) * (stack(k[8::2]) + (q @ q) * stack(k[9::2]))


def _field_of_view(p: Any, k: Coefficients) -> Expr:
    """r becomes atan(2r·tan(ω/2))/ω (Devernay and Faugeras, 2001), written so that it is smooth at ω = 0."""
    sine, cosine = half_angle(k[0] * k[0])
    q = 2 * sine / cosine * p
    return angle_ratio(k[0] * k[0] * (q @ q), asexpr(1)) / 2 * q


def _division(p: Any, k: Coefficients) -> Expr:
    """The q for which p = q/(1 + k|q|²) (Fitzgibbon, 2001)."""
    return 2 / (1 + sqrt(1 - 4 * k[0] * (p @ p))) * p


def _enhanced_unified(p: Any, k: Coefficients) -> Expr:
    """With α and β (Khomutenko, Garcia and Martinet, 2016)."""
    return p / (k[0] * sqrt(1 + k[1] * (p @ p)) + 1 - k[0])


class Lens(NamedTuple):
    """A camera that sees what is in front of it."""

    number: int  # in binary files
    focals: int
    coefficients: int
    distort: Callable[[Any, Coefficients], Expr]

    @property
    def parts(self) -> list[str]:
        """What each parameter is."""
        return ["focal"] * self.focals + ["principal point"] * 2 + ["distortion"] * self.coefficients

    def sees(self, local: np.ndarray) -> np.ndarray:
        return local[:, 2] >= np.finfo(float).eps

    def error(self, parameters: Expr, local: Expr, pixel: Expr) -> Expr:
        """From a pixel to the image of a point in the camera's frame, which looks along +z."""
        n = self.focals
        distortion = [parameters[n + 2 + k] for k in range(self.coefficients)]
        return parameters[:n] * self.distort(local[:2] / local[2], distortion) + parameters[n : n + 2] - pixel


class Panorama(NamedTuple):
    """A camera that sees all around. Longitude spans the image's width, and latitude its height."""

    number: int
    parts: Sequence[str] = ("size", "size")

    def sees(self, local: np.ndarray) -> np.ndarray:
        """All but the poles, where the longitude jumps."""
        return np.hypot(local[:, 0], local[:, 2]) > 1e-6 * abs(local[:, 1])

    def error(self, size: Expr, local: Expr, pixel: Expr) -> Expr:
        """The shorter way round, as the image's left and right edges meet."""
        x, y, z = (local[k] for k in range(3))
        longitude, latitude = atan2(x, z), atan2(y, sqrt(x * x + z * z))
        turns = longitude / (2 * np.pi) + 0.5 - pixel[0] / size[0]
        return stack([size[0] * (turns - elementwise.round(turns)), size[1] * (latitude / np.pi + 0.5) - pixel[1]])


MODELS: dict[str, Lens | Panorama] = {
    "SIMPLE_PINHOLE": Lens(0, 1, 0, _radial),
    "PINHOLE": Lens(1, 2, 0, _radial),
    "SIMPLE_RADIAL": Lens(2, 1, 1, _radial),
    "RADIAL": Lens(3, 1, 2, _radial),
    "OPENCV": Lens(4, 2, 4, _opencv),
    "OPENCV_FISHEYE": Lens(5, 2, 4, _fisheye),
    "FULL_OPENCV": Lens(6, 2, 8, _opencv),
    "FOV": Lens(7, 2, 1, _field_of_view),
    "SIMPLE_RADIAL_FISHEYE": Lens(8, 1, 1, _fisheye),
    "RADIAL_FISHEYE": Lens(9, 1, 2, _fisheye),
    "THIN_PRISM_FISHEYE": Lens(10, 2, 8, _thin_prism),
    "RAD_TAN_THIN_PRISM_FISHEYE": Lens(11, 2, 12, _rad_tan_thin_prism),
    "SIMPLE_DIVISION": Lens(12, 1, 1, _division),
    "DIVISION": Lens(13, 2, 1, _division),
    "SIMPLE_FISHEYE": Lens(14, 1, 0, _fisheye),
    "FISHEYE": Lens(15, 2, 0, _fisheye),
    "EUCM": Lens(16, 2, 2, _enhanced_unified),
    "EQUIRECTANGULAR": Panorama(17),
}
