"""The functions of `scipy.special` that work on expressions, by the names of their ufuncs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from caspar.model.complex.pairs import Complex, as_complex
from caspar.model.expr import Expr, apply, asexpr, spelled

_OPERATIONS = "erfc erfcx ndtr log_ndtr logit gamma gammaln digamma j0 j1 i0 i1 i0e i1e xlogy xlog1py voigt_profile"


def betaln(a: Any, b: Any) -> Expr:
    return apply("gammaln", a) + apply("gammaln", b) - apply("gammaln", asexpr(a) + b)


def wofz(z: Any) -> Complex:
    z = as_complex(z)
    return Complex(apply("wofz_real", z.re, z.im), apply("wofz_imag", z.re, z.im), z.shown).called("wofz", z)


def dawsn(x: Any) -> Expr:
    return spelled(math.sqrt(math.pi) / 2 * apply("wofz_imag", asexpr(x), 0), "dawsn", x)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, name) for name in _OPERATIONS.split()},
    "psi": partial(apply, "digamma"),
    "betaln": betaln,
    "wofz": wofz,
    "dawsn": dawsn,
    "log_expit": lambda x: spelled(-apply("logaddexp", 0, -x), "log_expit", x),
    "entr": lambda x: spelled(apply("select", x < 0, -math.inf, -apply("xlogy", x, x)), "entr", x),
}
