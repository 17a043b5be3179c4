"""A portfolio that trades return for spread over risk factors: maximise r·w + 0.01 log det(V diag(w) Vᵀ).

    python examples/portfolio.py [--factors M] [--assets N] [--plot PNG]

The weights w are nonnegative and sum to one. Column i of V is asset i's exposure to the factors.
"""

import argparse

import numpy as np

import caspar as cp

SPREAD = 0.01


def model(returns, exposures):
    w = cp.Symbol("w", value=np.full(len(returns), 1 / len(returns)))
    cost = -returns @ w - SPREAD * cp.logdet(exposures @ cp.diag(w) @ exposures.T)
    return cp.Problem(cost, [w >= 0, w.sum() == 1]), w


def marginal_gains(returns, exposures, w):
    """The slope of the gain by each weight, in NumPy."""
    return returns + SPREAD * np.sum(exposures * np.linalg.solve(exposures * w @ exposures.T, exposures), axis=0)


def draw(path, returns, w, gains):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6), layout="constrained")
    weights, slopes = figure.subplots(2, sharex=True)
    order = np.argsort(-returns)
    weights.bar(range(len(w)), 100 * w[order])
    weights.set(title="The best portfolio", ylabel="weight (%)")
    slopes.bar(range(len(w)), returns[order], color="C2", label="return")
    slopes.bar(range(len(w)), (gains - returns)[order], bottom=returns[order], color="0.8", label="spread")
    slopes.axhline(gains @ w, color="0.2", linestyle=":")
    slopes.set(title="Every asset that is held gives the same marginal gain", ylabel="marginal gain")
    slopes.set(xlabel="asset, highest return first", ylim=(0, 1.25 * gains.max()))
    slopes.legend(ncols=2, loc="upper right")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--factors", type=int, default=20)
    parser.add_argument("--assets", type=int, default=40)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    returns, exposures = rng.uniform(0.02, 0.15, args.assets), rng.normal(size=(args.factors, args.assets))
    problem, w = model(returns, exposures)
    result = problem.solve(target=args.target)
    print(f"Cost {result.cost:.8f}, {result.status} in {result.nit} iterations and {1e3 * result.seconds.solve:.1f} ms")

    # The gain is concave, so no portfolio is better than the best corner of its tangent plane.
    weights = result[w]
    gains = marginal_gains(returns, exposures, weights)
    gap = gains.max() - gains @ weights
    print(f"{np.sum(weights > 1e-5)} assets are held; by NumPy, no portfolio is better by more than {gap:.1e}")
    if args.plot:
        draw(args.plot, returns, weights, gains)
    assert result.success and gap < 1e-6 and weights.min() >= 0 and abs(weights.sum() - 1) < 1e-8


if __name__ == "__main__":
    main()
