"""The kernels of `benchmarks.kernels` in Warp, on a CPU. Each returns a launch, and the array that it fills."""

import tempfile

import numpy as np
import warp as wp

NAME, BODIES, SIDE, DEPTH = "Warp", 256, 64, 16
_cache = tempfile.TemporaryDirectory()
wp.config.kernel_cache_dir, wp.config.enable_backward = _cache.name, False


def shared(array, dtype=float):
    return wp.array(array, dtype=dtype, device="cpu", copy=False)


@wp.kernel(module="unique")
def _forces(bodies: wp.array(dtype=wp.vec4), pull: wp.array2d(dtype=float)):
    """With no tiles: on a CPU a block is one thread, and they only add copies."""
    i = wp.tid()
    own, total = wp.vec3(bodies[i][0], bodies[i][1], bodies[i][2]), wp.vec3()
    for j in range(bodies.shape[0]):
        other = bodies[j]
        gap = wp.vec3(other[0], other[1], other[2]) - own
        inverse = 1.0 / wp.sqrt(wp.dot(gap, gap) + 0.01)
        total += gap * (other[3] * inverse * inverse * inverse)
    for k in range(3):
        pull[k, i] = total[k]


@wp.kernel(module="unique")
def _product(a: wp.array2d(dtype=float), b: wp.array2d(dtype=float), c: wp.array2d(dtype=float)):
    i, j = wp.tid()
    total = wp.tile_zeros(shape=(SIDE, SIDE), dtype=float)
    for k in range(0, a.shape[1], DEPTH):
        left = wp.tile_load(a, shape=(SIDE, DEPTH), offset=(i * SIDE, k))
        wp.tile_matmul(left, wp.tile_load(b, shape=(DEPTH, SIDE), offset=(k, j * SIDE)), total)
    wp.tile_store(c, total, offset=(i * SIDE, j * SIDE))


@wp.kernel(module="unique")
def _sample(volume: wp.uint64, points: wp.array(dtype=wp.vec3), values: wp.array(dtype=float)):
    values[wp.tid()] = wp.volume_sample_f(volume, points[wp.tid()], wp.Volume.LINEAR)


def forces(bodies):
    pull = np.zeros((3, len(bodies)), np.float32)
    return lambda: wp.launch(_forces, len(bodies), [shared(bodies, wp.vec4), shared(pull)], device="cpu"), pull


def product(a, b):
    c, blocks = np.zeros_like(a), [len(a) // SIDE] * 2
    return lambda: wp.launch_tiled(
        _product, dim=blocks, inputs=[*map(shared, (a, b, c))], block_dim=256, device="cpu"
    ), c


def sample(cells, distances, points):
    low, values = cells.min(0), np.zeros(len(points), np.float32)
    dense = np.zeros(cells.max(0) - low + 1, np.float32)
    dense[*(cells - low).T] = distances
    volume, moved = wp.Volume.load_from_numpy(dense, device="cpu"), shared(np.float32(points - low), wp.vec3)
    return lambda: wp.launch(_sample, len(points), [volume.id, moved, shared(values)], device="cpu"), values
