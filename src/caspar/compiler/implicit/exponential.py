"""The matrix exponential: Taylor's series for A/2ˢ, squared s times, with the product rule for its derivatives.

An entry on the diagonal is held as its difference from 1 for as long as it is near 1. So slow modes keep their digits
however much a fast one, or a choice of units, inflates the norm.
"""

from __future__ import annotations

import math

from caspar.compiler.implicit.row import Row, Slice
from caspar.ir.program.language import Local, serial
from caspar.ir.scalar.node import F64, INT, cast, finite, make, maximum, select

#: The series has this degree, where the norm is at most this. What it leaves out is below rounding.
DEGREE, NORM = 10, 1 / 8


def exponentiate(row: Row) -> None:
    n = math.isqrt(row.n)
    a, e, product, ones = row.allocate(row.size), row.allocate(row.size), row.allocate(row.size), row.allocate(n)
    row.begin(a, row.order)
    norm = Local(F64)
    with serial(0, n) as i:
        total, ones[i] = Local(F64), 1.0
        with serial(0, n) as j:
            total.set(total + abs(a[i * n + j]))
        norm.set(maximum(norm, total))
    valid = finite(norm / NORM)
    squarings = select(valid & (norm > NORM), make("ceil", make("log", norm / NORM) / math.log(2)), 0.0)
    with serial(0, row.size) as k:
        a[k] *= make("pow", 0.5, squarings)
        e[k] = a[k] / DEGREE
    with serial(1, DEGREE) as term:  # Horner's rule for exp(A) - I
        _multiply(row, product, a, e)
        with serial(0, row.size) as k:
            e[k] = (a[k] + product[k]) * (1 / cast(DEGREE - term, F64))
    with serial(0, cast(squarings, INT)):  # (D + E)² = D + D·E + E·D + E², for a diagonal D of ones and zeros
        _multiply(row, product, e, e)
        with serial(0, row.size // row.n) as c, serial(0, n) as i, serial(0, n) as j:
            k = (c * n + i) * n + j
            e[k] = (ones[i] + ones[j]) * e[k] + product[k]
        with serial(0, n) as i:
            far = select(e[i * n + i] < -0.5, ones[i], 0.0)
            e[i * n + i] += far
            ones[i] -= far
    with serial(0, n) as i:
        e[i * n + i] += ones[i]
    row.store(e, valid)


def _multiply(row: Row, out: Slice, left: Slice, right: Slice) -> None:
    """A derivative of a product has a term for each way to share its directions between the factors."""
    n = math.isqrt(row.n)
    for _, starts in row.derivatives(row.order):
        with serial(0, n) as i, serial(0, n) as j:
            total = Local(F64)
            with serial(0, n) as k:
                total.set(total + sum(left[p + i * n + k] * right[q + k * n + j] for p, q in zip(starts, starts[::-1])))
            out[starts[-1] + i * n + j] = total
