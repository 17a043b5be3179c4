"""Special functions beside SciPy's."""

from time import process_time

import numpy as np
from scipy import special

import caspar as cp

FUNCTIONS = {name: getattr(special, name) for name in ("erfc", "log_ndtr", "gamma", "gammaln", "digamma", "j0", "i0")}
FUNCTIONS["voigt_profile"] = lambda x: special.voigt_profile(x, 1.1, 0.5)


def beside_scipy(target, count=200_000):
    x, points = cp.Parameter("x", (None,)), np.random.default_rng(0).uniform(0.1, 20, count)

    def nanoseconds(function):
        times = []
        for _ in range(5):
            began = process_time()
            function(points)
            times.append(process_time() - began)
        return 1e9 * min(times) / count

    for name, theirs in FUNCTIONS.items():
        ours = cp.function(x, theirs(x), target=target)
        yield {"Function": f"`{name}`", "Caspar, ns": nanoseconds(ours), "SciPy, ns": nanoseconds(theirs)}
