"""Pose-graph SLAM: close the loops of a drifting trajectory, and say how sure each pose is.

    python examples/pose_graph.py [NAME] [--data FOLDER] [--plot PNG]

The graphs are the usual benchmarks, as shipped with SE-Sync and jaxls, and are looked for in $CASPAR_DATA/g2o. With no
folder, the script drives some laps of its own. `caspar solve FILE.g2o` builds the same model as `solve` here does.
"""

import argparse
import os
from pathlib import Path

import numpy as np

import caspar as cp

#: The costs at which GTSAM 4.3 ends, with the first pose held.
GTSAM = {
    "intel": 22.5021165,
    "M3500": 68.9574391,
    "CSAIL": 20.2754417,
    "kitti_00": 49.1610691,
    "sphere2500": 675.70096,
    "parking-garage": 0.6341924,
}


def residual(first, second, measured, root):
    return root @ (measured.inverse() @ (first.inverse() @ second)).log()


def solve(start, edges, measured, roots, target):
    """`start` and `measured` are arrays of SE2 or SE3. Each of `roots` is the square root of an edge's information."""
    held = np.arange(len(start))[:, None] == 0  # moving all poses together changes no residual
    poses = type(start).symbol("poses", value=start, fixed=held)
    errors = cp.vmap(residual)(poses[edges[:, 0]], poses[edges[:, 1]], measured, roots)
    return poses, cp.Problem(cp.least_squares(errors)).solve(target=target)


def read(folder, name):
    graph = cp.formats.read(Path(folder, f"{name}.g2o.xz"), start="file")
    return graph.poses, graph.edges, graph.measurements, graph.roots


def make(rng, laps=4, steps=100):
    """A widening spiral, with noisy odometry, and a sighting of the lap before at every second pose."""
    k = np.arange(laps * steps)
    angle, radius = 2 * np.pi * k / steps, 10 + 2 * k / steps
    truth = cp.SE2(np.c_[radius * np.cos(angle), radius * np.sin(angle), angle + np.pi / 2])
    edges = np.r_[np.c_[k[:-1], k[1:]], np.c_[k[:-steps:2], k[steps::2]]]
    noise = np.array([0.05, 0.05, 0.02])
    error = cp.SE2.exp(rng.normal(0, noise, (len(edges), 3)))
    measured = cp.evaluate(truth[edges[:, 0]].inverse() @ truth[edges[:, 1]] @ error)

    start = [truth.value[0]]
    for dx, dy, turn in measured[: len(k) - 1]:
        c, s = np.cos(start[-1][2]), np.sin(start[-1][2])
        start.append(start[-1] + np.array([c * dx - s * dy, s * dx + c * dy, turn]))
    return cp.SE2(start), edges, cp.SE2(measured), np.tile(np.diag(1 / noise), (len(edges), 1, 1))


def draw(path, title, edges, before, after, some, covariances):
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    for axes, label, points in zip(figure.subplots(1, 2), ("Before", "Solved, with 1σ ellipses"), (before, after)):
        axes.add_collection(LineCollection(points[edges, :2], linewidths=0.3, color="0.7"))
        axes.plot(*points.T[:2], linewidth=0.8, color="C0")
        axes.set(title=label, xlabel="x (m)", ylabel="y (m)", aspect=1)
    angle = np.linspace(0, 2 * np.pi, 60)
    for centre, covariance in zip(after[some, :2], covariances):
        rim = np.linalg.cholesky(covariance[:2, :2]) @ [np.cos(angle), np.sin(angle)]
        axes.plot(*(centre + rim.T).T, linewidth=1, color="C3")
    figure.suptitle(title)
    figure.savefig(path, dpi=120, bbox_inches="tight")


def main():
    root = os.environ.get("CASPAR_DATA")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?", choices=sorted(GTSAM), metavar="NAME", help="default: intel")
    parser.add_argument("--data", default=root and Path(root, "g2o"), help="the folder of the .g2o.xz files")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()
    if args.name and not args.data:
        parser.error(f"{args.name}.g2o.xz is needed: give its folder with --data, or set CASPAR_DATA")

    name = args.name or "intel"
    start, edges, measured, roots = read(args.data, name) if args.data else make(np.random.default_rng(0))
    # Dead reckoning can drift so far that it leads to a poor minimum. This start uses all the edges at once.
    better = cp.chordal_start(type(start), *edges.T, measured, roots.mT @ roots, value=start)
    poses, result = solve(better, edges, measured, roots, args.target)
    print(result)
    if args.data:
        expected, slack = GTSAM[name], 1e-5 * GTSAM[name]
        summary = f"{name}: cost {result.cost:.6g}, and GTSAM reaches {expected:.6g}"
    else:
        freedom = start.dof * (len(edges) - len(start) + 1)  # twice the cost is then χ², with these degrees
        expected, slack = freedom / 2, 3 * np.sqrt(freedom / 2)
        summary = f"A spiral: cost {result.cost:.1f}, and the noise alone would give {expected:.0f} ± {slack:.0f}"
    print(summary)

    some = np.linspace(0, len(start) - 1, 16, dtype=int)[1:]
    covariances = np.einsum("kikj->kij", result.covariance(poses[some].translation))
    print(f"The last pose is known to {np.sqrt(covariances[-1].trace()):.2f} m, relative to the first")
    if args.plot:
        draw(args.plot, summary, edges, start.value, result[poses], some, covariances)
    assert result.success and abs(result.cost - expected) <= slack


if __name__ == "__main__":
    main()
