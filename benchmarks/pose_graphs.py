"""Pose graphs beside GTSAM's Levenberg-Marquardt, each with its default settings and from the file's start.

Times are the least of some runs taken in turn. They cover set-up (ordering and analysis) and the solve; they leave out
reading the file, building the model and compiling it, which is reported apart.
"""

import os
import statistics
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
    figures = {"seconds": seconds, "cost": result.cost, "iterations": result.nit}
    return figures | {"parts": result.seconds, "history": result.history}


def gtsam_runner(graph):
    """A function that times GTSAM on a graph, with the first pose held."""
    import gtsam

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


def beside_gtsam(target):
    ratios = []
    for name, best in BEST.items():
        graph = formats.read(Path(os.environ["CASPAR_DATA"], "g2o", f"{name}.g2o.xz"), start="file")
        compiling, run_gtsam = run_caspar(graph, target)["parts"]["compile"], gtsam_runner(graph)
        rounds = [(run_caspar(graph, target), run_gtsam()) for _ in range(REPEATS)]
        ours, theirs = (min(runs, key=lambda run: run["seconds"]) for runs in zip(*rounds))
        costs, seconds = ours["history"].cost, ours["history"].seconds
        equal = ours["parts"].setup + seconds[costs <= max(theirs["cost"], costs[-1]) * (1 + 1e-8)][0]
        ratios.append(theirs["seconds"] / equal)
        yield {
            "Graph": name,
            "GTSAM, ms": 1e3 * theirs["seconds"],
            "Caspar to its cost, ms": 1e3 * equal,
            "Ratio": ratios[-1],
            "To convergence": 1e3 * ours["seconds"],
            "Of that set-up": 1e3 * ours["parts"].setup,
            "Iterations": ours["iterations"],
            "GTSAM's": theirs["iterations"],
            "Above the best": f"{ours['cost'] / best - 1:.0e}",
            "GTSAM above it": f"{theirs['cost'] / best - 1:.0e}",
            "Compile, s": compiling,
        }
    yield {"Graph": "Geometric mean", "Ratio": statistics.geometric_mean(ratios)}
