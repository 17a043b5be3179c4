"""The kernels of `benchmarks.kernels` in CUDA C. Each returns a launch, and the array that it fills.

They take only sizes that their tiles divide. The volume is bricks of 8³ behind a dense table over its bounding box.
"""

import cupy
import numpy as np

NAME = "By hand"
SOURCE = r"""
extern "C" __global__ void __launch_bounds__(256) forces(const float4 *__restrict__ bodies, float *pull, int n) {
  __shared__ float4 others[256];
  const int i = blockIdx.x * 256 + threadIdx.x;
  const float4 own = bodies[i];
  float ax = 0, ay = 0, az = 0;
  for (int start = 0; start < n; start += 256) {
    others[threadIdx.x] = bodies[start + threadIdx.x];
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < 256; ++k) {
      const float4 other = others[k];
      const float dx = other.x - own.x, dy = other.y - own.y, dz = other.z - own.z;
      const float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + 0.01f);
      const float strength = other.w * inverse * inverse * inverse;
      ax += strength * dx, ay += strength * dy, az += strength * dz;
    }
    __syncthreads();
  }
  pull[i] = ax, pull[n + i] = ay, pull[2 * n + i] = az;
}

extern "C" __global__ void __launch_bounds__(256)
product(const float *__restrict__ a, const float *__restrict__ b, float *c, int n) {
  __shared__ __align__(16) float left[64][16], right[16][64];
  const int x = threadIdx.x % 16, y = threadIdx.x / 16;
  const int top = blockIdx.x / (n / 64) * 64, side = blockIdx.x % (n / 64) * 64;
  float sums[4][4] = {};
  for (int start = 0; start < n; start += 16) {
    ((float4 *)left)[threadIdx.x] = *(const float4 *)(a + (top + threadIdx.x / 4) * n + start + threadIdx.x % 4 * 4);
    ((float4 *)right)[threadIdx.x] = *(const float4 *)(b + (start + y) * n + side + 4 * x);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 16; ++k)
      for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) sums[i][j] += left[4 * y + i][k] * right[k][4 * x + j];
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i)
    for (int j = 0; j < 4; ++j) c[(top + 4 * y + i) * n + side + 4 * x + j] = sums[i][j];
}

extern "C" __global__ void sample(const int *__restrict__ starts, const float *__restrict__ bricks, int low, int side,
                                  const float *__restrict__ points, float *values, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  int first[3];
  float t[3], total = 0;
  for (int k = 0; k < 3; ++k)
    t[k] = points[3 * i + k] - floorf(points[3 * i + k]), first[k] = (int)floorf(points[3 * i + k]) - low;
#pragma unroll
  for (int corner = 0; corner < 8; ++corner) {
    const unsigned x = first[0] + corner / 4, y = first[1] + corner / 2 % 2, z = first[2] + corner % 2;
    const int start = max(x, max(y, z)) < 8 * side ? starts[(x / 8 * side + y / 8) * side + z / 8] : 0;
    const float weight = (corner / 4 ? t[0] : 1 - t[0]) * (corner / 2 % 2 ? t[1] : 1 - t[1])
                       * (corner % 2 ? t[2] : 1 - t[2]);
    total += weight * bricks[start + x % 8 * 64 + y % 8 * 8 + z % 8];
  }
  values[i] = total;
}
"""


def launcher(name, blocks, *arguments):
    kernel = cupy.RawKernel(SOURCE, name)
    arguments = tuple(np.int32(x) if isinstance(x, int) else x for x in arguments)
    return lambda: (kernel((blocks,), (256,), arguments), cupy.cuda.get_current_stream().synchronize())


def forces(bodies):
    pull = cupy.zeros((3, len(bodies)), np.float32)
    return launcher("forces", len(bodies) // 256, bodies, pull, len(bodies)), pull


def product(a, b):
    return launcher("product", (len(a) // 64) ** 2, a, b, c := cupy.zeros_like(a), len(a)), c


def sample(cells, distances, points):
    low, values = int(cells.min()), cupy.zeros(len(points), np.float32)
    side = (int(cells.max()) - low) // 8 + 1
    used, brick = np.unique(np.ravel_multi_index(((cells - low) // 8).T, (side,) * 3), return_inverse=True)
    starts, bricks = np.zeros(side**3, np.int32), np.zeros(512 * (len(used) + 1), np.float32)
    starts[used] = 512 * np.arange(1, len(used) + 1)
    bricks[512 * (brick + 1) + (cells - low) % 8 @ [64, 8, 1]] = distances
    tables = cupy.asarray(starts), cupy.asarray(bricks), low, side
    return launcher("sample", -(-len(points) // 256), *tables, points, values, len(points)), values
