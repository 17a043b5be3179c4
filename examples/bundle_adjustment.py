"""Bundle adjustment: refine cameras and points together, so that each point projects to where it was seen.

    python examples/bundle_adjustment.py [FILE] [--plot PNG]

FILE is a problem of Agarwal, Snavely, Seitz and Szeliski, "Bundle Adjustment in the Large" (2010), and defaults to
their Ladybug in $CASPAR_DATA/bal. With neither, the script makes a scene of its own.
"""

import argparse
import bz2
import gzip
import lzma
import os
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import caspar as cp

#: The best known costs of two of those problems.
BEST = {"problem-49-7776-pre": 1.334424e4, "problem-21-11315-pre": 3.037864e4}


def reprojection(camera, point, pixel):
    """A camera is a rotation vector, a translation, a focal length and two coefficients of radial distortion."""
    local = cp.SO3.exp(camera[:3]) @ point + camera[3:6]
    p = -local[:2] / local[2]
    n = p @ p
    return camera[6] * (1 + n * (camera[7] + n * camera[8])) * p - pixel


def adjust(cameras0, points0, camera_index, point_index, pixels, target):
    cameras, points = cp.Symbol("cameras", value=cameras0), cp.Symbol("points", value=points0)
    errors = cp.vmap(reprojection)(cameras[camera_index], points[point_index], pixels)
    return cp.Problem(cp.least_squares(errors)).solve(target=target)


def project(cameras, points):
    """The same camera model in NumPy and SciPy, for the check."""
    local = Rotation.from_rotvec(cameras[:, :3]).apply(points) + cameras[:, 3:6]
    p = -local[:, :2] / local[:, 2:]
    n = np.sum(p * p, axis=1, keepdims=True)
    return cameras[:, 6:7] * (1 + cameras[:, 7:8] * n + cameras[:, 8:] * n**2) * p


def read(path):
    with {".xz": lzma.open, ".bz2": bz2.open, ".gz": gzip.open}.get(path.suffix, open)(path, "rt") as file:
        c, p, n = map(int, file.readline().split())
        seen, cameras, points = np.split(np.array(file.read().split(), float), [4 * n, 4 * n + 9 * c])
    seen = seen.reshape(n, 4)
    return cameras.reshape(c, 9), points.reshape(p, 3), *seen[:, :2].T.astype(int), seen[:, 2:]


def make(c=12, p=1000, noise=0.5):
    """A ring of cameras around a knot, and the least cost that the pixels' noise leads one to expect."""
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 2 * np.pi, p)
    points = np.c_[np.sin(t) + 2 * np.sin(2 * t), np.sin(3 * t), np.cos(t) - 2 * np.cos(2 * t)]
    cameras = np.tile([0.0, 0, 0, 0, 0, -7, 500, 0, 0], (c, 1))
    cameras[:, 1] = np.linspace(-np.pi, np.pi, c, endpoint=False)
    i, j = np.argsort(rng.random((p, c)))[:, :5].ravel(), np.arange(p).repeat(5)
    pixels = project(cameras[i], points[j]) + rng.normal(0, noise, (len(i), 2))
    cameras[:, :6] += rng.normal(0, 0.02, (c, 6))
    points += rng.normal(0, 0.15, points.shape)
    return (cameras, points, i, j, pixels), noise**2 / 2 * (pixels.size - cameras.size - points.size + 7)


def draw(path, result, before, after):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    axes = figure.subplot_mosaic([["scene", "cost"], ["scene", "errors"]])
    cameras, points = result["cameras"], result["points"]
    centres = -Rotation.from_rotvec(cameras[:, :3]).inv().apply(cameras[:, 3:6])
    distance = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    near = points[distance <= 3 * np.median(distance)]
    axes["scene"].scatter(near[:, 2], near[:, 0], s=1, color="0.3", linewidths=0, label="points")
    axes["scene"].plot(centres[:, 2], centres[:, 0], "^", color="C3", markersize=4, label="cameras")
    axes["scene"].set(title=f"{len(cameras)} cameras and {len(points):,} points, from above", xlabel="z", ylabel="x")
    axes["scene"].axis("equal")
    axes["scene"].legend()
    axes["cost"].semilogy(result.history.cost, ".-")
    axes["cost"].set(xlabel="iteration", ylabel="cost")
    for label, errors in (("before", before), ("after", after)):
        axes["errors"].hist(np.linalg.norm(errors, axis=1), np.geomspace(1e-3, 1e2, 80), alpha=0.7, label=label)
    axes["errors"].set(xscale="log", xlabel="reprojection error (pixels)", ylabel="observations")
    axes["errors"].legend()
    figure.savefig(path, dpi=120)


def main():
    root = os.environ.get("CASPAR_DATA")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, default=root and Path(root, "bal", "problem-49-7776-pre.txt.xz"))
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    scene, expected = (read(args.file), BEST.get(args.file.name.split(".")[0])) if args.file else make()
    result = adjust(*scene, args.target)
    print(result)

    cameras0, points0, i, j, pixels = scene
    before = project(cameras0[i], points0[j]) - pixels
    after = project(result["cameras"][i], result["points"][j]) - pixels
    cost = 0.5 * np.sum(after**2)
    print(f"Cost by NumPy: {cost:.9g}" + (f"; expected about {expected:.7g}" if expected else ""))
    if args.plot:
        draw(args.plot, result, before, after)
    assert result.success and np.isclose(cost, result.cost, rtol=1e-6)
    assert not expected or cost < expected * (1.001 if args.file else 1.05)


if __name__ == "__main__":
    main()
