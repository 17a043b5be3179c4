"""Fit many volatility smiles at once: a + b·(ρ·(k - m) + √((k - m)² + s²)) at 21 log-strikes k, with bounds.

python examples/smile_fitting.py [--count N] [--plot PNG]
"""

import argparse

import numpy as np
from scipy.optimize import least_squares

import caspar as cp

STRIKES, NOISE = np.linspace(-0.5, 0.5, 21), 2e-4
#: Each lists a, b, ρ, m and s.
START = np.array([0.04, 0.2, -0.3, 0.0, 0.2])
LOWER, UPPER = np.array([0, 0, -0.999, -1, 1e-3]), np.array([1, 2, 0.999, 1, 2])


def smile(shape, sqrt=np.sqrt):
    """The total variance at each strike, for numbers and for symbols."""
    a, b, rho, m, s = shape
    return a + b * (rho * (STRIKES - m) + sqrt((STRIKES - m) ** 2 + s**2))


def jacobian(shape):
    _, b, rho, m, s = shape
    offset = STRIKES - m
    root = np.sqrt(offset**2 + s**2)
    return np.array([np.ones(21), rho * offset + root, b * offset, -b * (rho + offset / root), b * s / root]).T


def model(bounded=True):
    """The problem and its unknowns. Its parameter is named "quotes"."""
    shape = cp.Symbol("shape", value=START, lower=LOWER if bounded else None, upper=UPPER if bounded else None)
    return cp.Problem(cp.least_squares(smile(shape) - cp.Parameter("quotes", len(STRIKES)))), shape


def market(count, seed=0):
    """True shapes and their noisy quotes, a row for each smile."""
    rng = np.random.default_rng(seed)
    truth = rng.uniform([0.02, 0.1, -0.7, -0.1, 0.1], [0.06, 0.4, 0.1, 0.1, 0.3], (count, 5))
    return truth, smile(truth.T[..., None]) + rng.normal(0, NOISE, (count, len(STRIKES)))


def fit_by_scipy(quotes, **settings):
    return least_squares(lambda shape: smile(shape) - quotes, START, jacobian, (LOWER, UPPER), **settings)


def draw(path, quotes, fitted, errors):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    smiles, spread = figure.subplots(1, 2)
    for k, (row, shape) in enumerate(zip(quotes[:6], fitted)):
        smiles.plot(STRIKES, smile(shape), color=f"C{k}")
        smiles.plot(STRIKES, row, "o", color=f"C{k}", markersize=4, fillstyle="none")
    smiles.set(title="The first fits, and their quotes (circles)", xlabel="log-strike", ylabel="total variance")
    spread.hist(errors / NOISE, 50)
    spread.set(title=f"What is left in {len(errors):,} fits is the noise", xlabel="residual / noise", ylabel="smiles")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    (problem, shape), (_, quotes) = model(), market(args.count)
    result = problem.compile(target=args.target).solve_batch(params={"quotes": quotes})
    print(f"{result.message}\n{args.count / result.seconds.solve:,.0f} fits a second on {result.target}")

    theirs = np.array([fit_by_scipy(row, gtol=1e-14).cost for row in quotes[:20]])
    excess, errors = np.max(result.cost[:20] / theirs - 1), np.sqrt(2 * result.cost / (len(STRIKES) - len(START)))
    print(f"The first {len(theirs)} costs exceed SciPy's by at most {excess:.1e} (relative)")
    if args.plot:
        draw(args.plot, quotes, result[shape], errors)
    assert result.success.mean() > 0.999 and excess < 1e-6 and errors.max() < 2.5 * NOISE


if __name__ == "__main__":
    main()
