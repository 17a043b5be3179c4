"""Seeded random numbers: Philox 4 × 64 with ten rounds (Salmon and others, 2011), with the bits of NumPy's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from caspar.interop.kernels.thread import Thread
from caspar.interop.kernels.values import number, whole
from caspar.ir.scalar.node import INT, OPS, REAL, Node, Op, cast, make, minimum, sqrt

MULTIPLIERS, BUMPS = (0xD2E7470EE14C6C93, 0xCA5A826395121157), (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)

_SOURCE = f"""
#ifndef multiply_high
#define multiply_high(a, b) (unsigned long long)((unsigned __int128)(a) * (b) >> 64)
#endif
USERS long long philox(unsigned long long seed, unsigned long long stream, unsigned long long n) {{
  unsigned long long a = n / 4 + 1, b = 0, c = 0, d = 0;
  for (int round = 0; round < 10; ++round, seed += {BUMPS[0]}ull, stream += {BUMPS[1]}ull) {{
    const unsigned long long first = a, third = c;
    a = multiply_high({MULTIPLIERS[1]}ull, third) ^ b ^ seed, b = {MULTIPLIERS[1]}ull * third;
    c = multiply_high({MULTIPLIERS[0]}ull, first) ^ d ^ stream, d = {MULTIPLIERS[0]}ull * first;
  }}
  return (n % 4 == 0 ? a : n % 4 == 1 ? b : n % 4 == 2 ? c : d) >> 11;
}}
"""


def _philox(*arguments: Any) -> Any:
    """The leading 53 bits of word n of a stream."""
    seed, stream, n = (x.astype(np.uint64) for x in np.broadcast_arrays(*arguments))
    a, b, c, d = n // 4 + 1, 0 * n, 0 * n, 0 * n
    for _ in range(10):
        (first, third) = MULTIPLIERS
        a, b, c, d = (
            _high(third, c) ^ b ^ seed,
            c * np.uint64(third),
            _high(first, a) ^ d ^ stream,
            a * np.uint64(first),
        )
        seed, stream = seed + np.uint64(BUMPS[0]), stream + np.uint64(BUMPS[1])
    return (np.choose((n % 4).astype(int), [a, b, c, d]) >> 11).astype(np.int64)


def _high(a: int, b: Any) -> Any:
    (a1, a0), b1, b0 = map(np.uint64, divmod(a, 2**32)), b >> 32, b & 0xFFFFFFFF
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)


OPS["philox"] = Op(_philox, "philox({0}, {1}, {2})", least=INT, result=INT, source=_SOURCE)


def random_stream(seed: int, stream: int = 0) -> np.random.Generator:
    """Random numbers that the two integers decide. In a kernel, give each thread its own `stream`, such as `tid()`."""
    return np.random.Generator(np.random.Philox(key=np.array([seed, stream], np.int64).astype(np.uint64)))


class Stream:
    """What `random_stream` gives in a kernel."""

    METHODS = "random", "uniform", "integers", "normal", "standard_normal"

    def __init__(self, thread: Thread, seed: Any, stream: Any = 0) -> None:
        thread.refuse_in_model("A random number")
        self._thread, self._state = thread, thread.array(INT, 3, np.int64)
        for k, x in enumerate((seed, stream, 0)):
            self._state[k] = whole(x, "A seed or a stream")

    def random(self) -> Node:
        seed, stream, n = (self._state[k] for k in range(3))
        self._state[2] = n + 1
        return cast(make("philox", seed, stream, n), REAL) * 2.0**-53

    def uniform(self, low: Any = 0.0, high: Any = 1.0) -> Node:
        return number(low) + (number(high) - number(low)) * self.random()

    def integers(self, low: Any, high: Any = None) -> Node:
        low, high = (whole(x, "A limit of `integers`") for x in ((0, low) if high is None else (low, high)))
        count = high - low
        self._thread.fail((count < 1) | (count > 2**40), ValueError, "`integers` needs from 1 to 2**40 to choose from")
        return low + minimum(cast(self.random() * count, INT), count - 1)

    def standard_normal(self) -> Node:
        """By Box and Muller's transform."""
        return sqrt(-2 * make("log1p", -self.random())) * make("cos", math.tau * self.random())

    def normal(self, loc: Any = 0.0, scale: Any = 1.0) -> Node:
        return number(loc) + number(scale) * self.standard_normal()
