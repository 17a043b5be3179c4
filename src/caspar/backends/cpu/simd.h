// A team as one SIMD register of LANES (4 or 8) lanes. A condition is a vi64 of zeros and minus ones.
// Generated code uses no operator on a team, so that lanes.h can stand in for this.
#define VECTOR(name, T, n) typedef T name __attribute__((vector_size(n * sizeof(T)), aligned(sizeof(T))))
VECTOR(vi64, i64, LANES);
VECTOR(vint, int, LANES);
VECTOR(vbyte, signed char, LANES);
#define CONVERT __builtin_convertvector
#define EACH_LANE for (int l = 0; l < LANES; ++l)
#if LANES == 8
#define LIST(f) {f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)}
typedef i64 packed;
#else
#define LIST(f) {f(0), f(1), f(2), f(3)}
typedef int packed;
#endif
#define SAME(l) x
#define AT(l) from[index[l]]
#define OWN_NUMBER(l) l

#define LANE(x, l) (x)[l]
#define ADD(T, a, b) ((a) + (b))
#define SUB(T, a, b) ((a) - (b))
#define MUL(T, a, b) ((a) * (b))
#define DIV(T, a, b) ((a) / (b))
#define NEG(T, x) (-(x))
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define NOT(x) (~(x))
#define LT(T, a, b) CONVERT((a) < (b), vi64)
#define LE(T, a, b) CONVERT((a) <= (b), vi64)
#define EQ(T, a, b) CONVERT((a) == (b), vi64)
#define MAXIMUM(T, a, b) select_##T(CONVERT(((a) >= (b)) | ((a) != (a)), vi64), a, b)
#define MINIMUM(T, a, b) select_##T(CONVERT(((a) <= (b)) | ((a) != (a)), vi64), a, b)
#define CAST(From, To, x) CONVERT(x, v##To)
#define lane_numbers() ((vi64)LIST(OWN_NUMBER))

#if LANES == 4 && defined(__AVX__)  // one instruction, where narrowing takes several
VECTOR(vsigns, f64, LANES);
INLINE int bits_of(vi64 mask) { return __builtin_ia32_movmskpd256((vsigns)mask); }
INLINE int any(vi64 mask) { return bits_of(mask) != 0; }
INLINE int all(vi64 mask) { return bits_of(mask) == 15; }
#else
INLINE int bits_of(vi64 mask) { int bits = 0; EACH_LANE bits |= mask[l] & 1 << l; return bits; }
INLINE int any(vi64 mask) { return (packed)CONVERT(mask, vbyte) != 0; }
INLINE int all(vi64 mask) { return (packed)CONVERT(mask, vbyte) == -1; }
#endif
INLINE vi64 splat_i64(i64 x) { return (vi64)LIST(SAME); }
INLINE vi64 select_i64(vi64 mask, vi64 a, vi64 b) { return (mask & a) | (~mask & b); }
INLINE vi64 load_i64(const int *from) { return CONVERT(*(const vint *)from, vi64); }
INLINE vi64 gather_i64(const int *from, vi64 index) { return (vi64)LIST(AT); }

// Four entries from each of LANES places, transposed into four registers.
#if defined(__clang__) || __GNUC__ >= 12
#define MIX __builtin_shufflevector
#define ROW(T, l) (*(const four_##T *)(from + 4 * index[l]))
#if LANES == 8
#define PAIR(T, l) MIX(ROW(T, l), ROW(T, l + 1), 0, 1, 2, 3, 4, 5, 6, 7)
#define FIRST(a, b) MIX(a, b, 0, 4, 8, 12, 1, 5, 9, 13)
#define SECOND(a, b) MIX(a, b, 2, 6, 10, 14, 3, 7, 11, 15)
#define LOW(a, b) MIX(a, b, 0, 1, 2, 3, 8, 9, 10, 11)
#define HIGH(a, b) MIX(a, b, 4, 5, 6, 7, 12, 13, 14, 15)
#define TRANSPOSED(T) const v##T a = PAIR(T, 0), b = PAIR(T, 2), c = PAIR(T, 4), d = PAIR(T, 6); MIXED(T)
#else
#define FIRST(a, b) MIX(a, b, 0, 4, 1, 5)
#define SECOND(a, b) MIX(a, b, 2, 6, 3, 7)
#define LOW(a, b) MIX(a, b, 0, 1, 4, 5)
#define HIGH(a, b) MIX(a, b, 2, 3, 6, 7)
#define TRANSPOSED(T) const v##T a = ROW(T, 0), b = ROW(T, 1), c = ROW(T, 2), d = ROW(T, 3); MIXED(T)
#endif
#define MIXED(T)                                                                          \
  const v##T ab = FIRST(a, b), cd = FIRST(c, d), ba = SECOND(a, b), dc = SECOND(c, d);    \
  return (vquad_##T){{LOW(ab, cd), HIGH(ab, cd), LOW(ba, dc), HIGH(ba, dc)}}
#else
#define TRANSPOSED(T)                                                         \
  vquad_##T q;                                                                \
  for (int k = 0; k < 4; ++k) q.v[k] = gather_##T(from + k, 4 * index);       \
  return q
#endif

#if LANES == 4 && defined(__AVX__)  // one instruction in place of three
#define BLEND_f32(m, a, b) __builtin_ia32_blendvps(b, a, (vf32)m)
#define BLEND_f64(m, a, b) __builtin_ia32_blendvpd256(b, a, (vf64)m)
#else
#define BLEND_f32(m, a, b) (vf32)((m & (vint)a) | (~m & (vint)b))
#define BLEND_f64(m, a, b) (vf64)select_i64(m, (vi64)a, (vi64)b)
#endif

#define REAL_VECTORS(T, F, Bits)                                                                     \
  VECTOR(v##T, T, LANES);                                                                            \
  VECTOR(four_##T, T, 4);                                                                            \
  typedef struct { v##T v[4]; } vquad_##T;                                                           \
  INLINE v##T splat_##T(T x) { return (v##T)LIST(SAME); }                                            \
  INLINE v##T select_##T(vi64 mask, v##T a, v##T b) {                                                \
    const Bits m = CONVERT(mask, Bits);                                                              \
    return BLEND_##T(m, a, b);                                                                       \
  }                                                                                                  \
  INLINE v##T abs_##T(v##T x) { return (v##T)((Bits)x & ~(Bits)splat_##T(-0.0)); }                   \
  INLINE v##T load_##T(const T *from) { return *(const v##T *)from; }                                \
  INLINE v##T gather_##T(const T *from, vi64 index) { return (v##T)LIST(AT); }                       \
  INLINE vquad_##T quads_##T(const T *from, vi64 index) { TRANSPOSED(T); }                           \
  INLINE T sum_##T(v##T x) {                                                                         \
    const T half = (x[0] + x[1]) + (x[2] + x[3]);                                                    \
    return LANES == 4 ? half : half + ((x[LANES - 4] + x[LANES - 3]) + (x[LANES - 2] + x[LANES - 1])); \
  }
REAL_VECTORS(f32, f, vint)
REAL_VECTORS(f64, , vi64)

// AddressSanitizer does not see the instructions for masked stores.
#define STORE_BY_LANE(T) if (all(mask)) *(v##T *)to = x; else EACH_LANE if (mask[l]) to[l] = x[l]
INLINE void store_f32(f32 *to, vf32 x, vi64 mask) { STORE_BY_LANE(f32); }
INLINE void store_f64(f64 *to, vf64 x, vi64 mask) {
#if defined(__SANITIZE_ADDRESS__)
  STORE_BY_LANE(f64);
#elif LANES == 8 && defined(__AVX512DQ__)
  __builtin_ia32_storeupd512_mask(to, x, __builtin_ia32_cvtq2mask512(mask));
#elif LANES == 4 && defined(__AVX2__)
  __builtin_ia32_maskstorepd256((void *)to, mask, x);
#else
  STORE_BY_LANE(f64);
#endif
}

INLINE vf32 sqrt_f32(vf32 x) { vf32 y; EACH_LANE y[l] = sqrtf(x[l]); return y; }
INLINE vf64 sqrt_f64(vf64 x) {
  vf64 y;
#if defined(__AVX512F__) || (LANES == 4 && defined(__AVX__))  // a compiler may split the loop in two, through memory
  __asm__("vsqrtpd {%1, %0|%0, %1}" : "=v"(y) : "v"(x));
#else
  EACH_LANE y[l] = sqrt(x[l]);
#endif
  return y;
}

INLINE vf64 add_lanes(vf64 a, vf64 b) { return a + b; }
INLINE vf64 maximum_lanes(vf64 a, vf64 b) { return MAXIMUM(f64, a, b); }
