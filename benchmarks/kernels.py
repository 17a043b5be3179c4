"""Three kernels: beside Warp's on a CPU, and beside CUDA C written by hand on a GPU. Times are of the whole launch."""

import importlib

import numpy as np

import caspar as cp
from benchmarks.measuring import timed

BODIES, SOFTENING, SIDE, DEPTH = 256, np.float32(0.01), 64, 16


@cp.kernel
def forces(bodies, pull):
    """A body is x, y, z and its mass."""
    first = cp.tid() * BODIES
    own = cp.tile_load(bodies, BODIES, first)
    x, y, z = own[:, 0], own[:, 1], own[:, 2]
    ax = ay = az = 0 * x
    for start in range(0, len(bodies), BODIES):
        others = cp.tile_load(bodies, BODIES, start)
        for k in range(BODIES):
            dx, dy, dz = others[k, 0] - x, others[k, 1] - y, others[k, 2] - z
            inverse = 1 / np.sqrt(dx * dx + dy * dy + dz * dz + SOFTENING)
            strength = others[k, 3] * inverse * inverse * inverse
            ax, ay, az = ax + strength * dx, ay + strength * dy, az + strength * dz
    cp.tile_store(pull, ax, (0, first))
    cp.tile_store(pull, ay, (1, first))
    cp.tile_store(pull, az, (2, first))


@cp.kernel
def product(a, b, c):
    i, j = cp.tid()
    total = 0
    for k in range(0, a.shape[1], DEPTH):
        left, right = cp.tile_load(a, (SIDE, DEPTH), (i * SIDE, k)), cp.tile_load(b, (DEPTH, SIDE), (k, j * SIDE))
        total = cp.tile_matmul(left, right, total)
    cp.tile_store(c, total, (i * SIDE, j * SIDE))


@cp.kernel
def sample(volume, points, values):
    values[cp.tid()] = volume.sample(points[cp.tid()])


def shell(radius):
    """The signed distance within 3 cells of a sphere."""
    cells = np.indices((2 * radius + 8,) * 3, np.int32).reshape(3, -1).T - radius - 4
    distances = np.sqrt((cells * cells).sum(1, dtype=np.float32)) - radius
    return cells[near := abs(distances) < 3], distances[near]


def beside_peers(target):
    on_gpu, rng = target == "cuda", np.random.default_rng(0)
    xp = importlib.import_module("cupy") if on_gpu else np
    peer = importlib.import_module(f"benchmarks.peers.{'kernels_by_hand' if on_gpu else 'warp_kernels'}")
    n, side, count = (2**17, 4096, 2**25) if on_gpu else (2**13, 512, 2**21)

    bodies, pull = xp.asarray(rng.uniform(size=(n, 4)), np.float32), xp.zeros((3, n), np.float32)
    a, b, c = xp.asarray(rng.normal(size=(3, side, side)), np.float32)
    cells, distances = shell(100)
    directions = rng.standard_normal((count, 3), np.float32)
    radii = rng.uniform(99, 101, (count, 1)).astype(np.float32)
    points = xp.asarray(directions / np.linalg.norm(directions, axis=1, keepdims=True) * radii)
    volume, values = cp.Volume(cells, distances), xp.zeros(count, np.float32)
    cases = [
        (
            f"Forces among {n:,} bodies",
            lambda: cp.launch_tiled(forces, n // BODIES, bodies, pull, block_dim=256),
            pull,
            peer.forces(bodies),
        ),
        (
            f"Product, {side:,}²",
            lambda: cp.launch_tiled(product, (side // SIDE,) * 2, a, b, c),
            c,
            peer.product(a, b),
        ),
        (
            f"{count:,} samples of a volume",
            lambda: cp.launch(sample, count, volume, points, values),
            values,
            peer.sample(cells, distances, points),
        ),
    ]
    for name, ours, found, (theirs, expected) in cases:
        first, peers_first = timed(ours)[0], timed(theirs)[0]
        seconds, peers = map(min, zip(*((timed(ours, 2)[0], timed(theirs, 2)[0]) for _ in range(3))))
        assert float(abs(found - expected).max()) < 1e-3 * float(abs(expected).max())
        yield {
            "Kernel, in float32": name,
            "Caspar, ms": 1e3 * seconds,
            f"{peer.NAME}, ms": 1e3 * peers,
            "First call, s": first,
            f"{peer.NAME}'s first call, s": peers_first,
        }
