"""Rigid registration on SE3: of matched points, then of two scans by point-to-plane ICP.

    python examples/registration.py [--data FOLDER] [--plot PNG]

The two lidar scans and their reference transform are from small_gicp (Kenji Koide, MIT licence), and are looked for
in $CASPAR_DATA/clouds. With no folder, the script makes two scans of its own.
"""

import argparse
import lzma
import os
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

import caspar as cp

MOTION = cp.SE3.exp([0.5, -0.3, 0.1, 0.02, -0.03, 0.08])


def align(p, q, target):
    """The matrix of the motion T that minimises Σ ‖T·pᵢ - qᵢ‖²."""
    pose = cp.SE3.symbol("pose")
    return cp.Problem(cp.least_squares(pose @ p - q)).solve(target=target)[pose.matrix()]


def align_by_svd(p, q):
    u, _, vt = np.linalg.svd((q - q.mean(0)).T @ (p - p.mean(0)))
    rotation = u @ np.diag([1, 1, np.linalg.det(u @ vt)]) @ vt
    return np.vstack([np.c_[rotation, q.mean(0) - rotation @ p.mean(0)], [0, 0, 0, 1]])


def icp(moving, still, target, reach=1.0):
    tree = KDTree(still)
    patches = still[tree.query(still, 10)[1]]
    normals = np.linalg.svd(patches - patches.mean(1, keepdims=True), full_matrices=False).Vh[:, -1]

    # Point i[k] is matched with point j[k]. Both the matches and their number change, so they are parameters.
    i, j = cp.Parameter("i", (None,)), cp.Parameter("j", (None,))
    pose = cp.SE3.symbol("pose")
    p, q, n = cp.asexpr(moving)[i], cp.asexpr(still)[j], cp.asexpr(normals)[j]
    heights = ((pose @ p - q) * n).sum(axis=1)
    solver = cp.Problem(cp.least_squares(heights, loss=cp.Cauchy(0.1))).compile(target=target)

    result, matrix = None, np.eye(4)
    for _ in range(30):
        distance, nearest = tree.query(moved(matrix, moving))
        near = np.flatnonzero(distance < reach)
        result = solver.solve(params={i: near, j: nearest[near]}, warm_start=result)
        previous, matrix = matrix, result[pose.matrix()]
        print(f"{len(near)} matches: cost {result.cost:.4f}, {result.status} in {1e3 * result.seconds.solve:.1f} ms")
        if np.abs(matrix - previous).max() < 1e-3:
            break
    return matrix


def moved(matrix, points):
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def read_scan(path, voxel=0.2):
    """A binary PLY file of x, y, z and intensity, thinned to one point in each voxel."""
    body = lzma.decompress(path.read_bytes()).split(b"end_header\n", 1)[1]
    points = np.frombuffer(body, "<f4").reshape(-1, 4)[:, :3].astype(float)
    return points[np.unique(np.floor(points / voxel), axis=0, return_index=True)[1]]


def read(folder):
    scans = [read_scan(folder / f"small_gicp_{name}.ply.xz") for name in ("source", "target")]
    return *scans, np.loadtxt(folder / "small_gicp_T_target_source.txt.xz")


def make(rng, n=3000):
    """Two samplings of the floor and walls of a room."""
    scans = rng.uniform(-1, 1, (2, n, 3))
    scans = scans / np.abs(scans).max(axis=2, keepdims=True) * [8, 5, 2] + rng.normal(0, 0.01, scans.shape)
    moving, still = (scan[scan[:, 2] < 1.9] for scan in scans)
    return cp.evaluate(MOTION.inverse() @ moving), still, cp.evaluate(MOTION.matrix())


def draw(path, moving, still, matrix):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    low, high = np.quantile(still, [0.1, 0.9], axis=0) + np.array([[-3], [3]])
    for axes, title, points in zip(figure.subplots(1, 2), ("Before", "After"), (moving, moved(matrix, moving))):
        axes.scatter(*still.T[:2], s=3, linewidths=0, color="C0", label="still scan")
        axes.scatter(*points.T[:2], s=3, linewidths=0, color="C1", label="moving scan")
        axes.set(title=title, xlim=(low[0], high[0]), ylim=(low[1], high[1]), xlabel="x (m)", ylabel="y (m)", aspect=1)
    axes.legend(markerscale=4)
    figure.savefig(path, dpi=120, bbox_inches="tight")


def arguments(description):
    root = os.environ.get("CASPAR_DATA")
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=root and Path(root, "clouds"), help="the folder of the scans")
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    return parser.parse_args()


def distance(matrix, reference):
    """In metres and in degrees."""
    error = cp.evaluate(cp.SE3.from_matrix(np.linalg.solve(reference, matrix)).log())
    return np.linalg.norm(error[:3]), np.degrees(np.linalg.norm(error[3:]))


def main():
    args, rng = arguments(__doc__), np.random.default_rng(0)

    p = rng.normal(size=(1000, 3))
    q = cp.evaluate(MOTION @ p) + rng.normal(0, 0.05, p.shape)
    gap = np.abs(align(p, q, args.target) - align_by_svd(p, q)).max()
    print(f"Matched points: within {gap:.1e} of the SVD answer")

    moving, still, reference = read(args.data) if args.data else make(rng)
    matrix = icp(moving, still, args.target)
    metres, degrees = distance(matrix, reference)
    print(f"ICP: {100 * metres:.1f} cm and {degrees:.2f} degrees from the reference transform")
    if args.plot:
        draw(args.plot, moving, still, matrix)
    assert gap < 1e-8 and metres < 0.05 and degrees < 0.5


if __name__ == "__main__":
    main()
