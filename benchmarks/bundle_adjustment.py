"""Bundle adjustment beside its peer: Ceres on the CPU, hand-written CUDA on a GPU.

python -m benchmarks.bundle_adjustment [--target cpu|cuda] [--inflated] [--json OUT]

Times are to within 1% of the best known cost, and are medians. Every solution is scored again by `bal_data`.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

import caspar as cp
from benchmarks.peers import bal_by_hand, bal_data, ceres_bal, shared

#: File, best known cost, and best known cost once inflated to 5 million observations.
PROBLEMS = {
    "Ladybug-49": ("problem-49-7776-pre.txt.xz", 1.334424e4, 2.367845e6),
    "Trafalgar-21": ("problem-21-11315-pre.txt.xz", 3.037864e4, 4.372136e6),
}
REPEATS = 5


def reprojection(camera, point, pixel):
    local = cp.SO3.exp(camera[:3]) @ point + camera[3:6]
    p = -local[:2] / local[2]
    n = p @ p
    return camera[6] * (1 + n * (camera[7] + n * camera[8])) * p - pixel


def model(bal):
    cameras, points = cp.Symbol("cameras", value=bal.cameras), cp.Symbol("points", value=bal.points)
    errors = cp.vmap(reprojection)(cameras[bal.camera_index], points[bal.point_index], bal.pixels)
    return cp.Problem(cp.least_squares(errors)), cameras, points


def time_to_one_percent(times, costs, best):
    return next((t for t, cost in zip(times, costs) if cost <= 1.01 * best), float("inf"))


def run_caspar(bal, best, target, dtype):
    """A new solver each time, so that every run pays for set-up. Only the first can pay for compiling."""
    problem, cameras, points = model(bal)
    runs = [problem.compile(target=target, dtype=dtype).solve(max_iter=50) for _ in range(REPEATS)]
    last = runs[-1]
    return {
        "compile": runs[0].seconds["compile"],
        "warm compile": last.seconds["compile"],
        "first set-up": runs[0].seconds["setup"],
        "set-up": statistics.median(run.seconds["setup"] for run in runs),
        "to 1%": statistics.median(time_to_one_percent(r.history["seconds"], r.history["cost"], best) for r in runs),
        "solve": last.seconds["solve"],
        "iterations": last.nit,
        "above best": bal_data().cost(bal._replace(cameras=last[cameras], points=last[points])) / best - 1,
        "MB": last.memory_bytes / 1e6,
        "same bits": all(np.array_equal(run.x, last.x) for run in runs),
    }


def run_by_hand(bal, best, dtype):
    report = bal_by_hand().solve(bal, dtype)
    return {
        "set-up": report["setup_seconds"],
        "to 1%": time_to_one_percent(report["times"], report["costs"], best),
        "above best": report["cost"] / best - 1,
        "MB": report["megabytes"],
    }


def run_ceres(path, best):
    """The best of Ceres's settings. Its times include its set-up."""
    times = {}
    for _ in range(REPEATS):
        for run in ceres_bal.run(path, os.cpu_count(), iterations=10):
            setting = f"{run['solver']}, {run['threads']} threads"
            times.setdefault(setting, []).append(time_to_one_percent(*zip(*run["trace"]), best))
    setting = min(times, key=lambda name: statistics.median(times[name]))
    return {"setting": setting, "set-up + to 1%": statistics.median(times[setting])}


def compare(name, bal, path, best, target):
    ceres = run_ceres(path, best) if target == "cpu" else None
    for dtype in ("float32", "float64"):
        ours, peer = run_caspar(bal, best, target, dtype), ceres or run_by_hand(bal, best, dtype)
        speed = ceres["set-up + to 1%"] / (ours["set-up"] + ours["to 1%"]) if ceres else peer["to 1%"] / ours["to 1%"]
        print(f"{name}, {dtype}: {speed:.2f} times the peer's speed")
        for label, figures in (("Caspar", ours), ("Ceres" if ceres else "By hand", peer)):
            texts = (f"{key} {x:.4g}" if isinstance(x, float) else f"{key} {x}" for key, x in figures.items())
            print(f"  {label}: {', '.join(texts)}", flush=True)
        yield {"problem": name, "dtype": dtype, "caspar": ours, "peer": peer, "speed": speed}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--inflated", action="store_true", help="on a GPU, also at 5 million observations")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    args = parser.parse_args()
    rows = []
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own
    with tempfile.TemporaryDirectory() as os.environ["CASPAR_CACHE_DIR"]:  # so that the first compile is cold
        for name, (file, best, best_inflated) in PROBLEMS.items():
            path = shared() / "data" / "bal" / file
            bal = bal_data().read(str(path))
            rows += compare(name, bal, path, best, args.target)
            if args.inflated and args.target == "cuda":
                large = bal_data().inflate(bal, 1778, 5_000_000)
                rows += compare(f"{name} inflated", large, None, best_inflated, args.target)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
