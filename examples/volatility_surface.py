"""Fit a 5 × 5 grid of volatilities to noisy prices of call options, keeping each smile convex in the strike.

python examples/volatility_surface.py [--plot PNG]
"""

import argparse

import numpy as np
from scipy.optimize import minimize
from scipy.special import erf

import caspar as cp

SPOT, RATE, NOISE = 100.0, 0.03, 0.03
STRIKES, YEARS = np.linspace(80, 120, 5), np.array([[0.5], [0.75], [1], [1.5], [2]])


def call_prices(sigma):
    """Black and Scholes's formula, for numbers and for symbols."""
    spread, discounted = sigma * np.sqrt(YEARS), STRIKES * np.exp(-RATE * YEARS)
    d = np.log(SPOT / discounted) / spread + spread / 2
    return SPOT * (1 + erf(d / 2**0.5)) / 2 - discounted * (1 + erf((d - spread) / 2**0.5)) / 2


def bends(sigma):
    return sigma[:, :-2] - 2 * sigma[:, 1:-1] + sigma[:, 2:]


def model(quotes):
    sigma = cp.Symbol("sigma", value=np.full(quotes.shape, 0.2))
    return cp.Problem(cp.least_squares(call_prices(sigma) - quotes), [sigma >= 0, bends(sigma) >= 0]), sigma


def fit_by_scipy(quotes):
    return minimize(
        lambda s: np.sum((call_prices(s.reshape(quotes.shape)) - quotes) ** 2) / 2,
        np.full(quotes.size, 0.2),
        method="SLSQP",
        jac="3-point",
        bounds=[(0.01, 1)] * quotes.size,
        constraints={"type": "ineq", "fun": lambda s: bends(s.reshape(quotes.shape)).ravel()},
        tol=1e-12,
    ).x.reshape(quotes.shape)


def draw(path, truth, fitted):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.8), layout="constrained")
    surface, smiles = figure.add_subplot(121, projection="3d"), figure.add_subplot(122)
    surface.plot_surface(*np.meshgrid(STRIKES, YEARS), 100 * fitted, cmap="viridis", edgecolor="white")
    surface.set(title="The fitted surface", xlabel="strike", ylabel="years", zlabel="volatility (%)")
    surface.set(xticks=STRIKES, yticks=[0.5, 1, 1.5, 2])
    for k, years in enumerate(YEARS.flat):
        smiles.plot(STRIKES, 100 * fitted[k], color=f"C{k}", label=f"{12 * years:.0f} months")
        smiles.plot(STRIKES, 100 * truth[k], "o", color=f"C{k}", fillstyle="none")
    smiles.set(title="Fitted smiles, and the true values (circles)", xlabel="strike", ylabel="volatility (%)")
    smiles.legend()
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    # The true smiles are straight below the spot, so there noise alone would bend some the wrong way.
    moneyness = STRIKES / SPOT - 1
    truth = 0.18 + 0.03 * YEARS + (0.8 * np.maximum(moneyness, 0) ** 2 - 0.15 * moneyness) / np.sqrt(YEARS)
    quotes = call_prices(truth) + np.random.default_rng(0).normal(0, NOISE, truth.shape)
    problem, sigma = model(quotes)
    result = problem.solve(target=args.target)
    print(f"Cost {result.cost:.8f}, {result.status} in {result.nit} iterations and {1e3 * result.seconds.solve:.1f} ms")

    fitted = result[sigma]
    error, gap = np.abs(fitted - truth).max(), np.abs(fitted - fit_by_scipy(quotes)).max()
    print(f"Within {error:.1e} of the true surface and {gap:.1e} of SciPy's fit")
    print(f"{np.sum(bends(fitted) < 1e-6)} of the {bends(fitted).size} convexity constraints are active")
    if args.plot:
        draw(args.plot, truth, fitted)
    assert result.success and error < 0.01 and gap < 1e-5 and bends(fitted).min() > -1e-8


if __name__ == "__main__":
    main()
