"""What to write in place of a library's function that does not work on expressions."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

_NORMAL = "For a normal distribution, with z = (x - loc) / scale, write"
_WAYS = {
    "stats.cdf": f"{_NORMAL} scipy.special.ndtr(z)",
    "stats.sf": f"{_NORMAL} scipy.special.ndtr(-z)",
    "stats.logcdf": f"{_NORMAL} scipy.special.log_ndtr(z)",
    "stats.logsf": f"{_NORMAL} scipy.special.log_ndtr(-z)",
    "stats.pdf": f"{_NORMAL} exp(-z**2 / 2) / (scale * sqrt(2 * pi))",
    "stats.logpdf stats.logpmf stats.pmf": "Write the density out, with scipy.special's gammaln, betaln and xlogy",
    "factorial": "Write scipy.special.gamma(n + 1), or gammaln(n + 1) for its logarithm",
    "loggamma": "For real numbers, use scipy.special.gammaln",
    "rgamma": "Write 1 / scipy.special.gamma(x)",
    "beta": "Write exp(scipy.special.betaln(a, b))",
    "binom comb perm poch multigammaln": "Write it with scipy.special.gammaln",
    "polygamma": "Take the derivatives of scipy.special.digamma(x), with .grad(x)",
    "jv jn jve jvp": "Orders 0 and 1 are scipy.special.j0 and j1",
    "iv ive ivp": "Orders 0 and 1 are scipy.special.i0 and i1, or i0e and i1e",
    "erfi": "Write 2 / sqrt(pi) * exp(x**2) * scipy.special.dawsn(x)",
    "erfinv erfcinv ndtri stats.ppf stats.isf lambertw": "Solve its equation with caspar.root",
    "expm matrix_exp": "Use caspar.expm",
    "odeint solve_ivp": "Use caspar.odeint",
    "fsolve brentq newton root root_scalar": "Use caspar.root",
    "rel_entr kl_div": "Write x log(x / y) as scipy.special.xlogy(x, x) - xlogy(x, y)",
    "logsumexp log_softmax": "Use caspar.logsumexp",
    "softmax": "Use caspar.softmax",
    "cbrt": "Write sign(x) * abs(x) ** (1 / 3)",
    "heaviside select piecewise": "Use caspar.where or caspar.Piecewise",
    "fmax": "Use numpy.maximum",
    "fmin": "Use numpy.minimum",
    "fmod": "Use numpy.mod, whose result has the sign of the divisor",
    "trunc fix": "Write sign(x) * floor(abs(x))",
    "slogdet": "Use caspar.logdet",
    "pinv lstsq": "Use numpy.linalg.solve, or make the solution an unknown",
    "nansum nanmean nanmax nanmin nanstd nanvar nanprod": "Leave out the missing rows, and the `nan` in its name",
}


def nearest_way(name: str, supported: Iterable[str]) -> str:
    """A sentence, or nothing. A function that is only spelt alike is offered as a question."""
    own = name.rpartition(".")[2]
    key = f"stats.{own}" if name.startswith("scipy.stats.") else own
    for names, way in _WAYS.items():
        if key in names.split():
            return f"{way}. "
    alike = get_close_matches(own, [other for other in supported if other != own], n=1, cutoff=0.8)
    return f"Did you mean {alike[0]}? " if alike else ""
