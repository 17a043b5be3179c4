"""The portfolio of least conditional value at risk (CVaR): the mean loss on the worst 5% of days, in dollars.

    python examples/cvar_portfolio.py [--days M] [--assets N] [--plot PNG]

By Rockafellar and Uryasev, CVaR is the least of t + mean(max(loss - t, 0)) / 5% over t, and the best t is the value at
risk. The model says just that, and Caspar writes the slacks that make it a linear programme.
"""

import argparse

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

import caspar as cp

TAIL, BUDGET, LARGEST_HOLDING = 0.05, 1e7, 2e6


def market(days, assets):
    """Daily returns with heavy tails and a common factor. Assets of more risk earn more."""
    rng = np.random.default_rng(0)
    risk = rng.uniform(0.005, 0.03, assets)
    shocks = rng.standard_t(4, (days, assets)) + rng.uniform(-0.2, 1, assets) * rng.standard_t(3, (days, 1))
    return risk * (0.04 + shocks - shocks.mean(axis=0))


def model(returns):
    holdings = cp.Symbol("holdings", returns.shape[1], lower=0, upper=LARGEST_HOLDING)
    threshold, gain = cp.Symbol("threshold"), cp.Parameter("gain")
    loss = -returns @ holdings
    cvar = threshold + cp.maximum(loss - threshold, 0).mean() / TAIL
    return cp.Problem(cvar, [holdings.sum() == BUDGET, returns.mean(axis=0) @ holdings >= gain]), holdings, gain


def by_linprog(returns, gain):
    """The least CVaR, with a slack for each day written by hand. The unknowns are holdings, threshold and slacks."""
    days, assets = returns.shape
    excess = sparse.hstack([-returns, -np.ones((days, 1)), -sparse.eye_array(days)])
    return linprog(
        np.r_[np.zeros(assets), 1, np.full(days, 1 / (TAIL * days))],
        sparse.vstack([excess, np.r_[-returns.mean(axis=0), np.zeros(1 + days)][None]]),
        np.r_[np.zeros(days), -gain],
        np.r_[np.ones(assets), np.zeros(1 + days)][None],
        [BUDGET],
        [(0, LARGEST_HOLDING)] * assets + [(None, None)] + [(0, None)] * days,
    ).fun


def draw(path, returns, holdings, gains, risks):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.3), layout="constrained")
    frontier, days = figure.subplots(1, 2)
    frontier.plot(np.divide(risks, 1e3), gains / 1e3, "o-")
    frontier.set(
        title="The efficient frontier", xlabel="CVaR (thousand dollars)", ylabel="mean gain (thousand dollars)"
    )
    even = np.full(len(holdings), BUDGET / len(holdings))
    bins = np.linspace(-3, 3, 81) * risks[0] / 1e3
    for label, portfolio, color in (("equal holdings", even, "0.6"), ("least CVaR", holdings, "C0")):
        days.hist(-returns @ portfolio / 1e3, bins, color=color, alpha=0.7, label=label)
    days.set(title="Daily losses", xlabel="loss (thousand dollars)", ylabel="days", yscale="log")
    days.legend()
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--days", type=int, default=1000)
    parser.add_argument("--assets", type=int, default=20)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    returns = market(args.days, args.assets)
    problem, holdings, gain = model(returns)
    solver = problem.compile(target=args.target)
    gains = BUDGET * np.quantile(returns.mean(axis=0), np.linspace(0.2, 0.8, 5))
    results = [solver.solve(params={gain: wanted}) for wanted in gains]
    for wanted, result in zip(gains, results):
        least = by_linprog(returns, wanted)
        print(
            f"To gain ${wanted:,.0f} a day, CVaR is ${result.cost:,.2f}, and by linprog ${least:,.2f}: "
            f"{result.status} in {result.nit} iterations and {1e3 * result.seconds.solve:.1f} ms"
        )
        assert result.success and abs(result.cost / least - 1) < 1e-6
    if args.plot:
        draw(args.plot, returns, results[0][holdings], gains, [result.cost for result in results])


if __name__ == "__main__":
    main()
