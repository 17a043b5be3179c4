"""The seconds that `compile` takes for a bundle adjustment with the given seed and number of points."""

import sys
from time import perf_counter

import numpy as np

import caspar as cp

rng, count = np.random.default_rng(int(sys.argv[3])), int(sys.argv[4])
cameras, points = cp.Symbol("cameras", value=rng.random((49, 9))), cp.Symbol("points", value=rng.random((count, 3)))


def reprojection(camera, point, pixel):
    local = cp.SO3.exp(camera[:3]) @ point + camera[3:6]
    p = -local[:2] / local[2]
    n = p @ p
    return camera[6] * (1 + n * (camera[7] + n * camera[8])) * p - pixel


rows = cameras[rng.integers(49, size=5 * count)], points[np.arange(count).repeat(5)], rng.random((5 * count, 2))
problem = cp.Problem(cp.least_squares(cp.vmap(reprojection)(*rows), loss=cp.Huber(1.0)))
began = perf_counter()
problem.compile(target=sys.argv[2])
print(perf_counter() - began)
