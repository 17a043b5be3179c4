"""The error function's tails, and the normal distribution."""

from __future__ import annotations

import math

from caspar.ir.scalar.node import Node, make, minimum, select
from caspar.ir.scalar.special.coefficients import ERFCX
from caspar.ir.scalar.special.formulas import polynomial, size

ROOT_HALF = math.sqrt(0.5)


def _scaled(x: Node) -> Node:
    """erfcx(x) for x >= 0. One polynomial serves for the whole half line (Shepherd and Laframboise, 1981)."""
    u = 1 / (x + 4)
    return u * polynomial(ERFCX, 1 - 8 * u)


def erfcx(x: Node) -> Node:
    right = _scaled(size(x))
    return select(x < 0, 2 * make("exp", minimum(x, 0) ** 2) - right, right)


def _erfc(x: Node, scaled: Node) -> Node:
    tail = make("exp", -(minimum(size(x), 30) ** 2)) * scaled
    return select(x < 0, 2 - tail, tail)


def erfc(x: Node) -> Node:
    return _erfc(x, _scaled(size(x)))


def ndtr(x: Node) -> Node:
    return erfc(-ROOT_HALF * x) / 2


def log_ndtr(x: Node) -> Node:
    t = ROOT_HALF * x
    scaled = _scaled(size(t))
    return select(t < 0, make("log", scaled / 2) - t * t, make("log1p", -_erfc(t, scaled) / 2))


def logit(p: Node) -> Node:
    return select(abs(p - 0.5) < 0.25, 2 * make("atanh", 2 * p - 1), make("log", p / (1 - p)))
