// Integers and floats of 64 bits as pairs of words, the low one first. `native.wgsl` has the same functions.
// Floats are IEEE 754's, rounded to the nearest, bit for bit. They use integers alone, so no fast-math can touch them.
alias Bits = vec2u;
alias Int = vec2u;
alias Real = vec2u;

const SIGN = 0x80000000u;
const INFINITE = 0x7ff00000u;
const NAN = Real(0u, 0x7ff80000u);

fn joined(high: u32, low: u32) -> Bits { return Bits(low, high); }
fn high(x: Bits) -> u32 { return x.y; }
fn low(x: Bits) -> u32 { return x.x; }
fn bits_of_i64(x: Int) -> Bits { return x; }
fn bits_of_f64(x: Real) -> Bits { return x; }
fn i64_of_bits(x: Bits) -> Int { return x; }
fn f64_of_bits(x: Bits) -> Real { return x; }

fn nonzero(x: Bits) -> bool { return (x.x | x.y) != 0u; }
fn below(a: Bits, b: Bits) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }
// Of a word that is not zero, read off a float's exponent. Browsers spell out WGSL's own at several times the length.
fn zeros_before(x: u32) -> u32 { return 158u - (bitcast<u32>(f32(x & ~(x >> 1u))) >> 23u); }
fn leading_zeros(x: Bits) -> u32 { return zeros_before(select(x.y, x.x, x.y == 0u)) + select(0u, 32u, x.y == 0u); }
fn doubled(x: Bits) -> Bits { return Bits(x.x << 1u, (x.y << 1u) | (x.x >> 31u)); }

// Shifts are by less than 64. WGSL takes the count of a word's shift modulo 32.
fn shifted_left(x: Bits, n: u32) -> Bits {
  let k = n & 31u;
  return select(Bits(0u, x.x << k), Bits(x.x << k, (x.y << k) | ((x.x >> 1u) >> (31u - k))), n < 32u);
}
fn shifted_right(x: Bits, n: u32) -> Bits {
  let k = n & 31u;
  return select(Bits(x.y >> k, 0u), Bits((x.x >> k) | ((x.y << 1u) << (31u - k)), x.y >> k), n < 32u);
}
// By any count. The lowest bit is set if any bit was lost, which is all that rounding needs to know of them.
fn sticky_right(x: Bits, count: u32) -> Bits {
  let n = min(count, 63u);
  let lost = (1u << (n & 31u)) - 1u;
  return shifted_right(x, n) | Bits(u32(nonzero(x & select(Bits(~0u, lost), Bits(lost, 0u), n < 32u))), 0u);
}

fn add_i64(a: Int, b: Int) -> Int { return Int(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }
fn sub_i64(a: Int, b: Int) -> Int { return Int(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }
fn mul_i64(a: Int, b: Int) -> Int { return Int(a.x * b.x, high_product(a.x, b.x) + a.x * b.y + a.y * b.x); }
fn lt_i64(a: Int, b: Int) -> bool { return select(i32(a.y) < i32(b.y), a.x < b.x, a.y == b.y); }
fn eq_i64(a: Int, b: Int) -> bool { return !nonzero(a ^ b); }
fn left_shift_i64(a: Int, n: Int) -> Int { return shifted_left(a, n.x & 63u); }
fn right_shift_i64(a: Int, n: Int) -> Int {
  let sign = Int(u32(i32(a.y) >> 31u));
  return shifted_right(a ^ sign, n.x & 63u) ^ sign;
}
fn quotient(a: Bits, b: Bits) -> Bits {
  var bits = a;  // the dividend leaves at the top as the quotient enters at the bottom
  var rest = Bits();
  for (var k = zero(); k < 64u; k++) {
    rest = doubled(rest) | Bits(bits.y >> 31u, 0u);
    let fits = !below(rest, b);
    rest = select(rest, sub_i64(rest, b), fits);
    bits = doubled(bits) | Bits(u32(fits), 0u);
  }
  return bits;
}

fn neg_f64(x: Real) -> Real { return Real(x.x, x.y ^ SIGN); }
fn abs_f64(x: Real) -> Real { return Real(x.x, x.y & ~SIGN); }
fn isnan_f64(x: Real) -> bool { return ((x.y & ~SIGN) | u32(x.x != 0u)) > INFINITE; }
fn is_special(x: Real) -> bool { return (x.y & INFINITE) == INFINITE; }
fn iszero_f64(x: Real) -> bool { return (x.x | (x.y << 1u)) == 0u; }
fn precedes(a: Real, b: Real) -> bool { return select(below(a, b), below(b, a), (a.y | b.y) >= SIGN) & !iszero_f64(a | b); }
fn lt_f64(a: Real, b: Real) -> bool { return precedes(a, b) & ordered_f64(a, b); }
fn le_f64(a: Real, b: Real) -> bool { return !precedes(b, a) & ordered_f64(a, b); }
fn eq_f64(a: Real, b: Real) -> bool { return (eq_i64(a, b) & !isnan_f64(a)) | iszero_f64(a | b); }

// A finite x is ±significand(x) · 2^(biased(x) - 1075).
fn biased(x: Real) -> i32 { return i32(max((x.y >> 20u) & 0x7ffu, 1u)); }
fn significand(x: Real) -> Bits { return Bits(x.x, (x.y & 0xfffffu) | select(0u, 0x100000u, (x.y & INFINITE) != 0u)); }

// The same for subnormal numbers too, with the leading one at bit 62: ±m · 2^(e - 1085).
struct Parts { m: Bits, e: i32 }
fn parts(x: Real) -> Parts {
  let m = significand(x);
  let n = leading_zeros(m) - 1u;
  return Parts(shifted_left(m, n), biased(x) + 10 - i32(n));
}

// The float that is nearest to m · 2^(e - 1085), for e >= 1. The leading one of m is at bit 62, or else e is 1.
fn packed(m: Bits, e: i32) -> Real {
  let up = add_i64(m, Bits(0x1ffu + ((m.x >> 10u) & 1u), 0u));
  return select(Real((up.x >> 10u) | (up.y << 22u), (up.y >> 10u) + (u32(e - 1) << 20u)), Real(0u, INFINITE), e > 2046);
}

// The same with a sign, for any m below 2⁶³.
fn normalised(sign: u32, m: Bits, e: i32) -> Real {
  let n = min(leading_zeros(m) - 1u, u32(e - 1));
  return select(Real(), packed(shifted_left(m, n), e - i32(n)), nonzero(m)) | Real(0u, sign & SIGN);
}

// And for any e, if the leading one is at bit 61 or 62.
fn rounded(m: Bits, e: i32) -> Real {
  let short = m.y < 0x40000000u;
  let exponent = e - i32(short);
  return packed(sticky_right(select(m, doubled(m), short), u32(max(1 - exponent, 0))), max(exponent, 1));
}

fn raised(m: Bits, n: u32) -> Bits { return Bits(m.x << n, (m.y << n) | (m.x >> (32u - n))); }

fn add_f64(x: Real, y: Real) -> Real {
  let swap = below(abs_f64(x), abs_f64(y));
  let a = select(x, y, swap);
  let b = select(y, x, swap);
  let opposed = (a.y ^ b.y) >= SIGN;
  let e = biased(a);
  let large = raised(significand(a), 9u);
  let small = sticky_right(raised(significand(b), 9u), u32(e - biased(b)));
  let m = select(add_i64(large, small), sub_i64(large, small), opposed);
  let sum = normalised(select(a.y & b.y, a.y, nonzero(m)), m, e + 1);
  return select(sum, select(a, NAN, opposed & is_special(b)), is_special(a));
}

fn wide_product(a: u32, b: u32) -> Bits { return Bits(a * b, high_product(a, b)); }

// Only the lesser factor is normalised: if both are subnormal, the product is zero anyway.
fn mul_f64(x: Real, y: Real) -> Real {
  let swap = below(abs_f64(x), abs_f64(y));
  let large = select(x, y, swap);
  let small = select(y, x, swap);
  let a = parts(small);
  let c = raised(significand(large), 11u);
  let lowest = wide_product(a.m.x, c.x);
  let left = add_i64(wide_product(a.m.y, c.x), Bits(lowest.y, 0u));
  let right = add_i64(wide_product(a.m.x, c.y), Bits(left.x, 0u));
  let m = add_i64(add_i64(wide_product(a.m.y, c.y), Bits(left.y, 0u)), Bits(right.y, 0u));
  let product = rounded(m | Bits(u32((lowest.x | right.x) != 0u), 0u), a.e + biased(large) - 1022);
  let vanishes = iszero_f64(small);
  let size = select(select(product, Real(), vanishes), select(abs_f64(large), NAN, vanishes), is_special(large));
  return size | Real(0u, (x.y ^ y.y) & SIGN);
}

// Division and the root find one bit at a time. Their loops start at `zero()` so as not to be unrolled.
fn div_f64(x: Real, y: Real) -> Real {
  let a = parts(x);
  let b = parts(y);
  var rest = a.m;
  var m = Bits();
  for (var k = zero(); k < 56u; k++) {
    let fits = !below(rest, b.m);
    rest = doubled(select(rest, sub_i64(rest, b.m), fits));
    m = doubled(m) | Bits(u32(fits), 0u);
  }
  let finite = rounded(raised(m, 7u) | Bits(u32(nonzero(rest)), 0u), a.e - b.e + 1023);
  let tiny = iszero_f64(x) | is_special(y);
  let huge = iszero_f64(y) | is_special(x);
  let size = select(select(finite, Real(), tiny), Real(0u, INFINITE), huge);
  return select(size | Real(0u, (x.y ^ y.y) & SIGN), NAN, (tiny & huge) | !ordered_f64(x, y));
}

fn sqrt_f64(x: Real) -> Real {
  let a = parts(x);
  var rest = shifted_right(a.m, 1u + u32(a.e & 1));
  var twice = Bits();
  var bit = Bits(0u, 1u << 28u);
  for (var k = zero(); k < 55u; k++) {
    let trial = add_i64(twice, bit);
    let fits = !below(rest, trial);
    rest = doubled(select(rest, sub_i64(rest, trial), fits));
    twice = select(twice, add_i64(trial, bit), fits);
    bit = shifted_right(bit, 1u);
  }
  let root = packed(doubled(twice) | Bits(u32(nonzero(rest)), 0u), ((a.e - 1023) >> 1u) + 1023);
  return select(select(select(root, x, is_special(x)), NAN, x.y >= SIGN), x, iszero_f64(x));
}

fn floor_f64(x: Real) -> Real {
  let negative = x.y >= SIGN;
  let fraction = sub_i64(shifted_left(Bits(1u, 0u), u32(clamp(1075 - biased(x), 0, 52))), Bits(1u, 0u));
  let small = select(Real(0u, x.y & SIGN), Real(0u, 0xbff00000u), negative & !iszero_f64(x));
  return select(select(x, add_i64(x, fraction), negative) & ~fraction, small, biased(x) < 1023);
}

fn f64_of_i64(x: Int) -> Real {
  let size = select(x, sub_i64(Int(), x), x.y >= SIGN);
  return normalised(x.y, shifted_right(size, size.y >> 31u), 1085 + i32(size.y >> 31u));
}

fn i64_of_f64(x: Real) -> Int {
  let size = shifted_right(shifted_left(significand(x), 11u), u32(clamp(1086 - biased(x), 0, 63)));
  return select(select(size, sub_i64(Int(), size), x.y >= SIGN), Int(), biased(x) < 1023);
}

fn f64_of_f32(x: f32) -> Real {
  let bits = bitcast<u32>(x);
  let e = (bits >> 23u) & 0xffu;
  let m = (bits & 0x7fffffu) | select(0u, 0x800000u, e != 0u);
  let n = zeros_before(m);
  let wide = shifted_left(Bits(m, 0u), n + 21u);
  let finite = select(wide + Bits(0u, (max(e, 1u) + 903u - n) << 20u), Real(), m == 0u);
  return select(finite, wide | Bits(0u, INFINITE), e == 0xffu) | Real(0u, bits & SIGN);
}

fn f32_of_f64(x: Real) -> f32 {
  let e = biased(x) - 896;
  let m = sticky_right(significand(x), 22u + u32(max(1 - e, 0))).x;
  let finite = ((m + 0x3fu + ((m >> 7u) & 1u)) >> 7u) + (u32(max(e - 1, 0)) << 23u);
  return bitcast<f32>(select(select(finite, 0x7f800000u, e > 254), 0x7fc00000u, isnan_f64(x)) | (x.y & SIGN));
}
