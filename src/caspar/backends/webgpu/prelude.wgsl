// What is the same with native and with emulated numbers.
// A shader's compiler may reassociate, and assume that nothing is NaN or infinite. So each sum is made opaque to it,
// and NaN is known by its bits.

fn opaque_f32(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ zero()); }
fn opaque_f64(x: Real) -> Real { return f64_of_bits(bits_of_f64(x) ^ joined(0u, zero())); }
fn int(upper: u32, lower: u32) -> Int { return i64_of_bits(joined(upper, lower)); }
fn real(upper: u32, lower: u32) -> Real { return f64_of_bits(joined(upper, lower)); }
fn float(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn word(x: Int) -> u32 { return low(bits_of_i64(x)); }
fn widened(x: u32) -> Int { return int(u32(i32(x) >> 31u), x); }

fn high_product(a: u32, b: u32) -> u32 {
  let left = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let right = (a & 0xffffu) * (b >> 16u) + (left & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (left >> 16u) + (right >> 16u);
}

fn neg_i64(x: Int) -> Int { return sub_i64(Int(), x); }
fn le_i64(a: Int, b: Int) -> bool { return !lt_i64(b, a); }
fn maximum_i64(a: Int, b: Int) -> Int { return select(a, b, lt_i64(a, b)); }
fn minimum_i64(a: Int, b: Int) -> Int { return select(a, b, lt_i64(b, a)); }
fn bitwise_and_i64(a: Int, b: Int) -> Int { return a & b; }
fn bitwise_or_i64(a: Int, b: Int) -> Int { return a | b; }
fn bitwise_xor_i64(a: Int, b: Int) -> Int { return a ^ b; }
fn mod_i64(a: Int, b: Int) -> Int { return sub_i64(a, mul_i64(b, floordiv_i64(a, b))); }

// Python's rounding, toward minus infinity: for a negative a, that is ~(~a / b). Indices take the short way.
fn floordiv_i64(a: Int, b: Int) -> Int {
  let flipped = lt_i64(b, Int());
  let negative = select(lt_i64(a, Int()), lt_i64(Int(), a), flipped);
  let turned = select(a, neg_i64(a), flipped);
  let n = bits_of_i64(select(turned, ~turned, negative));
  let d = bits_of_i64(select(b, neg_i64(b), flipped));
  var q = int(0u, low(n) / low(d));
  if (high(n) | high(d)) != 0u { q = i64_of_bits(quotient(n, d)); }
  return select(select(q, ~q, negative), Int(), eq_i64(b, Int()));
}

fn add_f32(a: f32, b: f32) -> f32 { return opaque_f32(a + b); }
fn sub_f32(a: f32, b: f32) -> f32 { return opaque_f32(a - b); }
fn mul_f32(a: f32, b: f32) -> f32 { return a * b; }
fn div_f32(a: f32, b: f32) -> f32 { return a / b; }
fn neg_f32(x: f32) -> f32 { return -x; }
fn abs_f32(x: f32) -> f32 { return abs(x); }
fn sqrt_f32(x: f32) -> f32 { return sqrt(x); }
fn floor_f32(x: f32) -> f32 { return floor(x); }
fn isnan_f32(x: f32) -> bool { return (bitcast<u32>(x) << 1u) > 0xff000000u; }
fn ordered_f32(a: f32, b: f32) -> bool { return !(isnan_f32(a) | isnan_f32(b)); }
fn lt_f32(a: f32, b: f32) -> bool { return (a < b) & ordered_f32(a, b); }
fn le_f32(a: f32, b: f32) -> bool { return (a <= b) & ordered_f32(a, b); }
fn eq_f32(a: f32, b: f32) -> bool { return (a == b) & ordered_f32(a, b); }

fn sub_f64(a: Real, b: Real) -> Real { return add_f64(a, neg_f64(b)); }
fn ordered_f64(a: Real, b: Real) -> bool { return !(isnan_f64(a) | isnan_f64(b)); }
fn maximum_f64(a: Real, b: Real) -> Real { return select(b, a, le_f64(b, a) | isnan_f64(a)); }

// The rest is for `functions.py`.

fn signbit_f64(x: Real) -> bool { return high(bits_of_f64(x)) >= 0x80000000u; }

// ⌊log₂ |x|⌋.
fn exponent_f64(x: Real) -> Int {
  let upper = high(bits_of_f64(x)) & 0x7fffffffu;
  let subnormal = select(firstLeadingBit(upper) + 32u, firstLeadingBit(low(bits_of_f64(x))), upper == 0u) - 1074u;
  return widened(select((upper >> 20u) - 1023u, subnormal, upper < 0x100000u));
}

// x · 2ⁿ. The power may be out of range where the product is not.
fn scale_f64(x: Real, n: Int) -> Real {
  let all = clamp(i32(word(n)), -2044, 2046);
  let half = all >> 1u;
  return mul_f64(opaque_f64(mul_f64(x, real(u32(all - half + 1023) << 20u, 0u))), real(u32(half + 1023) << 20u, 0u));
}

// What is left of a finite a >= 0 after taking out b > 0 as often as it fits. No step rounds.
fn remainder_f64(a: Real, b: Real) -> Real {
  var rest = a;
  while le_f64(b, rest) {
    let most = scale_f64(b, sub_i64(exponent_f64(rest), exponent_f64(b)));
    let part = select(most, mul_f64(most, real(0x3fe00000u, 0u)), lt_f64(rest, most));
    rest = sub_f64(rest, select(part, rest, lt_f64(rest, part)));
  }
  return rest;
}

// Payne and Hanek's reduction: |x| · 2/π modulo 4, for |x| >= ½, in units of 2⁻¹²⁶ and with the high word first.
fn quarter_turns(x: Real) -> vec4u {
  let bits = bits_of_f64(x);
  let m = vec2u(low(bits), (high(bits) & 0xfffffu) | 0x100000u);
  let first = max((high(bits) >> 20u) & 0x7ffu, 1013u) - 1013u;
  var turns = vec4u();
  var carry = Int();
  var before = 0u;
  for (var k = zero(); k < 6u; k++) {
    let at = (first >> 5u) + 5u - k;
    let window = (two_over_pi(at) << (first & 31u)) | ((two_over_pi(at + 1u) >> 1u) >> (31u - (first & 31u)));
    let lows = bits_of_i64(add_i64(add_i64(carry, int(0u, m.x * window)), int(0u, m.y * before)));
    carry = add_i64(int(0u, high_product(m.x, window)), int(0u, high_product(m.y, before) + high(lows)));
    turns = vec4u(low(lows), turns.xyz);
    before = window;
  }
  return turns;
}

// The nearest whole number of them, modulo 4; and what is left, in units of 2⁻⁶².
fn quadrant_f64(x: Real) -> Int { return int(0u, (quarter_turns(x).x + 0x20000000u) >> 30u); }
fn past_quadrant_f64(x: Real) -> Real {
  let turns = quarter_turns(x);
  let leading = f64_of_i64(int(u32(i32(turns.x << 2u) >> 2u), turns.y));
  return add_f64(leading, mul_f64(f64_of_i64(int(turns.z >> 1u, (turns.z << 31u) | (turns.w >> 1u))), real(0x3c000000u, 0u)));
}

// And this is for users' kernels: float16 as its bits, and random numbers.

fn from_half_i64(x: Int) -> f32 {
  let bits = word(x);
  let size = bits & 0x7fffu;
  let normal = (size << 13u) + select(112u << 23u, 224u << 23u, size >= 0x7c00u);
  return float(select(normal, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u) | ((bits & 0x8000u) << 16u));
}

// Adding 2^42 times its unit leaves the nearest float16's significand in the lowest bits.
fn to_half_f64(x: Real) -> Int {
  let e = max((high(bits_of_f64(x)) >> 20u) & 0x7ffu, 1009u);
  let finite = low(bits_of_f64(add_f64(abs_f64(x), real((e + 42u) << 20u, 0u)))) + ((e - 1009u) << 10u);
  let size = select(select(finite, 0x7c00u, e > 1038u), 0x7e00u, isnan_f64(x));
  return int(0u, size | select(0u, 0x8000u, signbit_f64(x)));
}

fn high_product_i64(a: Int, b: Int) -> Int {
  let x = bits_of_i64(a);
  let y = bits_of_i64(b);
  let left = bits_of_i64(add_i64(mul_i64(int(0u, high(x)), int(0u, low(y))), int(0u, high_product(low(x), low(y)))));
  let right = bits_of_i64(add_i64(mul_i64(int(0u, low(x)), int(0u, high(y))), int(0u, low(left))));
  return add_i64(add_i64(mul_i64(int(0u, high(x)), int(0u, high(y))), int(0u, high(left))), int(0u, high(right)));
}

// The leading 53 bits of word n of a stream of Philox 4 × 64.
fn philox_i64(seed: Int, stream: Int, n: Int) -> Int {
  let multipliers = array(int(0xd2e7470eu, 0xe14c6c93u), int(0xca5a8263u, 0x95121157u));
  var key = array(seed, stream);
  var x = array(add_i64(right_shift_i64(n, int(0u, 2u)), int(0u, 1u)), Int(), Int(), Int());
  for (var k = zero(); k < 10u; k++) {
    x = array(
      high_product_i64(multipliers[1], x[2]) ^ x[1] ^ key[0], mul_i64(multipliers[1], x[2]),
      high_product_i64(multipliers[0], x[0]) ^ x[3] ^ key[1], mul_i64(multipliers[0], x[0]),
    );
    key = array(add_i64(key[0], int(0x9e3779b9u, 0x7f4a7c15u)), add_i64(key[1], int(0xbb67ae85u, 0x84caa73bu)));
  }
  return right_shift_i64(x[word(n) & 3u], int(0u, 11u)) & int(0x1fffffu, ~0u);
}
