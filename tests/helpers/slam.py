"""A planar robot among landmarks: one model with open sizes, and the same in plain NumPy for SciPy."""

import numpy as np

import caspar as cp

SIGMAS = np.array([0.05, 0.05, 0.02])


class Model:
    """Odometry, loop closures and sightings of landmarks."""

    def __init__(self, poses=None, marks=None):
        self.held = cp.Parameter("held", (None,) if poses is None else (poses, 1))
        self.poses, self.marks = cp.SE2.symbol("poses", (poses,), fixed=self.held), cp.Symbol("marks", (marks, 2))
        i, j, seer, seen = (cp.Parameter(name, (None,)) for name in ("i", "j", "seer", "seen"))
        z, sighting = cp.Parameter("z", (None, 3)), cp.Parameter("sighting", (None, 2))
        between = (cp.SE2(z).inverse() @ self.poses[i].inverse() @ self.poses[j]).log() / SIGMAS
        sighted = (self.poses[seer].inverse() @ self.marks[seen] - sighting) / 0.1
        self.cost = cp.least_squares(between) + cp.least_squares(sighted)


def relative(a, b):
    turn = np.exp(-1j * a[..., 2])
    shift = (b[..., 0] - a[..., 0] + 1j * (b[..., 1] - a[..., 1])) * turn
    return np.stack([shift.real, shift.imag, np.angle(np.exp(1j * b[..., 2]) * turn)], -1)


def log(pose):
    angle = pose[..., 2]
    shift = (pose[..., 0] + 1j * pose[..., 1]) * np.exp(-0.5j * angle) / np.sinc(angle / (2 * np.pi))
    return np.stack([shift.real, shift.imag, angle], -1)


def moved(poses, step):
    """poses @ exp(step)."""
    turn = np.exp(1j * (poses[:, 2] + step[:, 2] / 2)) * np.sinc(step[:, 2] / (2 * np.pi))
    shift = (step[:, 0] + 1j * step[:, 1]) * turn
    return poses + np.c_[shift.real, shift.imag, step[:, 2]]


def residuals(poses, marks, params):
    i, j, seer, seen = (np.asarray(params[name], int) for name in ("i", "j", "seer", "seen"))
    between = log(relative(params["z"], relative(poses[i], poses[j]))) / SIGMAS
    sighted = (relative(poses[seer], np.c_[marks[seen], np.zeros(len(seen))])[:, :2] - params["sighting"]) / 0.1
    return np.r_[between.ravel(), sighted.ravel()]


def jacobian(poses, marks, params):
    """By central differences, in the tangents of the poses and then the landmarks."""

    def at(step):
        own = step[: poses.size].reshape(-1, 3)
        return residuals(moved(poses, own), marks + step[poses.size :].reshape(-1, 2), params)

    return np.transpose([(at(h) - at(-h)) / 2e-6 for h in 1e-6 * np.eye(poses.size + marks.size)])


class World:
    """Laps of a circle."""

    def __init__(self, poses, marks, seed=0, lap=20):
        self.rng, angle = np.random.default_rng(seed), 2 * np.pi * np.arange(poses) / lap
        self.poses = np.c_[5 * np.cos(angle), 5 * np.sin(angle), angle + np.pi / 2]
        self.marks = self.rng.uniform(-6, 6, (marks, 2))

    def edges(self, i, j):
        i, j = np.asarray(i, int), np.asarray(j, int)
        z = relative(self.poses[i], self.poses[j]) + SIGMAS * self.rng.normal(size=(len(i), 3))
        return {"i": i, "j": j, "z": z}

    def sightings(self, seer, seen):
        seer, seen = np.asarray(seer, int), np.asarray(seen, int)
        exact = relative(self.poses[seer], np.c_[self.marks[seen], np.zeros(len(seen))])[:, :2]
        return {"seer": seer, "seen": seen, "sighting": exact + 0.1 * self.rng.normal(size=exact.shape)}

    def graph(self, closures=0):
        n, marks = len(self.poses), len(self.marks)
        i, j = np.r_[np.arange(n - 1), self.rng.integers(n, size=closures)], np.arange(1, n)
        params = self.edges(i, np.r_[j, self.rng.integers(n, size=closures)]) | {"held": np.arange(n) == 0}
        return params | self.sightings(self.rng.integers(n, size=3 * marks), np.arange(3 * marks) % max(marks, 1))

    def start(self, n=None, marks=None):
        poses, marks = self.poses[:n].copy(), self.marks[:marks]
        poses[1:] += 0.05 * self.rng.normal(size=poses[1:].shape)
        return {"poses": poses, "marks": marks + 0.05 * self.rng.normal(size=marks.shape)}
