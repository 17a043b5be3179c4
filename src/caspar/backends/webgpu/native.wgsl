// Integers and floats of 64 bits, for an adapter that has them. `emulated.wgsl` has the same functions.
alias Bits = u64;
alias Int = i64;
alias Real = f64;

fn joined(high: u32, low: u32) -> Bits { return (u64(high) << 32u) | u64(low); }
fn high(x: Bits) -> u32 { return u32(x >> 32u); }
fn low(x: Bits) -> u32 { return u32(x); }
fn bits_of_i64(x: Int) -> Bits { return bitcast<u64>(x); }
fn bits_of_f64(x: Real) -> Bits { return bitcast<u64>(x); }
fn i64_of_bits(x: Bits) -> Int { return bitcast<i64>(x); }
fn f64_of_bits(x: Bits) -> Real { return bitcast<f64>(x); }

fn add_i64(a: Int, b: Int) -> Int { return a + b; }
fn sub_i64(a: Int, b: Int) -> Int { return a - b; }
fn mul_i64(a: Int, b: Int) -> Int { return a * b; }
fn lt_i64(a: Int, b: Int) -> bool { return a < b; }
fn eq_i64(a: Int, b: Int) -> bool { return a == b; }
fn left_shift_i64(a: Int, n: Int) -> Int { return a << u32(n); }
fn right_shift_i64(a: Int, n: Int) -> Int { return a >> u32(n); }
fn quotient(a: Bits, b: Bits) -> Bits { return a / b; }

fn add_f64(a: Real, b: Real) -> Real { return opaque_f64(a + b); }
fn mul_f64(a: Real, b: Real) -> Real { return a * b; }
fn div_f64(a: Real, b: Real) -> Real { return a / b; }
fn neg_f64(x: Real) -> Real { return -x; }
fn abs_f64(x: Real) -> Real { return abs(x); }
fn sqrt_f64(x: Real) -> Real { return sqrt(x); }
fn floor_f64(x: Real) -> Real { return floor(x); }
fn isnan_f64(x: Real) -> bool { return (bits_of_f64(x) << 1u) > 0xffe0000000000000lu; }
fn iszero_f64(x: Real) -> bool { return (bits_of_f64(x) << 1u) == 0lu; }
fn lt_f64(a: Real, b: Real) -> bool { return (a < b) & ordered_f64(a, b); }
fn le_f64(a: Real, b: Real) -> bool { return (a <= b) & ordered_f64(a, b); }
fn eq_f64(a: Real, b: Real) -> bool { return (a == b) & ordered_f64(a, b); }

fn f64_of_i64(x: Int) -> Real { return f64(x); }
fn f64_of_f32(x: f32) -> Real { return f64(x); }
fn f32_of_f64(x: Real) -> f32 { return f32(x); }
fn i64_of_f64(x: Real) -> Int { return i64(x); }
