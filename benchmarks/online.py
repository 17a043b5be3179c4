"""Problems that grow, beside GTSAM's iSAM2 and its fixed-lag smoothers, each at its defaults and called from Python.

A step adds a pose, which starts from the last estimate and the odometry, and the edges that end at it. It takes one
iteration and reads the newest pose. Times cover all of that, set-up included, and each side's data is ready in its own
form. Compiling is reported apart.
"""

import gc
import os
from functools import partial
from itertools import chain
from pathlib import Path
from time import perf_counter

import numpy as np

import caspar as cp
from benchmarks.endurance import megabytes
from caspar import formats

GRAPHS = ("intel", "M3500", "parking-garage", "sphere2500")
#: A window has so many poses, and each has an edge to so many before it.
WINDOW, REACH = 30, 3
#: A replay is repeated unless it takes iSAM2 so many seconds.
REPEATS, LONG = 2, 10


def compose(a, b):
    """Of two poses' stored numbers."""
    if len(a) == 3:
        (x, y, angle), c, s = a, np.cos(a[2]), np.sin(a[2])
        return [x + c * b[0] - s * b[1], y + s * b[0] + c * b[1], angle + b[2]]
    (*position, x, y, z, w), (p, q, r, i, j, k, m) = a.tolist(), b.tolist()
    t = 2 * (y * r - z * q), 2 * (z * p - x * r), 2 * (x * q - y * p)
    shift = p + w * t[0] + y * t[2] - z * t[1], q + w * t[1] + z * t[0] - x * t[2], r + w * t[2] + x * t[1] - y * t[0]
    turn = w * i + x * m + y * k - z * j, w * j - x * k + y * m + z * i, w * k + x * j - y * i + z * m
    return [*map(sum, zip(position, shift)), *turn, w * m - x * i - y * j - z * k]


class Graph:
    """Edges in the order in which they come. `ends[k]` counts those up to pose k."""

    def __init__(self, group, edges, measured, roots):
        order = np.argsort(edges.max(1), kind="stable")
        self.group, self.edges, self.measured, self.roots = group, edges[order], measured[order], roots[order]
        self.count = int(edges.max()) + 1
        self.ends = np.searchsorted(self.edges.max(1), np.arange(self.count), side="right")
        self.odometry = {j: z for (i, j), z in zip(self.edges.tolist(), self.measured) if j == i + 1}

    @classmethod
    def read(cls, name):
        graph = formats.read(Path(os.environ["CASPAR_DATA"], "g2o", f"{name}.g2o.xz"))
        return cls(type(graph.poses), graph.edges, graph.measurements.value, graph.roots)

    @classmethod
    def corridor(cls, group, count, sigma=0.02):
        rng, k = np.random.default_rng(0), np.arange(count)
        edges = np.concatenate([np.c_[k[:-gap], k[gap:]] for gap in range(1, REACH + 1)])
        twist = np.r_[0.5, np.zeros(group.dof - 2), 0.05] * np.diff(edges)
        noise = group.exp(sigma * rng.normal(size=twist.shape))
        roots = np.tile(np.eye(group.dof) / sigma, (len(edges), 1, 1))
        return cls(group, edges, cp.evaluate(group.exp(twist) @ noise), roots)

    def model(self, fixed=None):
        group = self.group
        poses, (i, j) = group.symbol("poses", (None,), fixed=fixed), (cp.Parameter(name, (None,)) for name in "ij")
        measured, roots = cp.Parameter("z", (None, group.size)), cp.Parameter("roots", (None, group.dof, group.dof))
        errors = cp.vmap(lambda a, b, z, root: root @ (z.inverse() @ (a.inverse() @ b)).log())
        return poses, cp.least_squares(errors(poses[i], poses[j], group(measured), roots))

    def for_gtsam(self):
        """Its pose, each step's factors, and each step's odometry. GTSAM lists a turn before a shift in space."""
        import gtsam

        spatial = self.group is cp.SE3
        order, between = (
            ([3, 4, 5, 0, 1, 2], gtsam.BetweenFactorPose3) if spatial else ([0, 1, 2], gtsam.BetweenFactorPose2)
        )

        def pose(x):
            return gtsam.Pose3(gtsam.Rot3.Quaternion(x[6], *x[3:6]), x[:3]) if spatial else gtsam.Pose2(*x)

        origin, factors = pose(np.array(self.group._identity)), [[] for _ in range(self.count)]
        anchor = gtsam.PriorFactorPose3 if spatial else gtsam.PriorFactorPose2
        factors[0].append(anchor(0, origin, gtsam.noiseModel.Isotropic.Sigma(len(order), 1e-4)))
        for (i, j), z, root in zip(self.edges.tolist(), self.measured, self.roots):
            noise = gtsam.noiseModel.Gaussian.Information((root.T @ root)[np.ix_(order, order)])
            factors[max(i, j)].append(between(i, j, pose(z), noise))
        return origin, factors, {0: origin} | {k: pose(z) for k, z in self.odometry.items()}, order


def replay_caspar(graph, target, after_step=lambda result: None):
    poses, cost = graph.model(fixed=cp.Parameter("held", (None,)))
    began = perf_counter()
    solver, compiling = cp.Problem(cost).compile(target=target), perf_counter() - began
    (i, j), held = graph.edges.T.astype(float), (np.arange(graph.count) == 0) * 1.0
    x, last, times = np.array([graph.group._identity]), None, []
    for k, m in enumerate(graph.ends.tolist()[1:], 1):
        began = perf_counter()
        x = np.concatenate([x, [compose(x[-1], graph.odometry[k])]])
        params = {"i": i[:m], "j": j[:m], "z": graph.measured[:m], "roots": graph.roots[:m], "held": held[: k + 1]}
        last = solver.solve({poses: x}, params=params, warm_start=last, max_iter=1)
        x = last[poses]
        times.append(perf_counter() - began)
        after_step(last)
    return np.array(times), last, compiling


def replay_gtsam(graph):
    import gtsam

    (newest, factors, odometry, _), isam, times = graph.for_gtsam(), gtsam.ISAM2(), []
    read = isam.calculateEstimatePose3 if graph.group is cp.SE3 else isam.calculateEstimatePose2
    for k in range(graph.count):
        began, new, start = perf_counter(), gtsam.NonlinearFactorGraph(), gtsam.Values()
        for factor in factors[k]:
            new.add(factor)
        start.insert(k, newest.compose(odometry[k]))
        isam.update(new, start)
        newest = read(k)
        times.append(perf_counter() - began)
    return np.array(times), isam.getFactorsUnsafe().error(isam.calculateEstimate())


def replay(target):
    def row(name, solver, times):
        steps = {"Median step, ms": 1e3 * np.median(times), "Worst step, ms": 1e3 * times.max()}
        return {"Graph": name, "Solver": solver, "All steps, s": times.sum(), **steps}

    for name in GRAPHS:
        graph = Graph.read(name)
        runs = [(replay_caspar(graph, target), replay_gtsam(graph))]
        if runs[0][1][0].sum() < LONG:
            runs += [(replay_caspar(graph, target), replay_gtsam(graph)) for _ in range(REPEATS - 1)]
        ours, theirs = (min(own, key=lambda run: run[0].sum()) for own in zip(*runs))
        yield row(name, "iSAM2", theirs[0])
        yield row(name, "Caspar", ours[0]) | {
            "Times faster": theirs[0].sum() / ours[0].sum(),
            "Cost over iSAM2's": f"{ours[1].cost / theirs[1]:.5f}",
            "Compile, s": runs[0][0][2],
        }


def window_rows(graph):
    """For each step, the parameters of the edges within the window."""
    for k in range(REACH - 1, graph.count):
        first = max(k - WINDOW, 0)
        rows = np.arange(graph.ends[first], graph.ends[k])
        rows = rows[graph.edges[rows, 0] >= first]
        i, j = (graph.edges[rows].T - first).astype(float).copy()
        yield graph.odometry[k], {"i": i, "j": j, "z": graph.measured[rows], "roots": graph.roots[rows]}


def window_caspar(graph, target, laps=1):
    """Yields each step's seconds, then those of the newest pose's covariance, and that covariance."""
    poses, cost = graph.model()
    prior, dof, steps = cp.Prior(poses[:REACH]), graph.group.dof, list(window_rows(graph))
    solver, oldest, newest = cp.Problem(cost + prior).compile(target=target), poses[0], poses[-1]
    arrival, x, last = (
        {prior.root: np.diag(1e4 * (np.arange(REACH * dof) < dof))},
        np.array([graph.group._identity]),
        None,
    )
    for k in range(1, REACH - 1):
        x = np.concatenate([x, [compose(x[-1], graph.odometry[k])]])
    for odometry, edges in chain(steps, *[steps[WINDOW:]] * (laps - 1)):
        began = perf_counter()
        x = np.concatenate([x, [compose(x[-1], odometry)]])
        last = solver.solve({poses: x}, params=edges | arrival, warm_start=last, max_iter=1)
        x = last[poses]
        if len(x) > WINDOW:
            x, arrival = x[1:], last.marginalize(prior, oldest)
        stepped = perf_counter()
        covariance = last.covariance(newest)
        yield stepped - began, perf_counter() - stepped, covariance


def window_gtsam(graph, kind):
    import gtsam

    (newest, factors, odometry, order), smoother = graph.for_gtsam(), getattr(gtsam, kind)(WINDOW - 1)
    read = smoother.calculateEstimatePose3 if graph.group is cp.SE3 else smoother.calculateEstimatePose2
    for k in range(graph.count):
        began, new, start = perf_counter(), gtsam.NonlinearFactorGraph(), gtsam.Values()
        for factor in factors[k]:
            new.add(factor)
        start.insert(k, newest.compose(odometry[k]))
        smoother.update(new, start, {k: float(k)})
        newest, solved = read(k), perf_counter()
        covariance = smoother.marginalCovariance(k) if kind.startswith("Incremental") else np.eye(len(order))
        yield solved - began, perf_counter() - solved, covariance[np.ix_(order, order)]


def whole_covariance(graph):
    """GTSAM's, of the newest pose, with nothing dropped. Gauss-Newton's cost rises at first, so it gets no say."""
    import gtsam

    (newest, factors, odometry, order), whole, poses = graph.for_gtsam(), gtsam.NonlinearFactorGraph(), gtsam.Values()
    for k in range(graph.count):
        for factor in factors[k]:
            whole.add(factor)
        poses.insert(k, newest := newest.compose(odometry[k]))
    for _ in range(12):
        poses = poses.retract(whole.linearize(poses).optimize())
    return gtsam.Marginals(whole, poses).marginalCovariance(graph.count - 1)[np.ix_(order, order)]


def window(target, count=1500):
    for group in (cp.SE2, cp.SE3):
        graph = Graph.corridor(group, count)
        sides = {"Caspar": partial(window_caspar, graph, target)}
        for kind in ("Incremental", "Batch"):
            sides[f"GTSAM, {kind.lower()}"] = partial(window_gtsam, graph, f"{kind}FixedLagSmoother")
        rounds = [[[*zip(*list(side())[-(count - 100) :])] for side in sides.values()] for _ in range(REPEATS)]
        scale = np.sqrt(np.diag(whole := whole_covariance(graph)))
        for name, runs in zip(sides, zip(*rounds)):
            steps, covariances, found = min(runs, key=lambda run: sum(run[0]))
            row = {"Poses": group.__name__, "Solver": name, "Step, µs": 1e6 * np.mean(steps)}
            if "batch" not in name:  # which has no covariance
                error = abs((found[-1] - whole) / np.outer(scale, scale)).max()
                row |= {"Covariance, µs": 1e6 * np.mean(covariances), "Its error": f"{error:.0e}"}
            yield row


def window_memory(target, steps=20_000):
    sizes = []
    for step, _ in enumerate(window_caspar(Graph.corridor(cp.SE2, 1000), target, laps=steps // 900)):
        if step in (1000, steps + 1000):
            gc.collect()
            sizes.append(megabytes(target)[0])
    yield {"Window steps": steps, "The process before, MB": sizes[0], "Growth, MB": sizes[1] - sizes[0]}
