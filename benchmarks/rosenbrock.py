"""The chained Rosenbrock function by `lbfgs`, beside SciPy's L-BFGS-B with a hand-written gradient.

    python -m benchmarks.rosenbrock [--size N] [--start classic|near] [--target T]

The classic start is (-1.2, 1, -1.2, ...). From there the unknowns settle one after another, so a solve takes about
five iterations for each. Both keep 10 pairs. SciPy's limits are lifted and its tolerances tightened, as its defaults
stop early. Compiling starts from an empty cache.
"""

import argparse
import os
import tempfile
from time import perf_counter

import numpy as np
from scipy.optimize import minimize

import caspar as cp


def value_and_gradient(x):
    bend, offset = x[1:] - x[:-1] ** 2, 1 - x[:-1]
    gradient = np.zeros_like(x)
    gradient[:-1] = -400 * x[:-1] * bend - 2 * offset
    gradient[1:] += 200 * bend
    return 100 * (bend @ bend) + offset @ offset, gradient


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=10_000)
    parser.add_argument("--start", choices=("classic", "near"), default="classic", help="near: all 1.2")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    start = np.resize([-1.2, 1.0] if args.start == "classic" else [1.2], args.size)

    x = cp.Symbol("x", value=start)
    problem = cp.Problem(cp.Sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2))
    with tempfile.TemporaryDirectory() as os.environ["CASPAR_CACHE_DIR"]:
        ours = problem.solve(method="lbfgs", target=args.target, max_iter=10**7, options={"threads": args.threads})

    began = perf_counter()
    options = {"maxiter": 10**7, "maxfun": 10**7, "ftol": 0, "gtol": 1e-8}
    theirs = minimize(value_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    seconds = perf_counter() - began

    print(f"{'':8}{'nit':>8}{'cost':>10}{'|x - 1|':>10}{'solve s':>10}{'setup s':>10}{'compile s':>11}")
    print(f"{'SciPy':8}{theirs.nit:8}{theirs.fun:10.1e}{abs(theirs.x - 1).max():10.1e}{seconds:10.3f}")
    print(f"{'Caspar':8}{ours.nit:8}{ours.cost:10.1e}{abs(ours.x - 1).max():10.1e}{ours.seconds.solve:10.3f}", end="")
    print(f"{ours.seconds.setup:10.3f}{ours.seconds.compile:11.2f}   {ours.status}")
    if (reached := ours.history.seconds[ours.history.cost <= theirs.fun]).size:
        print(f"Caspar passes SciPy's cost after {reached[0]:.3f} s: {seconds / reached[0]:.1f} times as fast.")
    warm = ours.seconds.setup + ours.seconds.solve
    cold = warm + ours.seconds.compile
    print(f"To its own end, with setup: {seconds / warm:.1f} times as fast; with compiling too: {seconds / cold:.1f}.")


if __name__ == "__main__":
    main()
