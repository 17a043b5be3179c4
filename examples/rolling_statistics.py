"""Bands of mean ± 2 standard deviations over 20 days, for 500 prices: a compiled function, with nothing to solve.

python examples/rolling_statistics.py [--plot PNG]
"""

import argparse

import numpy as np

import caspar as cp

DAYS, WINDOW = 500, 20


def band(window):
    mean = window.mean()
    deviation = cp.sqrt(((window - mean) ** 2).mean())
    return mean - 2 * deviation, mean, mean + 2 * deviation


def compile_bands(target):
    prices = cp.Symbol.vector("prices", DAYS)
    windows = prices[np.arange(DAYS - WINDOW + 1)[:, None] + np.arange(WINDOW)]
    return cp.function([prices], list(cp.vmap(band)(windows)), target=target)


def draw(path, prices, lower, mean, upper):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes, days = figure.subplots(), np.arange(WINDOW - 1, DAYS)
    outside = days[(prices[days] < lower) | (prices[days] > upper)]
    axes.plot(prices, color="0.2", linewidth=0.8, label="price")
    axes.plot(days, mean, label=f"mean of {WINDOW} days")
    axes.fill_between(days, lower, upper, alpha=0.2, label="± 2 standard deviations")
    axes.plot(outside, prices[outside], ".", color="C3", label="outside the band")
    axes.set(title="Rolling statistics of a random walk", xlabel="day", ylabel="price", xlim=(0, DAYS))
    axes.legend()
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()

    prices = 100 * np.exp(np.cumsum(np.random.default_rng(0).normal(0, 0.01, DAYS)))
    bands = compile_bands(args.target)(prices)

    windows = np.lib.stride_tricks.sliding_window_view(prices, WINDOW)
    gap = np.abs(bands - (windows.mean(axis=1) + np.outer([-2, 0, 2], windows.std(axis=1)))).max()
    print(f"{len(windows)} windows: within {gap:.1e} of NumPy")
    if args.plot:
        draw(args.plot, prices, *bands)
    assert gap < 1e-10


if __name__ == "__main__":
    main()
