"""Polynomials, and functions that need one where their formula cancels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from caspar.errors import ModelError
from caspar.model import booleans
from caspar.model.axis import SHORT
from caspar.model.complex import pairs
from caspar.model.elementwise import sin, where
from caspar.model.expr import Expr


def polyval(p: Any, x: Any) -> Expr:
    """NumPy's: the highest power comes first."""
    if isinstance(x, np.poly1d):
        raise ModelError("polyval of expressions takes points, not a poly1d. Multiply polynomials with numpy.convolve")
    p, x = pairs.asexpr(p), pairs.asexpr(x)
    if len(p) > SHORT:  # a loop, where Horner's rule would be written out
        value = (p.transpose([*range(1, p.ndim), 0]) * x[..., None] ** np.arange(len(p))[::-1]).sum(-1)
    else:
        value = p[0] if len(p) > 1 else np.zeros_like(x) + p.sum(0)
        for k in range(1, len(p)):
            value = value * x + p[k]
    return pairs.spelled_as(booleans.like(value, p, x), "polyval", p, x)


def sinc(x: Any) -> Expr:
    """sin(πx) / (πx). Near zero, the derivatives of that quotient lose all digits."""
    y = math.pi * (x := pairs.asexpr(x))
    square, series = y * y, 0.0
    for k in range(8, -1, -1):
        series = series * square + (-1) ** k / math.factorial(2 * k + 1)
    return pairs.spelled_as(where(abs(y) < 0.5, series, sin(y) / y), "sinc", x)
