"""Online SLAM: add one pose at a time, take one step, and keep track of how sure the newest pose is.

    python examples/online_slam.py [FILE.g2o] [--plot PNG]

The file is a planar pose graph whose odometry joins each pose to the next. With none, the script drives some laps.
"""

import argparse
from time import perf_counter

import numpy as np

import caspar as cp


def compose(a, b):
    c, s = np.cos(a[2]), np.sin(a[2])
    return a + np.array([c * b[0] - s * b[1], s * b[0] + c * b[1], b[2]])


def replay(edges, measured, roots, target):
    """Yields the result after each new pose. The edges come in the order of their later end."""
    held = cp.Parameter("held", (None,))
    poses = cp.SE2.symbol("poses", (None,), fixed=held)
    i, j = cp.Parameter("i", (None,)), cp.Parameter("j", (None,))
    z, root = cp.Parameter("z", (None, 3)), cp.Parameter("root", (None, 3, 3))
    residual = cp.vmap(lambda a, b, z, root: root @ (z.inverse() @ (a.inverse() @ b)).log())
    solver = cp.Problem(cp.least_squares(residual(poses[i], poses[j], cp.SE2(z), root))).compile(target=target)

    odometry = {second: step for (first, second), step in zip(edges.tolist(), measured) if second == first + 1}
    start, last = np.zeros((1, 3)), None
    for k, m in enumerate(np.searchsorted(edges.max(1), np.arange(1, edges.max() + 1), side="right"), 1):
        start = np.vstack([start, compose(start[-1], odometry[k])])
        params = {i: edges[:m, 0], j: edges[:m, 1], z: measured[:m], root: roots[:m], held: np.arange(k + 1) == 0}
        last = solver.solve({poses: start}, params=params, warm_start=last, max_iter=1)
        start = last[poses]
        yield poses, last
    yield poses, solver.solve(params=params, warm_start=last)


def make(rng, laps=3, steps=120):
    """A widening spiral, with a sighting of the lap before at every fourth pose."""
    k = np.arange(laps * steps)
    angle, radius = 2 * np.pi * k / steps, 10 + 3 * k / steps
    truth = cp.SE2(np.c_[radius * np.cos(angle), radius * np.sin(angle), angle + np.pi / 2])
    edges, noise = np.r_[np.c_[k[:-1], k[1:]], np.c_[k[:-steps:4], k[steps::4]]], np.array([0.03, 0.03, 0.008])
    error = cp.SE2.exp(rng.normal(0, noise, (len(edges), 3)))
    measured = cp.evaluate(truth[edges[:, 0]].inverse() @ truth[edges[:, 1]] @ error)
    return edges, measured, np.tile(np.diag(1 / noise), (len(edges), 1, 1))


def draw(path, newest, covariances, final, final_covariances):
    from matplotlib.figure import Figure

    figure, angle = Figure(figsize=(11, 5.5), layout="constrained"), np.linspace(0, 2 * np.pi, 60)
    panels = ("Each pose when it was new", newest, covariances), ("At the end", final[1:], final_covariances[1:])
    for axes, (title, poses, blocks) in zip(figure.subplots(1, 2, sharex=True, sharey=True), panels):
        axes.plot(*poses.T[:2], linewidth=0.8)
        for (x, y, heading), block in list(zip(poses, blocks))[:: len(poses) // 40 + 1]:
            along, across = 2 * np.linalg.cholesky(block[:2, :2]) @ [np.cos(angle), np.sin(angle)]
            rim = x + 1j * y + np.exp(1j * heading) * (along + 1j * across)  # a tangent is in the pose's own frame
            axes.plot(rim.real, rim.imag, linewidth=0.8, color="C3")
        axes.set(title=f"{title}, with 2σ ellipses", xlabel="x (m)", ylabel="y (m)", aspect=1)
    figure.savefig(path, dpi=120, bbox_inches="tight")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", metavar="FILE.g2o")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()
    graph = args.file and cp.formats.read(args.file, start="file")
    edges, *rows = (graph.edges, graph.measurements.value, graph.roots) if graph else make(np.random.default_rng(0))
    order = np.argsort(edges.max(1), kind="stable")

    newest, covariances, times, costs = [], [], [], []
    for poses, result in replay(edges[order], *(x[order] for x in rows), args.target):
        newest.append(result[poses[-1]])
        covariances.append(result.covariance(poses[-1]))
        times.append(perf_counter())
        costs.append(result.cost)
    step = np.median(np.diff(times))
    print(f"{len(times):,} poses, {1e3 * step:.2f} ms a step with its covariance")
    print(f"The cost is {costs[-2]:.6g} after the last step, and {costs[-1]:.6g} at the minimum")
    if args.plot:
        draw(args.plot, np.array(newest[:-1]), covariances, result[poses], result.covariance(poses, diagonal=True))
    assert result.success and costs[-2] <= 1.01 * costs[-1]


if __name__ == "__main__":
    main()
