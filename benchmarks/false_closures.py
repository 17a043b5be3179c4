"""Pose graphs with false loop closures: `Graduated` beside GTSAM's graduated non-convexity.

Both start from the file's poses, trust the odometry, and truncate the closures' cost at the same scale. A false
closure joins two poses at random, says that they are near each other, and has the information of a true one.
"""

import os
from pathlib import Path
from time import perf_counter, process_time
from typing import NamedTuple

import numpy as np

import caspar as cp
from caspar import formats

#: So many false closures are added for each true one.
SHARE = 0.3
#: GTSAM's default, the 99% quantile of χ² with three degrees of freedom.
USUAL = 11.345**0.5
#: The graph, the scale and the seeds. M3500 overstates its noise: no true closure is off by more than 0.5.
CASES = [("M3500", USUAL, (0,)), ("M3500", 1.0, (0,)), ("intel", USUAL, (0, 1)), ("kitti_00", USUAL, (0,))]
#: For GTSAM: the factor on μ, and the most iterations for each value of it. With less work it ends further off.
STEP, ITERATIONS = 2.0, 5


class Spoilt(NamedTuple):
    poses: cp.SE2
    edges: np.ndarray
    measurements: np.ndarray
    roots: np.ndarray
    closes: np.ndarray
    false: np.ndarray


def spoilt(graph, seed):
    rng, n, closes = np.random.default_rng(seed), len(graph.ids), abs(np.diff(graph.edges)[:, 0]) != 1
    count = round(SHARE * closes.sum())
    first = rng.integers(n, size=count)
    edges = np.c_[first, (first + rng.integers(2, n - 1, size=count)) % n]
    measured = cp.evaluate(cp.SE2.exp(rng.normal(size=(count, 3))).data)
    roots = graph.roots[rng.choice(np.flatnonzero(closes), count)]
    false = np.arange(len(closes) + count) >= len(closes)
    joined = np.r_[graph.edges, edges], np.r_[graph.measurements.value, measured], np.r_[graph.roots, roots]
    return Spoilt(graph.poses, *joined, np.r_[closes, np.ones(count, bool)], false)


def clocked(call):
    """What it returns, and its wall and CPU seconds."""
    wall, cpu = perf_counter(), process_time()
    return call(), perf_counter() - wall, process_time() - cpu


def run_caspar(graph, scale, target):
    """The positions, which closures were rejected, the times, and the result."""

    def errors(rows):
        first, second = (graph.poses[index] for index in graph.edges[rows].T)
        error = cp.vmap(lambda a, b, z, root: root @ (z.inverse() @ (a.inverse() @ b)).log())
        return error(first, second, cp.SE2(graph.measurements[rows]), graph.roots[rows])

    loss, closures = cp.Graduated(scale), errors(graph.closes)
    problem = cp.Problem(cp.least_squares(errors(~graph.closes)) + cp.least_squares(closures, loss))
    result, *seconds = clocked(problem.compile(target=target).solve)
    return result[graph.poses.translation], result[loss.rejects(closures)], *seconds, result


def run_gtsam(graph, scale):
    """The positions, which closures were rejected, and the times."""
    import gtsam

    def poses(group):
        numbers = np.c_[cp.evaluate(group.translation), cp.evaluate(group.rotation.log())]
        return [gtsam.Pose2(*row) for row in numbers]

    factors, start = gtsam.NonlinearFactorGraph(), gtsam.Values()
    for k, pose in enumerate(poses(graph.poses)):
        start.insert(k, pose)
    for (i, j), measured, root in zip(graph.edges.tolist(), poses(cp.SE2(graph.measurements)), graph.roots):
        factors.add(gtsam.BetweenFactorPose2(i, j, measured, gtsam.noiseModel.Gaussian.SqrtInformation(root)))
    factors.add(gtsam.PriorFactorPose2(0, start.atPose2(0), gtsam.noiseModel.Isotropic.Sigma(3, 1e-4)))
    inner = gtsam.LevenbergMarquardtParams()
    inner.setMaxIterations(ITERATIONS)
    inner.setOrderingType("METIS")
    settings = gtsam.GncLMParams(inner)
    settings.setLambdaStep(STEP)
    settings.setKnownInliers([*np.flatnonzero(~graph.closes).tolist(), len(graph.edges)])

    def solve():
        optimizer = gtsam.GncLMOptimizer(factors, start, settings)
        optimizer.setInlierCostThresholds(scale**2 / 2)
        return optimizer.optimize(), optimizer.getWeights()[:-1]

    (values, weights), *seconds = clocked(solve)
    return gtsam.utilities.extractPose2(values)[:, :2], weights[graph.closes] < 0.5, *seconds


def beside_gtsam(target):
    for name, scale, seeds in CASES:
        clean = formats.read(Path(os.environ["CASPAR_DATA"], "g2o", f"{name}.g2o.xz"), start="file")
        truth = clean.problem.solve(target=target)[clean.poses.translation]
        for seed in seeds:
            graph = spoilt(clean, seed)
            *ours, result = run_caspar(graph, scale, target)
            false = graph.false[graph.closes]
            for solver, (positions, rejected, wall, cpu) in {"Caspar": ours, "GTSAM": run_gtsam(graph, scale)}.items():
                yield {
                    "Graph": name,
                    "Scale": scale,
                    "Seed": seed,
                    "Solver": solver,
                    "Error, m": f"{np.sqrt(((positions - truth) ** 2).sum(1).mean()):.2f}",
                    "False kept": int((false & ~rejected).sum()),
                    "True rejected": int((~false & rejected).sum()),
                    "Time, s": wall,
                    "CPU time, s": cpu,
                } | ({"Compile, s": result.seconds.compile} if solver == "Caspar" else {})
