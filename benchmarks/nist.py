"""NIST's 27 nonlinear regressions from both starts, with default settings, beside SciPy's `least_squares`.

    python -m benchmarks.nist [--target T] [NAME ...]

Digits are those of the worst parameter. SciPy runs with its defaults too, so its Jacobian is by differences.
A time is that of one solve; Caspar's includes setup and leaves out compiling, which has its own column.
"""

import argparse
import os
from pathlib import Path
from time import perf_counter

import numpy as np
from scipy.optimize import least_squares

from examples.curve_fitting import MODELS, problem_of, read


def timed(f, *args):
    began = perf_counter()
    return f(*args), 1e3 * (perf_counter() - began)


def main():
    root = os.environ.get("CASPAR_DATA")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--data", default=root and Path(root, "nist"), required=not root, help="NIST's .dat files")
    parser.add_argument("--target", default="cpu")
    args = parser.parse_args()
    if unknown := set(args.names) - set(MODELS):
        parser.error(f"no such data set: {', '.join(sorted(unknown))}")

    print(f"{'':16}{'Caspar on ' + args.target:50}SciPy")
    print(f"{'case':16}{'status':15}{'nit':>5}{'digits':>8}{'ms':>8}{'compile s':>11}   ", end="")
    print(f"{'status':10}{'nfev':>5}{'digits':>8}{'ms':>8}")
    ours, theirs = [], []
    for name in args.names or sorted(MODELS):
        data = read(args.data, name)
        solver = problem_of(data).compile(target=args.target)
        for k, start in enumerate(data.starts, 1):
            result, ms = timed(solver.solve, start)
            with np.errstate(all="ignore"):
                peer, peer_ms = timed(least_squares, data.residuals, start)
            digits, peer_digits = data.digits(result.x), data.digits(peer.x)
            ours.append((digits, ms))
            theirs.append((peer_digits, peer_ms))
            print(
                f"{name:10}{k:<6}{result.status:15}{result.nit:5}{digits:8.1f}{ms:8.2f}"
                f"{result.seconds.compile:11.2f}   "
                f"{'converged' if peer.success else 'failed':10}{peer.nfev:5}{peer_digits:8.1f}{peer_ms:8.2f}",
                flush=True,
            )
    for label, rows in (("Caspar", ours), ("SciPy", theirs)):
        digits, ms = np.transpose(rows)
        print(
            f"{label}: {np.sum(digits >= 4)} of {len(rows)} to 4 digits, {np.sum(digits >= 6)} to 6; "
            f"median {np.median(digits):.1f} digits and {np.median(ms):.2f} ms"
        )


if __name__ == "__main__":
    main()
