"""Bundle adjustment beside Ceres on the CPU, and beside hand-written CUDA and SymForce on a GPU.

Times are to within 1% of the best known cost, and are medians. Solutions are scored again by `bal_data`.
"""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import caspar as cp
from benchmarks.measuring import timed
from benchmarks.peers import bal_by_hand, bal_data, ceres_bal, shared, symforce_bal

FILES = {"Ladybug-49": "problem-49-7776-pre.txt.xz", "Trafalgar-21": "problem-21-11315-pre.txt.xz"}
#: The file, the cameras and observations to which it is inflated, and the best known cost.
PROBLEMS = {
    "Ladybug-49": ("Ladybug-49", None, 1.334424e4),
    "Trafalgar-21": ("Trafalgar-21", None, 3.037864e4),
    "Ladybug, 5 M": ("Ladybug-49", (1778, 5_000_000), 2.367845e6),
    "Trafalgar, 5 M": ("Trafalgar-21", (1778, 5_000_000), 4.372136e6),
    "Trafalgar, 29 M": ("Trafalgar-21", (13682, 29_000_000), 2.536489e7),
}
DTYPES, REPEATS = ("float32", "float64"), 5
IMAGES = Path(__file__).parents[1] / "docs/images"


def read(name, size=None):
    bal = bal_data().read(str(shared() / "data" / "bal" / FILES[name]))
    return bal_data().inflate(bal, *size) if size else bal


def reprojection(camera, point, pixel):
    local = cp.SO3.exp(camera[:3]) @ point + camera[3:6]
    p = -local[:2] / local[2]
    n = p @ p
    return camera[6] * (1 + n * (camera[7] + n * camera[8])) * p - pixel


def model(bal):
    cameras, points = cp.Symbol("cameras", value=bal.cameras), cp.Symbol("points", value=bal.points)
    errors = cp.vmap(reprojection)(cameras[bal.camera_index], points[bal.point_index], bal.pixels)
    return cp.Problem(cp.least_squares(errors)), cameras, points


@dataclass
class Run:
    """`seconds` count from the end of set-up."""

    setup: float
    seconds: Any
    costs: Any
    megabytes: float = 0.0

    def near(self, best):
        return float([*self.seconds, np.inf][self.iterations(best)])

    def iterations(self, best):
        return next((k for k, cost in enumerate(self.costs) if cost <= 1.01 * best), len(self.seconds))


def run_caspar(bal, target, dtype):
    """A new solver each time, so that every run pays for set-up. Also the first compile, and the last true cost.

    The pixels are given in `dtype`, as they are to the peers on a GPU.
    """
    problem, cameras, points = model(bal._replace(pixels=bal.pixels.astype(dtype)))
    first, runs = problem.compile(target=target, dtype=dtype).solve(), []
    for _ in range(REPEATS):
        gc.collect()  # the solver before
        result = problem.compile(target=target, dtype=dtype).solve(max_iter=12)
        runs.append(Run(result.seconds.setup, result.history.seconds, result.history.cost, result.memory_bytes / 1e6))
    middle = Run(
        median(r.setup for r in runs), np.median([r.seconds for r in runs], 0), runs[0].costs, runs[0].megabytes
    )
    return middle, first.seconds.compile, bal_data().cost(bal._replace(cameras=first[cameras], points=first[points]))


def whole_call(bal, target, dtype, iterations):
    """From the user's arrays to those of the solution, with the executable in the cache."""

    def call():
        problem, cameras, points = model(given)
        result = problem.compile(target=target, dtype=dtype).solve(max_iter=iterations)
        return result[cameras], result[points]

    given = bal._replace(pixels=bal.pixels.astype(dtype))
    return median(timed(call)[0] for _ in range(3))


def run_ceres(bal, best):
    """Its best setting. Its times include its set-up."""
    settings = {}
    for _ in range(REPEATS):
        for run in ceres_bal.run(bal, os.cpu_count(), iterations=10):
            settings.setdefault((run["solver"], run["threads"]), []).append(Run(0.0, *zip(*run["trace"])))
    middles = (sorted(runs, key=lambda run: run.near(best))[REPEATS // 2] for runs in settings.values())
    return min(middles, key=lambda run: run.near(best))


def run_by_hand(bal, dtype):
    report = bal_by_hand().solve(bal, dtype, iterations=20)
    return Run(report["setup_seconds"], report["times"], report["costs"], report["megabytes"])


def run_symforce(builds, bal, best):
    """The best of its dtypes and first dampings."""
    reports = (report for build in builds for report in symforce_bal.measure_apart(build, bal, 1.01 * best))
    runs = (Run(x["setup_seconds"], x["times"], x["costs"], x["device_bytes"] / 1e6) for x in reports)
    return min(runs, key=lambda run: run.setup + run.near(best))


def beside_ceres(target):
    curves = {}
    for name in FILES:
        bal, best = read(name), PROBLEMS[name][2]
        curves[name] = runs = {"Ceres": run_ceres(bal, best)}
        for dtype in DTYPES:
            ours, compiling, cost = run_caspar(bal, target, dtype)
            runs[f"Caspar, {dtype}"], total = ours, ours.setup + ours.near(best)
            yield {
                "Problem": name,
                "dtype": dtype,
                "Caspar, ms": 1e3 * total,
                "Of that set-up": 1e3 * ours.setup,
                "Ceres, ms": 1e3 * runs["Ceres"].near(best),
                "Ratio": runs["Ceres"].near(best) / total,
                "Whole call, ms": 1e3 * whole_call(bal, target, dtype, ours.iterations(best)),
                "Compile, s": compiling,
                "Ends above the best": f"{cost / best - 1:.4%}",
            }
    plot(curves, target)


def beside_gpu_peers(target):
    with ThreadPoolExecutor() as pool:
        builds, curves = list(pool.map(symforce_bal.built, DTYPES)), {}
    for name, (file, size, best) in PROBLEMS.items():
        bal = read(file, size)
        curves[name] = runs = {"SymForce": (theirs := run_symforce(builds, bal, best))}
        yield _row(name, "SymForce", theirs, best) | {"Compile, s": builds[0].seconds}
        for dtype in DTYPES:
            (ours, compiling, cost), hand = run_caspar(bal, target, dtype), run_by_hand(bal, dtype)
            runs[f"Caspar, {dtype}"], runs[f"By hand, {dtype}"] = ours, hand
            yield _row(name, f"By hand, {dtype}", hand, best)
            yield _row(name, f"Caspar, {dtype}", ours, best) | {
                "Compile, s": compiling,
                "Whole call, ms": 1e3 * whole_call(bal, target, dtype, ours.iterations(best)),
                "Solve by hand over ours": hand.near(best) / ours.near(best),
                "SymForce's total over ours": (theirs.setup + theirs.near(best)) / (ours.setup + ours.near(best)),
                "Ends above the best": f"{cost / best - 1:.4%}",
            }
    plot(curves, target)


def _row(problem, solver, run, best):
    times = {"Set-up, ms": 1e3 * run.setup, "Solve, ms": 1e3 * run.near(best)}
    return {"Problem": problem, "Solver": solver} | times | {"MB": run.megabytes}


def plot(curves, target):
    """Cost against time, set-up included."""
    from matplotlib.figure import Figure

    figure = Figure((1 + 3.2 * len(curves), 3.4), layout="constrained")
    for axes, (name, runs) in zip(figure.subplots(1, len(curves), sharey=True, squeeze=False)[0], curves.items()):
        for label, run in runs.items():
            above = 100 * (np.array(run.costs) / PROBLEMS[name][2] - 1)
            axes.loglog(1e3 * (run.setup + np.array(run.seconds))[1:], above[1:].clip(1e-3), ".-", label=label)
        axes.axhline(1, color="0.6", linewidth=0.8)
        axes.set(title=name, xlabel="ms, with set-up", ylim=(1e-2, 1e3))
        axes.tick_params(which="minor", labelbottom=False)
    figure.axes[0].set_ylabel("% above the best cost")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(IMAGES / f"cost-{target}.png", dpi=90)
