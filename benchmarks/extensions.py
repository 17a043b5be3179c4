"""Images, networks and kernels.

    python -m benchmarks.extensions image|network|bodies [--target T]

image    aligns 12 megapixels, and times a step of conjugate gradients against the time to copy its least traffic
network  compiles and solves the quadrotor with a 17-64-64-13 network added to its dynamics, beside the plain one
bodies   times the forces among 16,384 bodies by @kernel, beside the same loop in CUDA C
"""

import argparse
import math
import os
import tempfile

import numpy as np

import caspar as cp
from benchmarks.batches import timed
from examples import image_alignment, quadrotor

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


def image(args):
    first, second, truth = image_alignment.images(*args.size)
    levels = []
    flow = image_alignment.align(first, second, args.target, lambda result: levels.append(result.seconds))
    spent = ", ".join(f"{name} {sum(level[name] for level in levels):.2f} s" for name in levels[0])
    print(f"Off by {np.linalg.norm(flow - truth, axis=-1).mean():.4f} pixels on average. {len(levels)} levels: {spent}")
    solver = image_alignment.model(first, second)[0].compile(target=args.target)
    with cp.profiler.profile() as profile:
        solver.solve(max_iter=5)
    print(profile.table())
    rows = {row.name: row for row in profile.rows}
    step = (rows["Stencil.multiply"].seconds + rows["ConjugateGradients.solve"].seconds) / rows[
        "Stencil.multiply"
    ].launches
    xp = np if args.target == "cpu" else __import__("cupy")
    source, copy = xp.ones((2, first.size * LEAST_BYTES // 16))
    floor = timed(lambda: (xp.copyto(copy, source), float(copy[0])), 10)[0]
    print(f"A step takes {1e3 * step:.3f} ms, {step / floor:.2f} times the floor of {1e3 * floor:.3f} ms")


def network(args):
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(17, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 13)
    learned = cp.NNModel(torch.nn.Sequential(*layers))
    for name, correction in {"plain": None, "with the network": lambda x, u: 1e-5 * learned(x, u)}.items():
        with tempfile.TemporaryDirectory() as os.environ["CASPAR_CACHE_DIR"]:
            problem = quadrotor.on_arrays(100, correction=correction)[0]
            seconds, solver = timed(lambda problem=problem: problem.compile(target=args.target))
            result = solver.solve()
        print(
            f"{name}: compile {seconds:.2f} s; {result.status} in {result.nit} iterations, {result.seconds.solve:.3f} s"
        )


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


def bodies(args, n=16_384):
    import cupy

    for dtype, name in ((np.float64, "double"), (np.float32, "float")):
        position, mass, ours, theirs = (cupy.random.random(shape, dtype) for shape in ((n, 3), n, (n, 3), (n, 3)))
        by_hand, arguments = cupy.RawKernel(f"typedef {name} T;\n{BY_HAND}", "forces"), (position, mass, dtype(1e-3))

        def run_by_hand(block, kernel=by_hand, arguments=arguments, out=theirs):
            kernel((math.ceil(n / block),), (block,), (*arguments, np.int32(n), out))
            cupy.cuda.Device().synchronize()

        best = min(timed(lambda block=block: run_by_hand(block), 10)[0] for block in (32, 64, 128, 256))
        seconds, _ = timed(lambda a=(*arguments, ours): cp.launch(forces, n, *a), 10)
        error = float(abs(ours - theirs).max() / abs(theirs).max())
        print(f"{name}: @kernel {1e3 * seconds:.3f} ms, CUDA C {1e3 * best:.3f} ms; results {error:.0e} apart")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=("image", "network", "bodies"))
    parser.add_argument("--target", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--size", type=int, nargs=2, default=(3000, 4000))
    args = parser.parse_args()
    globals()[args.name](args)


if __name__ == "__main__":
    main()
