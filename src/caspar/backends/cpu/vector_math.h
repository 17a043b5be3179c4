// Elementary functions of all lanes at once, to a few units in the last place. A lane outside the range of the
// reduction, NaN included, gets the library's value, so that no lane's result depends on its neighbours.
#define EXCEPT(y, inside, value) if (!all(inside)) EACH_LANE if (!(inside)[l]) y[l] = value
#define SIGN_OF(x) ((vi64)(x) & (vi64)splat_f64(-0.0))
#define ROUNDER 0x1.8p52  // adding it leaves the nearest whole number in the low bits

// c[0] + c[1] x + ...
#define POLYNOMIAL(x, ...) __extension__({                                                 \
  const f64 c[] = {__VA_ARGS__};                                                           \
  vf64 sum = splat_f64(c[sizeof c / sizeof *c - 1]);                                       \
  _Pragma("GCC unroll 16") for (int k = sizeof c / sizeof *c - 1; k--;) sum = sum * (x) + c[k]; \
  sum; })

#define OVER_LN2 0x1.71547652b82fep0
#define OVER_HALF_PI 0x1.45f306dc9c883p-1
#define ROOT_HALF 0x1.6a09e667f3bcdp-1
// ln 2 and π/2 in pieces whose products with a small whole number are exact.
#define LN2_HIGH 0x1.62e42feep-1
#define LN2_LOW 0x1.a39ef35793c76p-33
#define HALF_PI_1 0x1.921fb544p0
#define HALF_PI_2 0x1.0b4611a6p-34
#define HALF_PI_3 0x1.3198a2e037073p-69

// exp x = scale (1 + result), where scale is the power of two that leaves |r| <= ln 2 / 2.
INLINE vf64 exp_parts(vf64 x, vf64 *scale) {
  const vf64 shifted = x * OVER_LN2 + ROUNDER, n = shifted - ROUNDER, r = x - n * LN2_HIGH - n * LN2_LOW;
  *scale = (vf64)((((vi64)shifted + 1023) & 2047) << 52);
  return r + r * r * POLYNOMIAL(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
                                1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
}

static vf64 exp_lanes(vf64 x) {
  vf64 scale, y = exp_parts(x, &scale);
  y = scale + scale * y;
  y = select_f64((vi64)(x < -746), splat_f64(0), y);
  EXCEPT(y, (vi64)((abs_f64(x) < 700) | (x < -746)), exp(x[l]));
  return y;
}

static vf64 tanh_lanes(vf64 x) {
  vf64 scale, y = exp_parts(2 * select_f64((vi64)(abs_f64(x) > 20), splat_f64(20), abs_f64(x)), &scale);
  y = (scale - 1) + scale * y;
  return (vf64)((vi64)(y / (y + 2)) | SIGN_OF(x));
}

// x = 2ⁿ (1 + f) with 1 + f within √2 of 1, and log(1 + f) = 2 atanh s with s = f / (2 + f).
static vf64 log_lanes(vf64 x) {
  const vi64 root_half = (vi64)splat_f64(ROOT_HALF), above = ((vi64)x & 0x7fffffffffffffff) - root_half;
  const vf64 n = CONVERT(above >> 52, vf64), f = (vf64)((above & 0xfffffffffffff) + root_half) - 1;
  const vf64 s = f / (2 + f), z = s * s;
  const vf64 tail = z * POLYNOMIAL(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21);
  vf64 y = n * LN2_HIGH + (f - (s * (f - tail) - n * LN2_LOW));
  EXCEPT(y, (vi64)((x > 1e-300) & (x < 1e300)), log(x[l]));
  return y;
}

// max + log(1 + t). What rounding takes from 1 + t is put back to first order.
static vf64 logaddexp_lanes(vf64 a, vf64 b) {
  const vf64 t = exp_lanes(select_f64((vi64)(a == b), splat_f64(0), -abs_f64(a - b))), u = 1 + t;
  return select_f64((vi64)(a > b), a, b) + (log_lanes(u) + (t - (u - 1)) / u);
}

static NOINLINE vf64 hypot_with_care(vf64 a, vf64 b, vf64 y, vi64 inside) {
  EXCEPT(y, inside, hypot(a[l], b[l]));
  return y;
}

INLINE vf64 hypot_lanes(vf64 a, vf64 b) {
  const vf64 square = a * a + b * b, y = sqrt_f64(square);
  const vi64 inside = (vi64)((square > 1e-290) & (square < 1e290));
  return __builtin_expect(all(inside), 1) ? y : hypot_with_care(a, b, y, inside);
}

// x = n π/2 + r with |r| <= π/4. The last two bits of n exchange and negate the sine and cosine of r.
static void sincos_lanes(vf64 x, vf64 *sine, vf64 *cosine) {
  const vf64 size = abs_f64(x), shifted = size * OVER_HALF_PI + ROUNDER, n = shifted - ROUNDER;
  const vf64 r = size - n * HALF_PI_1 - n * HALF_PI_2 - n * HALF_PI_3, z = r * r;
  const vf64 s = r + r * z * POLYNOMIAL(z, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800,
                                        -1. / 1307674368000, 1. / 355687428096000);
  const vf64 co = 1 + z * POLYNOMIAL(z, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600,
                                     -1. / 87178291200, 1. / 20922789888000);
  const vi64 turns = (vi64)shifted & 3, odd = turns & 1;
  const vf64 first = select_f64(-odd, co, s), second = select_f64(-odd, s, co);
  *sine = (vf64)((vi64)select_f64((vi64)(turns > 1), -first, first) ^ SIGN_OF(x));
  *cosine = select_f64((vi64)((turns == 1) | (turns == 2)), -second, second);
  EXCEPT((*sine), (vi64)(size < 1e5), sin(x[l]));
  EXCEPT((*cosine), (vi64)(size < 1e5), cos(x[l]));
}

INLINE vf64 sin_lanes(vf64 x) { vf64 s, c; sincos_lanes(x, &s, &c); return s; }
INLINE vf64 cos_lanes(vf64 x) { vf64 s, c; sincos_lanes(x, &s, &c); return c; }
INLINE vf64 tan_lanes(vf64 x) { vf64 s, c; sincos_lanes(x, &s, &c); return s / c; }
INLINE vf64 logistic_lanes(vf64 x) { return 1 / (1 + exp_lanes(-x)); }
