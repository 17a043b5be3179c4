"""Register a scan against a sparse field of the distance to another, with no search for nearest points in the solve.

    python examples/distance_field.py [--data FOLDER] [--plot PNG]

The scans are those of registration.py.
"""

import runpy
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

import caspar as cp

scans = runpy.run_path(str(Path(__file__).with_name("registration.py")))
#: The field is kept within so many cells of a point.
BAND = 3


def field(points, size):
    """For cells of this size near the points, the signed distance to the plane through the nearest ones."""
    tree, around = KDTree(points), np.indices((2 * BAND + 1,) * 3).reshape(3, -1).T - BAND
    patches = points[tree.query(points, 10)[1]]
    normals = np.linalg.svd(patches - patches.mean(1, keepdims=True), full_matrices=False).Vh[:, -1]
    normals *= -np.sign((normals * points).sum(1, keepdims=True))  # towards the scanner
    cells = np.unique(np.round(points / size).astype(int), axis=0)
    for axis in range(3):  # a cube is three lines
        cells = np.unique((cells[:, None] + around[(np.delete(around, axis, 1) == 0).all(1)]).reshape(-1, 3), axis=0)
    nearest = tree.query(cells * size)[1]
    return cells, ((cells * size - points[nearest]) * normals[nearest]).sum(1)


def register(moving, still, target, sizes=(0.8, 0.3)):
    """From coarse to fine. The second field compiles nothing."""
    fields = [field(still, size) for size in sizes]
    volume = cp.Volume(*fields[0], background=10, capacity=max(len(cells) for cells, _ in fields))
    pose, size = cp.SE3.symbol("pose"), cp.Parameter("size")
    distances = volume.sample(pose @ moving / size)
    solver, result = cp.Problem(cp.least_squares(distances, cp.Tukey(size))).compile(target=target), None
    for length, (cells, values) in zip(sizes, fields):
        volume.rebuild(cells, values)
        result = solver.solve(params={size: length}, warm_start=result, tol=1e-3)
        print(f"{len(cells):,} cells of {length} m: {result.status} in {1e3 * result.seconds.solve:.1f} ms")
    return result[pose.matrix()]


def main():
    args = scans["arguments"](__doc__)
    moving, still, reference = scans["read"](args.data) if args.data else scans["make"](np.random.default_rng(0))
    matrix = register(moving, still, args.target)
    metres, degrees = scans["distance"](matrix, reference)
    print(f"{100 * metres:.1f} cm and {degrees:.2f} degrees from the reference transform")
    if args.plot:
        scans["draw"](args.plot, moving, still, matrix)
    assert metres < 0.05 and degrees < 0.5


if __name__ == "__main__":
    main()
