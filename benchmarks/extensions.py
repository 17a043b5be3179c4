"""Images, networks and kernels."""

import math

import numpy as np

import caspar as cp
from benchmarks.measuring import copy_bandwidth, timed
from examples import image_alignment

#: For each pixel, a step must read and write x, r and p, and read the image's slopes: seven pairs of float64.
LEAST_BYTES = 7 * 2 * 8
BY_HAND = """extern "C" __global__ void forces(const T *position, const T *mass, T softening, int n, T *force) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  T x = position[3 * i], y = position[3 * i + 1], z = position[3 * i + 2], fx = 0, fy = 0, fz = 0;
  for (int j = 0; j < n; ++j) {
    T dx = position[3 * j] - x, dy = position[3 * j + 1] - y, dz = position[3 * j + 2] - z;
    T square = dx * dx + dy * dy + dz * dz + softening, pull = mass[j] / (square * sqrt(square));
    fx += pull * dx, fy += pull * dy, fz += pull * dz;
  }
  force[3 * i] = fx, force[3 * i + 1] = fy, force[3 * i + 2] = fz;
}"""


def image(target, size=(3000, 4000)):
    """A step of conjugate gradients, against the time to copy its least traffic."""
    first, second, truth = image_alignment.images(*size)
    levels = []
    flow = image_alignment.align(first, second, target, lambda result: levels.append(result.seconds))
    solver = image_alignment.model(first, second)[0].compile(target=target)
    with cp.profiler.profile() as profile:
        solver.solve(max_iter=5)
    rows = {row.name: row for row in profile.rows}
    product, update = rows["Stencil.multiply"], rows["ConjugateGradients.solve"]
    step, floor = (
        (product.seconds + update.seconds) / product.launches,
        first.size * LEAST_BYTES / copy_bandwidth(target),
    )
    yield {
        "Pixels aligned": first.size,
        "Mean error, pixels": np.linalg.norm(flow - truth, axis=-1).mean(),
        "Levels": len(levels),
        "Compile, s": sum(x.compile for x in levels),
        "Set-up, s": sum(x.setup for x in levels),
        "Solve, s": sum(x.solve for x in levels),
        "A PCG step, ms": 1e3 * step,
        "Over its bandwidth floor": step / floor,
    }


@cp.kernel
def forces(position, mass, softening, force):
    i = cp.tid()
    x, y, z = position[i]
    fx = fy = fz = 0.0
    for j in range(len(position)):
        dx, dy, dz = position[j, 0] - x, position[j, 1] - y, position[j, 2] - z
        square = dx * dx + dy * dy + dz * dz + softening
        pull = mass[j] / (square * cp.sqrt(square))
        fx, fy, fz = fx + pull * dx, fy + pull * dy, fz + pull * dz
    force[i, 0], force[i, 1], force[i, 2] = fx, fy, fz


def bodies(target, n=16_384):
    import cupy

    for dtype, name in ((np.float64, "double"), (np.float32, "float")):
        position, mass, ours, theirs = (cupy.random.random(shape, dtype) for shape in ((n, 3), n, (n, 3), (n, 3)))
        by_hand, arguments = cupy.RawKernel(f"typedef {name} T;\n{BY_HAND}", "forces"), (position, mass, dtype(1e-3))

        def run_by_hand(block, kernel=by_hand, arguments=arguments, out=theirs):
            kernel((math.ceil(n / block),), (block,), (*arguments, np.int32(n), out))
            cupy.cuda.Device().synchronize()

        best = min(timed(lambda block=block: run_by_hand(block), 10)[0] for block in (32, 64, 128, 256))
        seconds, _ = timed(lambda a=(*arguments, ours): cp.launch(forces, n, *a), 10)
        assert float(abs(ours - theirs).max() / abs(theirs).max()) < 1e-4
        yield {f"Forces among {n:,} bodies": name, "@kernel, ms": 1e3 * seconds, "CUDA C, ms": 1e3 * best}
