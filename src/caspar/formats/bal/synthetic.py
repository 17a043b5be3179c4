"""A made-up bundle adjustment with a known level of noise."""

from __future__ import annotations

import math

import numpy as np

from caspar.formats.bal import Bal
from caspar.model.symbols import Symbol

CAMERAS, POINTS, VIEWS = 16, 1000, 5
NOISE = 0.5  # pixels
#: Moving, turning or scaling the whole scene changes no pixel.
GAUGE = 7


def scene() -> Bal:
    """Cameras all around a cloud of points, noisy pixels, and a start well off the truth."""
    from scipy.spatial.transform import Rotation  # slow to import

    rng = np.random.default_rng(0)
    cameras = rng.normal([0, 0, 0, 0, 0, -5, 800, 0, 0], [1, 1, 1, 0.3, 0.3, 0.3, 50, 0.05, 0.01], (CAMERAS, 9))
    points = rng.uniform(-1.5, 1.5, (POINTS, 3))
    camera_index = rng.random((POINTS, CAMERAS)).argsort()[:, :VIEWS].ravel()
    point_index = np.arange(POINTS).repeat(VIEWS)

    # Projected without Caspar, so that a fault in it cannot cancel out.
    turn, shift, focal, k1, k2 = np.split(cameras[camera_index], [3, 6, 7, 8], axis=1)
    local = Rotation.from_rotvec(turn).apply(points[point_index]) + shift
    p = -local[:, :2] / local[:, 2:]
    n = (p * p).sum(axis=1, keepdims=True)
    pixels = rng.normal(focal * (1 + k1 * n + k2 * n**2) * p, NOISE)

    cameras = rng.normal(cameras, [0.02, 0.02, 0.02, 0.05, 0.05, 0.05, 20, 0.02, 0.005])
    points = rng.normal(points, 0.05)
    return Bal(Symbol("cameras", value=cameras), Symbol("points", value=points), camera_index, point_index, pixels)


def noise_left(model: Bal, cost: float) -> float:
    """In pixels. At the minimum, the sum of squares is the noise's variance times the degrees of freedom."""
    freedom = model.pixels.size - (model.cameras.size + model.points.size - GAUGE)
    return math.sqrt(2 * cost / freedom)
