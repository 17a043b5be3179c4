"""Least squares with an array to eliminate: long chains of cameras, few kept unknowns, and low-rank fits."""

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.peers import bal_data


def drive(count, points_each=40, track=6, seed=0):
    """A camera looks sideways from a vehicle on a winding road, a frame to a metre. Each point stays for a few."""
    rng = np.random.default_rng(seed)
    heading = 0.5 * np.sin(np.arange(count) / 40)
    centres = np.cumsum(np.c_[np.cos(heading), 0 * heading, -np.sin(heading)], axis=0)
    centres -= centres.mean(axis=0)
    turns = Rotation.from_rotvec(np.c_[0 * heading, heading, 0 * heading] + rng.normal(0, 0.03, (count, 3)))
    lengths = rng.integers(3, 2 * track - 2, count * points_each)
    first = np.clip(rng.integers(-track, count, len(lengths)), 0, count - lengths)
    middle = first + lengths // 2
    points = centres[middle] + turns[middle].apply(rng.uniform([-3, -4, -20], [3, 4, -8], (len(lengths), 3)))
    point_index = np.arange(len(lengths)).repeat(lengths)
    camera_index = np.concatenate([np.arange(a, a + n) for a, n in zip(first, lengths)])

    def cameras(turns, centres):
        return np.c_[turns.inv().as_rotvec(), -turns.inv().apply(centres), np.tile([700.0, 0, 0], (count, 1))]

    pixels = rng.normal(bal_data().project(cameras(turns, centres)[camera_index], points[point_index]), 0.5)
    drift = np.cumsum(rng.normal(0, 0.01, (count, 3)), axis=0)  # as odometry leaves it
    start = cameras(turns * Rotation.from_rotvec(rng.normal(0, 0.002, (count, 3))), centres + drift)
    return bal_data().Bal(start, rng.normal(points + drift[middle], 0.05), camera_index, point_index, pixels)
