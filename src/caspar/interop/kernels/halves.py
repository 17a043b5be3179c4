"""float16, as a way to store numbers. Arithmetic is in float32."""

from __future__ import annotations

import numpy as np

from caspar.ir.scalar.node import F32, F64, INT, OPS, REAL, Node, Op, cast, make

_SOURCE = """
#ifndef from_half  // a GPU has instructions
typedef union { unsigned long long bits; double value; } Double;
// The exponents of the two types lie 1008 apart, and their last bits 42.
USERS float from_half(unsigned short bits) {
  const unsigned long long size = bits & 0x7fff;
  const Double normal = {(size << 42) + ((size < 0x7c00 ? 1008ull : 2016ull) << 52)};
  const double x = size < 0x400 ? size * 0x1p-24 : normal.value;
  return bits >> 15 ? -x : x;
}
USERS int to_half(double x) {
  const Double given = {.value = x};
  const unsigned long long size = given.bits << 1 >> 1, rounded = size + (1ull << 41) - 1 + (size >> 42 & 1);
  const int finite = fabs(x) < 0x1p-14 ? (int)rint(fabs(x) * 0x1p24) : (int)((rounded >> 42) - (1008 << 10));
  return (int)(given.bits >> 63 << 15) | (x != x ? 0x7e00 : fabs(x) >= 65520 ? 0x7c00 : finite);
}
#endif
"""
OPS["from_half"] = Op(
    lambda bits: np.uint16(bits).view(np.float16).astype(np.float32),
    "from_half({0})",
    least=INT,
    result=F32,
    source=_SOURCE,
)
OPS["to_half"] = Op(
    lambda x: np.float16(x).view(np.uint16).astype(np.int64), "to_half({0})", least=REAL, result=INT, source=_SOURCE
)


def widened(bits: Node) -> Node:
    return make("from_half", bits)


def narrowed(x: Node) -> Node:
    """Rounded once, to the nearest."""
    return make("to_half", cast(x, F64))
