// The twin of simd.h and vector_math.h in plain C99, for an export whose compiler or processor has no vectors.
// A team is an array of LANES lanes. A condition is a vi64 of zeros and minus ones.
#define LANE(x, l) (x).at[l]
#define EACH_LANE for (int l = 0; l < LANES; ++l)

#define ADD(T, a, b) add_##T(a, b)
#define SUB(T, a, b) sub_##T(a, b)
#define MUL(T, a, b) mul_##T(a, b)
#define DIV(T, a, b) div_##T(a, b)
#define NEG(T, x) neg_##T(x)
#define LT(T, a, b) lt_##T(a, b)
#define LE(T, a, b) le_##T(a, b)
#define EQ(T, a, b) eq_##T(a, b)
#define MAXIMUM(T, a, b) maximum_##T(a, b)
#define MINIMUM(T, a, b) minimum_##T(a, b)
#define CAST(From, To, x) From##_to_##To(x)

// A function whose lane l is `value`. The compiler decides what to inline, since flash may be scarce.
#define LANEWISE(T, head, value) static inline v##T head { v##T y; EACH_LANE y.at[l] = (T)(value); return y; }
#define BINARY(Result, name, T, value) LANEWISE(Result, name(v##T a, v##T b), value)
#define A a.at[l]
#define B b.at[l]
#define X x.at[l]

typedef struct { i64 at[LANES]; } vi64;
typedef struct { f32 at[LANES]; } vf32;
typedef struct { f64 at[LANES]; } vf64;

#define NUMBERS(T, Stored)                                                         \
  LANEWISE(T, splat_##T(T x), x)                                                   \
  LANEWISE(T, load_##T(const Stored *from), from[l])                               \
  LANEWISE(T, gather_##T(const Stored *from, vi64 x), from[X])                     \
  LANEWISE(T, select_##T(vi64 x, v##T a, v##T b), X ? A : B)                       \
  LANEWISE(T, neg_##T(v##T x), -X)                                                 \
  LANEWISE(T, i64_to_##T(vi64 x), X)                                               \
  LANEWISE(T, f32_to_##T(vf32 x), X)                                               \
  LANEWISE(T, f64_to_##T(vf64 x), X)                                               \
  BINARY(T, add_##T, T, A + B)                                                     \
  BINARY(T, sub_##T, T, A - B)                                                     \
  BINARY(T, mul_##T, T, A * B)                                                     \
  BINARY(T, maximum_##T, T, A >= B || A != A ? A : B)                              \
  BINARY(T, minimum_##T, T, A <= B || A != A ? A : B)                              \
  BINARY(i64, lt_##T, T, -(A < B))                                                 \
  BINARY(i64, le_##T, T, -(A <= B))                                                \
  BINARY(i64, eq_##T, T, -(A == B))
NUMBERS(i64, int)
LANEWISE(i64, lane_numbers(void), l)
BINARY(i64, AND, i64, A & B)
BINARY(i64, OR, i64, A | B)
LANEWISE(i64, NOT(vi64 x), ~X)
static inline int any(vi64 x) { EACH_LANE if (X) return 1; return 0; }
static inline int all(vi64 x) { EACH_LANE if (!X) return 0; return 1; }

#define REALS(T, F)                                                                \
  NUMBERS(T, T)                                                                    \
  BINARY(T, div_##T, T, A / B)                                                     \
  LANEWISE(T, abs_##T(v##T x), fabs##F(X))                                         \
  LANEWISE(T, sqrt_##T(v##T x), sqrt##F(X))                                        \
  typedef struct { v##T v[4]; } vquad_##T;                                         \
  static inline vquad_##T quads_##T(const T *from, vi64 x) {                       \
    vquad_##T q;                                                                   \
    for (int k = 0; k < 4; ++k) EACH_LANE q.v[k].at[l] = from[4 * X + k];          \
    return q;                                                                      \
  }                                                                                \
  static inline void store_##T(T *to, v##T a, vi64 x) { EACH_LANE if (X) to[l] = A; } \
  static inline T sum_##T(v##T x) {                                                \
    for (int apart = 1; apart < LANES; apart *= 2)                                 \
      for (int l = 0; l < LANES; l += 2 * apart) X += x.at[l + apart];             \
    return x.at[0];                                                                \
  }
REALS(f32, f)
REALS(f64, )

#define add_lanes add_f64
#define maximum_lanes maximum_f64
LANEWISE(f64, exp_lanes(vf64 x), exp(X))
LANEWISE(f64, log_lanes(vf64 x), log(X))
LANEWISE(f64, tanh_lanes(vf64 x), tanh(X))
LANEWISE(f64, sin_lanes(vf64 x), sin(X))
LANEWISE(f64, cos_lanes(vf64 x), cos(X))
LANEWISE(f64, tan_lanes(vf64 x), tan(X))
LANEWISE(f64, logistic_lanes(vf64 x), 1 / (1 + exp(-X)))
BINARY(f64, logaddexp_lanes, f64, log_add_exp_f64(A, B))
BINARY(f64, hypot_lanes, f64, hypot_f64(A, B))
static inline void sincos_lanes(vf64 x, vf64 *sine, vf64 *cosine) { *sine = sin_lanes(x), *cosine = cos_lanes(x); }

#undef A
#undef B
#undef X
