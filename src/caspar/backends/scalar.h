// Scalar functions with NumPy's values, for C and CUDA alike. The includer defines INLINE and QUAD_ALIGNED.
#ifndef INDEX  // a member of a batch is small enough for 32 bits, which a GPU prefers
#define INDEX long long
#endif
typedef INDEX i64;
typedef float f32;
typedef double f64;

INLINE f64 add(f64 a, f64 b) { return a + b; }
INLINE f64 maximum(f64 a, f64 b) { return a >= b || a != a ? a : b; }

// Python's rounding, toward minus infinity.
INLINE i64 floor_divide_i64(i64 a, i64 b) { return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
INLINE i64 modulo_i64(i64 a, i64 b) { return a - b * floor_divide_i64(a, b); }

#define REAL_FUNCTIONS(T, F, TINY, HUGE_)                                      \
  typedef struct QUAD_ALIGNED { T v[4]; } quad_##T;                            \
  INLINE T modulo_##T(T a, T b) {                                              \
    T m = fmod##F(a, b);                                                       \
    return m == 0 ? copysign##F((T)0, b) : (m < 0) != (b < 0) ? m + b : m;     \
  }                                                                            \
  INLINE T floor_divide_##T(T a, T b) {                                        \
    T m = fmod##F(a, b);                                                       \
    return b == 0 ? a / b : rint##F((a - m) / b) - (m != 0 && (m < 0) != (b < 0)); \
  }                                                                            \
  INLINE T hypot_##T(T a, T b) {                                               \
    T square = a * a + b * b;                                                  \
    return square > TINY && square < HUGE_ ? sqrt##F(square) : hypot##F(a, b); \
  }                                                                            \
  INLINE T log_add_exp_##T(T a, T b) {                                         \
    return a == b ? a + (T)0.6931471805599453 : (a > b ? a : b) + log1p##F(exp##F(-fabs##F(a - b))); \
  }
REAL_FUNCTIONS(f32, f, 1e-30f, 1e30f)
REAL_FUNCTIONS(f64, , 1e-290, 1e290)
