// A batch as one kernel. THREADS threads take a member through its whole program, and then take the next that waits.
// A member's own buffers are its arena, of BYTES bytes. A lone thread keeps it in local memory, which the hardware
// interleaves. A block keeps it in global memory: shared memory is worth more as a cache.
typedef long long wide;
struct Port { wide start, length, stride; f64 *rows; };
struct Member { char *arena; wide number; };

__constant__ struct {
  const int4 *first;  // what the arena holds when a member starts
  char *arenas;
  unsigned long long *next;
  wide count, done, inputs, outputs;  // `done` is a place in the arena, or negative
  wide frame[FRAME];
  Port port[PORTS];
} batch;

#if THREADS == 1
#define THREAD 0
#define LOCATE(m) __builtin_assume(__isLocal(m.arena))
INLINE void meet() {}
template <int N, int Sums> INLINE void member_totals(f64 *) {}
#define BY_LEADER(value) (value)
#else
#define THREAD ((int)threadIdx.x)
#define LOCATE(m) __builtin_assume(__isGlobal(m.arena))
__shared__ wide leaders_word;
INLINE void meet() { __syncthreads(); }
template <int N, int Sums> INLINE void member_totals(f64 *totals) { if (N) block_totals<N, Sums>(totals); }
// One thread works out a value, and all get it. They must have met since the last time.
#define BY_LEADER(value) (THREAD == 0 ? leaders_word = (value) : 0, meet(), leaders_word)
#endif

INLINE char *place(Member m, wide start) { return m.arena + start; }
INLINE int program(Member m);

INLINE void take_up(Member m) {
#pragma unroll 8
  for (int k = THREAD; k < BYTES / 16; k += THREADS) *(int4 *)place(m, 16 * (wide)k) = __ldg(batch.first + k);
  meet();
  for (const Port *in = batch.port; in < batch.port + batch.inputs; ++in)
    for (int k = THREAD; k < in->length; k += THREADS) ((f64 *)place(m, in->start))[k] = in->rows[m.number * in->stride + k];
  meet();
}

INLINE void hand_in(Member m) {
  for (const Port *out = batch.port + batch.inputs; out < batch.port + batch.inputs + batch.outputs; ++out)
    for (int k = THREAD; k < out->length; k += THREADS) out->rows[m.number * out->stride + k] = ((f64 *)place(m, out->start))[k];
}

KERNEL members() {
#if THREADS == 1
  int4 own[BYTES / 16];
  Member m = {(char *)own, -1};
#else
  Member m = {batch.arenas + blockIdx.x * (wide)BYTES, -1};
#endif
  // Lone threads pause after each step. So a warp stays together, though its members are at different iterations.
  for (bool busy = false; __any_sync(~0u, m.number < batch.count);) {
    meet();
    if (!busy && m.number < batch.count) {
      m.number = BY_LEADER(atomicAdd(batch.next, 1));
      if ((busy = m.number < batch.count)) take_up(m);
    }
    __syncwarp();
    if (busy) program(m);
    __syncwarp();
    if (busy && (batch.done < 0 || *(f64 *)place(m, batch.done) != 0)) {
      hand_in(m);
      busy = false;
    }
  }
}
