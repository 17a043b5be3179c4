"""Pose graphs beside GTSAM's Levenberg-Marquardt, each with its default settings and from the same start.

python -m benchmarks.pose_graphs [NAME ...] [--target cpu|cuda] [--json OUT]

Times are the least of some runs taken in turn. They cover set-up (ordering and analysis) and the solve; they leave out
reading the file, building the model and compiling it, which is reported apart.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from time import perf_counter

from caspar import formats

#: The costs at which GTSAM 4.3 ends when it is run to convergence.
BEST = {
    "intel": 22.5021165,
    "M3500": 68.9574391,
    "sphere2500": 675.70096,
    "parking-garage": 0.6341924,
    "CSAIL": 20.2754417,
    "kitti_00": 49.1610691,
}
REPEATS = 5


def run_caspar(graph, target):
    """A new solver each time, so that every run pays for set-up."""
    solver = graph.problem.compile(target=target)
    began = perf_counter()
    result = solver.solve()
    seconds = perf_counter() - began
    return {"seconds": seconds, "cost": result.cost, "iterations": result.nit, "parts": dict(result.seconds)}


def gtsam_runner(graph):
    """A function that times GTSAM on a graph, with the first pose held; None if GTSAM is not installed."""
    try:
        import gtsam
    except ImportError:
        return None
    spatial = graph.poses.dimension == 3
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "start.g2o")
        graph.write(path, graph.problem.compile(target="cpu").solve(max_iter=0))
        path.write_text("".join(line for line in path.read_text().splitlines(True) if line.strip()))
        factors, start = gtsam.readG2o(str(path), spatial)
    first = int(graph.ids[0])
    held, pose = (
        (gtsam.NonlinearEqualityPose3, start.atPose3) if spatial else (gtsam.NonlinearEqualityPose2, start.atPose2)
    )
    factors.add(held(first, pose(first)))

    def run():
        began = perf_counter()
        optimizer = gtsam.LevenbergMarquardtOptimizer(factors, start, gtsam.LevenbergMarquardtParams())
        optimizer.optimize()
        return {"seconds": perf_counter() - began, "cost": optimizer.error(), "iterations": optimizer.iterations()}

    return run


def compare(name, target):
    graph = formats.read(Path(os.environ["CASPAR_DATA"], "g2o", f"{name}.g2o.xz"))
    runners = {"caspar": lambda: run_caspar(graph, target), "gtsam": gtsam_runner(graph)}
    rounds = [{who: run() for who, run in runners.items() if run} for _ in range(REPEATS)]
    return {who: min((runs[who] for runs in rounds), key=lambda run: run["seconds"]) for who in rounds[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(BEST), metavar="NAME", help=", ".join(BEST))
    parser.add_argument("--target", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--json", type=Path)
    arguments, results = parser.parse_args(), {}
    for name in arguments.names:
        runs = results[name] = compare(name, arguments.target)
        for who, run in runs.items():
            line = f"{name:15} {who:7} {1e3 * run['seconds']:7.1f} ms  {run['iterations']:3} iterations"
            line += f"  cost {run['cost']:.7f} ({run['cost'] / BEST[name] - 1:+.0e})"
            if who == "caspar":
                line += f"  set-up {1e3 * run['parts']['setup']:.1f} ms, compile {run['parts']['compile']:.2f} s"
            else:
                line += f"  {run['seconds'] / runs['caspar']['seconds']:.1f} times as long"
            print(line, flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
