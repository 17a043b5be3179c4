// Members of a batch abreast, one in each lane. Entry i of a buffer is the register at LANES * i, always in float64.
// A mask says which members are at this place in the program.
#if LANES == 4 && defined(__AVX__)  // which would convert lane by lane; these hold below 2⁵¹
#define WHOLE 0x1.8p52
INLINE vi64 to_integers(vf64 x) { return (vi64)(__builtin_ia32_roundpd256(x, 11) + WHOLE) - (vi64)splat_f64(WHOLE); }
INLINE vf64 to_reals(vi64 x) { return (vf64)(x + (vi64)splat_f64(WHOLE)) - WHOLE; }
#else
#define to_integers(x) CONVERT(x, vi64)
#define to_reals(x) CONVERT(x, vf64)
#endif

typedef f64 Entry __attribute__((vector_size(sizeof(vf64))));  // aligned, unlike a vf64
INLINE vf64 entry(const f64 *buffer, i64 index) { return ((const Entry *)buffer)[index]; }
INLINE vf64 entries(const f64 *buffer, vi64 index) { return gather_f64(buffer, LANES * index + lane_numbers()); }

// No other thread has these lanes, so a blend will do, which is quicker than a masked store.
INLINE void set_entry(f64 *buffer, i64 index, vf64 x, vi64 mask) {
  ((Entry *)buffer)[index] = select_f64(mask, x, entry(buffer, index));
}
// In a short loop, a branch is quicker still.
INLINE void set_entry_often(f64 *buffer, i64 index, vf64 x, vi64 mask) {
  if (__builtin_expect(all(mask), 1)) ((Entry *)buffer)[index] = x; else set_entry(buffer, index, x, mask);
}
INLINE void set_entries(f64 *buffer, vi64 index, vf64 x, vi64 mask) {
  EACH_LANE if (mask[l]) buffer[LANES * index[l] + l] = x[l];
}

INLINE int first_of(vi64 mask) { return __builtin_ctz(bits_of(mask)); }

typedef void Masked(const i64 *frame, const vi64 *active);
INLINE void call_masked(const i64 *callee, vi64 active) { ((Masked *)(size_t)callee[0])(callee + 1, &active); }

static void sequence(const i64 *frame, vi64 active);
void unit(const i64 *frame, const vi64 *active) { sequence(frame, *active); }
// `busy` has a bit for each lane that holds a member.
void run(const i64 *frame, int busy) { sequence(frame, -((splat_i64(busy) >> lane_numbers()) & 1)); }
