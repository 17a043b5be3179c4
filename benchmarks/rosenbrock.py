"""The chained Rosenbrock function by `lbfgs`, beside SciPy's L-BFGS-B with a hand-written gradient.

The start is (-1.2, 1, -1.2, ...). From there the unknowns settle one after another, so a solve takes about
five iterations for each. Both keep 10 pairs. SciPy's limits are lifted and its tolerances tightened, as its defaults
stop early.
"""

import numpy as np
from scipy.optimize import minimize

import caspar as cp
from benchmarks.measuring import timed


def value_and_gradient(x):
    bend, offset = x[1:] - x[:-1] ** 2, 1 - x[:-1]
    gradient = np.zeros_like(x)
    gradient[:-1] = -400 * x[:-1] * bend - 2 * offset
    gradient[1:] += 200 * bend
    return 100 * (bend @ bend) + offset @ offset, gradient


def beside_scipy(target, size=4000):
    x = cp.Symbol("x", value=(start := np.resize([-1.2, 1.0], size)))
    problem = cp.Problem(cp.Sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2))
    ours = problem.solve(method="lbfgs", target=target, max_iter=10**7)
    options = {"maxiter": 10**7, "maxfun": 10**7, "ftol": 0, "gtol": 1e-8}
    seconds, theirs = timed(lambda: minimize(value_and_gradient, start, jac=True, method="L-BFGS-B", options=options))
    times = {"Caspar": ours.seconds.setup + ours.seconds.solve, "SciPy": seconds}
    for (name, time), found in zip(times.items(), (ours, theirs)):
        row = {"Unknowns": size, "Solver": name, "Time, s": time, "Iterations": found.nit}
        row["Largest error"] = f"{abs(found.x - 1).max():.0e}"
        yield row | ({"Compile, s": ours.seconds.compile} if found is ours else {})
