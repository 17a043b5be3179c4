// Sums over a warp, a block and a grid. All are in a fixed order, so every run gives the same bits.
#define INLINE static __device__ __forceinline__
#define RESTRICT __restrict__
#define QUAD_ALIGNED __attribute__((aligned(16)))
#ifdef __CUDACC_RTC__
#define INFINITY __longlong_as_double(0x7ff0000000000000LL)
#define NAN __longlong_as_double(0x7ff8000000000000LL)
extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned int value);
#endif
#ifdef REGISTERS  // launch bounds would override a limit on registers
#define KERNEL extern "C" __global__ void __maxnreg__(REGISTERS * BLOCK > 65536 ? 65536 / BLOCK / 8 * 8 : REGISTERS)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK)
#endif
// With no second bound the compiler saves registers, and runs an unrolled loop's trips one after another.
#define OVERLAPPING_KERNEL extern "C" __global__ void __launch_bounds__(BLOCK, 1)
#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)

INLINE void sincos_f32(float x, float *s, float *c) { sincosf(x, s, c); }
INLINE void sincos_f64(double x, double *s, double *c) { sincos(x, s, c); }
INLINE float reciprocal_f32(float x) { return __fdividef(1.0f, x); }
INLINE double reciprocal_f64(double x) { return 1.0 / x; }

#define USERS static __device__
// Instructions, in place of the portable forms of `interop.kernels`.
#define INSTRUCTION(name, Out, out, In, in, text) INLINE Out name(In x) { Out y; asm(text " %0, %1;" : out(y) : in(x)); return y; }
INSTRUCTION(widen_half, float, "=f", unsigned short, "h", "cvt.f32.f16")
INSTRUCTION(round_to_half, unsigned short, "=h", double, "d", "cvt.rn.f16.f64")
INSTRUCTION(flushing_rsqrt, float, "=f", float, "f", "rsqrt.approx.ftz.f32")
#define from_half widen_half
#define to_half round_to_half
#define rsqrt_f32 rsqrtf
#define rsqrt_of_normal_f32 flushing_rsqrt
#define multiply_high __umul64hi
template <class T> INLINE T atomic_add(T *place, T value) { return atomicAdd(place, value); }
INLINE long long atomic_add(long long *place, long long value) { return atomicAdd((unsigned long long *)place, value); }
INLINE int atomic_release(int *place, int value) { return __threadfence(), atomicAdd(place, value); }
INLINE int atomic_acquire(int *place, int value) {
  while (*(volatile int *)place < value) {}
  return __threadfence(), value;
}
// A NaN wins, as in NumPy.
#define ATOMIC_EXTREME(name, Native, beats)                                                        \
  template <class T> INLINE T name(T *place, T value) { return Native(place, value); }             \
  INLINE float name(float *place, float value) { EXCHANGE(int, __float_as_int, __int_as_float, beats) } \
  INLINE double name(double *place, double value) { EXCHANGE(unsigned long long, __double_as_longlong, __longlong_as_double, beats) }
#define EXCHANGE(Bits, to_bits, from_bits, beats)                                                  \
  for (Bits seen = *(volatile Bits *)place, before;; seen = before) {                              \
    const auto old = from_bits(seen);                                                              \
    if (old != old || !(value beats old || value != value)) return old;                            \
    if ((before = atomicCAS((Bits *)place, seen, (Bits)to_bits(value))) == seen) return old;       \
  }
ATOMIC_EXTREME(atomic_minimum, atomicMin, <)
ATOMIC_EXTREME(atomic_maximum, atomicMax, >)

INLINE double seconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return 1e-9 * (now & ((1ULL << 52) - 1));
}

template <class T> INLINE T lane_sum(T x) {
  UNROLLED(k, 5) x += __shfl_xor_sync(~0u, x, 1 << k);
  return x;
}

// to[k] = the warp's sum of v[k]. Each step halves the values that a lane carries: N shuffles in all, not 5 N.
template <int Distance = 16, class T, int N> INLINE void store_lane_sums(const T (&v)[N], T *to, int count = N) {
  if constexpr (Distance == 0) {
    UNROLLED(k, N) if (k < count) to[k] = v[k];
  } else {
    constexpr int Half = (N + 1) / 2;
    const bool upper = threadIdx.x & Distance;
    T kept[Half];
    UNROLLED(k, Half) {
      const T low = v[k], high = k + Half < N ? v[(k + Half) % N] : 0;
      kept[k] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, Distance);
    }
    store_lane_sums<Distance / 2>(kept, upper ? to + Half : to, upper ? count - Half : min(count, Half));
  }
}

// Of N totals, the first Sums are added and the others are maxima.
template <int Sums> INLINE double combine(int k, double a, double b) {
  return k < Sums ? a + b : a >= b || a != a ? a : b;
}

// Leaves the block's totals in thread 0.
template <int N, int Sums> INLINE void block_totals(double *totals) {
  __shared__ double warps[N + 1][BLOCK / 32];
  UNROLLED(k, N) {
    UNROLLED(s, 5) totals[k] = combine<Sums>(k, totals[k], __shfl_xor_sync(~0u, totals[k], 1 << s));
    if (threadIdx.x % 32 == 0) warps[k][threadIdx.x / 32] = totals[k];
  }
  __syncthreads();
  if (threadIdx.x == 0) UNROLLED(k, N) UNROLLED(w, BLOCK / 32 - 1) totals[k] = combine<Sums>(k, totals[k], warps[k][w + 1]);
}

// True in one thread, once every block has done its items. That thread then holds the grid's totals.
template <int N, int Sums> INLINE bool last_to_finish(double *totals, double *partial, unsigned *ticket) {
  block_totals<N, Sums>(totals);
  if (gridDim.x == 1) return threadIdx.x == 0;
  bool last = false;
  if (threadIdx.x == 0) {
    UNROLLED(k, N) partial[k * gridDim.x + blockIdx.x] = totals[k];
    __threadfence();
    last = atomicInc(ticket, gridDim.x - 1) == gridDim.x - 1;  // wraps to zero for the next kernel
    if (last) __threadfence();
  }
  if (N == 0) return last;
  if (!__syncthreads_or(last)) return false;
  UNROLLED(k, N) totals[k] = k < Sums ? 0 : -INFINITY;
  _Pragma("unroll 4") for (int b = threadIdx.x; b < gridDim.x; b += BLOCK)
    UNROLLED(k, N) totals[k] = combine<Sums>(k, totals[k], __ldcg(partial + k * gridDim.x + b));
  block_totals<N, Sums>(totals);
  return threadIdx.x == 0;
}
