"""Long chains of cameras, and few cameras, with and without the explicit Schur complement, beside Ceres.

Times include set-up, and are to within ACCURACY of the cost at which Ceres's exact solver ends.
"""

import os

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.bundle_adjustment import model, read
from benchmarks.peers import bal_data, ceres_bal

ACCURACY, TIME_LIMIT, REPEATS = 1e-5, 10, 3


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


def reached(seconds, costs, goal):
    return next((1e3 * float(t) for t, cost in zip(seconds, costs) if cost <= goal), np.inf)


def run_caspar(bal, target, goal, explicit):
    """A new solver each time, so that every run pays for set-up. The quickest, and the first compile."""
    runs, problem = [], model(bal)[0]
    while len(runs) < REPEATS and sum(r.history.seconds[-1] for _, r in runs) < TIME_LIMIT / 2:
        r = problem.compile(target=target, options={"explicit_schur": explicit}).solve(time_limit=TIME_LIMIT)
        runs.append((reached(r.seconds.setup + r.history.seconds, r.history.cost, goal), r))
    return *min(runs, key=lambda run: run[0]), runs[0][1].seconds.compile


def beside_ceres(target):
    problems = {f"A drive of {count:,} frames": drive(count) for count in (30, 300, 1000)}
    for name, bal in (problems | {name: read(name) for name in ("Trafalgar-21", "Ladybug-49")}).items():
        solvers, repeats = (ceres_bal.SOLVERS, REPEATS) if len(bal.cameras) < 100 else (["SPARSE_SCHUR"], 1)
        runs = [run for _ in range(repeats) for run in ceres_bal.run(bal, os.cpu_count(), solvers=solvers)]
        goal = (1 + ACCURACY) * min(run["trace"][-1][1] for run in runs)
        theirs = min(reached(*zip(*run["trace"]), goal) for run in runs)
        yield {"Problem": name, "Observations": len(bal.pixels), "Solver": "Ceres", "Time, ms": theirs}
        for explicit in (None, True, False):
            ours, result, compiling = run_caspar(bal, target, goal, explicit)
            yield {
                "Problem": name,
                "Solver": "Caspar" if explicit is None else f"`explicit_schur={explicit}`",
                "Time, ms": ours if np.isfinite(ours) else result.status,
                "Of that set-up": 1e3 * result.seconds.setup,
                "Times faster": theirs / ours if np.isfinite(ours) else "",
                "MB": result.memory_bytes / 1e6,
                "Compile, s": compiling,
            }
