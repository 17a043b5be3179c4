"""The models of examples/cpp, in Python."""

import numpy as np

import caspar as cp
from benchmarks.bundle_adjustment import reprojection

STEPS, STEP, CART, POLE, LENGTH, GRAVITY = 40, 0.05, 1.0, 0.3, 0.5, 9.81
HANGING = np.array([0, np.pi, 0, 0])


def rates(x, force):
    s, c = np.sin(x[1]), np.cos(x[1])
    acceleration = (force + POLE * s * (LENGTH * x[3] * x[3] - GRAVITY * c)) / (CART + POLE * s * s)
    return np.stack([x[2], x[3], acceleration, (GRAVITY * s - acceleration * c) / LENGTH])


def step(x, force):
    following = at = x
    for weight, reach in ((1 / 6, 0.5), (1 / 3, 0.5), (1 / 3, 1), (1 / 6, 0)):
        slope = rates(at, force)
        following, at = following + STEP * weight * slope, x + STEP * reach * slope
    return following


def controller():
    x, u = cp.Symbol("x", value=np.tile(HANGING, (STEPS + 1, 1))), cp.Symbol("u", STEPS, lower=-20, upper=20)
    now = cp.Parameter("now", value=HANGING)
    cost = sum(map(cp.least_squares, (np.array([1, 2, 0.1, 0.1]) * x, 0.1 * u, 3 * x[-1])))
    return cp.Problem(cost, [x[0] == now, x[1:] == cp.vmap(step)(x[:-1], u), x[:, 0] >= -2, x[:, 0] <= 2])


def adjustment(bal):
    cameras, points = cp.Symbol("cameras", value=bal.cameras), cp.Symbol("points", value=bal.points)
    errors = cp.vmap(reprojection)(cameras[bal.camera_index], points[bal.point_index], bal.pixels)
    return cp.Problem(cp.least_squares(errors, cp.Huber(1.0)))


def write_bal(path, bal):
    with open(path, "w") as file:
        print(len(bal.cameras), len(bal.points), len(bal.pixels), file=file)
        np.savetxt(file, np.c_[bal.camera_index, bal.point_index, bal.pixels], "%d %d %.17g %.17g")
        np.savetxt(file, np.r_[bal.cameras.ravel(), bal.points.ravel()], "%.17g")
