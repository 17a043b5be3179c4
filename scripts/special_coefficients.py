"""Writes the polynomials of the special functions: python scripts/special_coefficients.py. It needs mpmath.

Each interpolates at Chebyshev points, a few degrees past float64's accuracy, so that its derivatives are accurate too.
"""

import textwrap
from pathlib import Path

import mpmath as mp

mp.mp.dps = 60
END = 1 - mp.mpf(10) ** -12  # `chebyfit` also evaluates at the ends, where x may be infinite


def erfcx(t):
    x = 8 / (1 - t) - 4
    return (x + 4) * mp.exp(x * x) * mp.erfc(x)


def near_j(n, t):
    x = mp.sqrt(32 * (t + 1))
    return mp.besselj(n, x) / x**n


def hankel(n, t):
    """P + i x Q, where Jₙ + i Yₙ = (P + i Q) exp(i (x - nπ/2 - π/4)) / √x."""
    x = mp.sqrt(128 / (t + 1))
    value = 2 / mp.pi * mp.sqrt(x) * mp.besselk(n, -1j * x) * mp.expj(-x - mp.pi / 4)
    return mp.mpc(value.real, x * value.imag)


def far_i(n, t):
    x = 16 / (t + 1)
    return mp.sqrt(x) * mp.exp(-x) * mp.besseli(n, x)


#: Each has its meaning, its number of terms, and its function on [-1, 1].
TABLES = {
    "ERFCX": ("(x + 4) erfcx(x), in 1 - 8/(x + 4)", 28, erfcx),
    "LOG_GAMMA": ("log Γ(2 + r) / r, in 2r", 22, lambda t: mp.loggamma(2 + t / 2) / (t / 2)),
}
for n in (0, 1):
    TABLES |= {
        f"J{n}": (f"J{n}(x){' / x' * n}, in x²/32 - 1", 18, lambda t, n=n: near_j(n, t)),
        f"P{n}": (f"Hankel's P{n}(x) √(2/π), in 128/x² - 1", 16, lambda t, n=n: hankel(n, t).real),
        f"Q{n}": (f"Hankel's Q{n}(x) x √(2/π), in 128/x² - 1", 16, lambda t, n=n: hankel(n, t).imag),
        f"I{n}": (f"I{n}(x) exp(-x) √x, in 16/x - 1", 30, lambda t, n=n: far_i(n, t)),
    }

lines = [
    '"""Polynomials on [-1, 1], constant term first. Written by scripts/special_coefficients.py."""',
    "",
    "# fmt: off",
]
for name, (meaning, terms, function) in TABLES.items():
    numbers = ", ".join(repr(float(c)) for c in mp.chebyfit(function, [-END, END], terms)[::-1])
    lines += [f"#: {meaning}.", f"{name} = (", *("    " + line for line in textwrap.wrap(numbers + ",", 116)), ")"]
path = Path(__file__).parents[1] / "src/caspar/ir/scalar/special/coefficients.py"
path.write_text("\n".join([*lines, ""]), encoding="utf-8")
